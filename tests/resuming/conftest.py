import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads don't survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads don't survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """A killed process loses nothing without it, and these tests write thousands of records. See test_store.py."""
    monkeypatch.setattr(os, "fsync", lambda _: None)

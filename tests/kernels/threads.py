from contextlib import contextmanager

import torch

from rayresume.kernels.checks import cpu_obstacle
from rayresume.kernels.threads import set_threads


@contextmanager
def threads(count):
    assert cpu_obstacle() is None  # which starts the helpers
    before = torch.get_num_threads()
    set_threads(count)
    try:
        yield
    finally:
        set_threads(before)

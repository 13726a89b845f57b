from contextlib import contextmanager

import torch

from rayresume.kernels.cpu import checks
from rayresume.kernels.threads import set_threads


@contextmanager
def threads(count):
    assert checks.obstacle() is None  # which starts the helpers
    before = torch.get_num_threads()
    set_threads(count)
    try:
        yield
    finally:
        set_threads(before)

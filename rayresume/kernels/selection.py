"""The one place where a device's kernel backend is chosen."""

from functools import cache

import torch

from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.cpu.backend import NumbaBackend
from rayresume.kernels.cuda.backend import TritonBackend
from rayresume.kernels.environment import uses_triton


@cache
def backend_for(device: torch.device) -> KernelBackend:
    """Choosing is cheap: a backend imports its compiler only when a kernel is first asked for."""
    if uses_triton(device.type):
        return TritonBackend(device)
    if device.type == "cpu":
        return NumbaBackend(device)
    return KernelBackend(device)

"""Pools, and copies between the host and a device that don't make the host wait."""

import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, the parts that are never written take no memory."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # The slack is for a kernel that reads a whole vector of a last row.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize + 64, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype)[: math.prod(shape)].view(shape)


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in the memory from which `device` can copy it in the background."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else staged(tensor, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy. The result waits for it and gives it, on any thread and any number of times."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)
    device = tensor.device
    done = torch.cuda.current_stream(device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if done is not None:
            torch.cuda.set_device(device)  # or this thread would make a context on the first GPU
            done.synchronize()
        return host

    return wait


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, as torch, its CPU allocator, the driver or cuBLAS says it."""
    signs = ("can't allocate memory", "CUDA error: out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)

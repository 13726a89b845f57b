"""Memory for the caches, and copies between the host and a device that don't make the host wait."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of zeros. On a CPU, the parts that are never written take no memory."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    count = math.prod(shape)
    slack = 64  # The CPU's attention kernel reads whole vectors, even past the end of the last row.
    memory = mmap.mmap(-1, count * dtype.itemsize + slack, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)


def huge_pages(size: int) -> mmap.mmap:
    """Zeroed memory that returns to the system when freed. Huge pages are faster, where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """The host tensor in memory from which `device` can copy it in the background: pinned memory, for a GPU."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Start copying a host tensor to `device`. Later work on the current stream waits for the copy."""
    return tensor if device.type == "cpu" else staged(tensor, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start copying `tensor` to the host, and return a function that waits for the copy and returns it.

    That function may be called on any thread, and any number of times.
    """
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    host.copy_(tensor, non_blocking=True)
    device = tensor.device
    done = torch.cuda.current_stream(device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if done is not None:
            torch.cuda.set_device(device)  # Otherwise this thread would make a context on the first GPU.
            done.synchronize()
        return host

    return wait


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` is a failed allocation. Torch, its CPU allocator, CUDA and cuBLAS each report one differently."""
    signs = ("can't allocate memory", "CUDA error: out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)

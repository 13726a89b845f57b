"""One layer's paged KV cache, and attention over it."""

import math
import mmap

import torch

from rayresume.core.compute import PAGE
from rayresume.kernels import reference
from rayresume.kernels.batch import Batch
from rayresume.kernels.reference import Rule


class KVPool:
    """`pages` pages of keys and values. On the CPU a page takes memory only once it is written."""

    def __init__(
        self, pages: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        # Keys lie with their positions side by side, so that one vector holds a query's scores for a page.
        self.keys = _allocate((pages, kv_heads, key_size, PAGE), dtype, torch.device(device))
        self.values = _allocate((pages, kv_heads, PAGE, value_size), dtype, torch.device(device))
        self.exact = False  # a row's bits depend on neither its neighbours, the chunking nor the threads
        self.notes: tuple[str, ...] = ()  # fallbacks that the user should hear of

    def copy_page(self, source: int, target: int) -> None:
        self.keys[target] = self.keys[source]
        self.values[target] = self.values[source]

    def attend(
        self,
        batch: Batch,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        scale: float,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store `k` and `v`, then attend causally. All are `[rows, heads, size]`, and so is the result."""
        reference.store(self.keys, self.values, batch, k, v)
        return reference.attend(self.keys, self.values, batch, q, Rule(scale, window, chunk, softcap, sinks))


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)

"""One layer's paged KV cache, and attention over it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions


class AttentionKernel(NamedTuple):
    """An implementation of paged attention. `reference.py` shows what the two functions do."""

    allocate: Callable[[int, int, int, int, torch.dtype, torch.device], tuple[Tensor, Tensor]]  # fixes the KV layout
    attend: Callable[[Tensor, Tensor, AttentionMetadata, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
    exact: bool = False  # a row's bits depend on neither its batch, the chunking nor the threads
    notes: tuple[str, ...] = ()  # warnings for the user
    reads_values_in_keys: bool = False  # its layout lets the values be a view of the keys


class KVShape(NamedTuple):
    """What one layer keeps for each position."""

    kv_heads: int
    key_size: int
    value_size: int
    values_in_keys: bool = False  # A value is the first part of its key, as in latent attention, and is kept once.

    @property
    def size(self) -> int:
        """The numbers that are stored."""
        return self.kv_heads * (self.key_size if self.values_in_keys else self.key_size + self.value_size)


class KVPool:
    """The blocks of keys and values of one layer. On a CPU, a block takes memory only once it is written."""

    def __init__(
        self, kernel: AttentionKernel, num_blocks: int, shape: KVShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.kernel = kernel
        self.num_blocks = num_blocks
        self.shape = shape
        own_values = 0 if shape.values_in_keys else shape.value_size
        self.keys, self.values = kernel.allocate(num_blocks, shape.kv_heads, shape.key_size, own_values, dtype, device)
        if shape.values_in_keys:
            self.values = self.keys.mT[..., : shape.value_size]

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        """All sources are read before any target is written."""
        for cache in (self.keys,) if self.shape.values_in_keys else (self.keys, self.values):
            block_size = cache.stride(0)
            blocks = cache.as_strided((self.num_blocks, block_size), (block_size, 1))  # A flat block copies fastest.
            bits = blocks.view(torch.uint8) if cache.itemsize == 1 else blocks  # Not every device can index FP8.
            bits.index_copy_(0, targets, bits.index_select(0, sources))

    def attend(self, metadata: AttentionMetadata, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Store `k` and `v` in their blocks, and then attend. All are `[rows, heads, size]`, and so is the result."""
        # The kernels go by address and check nothing, so the checks are here.
        rows = metadata.size
        kv_heads, key_size, value_size, _ = self.shape
        query_rows, query_heads, query_size = q.shape
        queries_fit = query_rows == rows and query_heads % kv_heads == 0 and query_size == key_size
        if not (queries_fit and k.shape == (rows, kv_heads, key_size) and v.shape == (rows, kv_heads, value_size)):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (q, k, v))
            raise ValueError(f"{shapes} do not fit {rows} rows and a pool of {self.shape}")
        if metadata.blocks_needed > self.num_blocks:
            raise ValueError(f"block {metadata.blocks_needed - 1} is outside a pool of {self.num_blocks}")
        return self.kernel.attend(self.keys, self.values, metadata, q, k, v, options)


class StepMetadata(NamedTuple):
    """Where a step's rows lie in the two kinds of pool. Layers with a sliding window have block tables of their own."""

    full: AttentionMetadata
    windowed: AttentionMetadata | None = None

    def of_layer(self, is_windowed: bool) -> AttentionMetadata:
        return self.windowed if is_windowed and self.windowed else self.full


class AttentionLayer(NamedTuple):
    """All that is fixed about one layer's attention."""

    pool: KVPool
    options: AttentionOptions
    is_windowed: bool

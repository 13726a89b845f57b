"""One layer's paged KV cache, and attention over it."""

import torch

from rayresume.kernels import checks, reference
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions


class KVPool:
    """`blocks` blocks of keys and values. On the CPU a block takes memory only once it is written."""

    def __init__(
        self, blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        device = torch.device(device)
        self.exact = False  # a row's bits depend on neither its neighbours, the chunking nor the threads
        self.notes: tuple[str, ...] = ()  # warnings for the user
        self._sizes = blocks, kv_heads, key_size, value_size
        self._attend: checks.Attend = reference.attend
        allocate = reference.allocate
        if uses_triton(device.type):
            from rayresume.kernels.cuda.checks import attention_obstacle

            if obstacle := attention_obstacle(key_size, value_size, dtype, device):
                self.notes = (f"Attention runs in plain torch, which is slower and not bit-exact: {obstacle}.",)
            else:
                from rayresume.kernels.cuda import attention as cuda_attention

                self._attend, allocate, self.exact = cuda_attention.attend, cuda_attention.allocate, True
        elif device.type == "cpu" and dtype == torch.float32 and not checks.cpu_obstacle():
            from rayresume.kernels.cpu import attention as cpu_attention

            self._attend, self.exact = cpu_attention.attend, True
        self.keys, self.values = allocate(blocks, kv_heads, key_size, value_size, dtype, device)

    def copy_block(self, source: int, target: int) -> None:
        self.keys[target] = self.keys[source]
        self.values[target] = self.values[source]

    def attend(
        self,
        batch: AttentionMetadata,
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
        # The kernels go by address and check nothing.
        blocks, kv_heads, key_size, value_size = self._sizes
        rows, heads, size = q.shape
        found = rows, heads % kv_heads, size, k.shape, v.shape
        if found != (batch.size, 0, key_size, (rows, kv_heads, key_size), (rows, kv_heads, value_size)):
            shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
            raise ValueError(f"{shapes} do not fit {batch.size} rows and a pool of {self._sizes}")
        if batch.blocks_needed > blocks:
            raise ValueError(f"block {batch.blocks_needed - 1} is outside a pool of {blocks}")
        return self._attend(
            self.keys, self.values, batch, q, k, v, AttentionOptions(scale, window, chunk, softcap, sinks)
        )

"""Keeps the cache of multi-head latent attention (DeepSeek's) compressed.

A head's key and value are linear in one short latent vector. So the queries are mapped to that space instead, all
heads attend to the latents themselves, and the result is mapped back: 576 values a position in place of 40,960.
On a CPU, whose keys and values have different layouts, that is 1,088.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.kernels.backend import KernelBackend


class _PerHead(nn.Module):
    """Multiplies `[rows, heads, inputs]` by a matrix for each head. `matrices` is `[heads, outputs, inputs]`."""

    def __init__(self, matrices: Tensor, kernels: KernelBackend) -> None:
        super().__init__()
        self.heads = nn.ModuleList()
        self._kernel = kernels.linear_per_head(matrices.dtype)
        if self._kernel or not matrices.is_cpu:
            self.matrices = nn.Buffer(matrices.contiguous())
            return
        for matrix in matrices:  # as plain layers, which the CPU's kernels make bit-exact
            head = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
            head.weight = nn.Parameter(matrix.clone(memory_format=torch.contiguous_format), requires_grad=False)
            self.heads.append(head)

    def forward(self, rows: Tensor) -> Tensor:
        if self._kernel:
            return self._kernel(rows, self.matrices)
        if not self.heads:
            return (rows.transpose(0, 1) @ self.matrices.mT).transpose(0, 1)
        return torch.stack([head(part) for head, part in zip(self.heads, rows.unbind(1), strict=True)], 1)


class Latent(nn.Module):
    """Maps one attention module's queries into the latent space, and its outputs back."""

    def __init__(self, attention: Any, dtype: torch.dtype, kernels: KernelBackend) -> None:
        super().__init__()
        # Expanding the identity matrix gives the module's matrices, however they are stored: sharded, or quantized.
        stored = attention.kv_b_proj.weight.dtype
        basis = torch.eye(attention.kv_lora_rank, dtype=stored if stored.itemsize > 1 else dtype, device=kernels.device)
        rotary = basis.new_zeros(1, 1, len(basis), attention.qk_rope_head_dim)
        keys, values = attention.expand_kv(basis[None, None], rotary)
        self._unrotated = attention.qk_nope_head_dim  # a query's first values. The rest have a rotary embedding.
        self._queries = _PerHead(keys[0, :, :, : self._unrotated], kernels)
        self.outputs = _PerHead(values[0].mT, kernels)

    def queries(self, rows: Tensor) -> Tensor:
        return torch.cat([self._queries(rows[..., : self._unrotated]), rows[..., self._unrotated :]], -1)


def compress(model: nn.Module, keep: Collection[str], dtype: torch.dtype, kernels: KernelBackend) -> None:
    """Give each latent attention module a `latent`, and make it hand over its keys and values unexpanded."""
    for name, module in list(model.named_modules()):
        projection: Any = dict(module.named_children()).get("kv_b_proj")
        if projection and hasattr(module, "expand_kv") and projection.bias is None and f"{name}.kv_b_proj" not in keep:
            with torch.no_grad():
                module.latent = Latent(module, dtype, kernels)
            vars(module)["expand_kv"] = _unexpanded


def expand(model: nn.Module) -> None:
    """Undo `compress`."""
    for module in list(model.modules()):
        if vars(module).pop("expand_kv", None):
            del module.latent


def _unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary], -1), latent

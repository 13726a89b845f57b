"""A pre-norm transformer layer as nine launches around its attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rayresume.kernels.cuda import rows as cuda_rows
from rayresume.kernels.rows import NormWeights


class Matrix(NamedTuple):
    weight: Tensor  # [width, depth]
    bias: Tensor | None


@dataclass(slots=True)
class CudaLayer:
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    first_norm: NormWeights
    qkv: Matrix
    query_heads: int
    kv_heads: int
    head_size: int
    head_scales: Tensor | None  # [2, head size]: the RMS norms of the queries and of the keys
    head_eps: float
    output: Matrix
    attention_norm: NormWeights | None  # of what attention adds
    second_norm: NormWeights
    up: Matrix  # the gate, then what it multiplies if anything
    activation: int
    down: Matrix
    mlp_norm: NormWeights | None  # of what the MLP adds

    def before_attention(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> list[Tensor]:
        """From `[1, rows, width]` to q, k and v as `[1, heads, rows, size]`."""
        heads = self.linear(cuda_rows.normalize(x[0], self.first_norm), *self.qkv).unflatten(1, (-1, self.head_size))
        qk, v = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
        if angles or self.head_scales is not None:
            qk = cuda_rows.normalize_and_rotate(qk, self.query_heads, self.head_scales, self.head_eps, angles)
        return [each.transpose(0, 1)[None] for each in (qk[:, : self.query_heads], qk[:, self.query_heads :], v)]

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The layer's output, from the same `x` and what attention made of it."""
        delta = _normalized(self.linear(mixed.reshape(x.shape[1], -1), *self.output), self.attention_norm)
        hidden, normed = cuda_rows.add_and_normalize(x[0], delta, self.second_norm)
        halves = self.linear(normed, *self.up).split(self.down.weight.shape[1], 1)
        delta = self.linear(cuda_rows.activate(self.activation, *halves), *self.down)
        return (hidden + _normalized(delta, self.mlp_norm))[None]


def _normalized(x: Tensor, norm: NormWeights | None) -> Tensor:
    return cuda_rows.normalize(x, norm) if norm else x

"""What the matcher needs of a device's kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rayresume.kernels.rows import NormWeights
from rayresume.model.fusion.trace import Operation


class UnfitError(Exception):
    """A layer that has the right modules, but not in a form that can be fused."""


class LayerParts(NamedTuple):
    """A pre-norm layer's modules, by what they do."""

    first_norm: NormWeights
    qkv: list[Any]  # one linear layer, or three
    heads: list[tuple[int, int]]  # the number and the size, for each of q, k and v
    head_norms: list[NormWeights]  # of q and k, or none
    output: Any
    attention_norm: NormWeights | None
    second_norm: NormWeights
    up: list[Any]  # the gate first
    activation: int
    down: Any
    mlp_norm: NormWeights | None


class FusedLayer(Protocol):
    def before_attention(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> list[Tensor]: ...

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor: ...


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # of the arithmetic
    angle_dtypes: Sequence[torch.dtype]  # that a fused layer's rotary embedding takes

    def attach(self, model: nn.Module) -> None:
        """Send the model's linear layers and experts to the kernels."""

    def is_linear(self, module: nn.Module) -> bool: ...

    def normalize(self, x: Tensor, norm: NormWeights) -> Tensor: ...

    def activate(self, kind: int, x: Tensor) -> Tensor: ...

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> FusedLayer:
        """`operations` are the layer's own, between its modules. Raises UnfitError."""

    def agrees(self, fused: Tensor, unfused: Tensor) -> bool: ...

    def is_invariant(self, operation: Operation) -> bool:
        """Whether it gives a row the same bits in any batch. Asked only of those that differ between devices."""

    def kernel_for(self, operation: Operation) -> Callable[[], Tensor] | None:
        """A batch-invariant call with the same meaning."""

"""A fuser connects a transformers model's modules to one backend's kernels. `cpu.py` and `cuda.py` each have one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rayresume.kernels.backend import FusedLayer
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.trace import Operation


class UnfitError(Exception):
    """A layer has the right modules, but not in a form that can be fused."""


class HeadShape(NamedTuple):
    number: int
    size: int


class DenseParts(NamedTuple):
    up: list[Any]  # one linear layer, or the gate and then what it multiplies
    activation: int
    down: Any


@dataclass(frozen=True)
class Mixture:
    """A block of a router and its experts. A fused layer calls it as it is."""

    module: nn.Module
    returns_tuple: bool  # whose first item is its output

    def __call__(self, x: Tensor) -> Tensor:
        """From `[rows, width]` to the same."""
        output = self.module(x[None])
        return (output[0] if self.returns_tuple else output).view(x.shape)


class LayerParts(NamedTuple):
    """A pre-norm layer's modules, by what they do, in the order that they run."""

    first_norm: NormWeights
    qkv: list[Any]  # one linear layer, or three
    heads: list[HeadShape]  # of q, k and v
    head_norms: list[NormWeights]  # of q and k, or none
    is_latent: bool  # Then `qkv` ends with the key's layer, and `head_norms` are those of the latents.
    output: Any
    attention_norm: NormWeights | None  # of what attention adds to the residual stream
    second_norm: NormWeights
    mlp: DenseParts | Mixture
    mlp_norm: NormWeights | None  # of what the MLP adds to the residual stream


class Fuser(Protocol):
    device: torch.device
    dtype: torch.dtype  # of the tensors that pass between modules
    angle_dtypes: Sequence[torch.dtype]  # that a fused layer's rotary embedding takes
    kernel_names: Collection[str]  # of the torch functions that `kernel_for` may have a kernel for
    exact: bool  # its linear kernel gives a row the same bits in any batch

    def attach(self, model: nn.Module) -> None:
        """Send the model's linear layers and experts to the kernels."""

    def is_linear(self, module: nn.Module) -> bool:
        """Whether this module is a linear layer that `attach` has sent to the kernel."""

    def normalize(self, x: Tensor, norm: NormWeights) -> Tensor: ...

    def activate(self, kind: int, x: Tensor) -> Tensor: ...

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> FusedLayer:
        """`operations` are those that the layer's own code runs between its modules. Raises UnfitError."""

    def agrees(self, fused: Tensor, unfused: Tensor) -> bool:
        """Whether a fused layer's result is close enough to the unfused layer's."""

    def is_invariant(self, operation: Operation) -> bool:
        """Whether torch gives a row the same bits in any batch here. It is asked only where devices differ."""

    def kernel_for(self, operation: Operation) -> Callable[[], Tensor] | None:
        """A batch-invariant call with the same meaning, if there is one."""

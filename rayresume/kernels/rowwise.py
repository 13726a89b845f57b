"""Norms and activations in plain torch. These define what the row kernels of each device compute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS = range(6)
SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID, RELU = ACTIVATIONS

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    SILU: functional.silu,
    GELU_TANH: partial(functional.gelu, approximate="tanh"),
    GELU: functional.gelu,
    QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    SIGMOID: torch.sigmoid,
    RELU: torch.relu,
}


@dataclass(frozen=True, eq=False)
class NormWeights:
    """An RMS norm, or with `centered` a layer norm. The tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool

    @property
    def width(self) -> int:
        return len(self.weight)

    def to(self, device: torch.device) -> "NormWeights":
        bias = None if self.bias is None else self.bias.to(device)
        return NormWeights(weight=self.weight.to(device), bias=bias, eps=self.eps, centered=self.centered)


def activate(kind: int, x: Tensor) -> Tensor:
    """One of the `ACTIVATIONS`, in float32."""
    return _ACTIVATIONS[kind](x.float())


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    """The norm of the last dimension, in float32."""
    x = x.float()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    y = torch.rms_norm(x, (norm.width,), norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of `[rows, heads, size]`, by angles of `[rows, width]`. Columns past `width` are unchanged."""
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, -1)
    turned = x[..., :width] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([turned, x[..., width:]], -1)

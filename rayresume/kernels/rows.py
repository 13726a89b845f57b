"""Norms and activations in plain torch. These define what the row kernels of each device compute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID, RELU = ACTIVATIONS = range(6)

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
        return NormWeights(self.weight.to(device), bias, self.eps, self.centered)


def activate(kind: int, x: Tensor) -> Tensor:
    return _ACTIVATIONS[kind](x.float())


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    x = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
    y = torch.rms_norm(x, (norm.width,), norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of `[rows, heads, size]`, by angles of `[rows, width]`. Columns past `width` stay."""
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, -1)
    turned = x[..., :width] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([turned, x[..., width:]], -1)

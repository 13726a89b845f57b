"""Recognizes norms and activations by what they compute, and gives them the row kernels as their `forward`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2CLS

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rows as cpu_rows

_ACTIVATIONS = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()} | {nn.GELU}


@dataclass(frozen=True)
class Activation:
    kind: int

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = x.float().contiguous()
        y = torch.empty_like(x)
        if x.numel():
            width = x.shape[-1] if x.ndim else 1
            source, target = (x.data_ptr(), 4 * width), (y.data_ptr(), 4 * width)
            cpu_rows.activate(self.kind, source, (0, 0), target, x.numel() // width, width, torch.get_num_threads())
        return y


class Norm:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, centered: bool, original: Callable[..., Any]
    ) -> None:
        self.width, self._original = len(weight), original
        self._tensors = weight, bias  # alive as long as their addresses are in use
        self.rule = self.width, weight.data_ptr(), 0 if bias is None else bias.data_ptr(), eps, centered

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 1 or kwargs or args[0].shape[-1] != self.width or args[0].dtype is not torch.float32:
            return self._original(*args, **kwargs)
        x, stride = args[0].contiguous(), 4 * self.width
        y = torch.empty_like(x)
        source, target = (x.data_ptr(), stride), (y.data_ptr(), stride)
        cpu_rows.normalize(source, target, x.numel() // self.width, 1, *self.rule, torch.get_num_threads())
        return y


def replace_rows(model: nn.Module) -> None:
    for module in model.modules():
        if "forward" in vars(module) or any(module.children()):
            continue
        if replacement := _activation(module) or _norm(module):
            module.forward = replacement


@cache
def _curves() -> tuple[torch.Tensor, list[torch.Tensor]]:
    x = torch.cat([torch.linspace(-12, 12, 97, dtype=torch.float32), torch.tensor([-1e4, -300, 300, 1e4])])
    return x, [Activation(kind)(x) for kind in cpu_rows.ACTIVATIONS]


def _activation(module: nn.Module) -> Activation | None:
    if type(module) not in _ACTIVATIONS or module.state_dict() or getattr(module, "inplace", False):
        return None
    x, curves = _curves()
    expected = module.forward(x)
    for kind, curve in enumerate(curves):
        if torch.allclose(curve, expected, rtol=2e-6, atol=2e-6):
            return Activation(kind)
    return None


def _norm(module: nn.Module) -> Norm | None:
    own = dict(module.named_parameters())
    weight, bias = own.pop("weight", None), own.pop("bias", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or own or any(True for _ in module.buffers()) or not isinstance(eps, float):
        return None
    if any(type(p) is not nn.Parameter or p.shape != (len(weight),) or not p.is_cpu for p in module.parameters()):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    # Rows off centre, and one so small that `eps` counts.
    x = (noise(1, 3, len(weight)) + 0.5) * torch.tensor([[1.0], [eps**0.5], [100.0]])
    try:
        expected = module.forward(x)
    except (RuntimeError, ValueError):  # it takes other shapes: a group norm, say
        return None
    for scale in (weight, weight + 1):
        for centered in (False, True):
            norm = Norm(scale.contiguous(), bias, eps, centered, module.forward)
            if expected.shape == x.shape and torch.allclose(norm(x), expected, atol=1e-5 * float(scale.abs().max())):
                return norm
    return None

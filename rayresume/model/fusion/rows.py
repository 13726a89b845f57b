"""Recognizes norms and activations by what they compute, and gives them the row kernels as their `forward`."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from rayresume.kernels import rows
from rayresume.kernels.checks import noise
from rayresume.kernels.rows import NormWeights
from rayresume.model.fusion.backend import Backend

_ACTIVATIONS = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()} | {nn.GELU}


@dataclass(frozen=True)
class Activation:
    kind: int
    backend: Backend

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.activate(self.kind, x)


@dataclass(frozen=True)
class Norm:
    weights: NormWeights
    backend: Backend
    original: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs or (args[0].shape[-1], args[0].dtype) != (self.weights.width, self.backend.dtype):
            return self.original(*args, **kwargs)
        return self.backend.normalize(args[0], self.weights)


def replace_rows(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if "forward" in vars(module) or any(module.children()):
            continue
        if (kind := _activation(module)) is not None:
            module.forward = Activation(kind, backend)
        elif weights := _norm(module, backend):
            module.forward = Norm(weights.to(backend.device), backend, module.forward)


def _activation(module: nn.Module) -> int | None:
    if type(module) not in _ACTIVATIONS or module.state_dict() or getattr(module, "inplace", False):
        return None
    x = torch.cat([torch.linspace(-12, 12, 97, dtype=torch.float32), torch.tensor([-1e4, -300, 300, 1e4])])
    expected = module.forward(x)
    matches = (kind for kind in rows.ACTIVATIONS if torch.allclose(rows.activate(kind, x), expected, 2e-6, 2e-6))
    return next(matches, None)


def _norm(module: nn.Module, backend: Backend) -> NormWeights | None:
    own = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if own.keys() - {"bias"} != {"weight"} or any(True for _ in module.buffers()) or not isinstance(eps, float):
        return None
    shape = (len(own["weight"]),)
    if any(
        type(p) is not nn.Parameter or p.shape != shape or p.device.type != backend.device.type for p in own.values()
    ):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    # Rows off centre, and one so small that `eps` counts. A copy in float32 tells more than 16 bits could.
    x = (noise(1, 3, *shape) + 0.5) * torch.tensor([[1.0], [eps**0.5], [100.0]])
    wide: Any = copy.deepcopy(module).to("cpu", torch.float32)
    try:
        expected = wide.forward(x)
        keeps_dtype = module.forward(x.to(backend.device, backend.dtype)).dtype == backend.dtype
    except (RuntimeError, ValueError):  # it takes other shapes: a group norm, say
        return None
    weight, bias = wide.weight.data, wide.bias.data if "bias" in own else None
    for scale in (weight, weight + 1) if keeps_dtype and expected.shape == x.shape else ():
        for centered in (False, True):
            norm = NormWeights(scale.contiguous(), bias, eps, centered)
            if torch.allclose(rows.normalize(x, norm), expected, atol=1e-5 * float(scale.abs().max())):
                return norm
    return None

"""Recognizes norms and activations by what they compute, and gives them the row kernels as their `forward`."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from rayresume.kernels import rowwise
from rayresume.kernels.checks import noise
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.fuser import Fuser

_ACTIVATIONS = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()} | {nn.GELU}


@dataclass(frozen=True)
class Activation:
    """The `forward` of an activation function's module."""

    kind: int
    fuser: Fuser

    def __call__(self, x: Tensor) -> Tensor:
        return self.fuser.activate(self.kind, x)


@dataclass(frozen=True)
class Norm:
    """The `forward` of a norm. Input of another width or dtype goes to the module's own code."""

    weights: NormWeights
    fuser: Fuser
    original: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            (x,) = args
            if x.shape[-1] == self.weights.width and x.dtype == self.fuser.dtype:
                return self.fuser.normalize(x, self.weights)
        return self.original(*args, **kwargs)


def replace_norms_and_activations(model: nn.Module, fuser: Fuser) -> None:
    for module in model.modules():
        if "forward" in vars(module) or any(module.children()):
            continue
        kind = _activation_kind(module)
        if kind is not None:
            module.forward = Activation(kind, fuser)
            continue
        weights = _norm_weights(module, fuser) if _looks_like_a_norm(module, fuser.device) else None
        if weights:
            module.forward = Norm(weights.to(fuser.device), fuser, module.forward)


def _activation_kind(module: nn.Module) -> int | None:
    """Which of the kernels' activation functions gives this module's values, if any does."""
    if type(module) not in _ACTIVATIONS or module.state_dict() or getattr(module, "inplace", False):
        return None
    x = torch.cat([torch.linspace(-12, 12, 97, dtype=torch.float32), torch.tensor([-1e4, -300, 300, 1e4])])
    expected = module.forward(x)
    for kind in rowwise.ACTIVATIONS:
        if torch.allclose(rowwise.activate(kind, x), expected, rtol=2e-6, atol=2e-6):
            return kind
    return None


def _eps_of(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _looks_like_a_norm(module: nn.Module, device: torch.device) -> bool:
    """Whether it takes one tensor, and has only an `eps`, a vector of weights and perhaps one of biases."""
    parameters = dict(module.named_parameters())
    if parameters.keys() - {"bias"} != {"weight"} or list(module.buffers()) or not isinstance(_eps_of(module), float):
        return False
    shape = (len(parameters["weight"]),)
    for parameter in parameters.values():
        if type(parameter) is not nn.Parameter or parameter.shape != shape or parameter.device.type != device.type:
            return False
    return len(inspect.signature(module.forward).parameters) == 1


def _norm_weights(module: Any, fuser: Fuser) -> NormWeights | None:
    """The weights with which the norm kernel gives this module's values, if there are any."""
    eps = _eps_of(module)
    # The rows have a mean other than 0, and one is so small that `eps` counts.
    x = (noise(1, 3, len(module.weight)) + 0.5) * torch.tensor([[1.0], [eps**0.5], [100.0]])
    wide = copy.deepcopy(module).to("cpu", torch.float32)  # float32 tells norms apart that 16 bits could not
    try:
        expected = wide.forward(x)
        keeps_dtype = module.forward(x.to(fuser.device, fuser.dtype)).dtype == fuser.dtype
    except (RuntimeError, ValueError):  # it takes other shapes: a group norm, say
        return None
    if not keeps_dtype or expected.shape != x.shape:
        return None
    parameters = {name: parameter.data for name, parameter in wide.named_parameters()}
    for scale in (parameters["weight"], parameters["weight"] + 1):  # some models, such as Gemma, add 1
        for centered in (False, True):
            norm = NormWeights(scale.contiguous(), parameters.get("bias"), eps, centered)
            if torch.allclose(rowwise.normalize(x, norm), expected, atol=1e-5 * float(scale.abs().max())):
                return norm
    return None

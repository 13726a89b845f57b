"""Decides, from the operations that a model runs, whether a row's bits can depend on the rest of its batch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rows as cpu_rows
from rayresume.model.fusion.rows import Activation
from rayresume.model.fusion.trace import ModuleCall, Operation
from rayresume.model.fusion.weights import served


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move numbers.
MOVES = _names(
    "cat chunk clone concat contiguous detach dim dropout expand expand_as flatten float getitem narrow permute "
    "reshape size split squeeze to transpose type type_as unbind unflatten unsqueeze view view_as"
)
# These pick or make numbers, or round each result once as IEEE 754 says.
_ROUNDED_ONCE = _names(
    "abs add amax arange clamp clip copy div embedding empty empty_like floor full full_like gather index_add "
    "index_select masked_fill max maximum min minimum mul neg new_empty new_ones new_zeros ones ones_like pad relu "
    "repeat repeat_interleave scatter setitem sort sqrt square stack sub t tensor topk truediv where zero zeros "
    "zeros_like"
)
_OVER_A_DIMENSION = frozenset(("mean", "sum", "softmax"))
_FUNCTIONS = {name: getattr(torch, name) for name in ("cos", "erf", "exp", "log", "log1p", "rsqrt", "sin", "tanh")}
_KERNELS = {"silu": cpu_rows.SILU, "sigmoid": cpu_rows.SIGMOID, "gelu": cpu_rows.GELU}


def make_exact(root: ModuleCall) -> list[str]:
    """Send the activations that modules call as functions to the kernels. Names the operations that stay inexact."""
    inexact = set()
    for call in root.calls():
        for step in call.steps:
            if not isinstance(step, Operation) or _exact(step):
                continue
            if call is root or not _kernel(step):
                inexact.add(step.name)
            elif not isinstance(call.module.forward, _WithKernels):
                call.module.forward = _WithKernels(call.module.forward)
    return sorted(inexact)


def _exact(operation: Operation) -> bool:
    function, args, kwargs, result = operation
    name, results = operation.name, result if isinstance(result, tuple | list) else [result]
    if not any(isinstance(r, torch.Tensor) and (r.is_floating_point() or r.is_complex()) for r in results):
        return True
    if name in MOVES or served(function, args, kwargs):
        return True
    if name in _ROUNDED_ONCE:
        return "alpha" not in kwargs and not results[0].is_complex()
    if name in _OVER_A_DIMENSION:  # torch takes the last one a row at a time
        return (args[1] if len(args) > 1 else kwargs.get("dim")) in (-1, args[0].ndim - 1)
    if name == "pow":
        return not isinstance(args[1], torch.Tensor) and (args[1] in (2, 3) or (args[1] == -0.5 and _steady("rsqrt")))
    if name == "matmul":  # an outer product, as in rotary embeddings
        return bool(args[0].shape[-1] == 1)
    return name in ("layer_norm", "rms_norm") or (name in _FUNCTIONS and _steady(name))


@cache
def _steady(name: str) -> bool:
    """Whether this build of torch gives a short tail the same bits as a whole vector."""
    x = torch.cat([noise(448).abs(), noise(448).abs() * 20])
    return torch.equal(_FUNCTIONS[name](x), torch.cat([_FUNCTIONS[name](part) for part in x.split(7)]))


def _kernel(operation: Operation) -> Activation | None:
    function, args, kwargs, _ = operation
    kind = _KERNELS.get(function.__name__)
    if kind is None or len(args) != 1 or args[0].dtype is not torch.float32 or kwargs.get("inplace") or "out" in kwargs:
        return None
    return Activation(cpu_rows.GELU_TANH if kwargs.get("approximate") == "tanh" else kind)


class _Kernels(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = _kernel(Operation(function, args, kwargs or {}, None))
        return kernel(args[0]) if kernel else function(*args, **(kwargs or {}))


class _WithKernels:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Kernels():
            return self.__wrapped__(*args, **kwargs)

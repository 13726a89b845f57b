"""Decides, from the operations that a model runs, whether a row's bits can depend on the rest of its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rayresume.model.fusion.fuser import Fuser
from rayresume.model.fusion.trace import ModuleCall, Operation


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move numbers.
MOVES = _names(
    "cat chunk clone concat contiguous detach dim dropout expand expand_as flatten float getitem narrow permute "
    "reshape size split squeeze tensor_split to transpose type type_as unbind unflatten unsqueeze view view_as"
)
# These pick or make numbers, or round each result once as IEEE 754 says.
_ROUNDED_ONCE = _names(
    "abs add amax arange clamp clip copy div embedding empty empty_like floor full full_like gather "
    "index_select masked_fill max maximum min minimum mul neg new_empty new_ones new_zeros ones ones_like pad relu "
    "repeat repeat_interleave scatter setitem sort sqrt square stack sub t tensor topk truediv where zero zeros "
    "zeros_like"
)


def make_exact(root: ModuleCall, fuser: Fuser) -> list[str]:
    """Send each inexact torch function that a module calls to a kernel. Returns those that have no kernel."""
    inexact = set()
    for call in root.calls():
        for step in call.steps:
            if not isinstance(step, Operation) or _is_invariant(step) or fuser.is_invariant(step):
                continue
            if call is root or not fuser.kernel_for(step):
                inexact.add(step.name)
            elif not isinstance(call.module.forward, _WithKernels):
                call.module.forward = _WithKernels(call.module.forward, fuser)
    return sorted(inexact)


def _is_invariant(operation: Operation) -> bool:
    """Whether an operation gives a row the same bits in any batch, on every device."""
    _, args, kwargs, result = operation
    name = operation.name
    results = result if isinstance(result, tuple | list) else [result]
    if not any(isinstance(r, torch.Tensor) and (r.is_floating_point() or r.is_complex()) for r in results):
        return True
    if name in _ROUNDED_ONCE:
        return "alpha" not in kwargs and not results[0].is_complex()
    if name == "pow" and results[0].ndim == 1 and torch.as_tensor(args[0]).ndim == 0:
        return True  # ALiBi's slopes, which are one for each head in any batch
    if name == "matmul":  # an outer product, as in rotary embeddings
        return bool(args[0].shape[-1] == 1)
    return name in MOVES or name in ("layer_norm", "rms_norm")


class _Kernels(TorchFunctionMode):
    def __init__(self, fuser: Fuser) -> None:
        super().__init__()
        self._fuser = fuser

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__.strip("_") not in self._fuser.kernel_names:  # This is the usual case, so it must be quick.
            return function(*args, **kwargs)
        kernel = self._fuser.kernel_for(Operation(function, args, kwargs, None))
        return kernel() if kernel else function(*args, **kwargs)


class _WithKernels:
    """A module's `forward`, during which torch functions go to our kernels where we have one."""

    def __init__(self, forward: Callable[..., Any], fuser: Fuser) -> None:
        self.__wrapped__ = forward
        self._fuser = fuser

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Kernels(self._fuser):
            return self.__wrapped__(*args, **kwargs)

"""Decides, from the operations that a model runs, whether a row's bits can depend on the rest of its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rayresume.model.fusion.backend import Backend
from rayresume.model.fusion.trace import ModuleCall, Operation


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move numbers.
MOVES = _names(
    "cat chunk clone concat contiguous detach dim dropout expand expand_as flatten float getitem narrow permute "
    "reshape size split squeeze to transpose type type_as unbind unflatten unsqueeze view view_as"
)
# These pick or make numbers, or round each result once as IEEE 754 says.
_ROUNDED_ONCE = _names(
    "abs add amax arange clamp clip copy div embedding empty empty_like floor full full_like gather "
    "index_select masked_fill max maximum min minimum mul neg new_empty new_ones new_zeros ones ones_like pad relu "
    "repeat repeat_interleave scatter setitem sort sqrt square stack sub t tensor topk truediv where zero zeros "
    "zeros_like"
)


def make_exact(root: ModuleCall, backend: Backend) -> list[str]:
    """Send the functions that modules call to the kernels, where needed. Names the operations that stay inexact."""
    inexact = set()
    for call in root.calls():
        for step in call.steps:
            if not isinstance(step, Operation) or _is_invariant(step) or backend.is_invariant(step):
                continue
            if call is root or not backend.kernel_for(step):
                inexact.add(step.name)
            elif not isinstance(call.module.forward, _WithKernels):
                call.module.forward = _WithKernels(call.module.forward, backend)
    return sorted(inexact)


def _is_invariant(operation: Operation) -> bool:
    """On every device."""
    _, args, kwargs, result = operation
    name, results = operation.name, result if isinstance(result, tuple | list) else [result]
    if not any(isinstance(r, torch.Tensor) and (r.is_floating_point() or r.is_complex()) for r in results):
        return True
    if name in _ROUNDED_ONCE:
        return "alpha" not in kwargs and not results[0].is_complex()
    if name == "matmul":  # an outer product, as in rotary embeddings
        return bool(args[0].shape[-1] == 1)
    return name in MOVES or name in ("layer_norm", "rms_norm")


class _Kernels(TorchFunctionMode):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = self._backend.kernel_for(Operation(function, args, kwargs or {}, None))
        return kernel() if kernel else function(*args, **(kwargs or {}))


class _WithKernels:
    def __init__(self, forward: Callable[..., Any], backend: Backend) -> None:
        self.__wrapped__, self._backend = forward, backend

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Kernels(self._backend):
            return self.__wrapped__(*args, **kwargs)

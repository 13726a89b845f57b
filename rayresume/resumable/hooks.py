"""Whether a forward hook matters to a call's result, judged from its bytecode. A skipped call fires no hooks."""

import dis
from collections.abc import Collection
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from rayresume.resumable.code import closure

# These only write to the module or to a context variable, and snapshots cover both.
_UNDERSTOOD = ("torch.nn.utils.", "transformers.utils.output_capturing")
_SHAPE_ATTRIBUTES = ("shape", "size", "ndim", "dtype", "device")
_NAMING_ATTRIBUTES = ("__class__", "_get_name", "layer_idx", "name", "training")
_VALUES = ("LOAD_", "STORE_FAST_LOAD", "BINARY_", "UNARY_", "BUILD_")


def sees_data(hook: Any) -> bool:
    """Whether it could keep or alter activations. Counters, timers and progress reports can't."""
    bound: list[Any] = []
    keywords: list[Any] = []
    while isinstance(hook, partial):
        hook, bound, keywords = hook.func, [*hook.args, *bound], [*hook.keywords.values(), *keywords]
    if isinstance(hook, MethodType):
        hook, bound = hook.__func__, [hook.__self__, *bound]
    elif not isinstance(hook, FunctionType):
        hook, bound = type(hook).__call__, [hook, *bound]
    if not isinstance(hook, FunctionType):
        return True
    if str(hook.__globals__.get("__name__")).startswith(_UNDERSTOOD):
        return False
    code, defaults = hook.__code__, hook.__defaults__ or ()
    # With a tensor from elsewhere, it could replace the output without looking at it.
    outside = [*bound, *keywords, *defaults, *closure(hook), *map(hook.__globals__.get, code.co_names)]
    if any(value is torch or _holds_tensor(value) for value in outside):
        return True
    return _touches_data(code, len(bound), code.co_argcount - len(defaults))


def _holds_tensor(value: Any, depth: int = 2) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if not depth or isinstance(value, type | ModuleType | torch.nn.Module):
        return False
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    items = parts.values() if isinstance(parts, dict) else parts
    return any(_holds_tensor(item, depth - 1) for item in islice(items, 16))


@lru_cache(maxsize=1024)
def _touches_data(code: CodeType, first: int, last: int) -> bool:
    """torch passes the module and then the data, as these parameters or as `*args`."""
    module, data = code.co_varnames[first:last][:1], set(code.co_varnames[first + 1 : last])
    if code.co_flags & 0x04:
        data.add(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    in_place = any(name.endswith("_") and not name.endswith("__") for name in code.co_names)
    steps = list(dis.get_instructions(code))
    return in_place or _returns_a_value(steps) or _reaches_into(steps, module) or _reads(steps, data)


def _returns_a_value(steps: list[dis.Instruction]) -> bool:
    """Returning another call's result doesn't count, because a lambda can't avoid it."""
    return any(
        then.opname == "RETURN_VALUE" and step.opname.startswith(_VALUES) and step.argrepr != "None"
        for step, then in pairwise(steps)
    )


def _reaches_into(steps: list[dis.Instruction], module: Collection[str]) -> bool:
    """Whether it uses the module's attributes other than those that name it."""
    for step, then in pairwise(steps):
        if module and step.argval in ("getattr", "setattr", "delattr", "vars"):
            return True
        if any(name in module for name in _variables(step)[-1:]):
            reads = then.opname in ("LOAD_ATTR", "LOAD_METHOD") and then.argval not in _NAMING_ATTRIBUTES
            if reads or then.opname in ("STORE_ATTR", "DELETE_ATTR", "COPY"):  # The last starts `module.x += 1`.
                return True
    return False


def _reads(steps: list[dis.Instruction], names: set[str]) -> bool:
    """Whether it uses these variables for more than a tensor's shape."""
    holding = False
    for step in steps:
        if holding:
            if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "BINARY_SUBSCR") or step.argrepr == "[]":
                continue
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in _SHAPE_ATTRIBUTES:
                return True
            holding = False
        elif variables := _variables(step):
            if names.intersection(variables[:-1]):
                return True
            holding = variables[-1] in names
    return False


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    if step.opcode not in dis.haslocal and step.opcode not in dis.hasfree:
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)

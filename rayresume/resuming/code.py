"""What can be told about code: which class or function it is, whether it was edited, whether a hook sees any data."""

import dis
import sys
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from rayresume.resuming.tensors import digest_json

_LIBRARIES = ("torch", "transformers", "accelerate")
# These only write to the module or to a context variable, and snapshots cover both.
_UNDERSTOOD_HOOKS = ("torch.nn.utils.", "transformers.utils.output_capturing")
_SHAPE_ATTRIBUTES = ("shape", "size", "ndim", "dtype", "device")


def name_of(definition: Any) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"


def find(name: str) -> Any:
    """A class or function that this process has defined already. A record never causes an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if hasattr(found, "__qualname__") and name_of(found) == name:
        return found
    classes: set[type] = set()  # Perhaps it was defined inside a function.
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: set[type] = set(type.__subclasses__(unvisited.pop())) - classes
        classes |= subclasses
        unvisited += subclasses
    matches = [cls for cls in classes if cls.__qualname__ == path and cls.__module__ == module]
    if len(matches) != 1:
        raise LookupError(f"{name} is defined {len(matches)} times")
    return matches[0]


def in_library(definition: Any) -> bool:
    # A function's own `__module__` may be copied from one that it wraps.
    module = definition.__globals__.get("__name__") if isinstance(definition, FunctionType) else definition.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def class_digest(cls: type) -> str:
    """Changes when a method is edited. Library classes go by name, and transformers' by its version too."""
    parts: list[Any] = [name_of(cls)]
    for base in cls.__mro__[:-1]:
        if base.__module__.startswith("transformers."):
            parts.append(sys.modules["transformers"].__version__)
        elif not in_library(base):
            for member in vars(base).values():
                member = member.fget if isinstance(member, property) else member
                while isinstance(member, FunctionType | staticmethod | classmethod):
                    if isinstance(member, FunctionType):
                        defaults = [*(member.__defaults__ or ()), *(member.__kwdefaults__ or {}).values()]
                        parts += [code_digest(member.__code__), _constant(tuple(defaults))]
                    member = getattr(member, "__wrapped__", None)
    return digest_json(parts)


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Comments, line numbers and the file's path don't count."""
    return digest_json([code.co_code.hex(), code.co_names, code.co_freevars, _constant(code.co_consts)])


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return [_constant(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return repr(value) if isinstance(value, int | float | complex | str | bytes | None) else type(value).__name__


def hook_sees_data(hook: Any) -> bool:
    """Whether a forward hook could keep or alter activations. Counters, timers and progress reports can't."""
    given = 1  # Leading parameters that are not data: the module, and whatever is bound.
    while isinstance(hook, partial):
        hook, given = hook.func, given + len(hook.args)
    if not isinstance(hook, FunctionType):
        hook, given = hook.__func__ if isinstance(hook, MethodType) else type(hook).__call__, given + 1
    if not isinstance(hook, FunctionType):
        return True
    if str(hook.__globals__.get("__name__")).startswith(_UNDERSTOOD_HOOKS):
        return False
    code = hook.__code__
    if any(name.endswith("_") and not name.endswith("__") for name in code.co_names):  # It works in place.
        return True
    # It could also return a tensor from elsewhere in place of the output.
    outside = [*(hook.__defaults__ or ()), *closure(hook), *(hook.__globals__.get(name) for name in code.co_names)]
    if any(value is torch or _holds_tensor(value) for value in outside):
        return True
    return _reads_parameters(code, given, code.co_argcount - len(hook.__defaults__ or ()))


def closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def _holds_tensor(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, torch.Tensor) for item in islice(items, 16))


@lru_cache(maxsize=1024)
def _reads_parameters(code: CodeType, first: int, last: int) -> bool:
    """Whether it uses these parameters, or its `*args`, for more than a tensor's shape."""
    names = set(code.co_varnames[first:last])
    if code.co_flags & 0x04:
        names.add(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    holding = False
    for step in dis.get_instructions(code):
        if holding:
            if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "BINARY_SUBSCR") or step.argrepr == "[]":
                continue
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in _SHAPE_ATTRIBUTES:
                return True
            holding = False
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            *earlier, last_name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            if names.intersection(earlier):
                return True
            holding = last_name in names
    return False

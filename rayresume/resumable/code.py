"""Names and digests of classes and functions, to find them again and to notice edits."""

import inspect
import sys
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from rayresume.resumable.tensors import digest_json

_LIBRARIES = ("torch", "transformers", "accelerate")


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
    return is_library(str(module))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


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


def in_stable_order(cls: type, keywords: dict[str, Any]) -> list[tuple[str, Any]]:
    """Sort the named arguments, whose order may differ between processes. `**kwargs` can see its order."""
    if len(keywords) < 2:
        return list(keywords.items())
    named = _parameters_of(getattr(cls, "forward", None))  # A scripted class has none.
    return sorted(keywords.items(), key=lambda item: item[0] if item[0] in named else "")


@lru_cache(maxsize=1024)
def _parameters_of(function: Any) -> frozenset[str]:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return frozenset()
    code = function.__code__
    return frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values

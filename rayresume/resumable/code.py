"""Names and digests of classes and functions, to find them again and to notice edits."""

import inspect
import sys
from collections.abc import Iterator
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
    definition: Any = sys.modules.get(module)
    for part in path.split("."):
        definition = getattr(definition, "__dict__", {}).get(part)
    if hasattr(definition, "__qualname__") and name_of(definition) == name:
        return definition
    # It may be a class that was defined inside a function.
    matches = [cls for cls in _all_classes() if cls.__qualname__ == path and cls.__module__ == module]
    if len(matches) != 1:
        raise LookupError(f"{name} is defined {len(matches)} times")
    return matches[0]


def _all_classes() -> set[type]:
    classes: set[type] = set()
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: set[type] = set(type.__subclasses__(unvisited.pop())) - classes
        classes |= subclasses
        unvisited += subclasses
    return classes


def module_of(definition: Any) -> str:
    """The name of the module that defines a class or a function."""
    if isinstance(definition, FunctionType):  # Its own `__module__` may be copied from a function that it wraps.
        return str(definition.__globals__.get("__name__"))
    return str(definition.__module__)


def in_library(definition: Any) -> bool:
    """Whether a class or a function belongs to torch, transformers or accelerate."""
    return is_library(module_of(definition))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def class_digest(cls: type) -> str:
    """A digest that changes when a method is edited. Library classes count by name, transformers' also by version."""
    parts: list[Any] = [name_of(cls)]
    for base in cls.__mro__[:-1]:
        if base.__module__.startswith("transformers."):
            parts.append(sys.modules["transformers"].__version__)
        elif not in_library(base):
            for member in vars(base).values():
                for function in _functions_of(member):
                    keyword_defaults = function.__kwdefaults__ or {}
                    defaults = (*(function.__defaults__ or ()), *keyword_defaults.values())
                    parts += [code_digest(function.__code__), _constant(defaults)]
    return digest_json(parts)


def _functions_of(member: Any) -> Iterator[FunctionType]:
    """The function behind a class's member, and each function that it wraps."""
    if isinstance(member, property):
        member = member.fget
    while isinstance(member, FunctionType | staticmethod | classmethod):
        if isinstance(member, FunctionType):
            yield member
        member = getattr(member, "__wrapped__", None)


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """A digest of bytecode. Comments, line numbers and the file's path don't count."""
    return digest_json([code.co_code.hex(), code.co_names, code.co_freevars, _constant(code.co_consts)])


def _constant(value: Any) -> Any:
    """A constant or a default value as JSON data. Of a value that is not a literal, only the type counts."""
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return [_constant(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return repr(value) if isinstance(value, int | float | complex | str | bytes | None) else type(value).__name__


def in_stable_order(cls: type, keywords: dict[str, Any]) -> list[tuple[str, Any]]:
    """A call's keyword arguments, in an order that is the same in every process.

    Those that `forward` names are sorted. The others come first and keep their order, because `**kwargs` can see it.
    """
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
    """The values that a function has captured. A variable that is not set yet gives None."""
    values = []
    cells = function.__closure__ or ()
    for cell in cells:
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values

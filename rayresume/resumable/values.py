"""Python values as JSON data and back, without pickle and without running any class's own code.

A value is null, a bool, an int, a string, or a list that starts with a tag. Things that can change or be shared are
nodes of a snapshot, and a value refers to one as ["@", index].
"""

import logging
import re
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path, PurePath
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from rayresume.resumable.code import find, name_of

PLAIN = frozenset({type(None), bool, int, str})
TORCH_VALUES = frozenset({torch.dtype, torch.layout, torch.memory_format, torch.device})

_CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, object)
_STATELESS = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

Encoder = Callable[[Any], Any]


def encode_immutable(value: Any, encode: Encoder) -> tuple[Any, ...] | None:
    """None for what is not immutable. It is not for `PLAIN` or `TORCH_VALUES`. `encode` is for the parts."""
    cls = type(value)
    if cls is tuple:
        return ("tuple", *map(encode, value))
    if cls in (float, complex):
        return cls.__name__, repr(value)
    if isinstance(value, Enum):
        return "enum", name_of(cls), encode(value.value)
    if isinstance(value, tuple) and not getattr(value, "__dict__", None):
        return ("named", name_of(cls), *map(encode, value))
    if cls in (slice, range):
        return cls.__name__, encode(value.start), encode(value.stop), encode(value.step)
    if cls is frozenset:
        return ("frozenset", *sorted(map(encode, value), key=repr))
    if cls is bytes:
        return "bytes", value.hex()
    if isinstance(value, np.number | np.bool_):
        return "numpy", value.dtype.str, value.tobytes().hex()
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, type):
        return "class", name_of(value)
    if value is Ellipsis:
        return ("ellipsis",)
    # The rest can be recognized but not rebuilt.
    if isinstance(value, BuiltinFunctionType):
        return "name", f"{value.__module__}:{value.__qualname__}", encode(value.__self__)
    if isinstance(value, ModuleType):
        return "name", value.__name__
    if isinstance(value, re.Pattern | np.dtype):
        return "name", str(getattr(value, "pattern", value)), getattr(value, "flags", 0)
    return ("name", cls.__name__) if isinstance(value, _STATELESS) else None


@cache
def encode_torch(value: Any) -> tuple[str, str]:
    return "device" if type(value) is torch.device else "torch", torch_name(value)


@cache
def torch_name(value: Any) -> str:
    """Of a dtype, a device or the like."""
    return str(value).removeprefix("torch.")


def can_decode(value: Any) -> bool:
    return not isinstance(value, tuple) or (value[:1] != ("name",) and all(map(can_decode, value)))


def decode(value: Any, nodes: Sequence[Any]) -> Any:
    match value:
        case ["@", index]:
            return nodes[index]
        case ["tuple" | "frozenset" as tag, *items]:
            return (tuple if tag == "tuple" else frozenset)(decode(item, nodes) for item in items)
        case ["float" | "complex" as tag, text]:
            return float(text) if tag == "float" else complex(text)
        case ["torch", name]:
            return vars(torch)[name]
        case ["device", name]:
            return torch.device(name)
        case ["enum", name, member]:
            return _class(name, Enum)(decode(member, nodes))
        case ["named", name, *items]:
            cls, parts = _class(name, tuple), [decode(item, nodes) for item in items]
            return tuple.__new__(cls, parts) if _written_in_python(cls) else cls(parts)
        case ["slice" | "range" as tag, *items]:
            return (slice if tag == "slice" else range)(*(decode(item, nodes) for item in items))
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["numpy", dtype, text]:
            return np.frombuffer(bytes.fromhex(text), dtype)[0]
        case ["path", text]:
            return Path(text)
        case ["class", name]:
            return _class(name, object)
        case ["ellipsis"]:
            return Ellipsis
        case None | int() | str():
            return value
    raise ValueError(f"unknown value {value!r}")


@lru_cache(maxsize=1024)
def container_and_slots(cls: type) -> tuple[Any, dict[str, Any]] | None:
    """The built-in container that a class extends, and its slots. None if it keeps state where Python can't see it."""
    if not all(base in _CONTAINERS or _written_in_python(base) for base in cls.__mro__):
        return None
    members = [item for base in cls.__mro__ if base not in _CONTAINERS for item in vars(base).items()]
    slots = {name: member for name, member in members if isinstance(member, MemberDescriptorType)}
    return next(base for base in _CONTAINERS if issubclass(cls, base)), slots


def contents(value: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """A mutable object's items (a dict's are keys and values in turn), attributes, and what it was built with."""
    base, slots = container_and_slots(type(value))  # type: ignore[arg-type, misc]
    attributes = getattr(value, "__dict__", {})
    if slots:
        attributes = attributes | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    if issubclass(base, dict):
        items = [part for pair in base.items(value) for part in pair]
        return items, attributes, value.default_factory if base is defaultdict else None
    items = list(base.__iter__(value)) if base in (list, set, deque) else []
    return items, attributes, value.maxlen if base is deque else None


def blank(name: str, built_with: Any) -> Any:
    cls = _class(name, object)
    base, _ = container_and_slots(cls)  # type: ignore[misc]
    value = base.__new__(cls)
    if base is deque:
        deque.__init__(value, (), built_with)
    elif base is defaultdict:
        value.default_factory = built_with
    return value


def fill(value: Any, items: list[Any], attributes: dict[str, Any]) -> None:
    """Replace an object's items and attributes: the reverse of `contents`."""
    base, slots = container_and_slots(type(value))  # type: ignore[arg-type, misc]
    if issubclass(base, dict):
        base.clear(value)
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif base in (list, set, deque):
        base.clear(value)
        (set.update if base is set else base.extend)(value, items)
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(value, attributes[name])
        elif hasattr(value, name):
            slot.__delete__(value)
    if hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update({name: item for name, item in attributes.items() if name not in slots})


def _class(name: str, base: type) -> Any:
    if not isinstance(cls := find(name), type) or not issubclass(cls, base):
        raise TypeError(f"{name} is not a kind of {base.__name__}")
    return cls


def _written_in_python(cls: type) -> bool:
    made_in_c = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not made_in_c

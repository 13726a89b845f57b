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
# Two of CPython's flags for a type.
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8

Encoder = Callable[[Any], Any]


def encode_immutable(value: Any, encode: Encoder) -> tuple[Any, ...] | None:
    """Encode an immutable value, with `encode` for its parts. Returns None for a value that is not immutable.

    The caller deals with the types in `PLAIN` and `TORCH_VALUES` itself.
    """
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
    """Encode a value whose type is in `TORCH_VALUES`."""
    tag = "device" if type(value) is torch.device else "torch"
    return tag, torch_name(value)


@cache
def torch_name(value: Any) -> str:
    """The name of a dtype, a device or the like."""
    return str(value).removeprefix("torch.")


def can_decode(value: Any) -> bool:
    """Whether an encoded value can be rebuilt. It can't if it, or any part of it, has the tag "name"."""
    if not isinstance(value, tuple):
        return True
    return value[:1] != ("name",) and all(map(can_decode, value))


def decode(value: Any, nodes: Sequence[Any]) -> Any:
    """Rebuild an encoded value. `nodes` has the object for each index that it may refer to."""
    match value:
        case ["@", index]:
            return nodes[index]
        case ["tuple", *items]:
            return tuple(decode(item, nodes) for item in items)
        case ["frozenset", *items]:
            return frozenset(decode(item, nodes) for item in items)
        case ["float", text]:
            return float(text)
        case ["complex", text]:
            return complex(text)
        case ["torch", name]:
            return vars(torch)[name]
        case ["device", name]:
            return torch.device(name)
        case ["enum", name, member]:
            return _class(name, Enum)(decode(member, nodes))
        case ["named", name, *items]:
            cls = _class(name, tuple)
            parts = [decode(item, nodes) for item in items]
            return tuple.__new__(cls, parts) if _written_in_python(cls) else cls(parts)
        case ["slice", *items]:
            return slice(*(decode(item, nodes) for item in items))
        case ["range", *items]:
            return range(*(decode(item, nodes) for item in items))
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
    slots: dict[str, Any] = {}
    for base in cls.__mro__:
        if base not in _CONTAINERS:
            slots |= {name: member for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)}
    container = next(base for base in _CONTAINERS if issubclass(cls, base))
    return container, slots


def contents(value: Any) -> tuple[list[Any], dict[str, Any], Any]:
    """A mutable object's items, its attributes, and what it was built with.

    A dict's items are its keys and values in turn. A defaultdict is built with its factory, and a deque with its bound.
    """
    base, slots = container_and_slots(type(value))  # type: ignore[arg-type, misc]
    attributes = getattr(value, "__dict__", {})
    if slots:
        attributes = attributes | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    if issubclass(base, dict):
        items = [part for pair in base.items(value) for part in pair]
        factory = value.default_factory if base is defaultdict else None
        return items, attributes, factory
    items = list(base.__iter__(value)) if base in (list, set, deque) else []
    bound = value.maxlen if base is deque else None
    return items, attributes, bound


def blank(name: str, built_with: Any) -> Any:
    """An empty instance of the class with this name, for `fill` to complete."""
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
    elif base is set:
        set.clear(value)
        set.update(value, items)
    elif base in (list, deque):
        base.clear(value)
        base.extend(value, items)
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(value, attributes[name])
        elif hasattr(value, name):
            slot.__delete__(value)
    if hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update({name: item for name, item in attributes.items() if name not in slots})


def _class(name: str, base: type) -> Any:
    """The class with this name, which must be a subclass of `base`."""
    cls = find(name)
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise TypeError(f"{name} is not a kind of {base.__name__}")
    return cls


def _written_in_python(cls: type) -> bool:
    made_in_c = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return bool(cls.__flags__ & _HEAP_TYPE) and not cls.__flags__ & _IMMUTABLE_TYPE and not made_in_c

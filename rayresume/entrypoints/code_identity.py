"""What a run remembers of a user's processors and criteria, so that it never gives one's answers for another's."""

from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
import xxhash

from rayresume.resumable.reach import WRAPPERS, CodeWalk

OWN_IDENTITY = "run_identity"  # an attribute with which a callable says for itself what it stands for


def code_identity(code: Callable[..., Any]) -> str:
    """A digest of its code and its data, and of all that they refer to. It is the same in any process."""
    own = getattr(code, OWN_IDENTITY, None)
    return _CodeAndDataWalk(code).digest() if own is None else xxhash.xxh3_128_hexdigest(str(own).encode())


class _CodeAndDataWalk(CodeWalk):
    """Data is whatever pickling would send to a stage."""

    def refer(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # their order differs between processes
            return [self.refer(item) for item in sorted(value, key=repr)]
        if isinstance(value, list | dict):
            return self.place_of(value)
        return super().refer(value)

    def members(self, items: Any) -> list[Any]:
        """All of them, but for the caches that `copyreg` and `abc` leave on a class."""
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        return [(self.refer(key), self.refer(item)) for key, item in pairs if not _is_cache(key)]

    def describe(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return self.members(value)
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), list(value.shape), xxhash.xxh3_128_hexdigest(raw.data)
        if type(value) in WRAPPERS or isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
            return super().describe(value)
        return self.refer(type(value)), self.refer(_pickled_parts(value))


def _is_cache(key: object) -> bool:
    return isinstance(key, str) and key in ("__slotnames__", "_abc_impl", "__firstlineno__")


def _pickled_parts(value: Any) -> Any:
    try:
        parts = value.__reduce_ex__(2)
    except Exception:  # such as a lock among a module's globals, which a stage imports for itself
        return None
    if isinstance(parts, str):  # the name of a global
        return parts, getattr(value, "__wrapped__", None)
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)

"""What a run remembers of a user's processors and criteria, so that it never gives one's answers for another's."""

import copyreg
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodWrapperType, ModuleType
from typing import Any

import torch
import xxhash

from rayresume.resumable.reach import WRAPPERS, CodeWalk

OWN_IDENTITY = "run_identity"  # an attribute with which a callable says for itself what it stands for
CLASS_CACHES = ("__slotnames__", "_abc_impl", "__firstlineno__", "__pydantic_", "__signature__")


def code_identity(code: Callable[..., Any]) -> str:
    """A digest of a callable's code and data, and of all that they refer to. It is the same in any process."""
    own = getattr(code, OWN_IDENTITY, None)
    if own is not None:
        return str(own)
    return _CodeAndDataWalk(code).digest()


class _CodeAndDataWalk(CodeWalk):
    """A walk that also takes in data, which is whatever pickling would send to a stage."""

    def refer(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # A set's order differs between processes.
            return [self.refer(item) for item in sorted(value, key=repr)]
        if isinstance(value, list | dict):
            return self.place_of(value)
        return super().refer(value)

    def members(self, items: Any) -> list[Any]:
        """The keys and items of a dict or a list, without the caches that libraries leave on a class."""
        pairs = list(items.items() if isinstance(items, dict) else enumerate(items))
        if isinstance(items, dict) and all(type(key) in (str, int) for key in items):
            pairs.sort(key=lambda pair: repr(pair[0]))  # A tokenizer's vocabulary has another order in each process.
        return [(self.refer(key), self.refer(item)) for key, item in pairs if not _is_cache(key)]

    def describe(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return self.members(value)
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), list(value.shape), xxhash.xxh3_128_hexdigest(raw.data)
        if isinstance(value, BuiltinFunctionType | MethodWrapperType):  # such as a compiled pattern's `search`
            return super().describe(value), self.refer(value.__self__)
        if isinstance(value, FunctionType):
            return super().describe(value), self.members(vars(value))
        if type(value) in WRAPPERS or isinstance(value, type | ModuleType):
            return super().describe(value)
        return self.refer(type(value)), self.refer(_pickled_parts(value))


def _is_cache(key: object) -> bool:
    return isinstance(key, str) and key.startswith(CLASS_CACHES)


def _pickled_parts(value: Any) -> Any:
    """What pickle would store for a value, or None if it can't be pickled."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(2)
    except Exception:  # It may be a lock among a module's globals, which a stage imports for itself.
        return None
    if isinstance(parts, str):  # the name of a global
        return parts, getattr(value, "__wrapped__", None)
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)

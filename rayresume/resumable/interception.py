"""Routes the calls of a model's modules through one function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from rayresume.errors import UsageError

# `Module.__call__` defers to this attribute, which is where `Module.compile` puts its work. Unlike a replaced
# `forward` it is outside every hook, accelerate's included, and copies and pickles of the module don't include it.
_CALL = "_compiled_call_impl"


class _Interception(partial):
    """Marks a `_CALL` that we installed."""


class Interceptor:
    def __init__(self, modules: dict[str, nn.Module]) -> None:
        """`modules` is the model's `named_modules()`."""
        if any(isinstance(vars(each).get(_CALL), _Interception) for each in modules.values()):
            raise UsageError("This module, or a part of it, is in a resumable() block already.")
        # A compiled module is one call: the compiler must not trace the recorder.
        compiled = [each for each in modules.values() if vars(each).get(_CALL) or "_orig_mod" in each._modules]
        inside = {id(part) for each in compiled for child in each.children() for part in child.modules()}
        self._paths = [path for path, each in modules.items() if id(each) not in inside]
        self._modules = [modules[path] for path in self._paths]
        self._states = [vars(each) for each in self._modules]
        self._originals = [state.get(_CALL) for state in self._states]
        self._interceptions: list[_Interception] = []
        self._positions = {id(each): position for position, each in enumerate(self._modules)}
        self._parts: dict[int, slice] = {}

    @contextmanager
    def installed(self, call: Callable[..., Any]) -> Iterator[None]:
        """`call` gets the module, the function that runs it, and the arguments."""
        pairs = list(zip(self._modules, self._originals, strict=True))
        try:
            self._interceptions = [_Interception(call, each, original or each._call_impl) for each, original in pairs]
            _swap(self._states, self._originals, self._interceptions)
            yield
        finally:
            self._interceptions = []
            for module, original in pairs:
                if isinstance((state := vars(module)).get(_CALL), _Interception | None):
                    state.pop(_CALL, None)
                    if original:
                        state[_CALL] = original

    @contextmanager
    def suspended_inside(self, module: nn.Module) -> Iterator[None]:
        """The module's parts run as they would outside the block, and as quickly."""
        parts = self._parts_of(module)
        states, originals = self._states[parts], self._originals[parts]
        try:
            _swap(states, self._interceptions[parts], originals)
            yield
        finally:
            _swap(states, originals, self._interceptions[parts])

    def _parts_of(self, module: nn.Module) -> slice:
        if id(module) not in self._parts:
            start = stop = self._positions[id(module)] + 1  # A module's parts follow it.
            prefix = self._paths[start - 1] and self._paths[start - 1] + "."
            while stop < len(self._paths) and self._paths[stop].startswith(prefix):
                stop += 1
            self._parts[id(module)] = slice(start, stop)
        return self._parts[id(module)]


def _swap(states: list[dict[str, Any]], old: Sequence[Any], new: Sequence[Any]) -> None:
    """A module that was compiled meanwhile keeps its `_CALL`. Once the block has ended, there are no interceptions."""
    for state, expected, call in zip(states, old, new, strict=False):
        if state.get(_CALL) is expected:
            state[_CALL] = call

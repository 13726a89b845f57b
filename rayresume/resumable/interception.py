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
    """Installs and removes the interceptions. Its lists all have one item for each intercepted module, in one order."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        """`modules` is the model's `named_modules()`."""
        if any(isinstance(vars(module).get(_CALL), _Interception) for module in modules.values()):
            raise UsageError("This module, or a part of it, is in a resumable() block already.")
        # A compiled module is one call: the compiler must not trace the recorder.
        inside_compiled: set[int] = set()
        for module in modules.values():
            if vars(module).get(_CALL) or "_orig_mod" in module._modules:
                for child in module.children():
                    inside_compiled.update(map(id, child.modules()))
        self._paths = [path for path, module in modules.items() if id(module) not in inside_compiled]
        self._modules = [modules[path] for path in self._paths]
        self._states = [vars(module) for module in self._modules]
        self._originals = [state.get(_CALL) for state in self._states]
        self._interceptions: list[_Interception] = []  # It is empty outside `installed`.
        self._positions = {id(module): position for position, module in enumerate(self._modules)}
        self._parts: dict[int, slice] = {}  # the results of `_parts_of`, by the module's id

    @contextmanager
    def installed(self, call: Callable[..., Any]) -> Iterator[None]:
        """Send each module's calls to `call`, which gets the module, the function that runs it, and the arguments."""
        pairs = list(zip(self._modules, self._originals, strict=True))
        try:
            self._interceptions = [
                _Interception(call, module, original or module._call_impl) for module, original in pairs
            ]
            _swap(self._states, old=self._originals, new=self._interceptions)
            yield
        finally:
            self._interceptions = []
            for module, original in pairs:
                state = vars(module)
                if isinstance(state.get(_CALL), _Interception | None):  # Otherwise it was compiled meanwhile.
                    state.pop(_CALL, None)
                    if original:
                        state[_CALL] = original

    @contextmanager
    def suspended_inside(self, module: nn.Module) -> Iterator[None]:
        """Let the module's parts run as they would outside the block, and as quickly."""
        parts = self._parts_of(module)
        states = self._states[parts]
        originals = self._originals[parts]
        try:
            _swap(states, old=self._interceptions[parts], new=originals)
            yield
        finally:
            _swap(states, old=originals, new=self._interceptions[parts])

    def _parts_of(self, module: nn.Module) -> slice:
        """Where a module's descendants are in the lists. They come directly after it."""
        if id(module) not in self._parts:
            position = self._positions[id(module)]
            path = self._paths[position]
            prefix = f"{path}." if path else ""
            stop = position + 1
            while stop < len(self._paths) and self._paths[stop].startswith(prefix):
                stop += 1
            self._parts[id(module)] = slice(position + 1, stop)
        return self._parts[id(module)]


def _swap(states: list[dict[str, Any]], old: Sequence[Any], new: Sequence[Any]) -> None:
    """Replace each module's `_CALL` by the new one, if it is the old one. A module compiled meanwhile keeps its own.

    Once the block has ended, the list of interceptions is empty, and this does nothing.
    """
    for state, expected, call in zip(states, old, new, strict=False):
        if state.get(_CALL) is expected:
            state[_CALL] = call

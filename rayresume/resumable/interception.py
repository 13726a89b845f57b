"""Routes the calls of a model's modules through one function."""

from collections.abc import Callable, Iterator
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

    original: Callable[..., Any] | None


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
        self._originals = {id(each): vars(each)[_CALL] for each in self._modules if _CALL in vars(each)}
        self._positions = {id(each): position for position, each in enumerate(self._modules)}
        self._parts: dict[int, list[nn.Module]] = {}
        self._is_installed = False

    @contextmanager
    def installed(self, call: Callable[..., Any]) -> Iterator[None]:
        """`call` gets the module, the function that runs it, and the arguments."""
        try:
            self._is_installed = True
            for module in self._modules:
                original = self._originals.get(id(module))
                vars(module)[_CALL] = interception = _Interception(call, module, original or module._call_impl)
                interception.original = original
            yield
        finally:
            self._is_installed = False
            for module in self._modules:
                if isinstance((state := vars(module)).get(_CALL), _Interception | None):
                    state.pop(_CALL, None)
                    if id(module) in self._originals:
                        state[_CALL] = self._originals[id(module)]

    @contextmanager
    def suspended_inside(self, module: nn.Module) -> Iterator[None]:
        """The module's parts run as they would outside the block, and as quickly."""
        states = map(vars, self._parts_of(module))
        suspended = [(state, each) for state in states if isinstance(each := state.get(_CALL), _Interception)]
        try:
            for state, interception in suspended:
                state[_CALL] = interception.original
            yield
        finally:
            for state, interception in suspended if self._is_installed else ():  # Another thread may end the block.
                if state.get(_CALL) is interception.original:
                    state[_CALL] = interception

    def _parts_of(self, module: nn.Module) -> list[nn.Module]:
        if id(module) not in self._parts:
            start = stop = self._positions[id(module)] + 1  # A module's parts follow it.
            prefix = self._paths[start - 1] and self._paths[start - 1] + "."
            while stop < len(self._paths) and self._paths[stop].startswith(prefix):
                stop += 1
            self._parts[id(module)] = self._modules[start:stop]
        return self._parts[id(module)]

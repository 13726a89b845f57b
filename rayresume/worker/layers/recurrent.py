"""Recurrent state in slots, so that linear attention, Mamba and convolutions share a batch with everything else.

A mixer is a module that keeps such state in a transformers cache. Its own code still runs: spans of one length become
the rows of a batch, and their states are gathered into a cache and scattered back. So decoding takes one call.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from rayresume.core.runner import Span
from rayresume.kernels.memory import lazy_zeros, to_device
from rayresume.model.verify.support import NotPageableError

WORKING_COPIES = 8  # of one state: a few in an eager step, and as many in the graphs


class _State(NamedTuple):
    """Names `cache.layers[layer].{kind}_states[index]`."""

    layer: int
    kind: str
    number: int

    def holder(self, cache: Any) -> dict[int, Any]:
        return getattr(cache.layers[self.layer], f"{self.kind}_states")


class SpanGroup(NamedTuple):
    """Spans that a mixer takes as one batch."""

    slots: Tensor
    length: int
    fresh: bool  # they begin their sequences
    rows: Tensor | None = None  # of the micro-batch, span after span. None for all of them.


class RecurrentStates:
    """With `stepwise`, the model's code can continue a state by only one position at a time."""

    def __init__(self, config: Any, device: torch.device, stepwise: bool) -> None:
        self._config, self._device, self._stepwise = config, device, stepwise
        self._cache: Any = None
        self._mixers: list[nn.Module] = []
        self._blank: dict[int, Any] = {}  # by layer: a cache layer as it is made
        self._filled: dict[int, Any] = {}  # and as a forward leaves it
        self._pools: dict[_State, Tensor] = {}
        self.groups: Sequence[SpanGroup] = ()  # of the next forward

    @property
    def slot_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools.values())

    @property
    def working_bytes(self) -> int:
        """An estimate of what a mixer allocates for each decoding sequence."""
        return WORKING_COPIES * max((pool[0].nbytes for pool in self._pools.values()), default=0)

    def discover(self, layers: Sequence[nn.Module], forward: Callable[[Cache], object]) -> None:
        """Find the mixers by watching a forward fill a cache, and take over their state."""
        cache = DynamicCache(config=self._config)
        self._blank = {i: copy.deepcopy(x) for i, x in enumerate(cache.layers) if isinstance(x, LinearAttentionLayer)}
        owners: dict[nn.Module, tuple[set[_State], Any]] = {}
        before: dict[nn.Module, set[_State]] = {}

        def made() -> set[_State]:
            states = (_State(i, kind, n) for i in self._blank for kind in ("conv", "recurrent") for n in range(8))
            return {state for state in states if state.holder(cache).get(state.number) is not None}

        def leave(module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
            new, inner = made() - before[module], [each for each in module.modules() if each in owners]
            if new.difference(*(owners[each][0] for each in inner)):  # it keeps some itself, so it takes them all
                for each in inner:
                    del owners[each]
                owners[module] = new, next((key for key, x in _arguments(args, kwargs).items() if x is cache), None)

        with ExitStack() as hooks:
            for module in {module for layer in layers for module in layer.modules()}:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _: before.update({m: made()})))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
            forward(cache)
        if any(argument is None for _, argument in owners.values()):
            raise NotPageableError("its recurrent layers don't take the cache as an argument")
        self._cache, self._mixers = cache, list(owners)
        self._filled = {layer: cache.layers[layer] for layer in self._blank}
        self._pools = {state: state.holder(cache)[state.number] for state in sorted(made())}  # one slot, for now
        for module, (states, argument) in owners.items():
            module.forward = _Mixer(self, module.forward, sorted(states), argument)

    def undo(self) -> None:
        for module in self._mixers:
            del module.forward

    def allocate(self, slots: int) -> None:
        for state, pool in self._pools.items():
            self._pools[state] = lazy_zeros((slots, *pool.shape[1:]), pool.dtype, self._device)

    def copy(self, source: int, target: int) -> None:
        for pool in self._pools.values():
            pool[target] = pool[source]

    @contextmanager
    def preserved(self, slots: Tensor) -> Iterator[None]:
        """For a trial forward, which must not advance the states."""
        saved = {state: pool[slots] for state, pool in self._pools.items()}
        try:
            yield
        finally:
            for state, values in saved.items():
                self._pools[state][slots] = values

    def group(self, spans: Sequence[Span]) -> list[SpanGroup]:
        if not self._pools:
            return []
        alike: dict[tuple[int, bool], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        row = 0
        for span in spans:
            slots, rows = alike[span.stop - span.start, span.start == 0]
            slots.append(span.slot)
            rows += range(row, row := row + span.stop - span.start)

        def upload(numbers: list[int]) -> Tensor:
            return to_device(torch.tensor(numbers), self._device)

        return [
            SpanGroup(upload(slots), *kind, upload(rows) if len(alike) > 1 else None)
            for kind, (slots, rows) in alike.items()
        ]

    def run(self, call: Callable[[Cache, slice], Tensor], states: Sequence[_State], group: SpanGroup) -> Tensor:
        """`call` runs a mixer on some of the group's positions."""
        cache = self._cache
        for layer in {state.layer for state in states}:
            cache.layers[layer] = _copy_of((self._blank if group.fresh else self._filled)[layer])
        for state in () if group.fresh else states:
            state.holder(cache)[state.number] = self._pools[state].index_select(0, group.slots)
        if self._stepwise and not group.fresh and group.length > 1:
            output = torch.cat([call(cache, slice(at, at + 1)) for at in range(group.length)], 1)
        else:
            output = call(cache, slice(None))
        for state in states:
            self._pools[state].index_copy_(0, group.slots, state.holder(cache).pop(state.number))
        return output


class _Mixer:
    """The `forward` of a mixer, from `[1, rows, ...]` to the same."""

    def __init__(self, owner: RecurrentStates, forward: Callable[..., Any], states: list[_State], cache: Any) -> None:
        self._owner, self.__wrapped__, self._states, self._cache_argument = owner, forward, states, cache

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        given, groups = _arguments(args, kwargs), self._owner.groups
        rows = sum(len(group.slots) * group.length for group in groups)
        by_row = {key: x[0] for key, x in given.items() if isinstance(x, Tensor) and x.shape[:2] == (1, rows)}
        merged = None
        for group in groups:
            own = {key: x if group.rows is None else x.index_select(0, group.rows) for key, x in by_row.items()}
            own = {key: x.unflatten(0, (-1, group.length)) for key, x in own.items()}

            def call(cache: Cache, positions: slice, own: dict[Any, Tensor] = own) -> Tensor:
                every = given | {key: x[:, positions] for key, x in own.items()} | {self._cache_argument: cache}
                positional = [every.pop(at) for at in range(len(args))]
                return self.__wrapped__(*positional, **every)

            output = self._owner.run(call, self._states, group).flatten(0, 1)
            if group.rows is None:
                return output[None]
            merged = output.new_empty(rows, *output.shape[1:]) if merged is None else merged
            merged.index_copy_(0, group.rows, output)
        assert merged is not None
        return merged[None]


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args), **kwargs)


def _copy_of(layer: Any) -> Any:
    """With dicts of its own, and the same tensors."""
    layer = copy.copy(layer)
    vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
    return layer

"""Recurrent state in slots, so that linear attention, Mamba and convolutions share a batch with everything else.

A mixer is a module that keeps such state in a transformers cache. Most are written in operators that we have kernels
for, and `operators.py` runs those. Any other runs on a cache: spans of one length become the rows of a batch, and their
states are gathered into the cache and scattered back. That is slower, and its bits depend on where spans begin.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from rayresume.core.runner import Span
from rayresume.kernels.memory import lazy_zeros, to_device
from rayresume.kernels.recurrent import RecurrentKernels, StateSpans
from rayresume.model.fusion.fuser import UnfitError
from rayresume.model.fusion.trace import by_key
from rayresume.model.split.tracing import tensors_in
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.forward_batch import ForwardBatch, SpanGroup, current_batch
from rayresume.worker.layers.operators import Operators

WORKING_COPIES = 8  # of one state: a few in an eager step, and as many in the graphs
MOST_STATES = 8  # of one kind, in one layer of a cache


class _State(NamedTuple):
    """Names `cache.layers[layer].{kind}_states[number]`."""

    layer: int
    kind: str
    number: int

    def holder(self, cache: Any) -> dict[int, Any]:
        return getattr(cache.layers[self.layer], f"{self.kind}_states")


class _Owner(NamedTuple):
    """What a module that has turned out to be a mixer keeps, and how it is given the cache."""

    states: set[_State]
    cache_argument: int | str | None
    args: tuple[Any, ...]  # of its call
    kwargs: dict[str, Any]


class RecurrentStates:
    """With `stepwise`, the model's code can continue a state by only one position at a time."""

    def __init__(self, config: Any, device: torch.device, stepwise: bool, kernels: RecurrentKernels | None) -> None:
        self._kernels = kernels
        self._config = config
        self._device = device
        self._stepwise = stepwise
        self._cache: Any = None
        self._mixers: list[nn.Module] = []
        self._blank: dict[int, Any] = {}  # by layer: a cache layer as it is made
        self._filled: dict[int, Any] = {}  # by layer: a cache layer as a forward pass leaves it
        self._pools: dict[_State, Tensor] = {}  # of the mixers that run on the cache. Each has a row for each slot.
        self._operators: list[Operators] = []  # of the other mixers

    @property
    def exact(self) -> bool:
        """Whether every mixer runs on the kernels."""
        return not self._pools

    def _all_pools(self) -> list[Tensor]:
        return [*self._pools.values(), *(pool for operators in self._operators for pool in operators.pools)]

    @property
    def slot_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._all_pools())

    @property
    def working_bytes(self) -> int:
        """An estimate of what a mixer on the cache allocates for each decoding sequence."""
        return WORKING_COPIES * max((pool[0].nbytes for pool in self._pools.values()), default=0)

    def discover(self, layers: Sequence[nn.Module], forward: Callable[[Cache], object]) -> None:
        """Find the mixers by watching a forward fill a cache, and take over their state."""
        cache = DynamicCache(config=self._config)
        for index, layer in enumerate(cache.layers):
            if isinstance(layer, LinearAttentionLayer):
                self._blank[index] = copy.deepcopy(layer)
        possible = [
            _State(layer, kind, number)
            for layer, kind, number in product(self._blank, ("conv", "recurrent"), range(MOST_STATES))
        ]
        owners: dict[nn.Module, _Owner] = {}
        made_before: dict[nn.Module, set[_State]] = {}

        def made() -> set[_State]:
            return {state for state in possible if state.holder(cache).get(state.number) is not None}

        def enter(module: nn.Module, args: Any) -> None:
            made_before[module] = made()

        def leave(module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
            made_inside = made() - made_before[module]
            inner_owners = [inner for inner in module.modules() if inner in owners]
            if not made_inside.difference(*(owners[inner].states for inner in inner_owners)):
                return
            # The module keeps some state itself, so it also takes over the state of the modules inside it.
            for inner in inner_owners:
                del owners[inner]
            cache_argument = next((key for key, value in by_key(args, kwargs).items() if value is cache), None)
            owners[module] = _Owner(made_inside, cache_argument, args, kwargs)

        with ExitStack() as hooks:
            for module in {module for layer in layers for module in layer.modules()}:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
            forward(cache)
        if any(owner.cache_argument is None for owner in owners.values()):
            raise NotPageableError("its recurrent layers don't take the cache as an argument")
        self._cache = cache
        self._mixers = list(owners)
        self._filled = {layer: cache.layers[layer] for layer in self._blank}
        for module, owner in owners.items():
            operators = self._operators_of(module, owner)
            if operators:
                self._operators.append(operators)
                module.forward = operators
            else:
                states = sorted(owner.states)
                self._pools |= {state: state.holder(cache)[state.number] for state in states}  # one slot, for now
                module.forward = _Mixer(self, module.forward, states, owner.cache_argument)

    @torch.inference_mode()
    def _operators_of(self, mixer: nn.Module, owner: _Owner) -> Operators | None:
        """Call the mixer again on the operators. They will do if they keep as many states as the cache did."""
        if self._kernels is None or owner.cache_argument is None or "forward" in vars(mixer):
            return None
        rows = tensors_in((owner.args, owner.kwargs))[0].shape[1]
        spans = self._upload(StateSpans(row=[0], length=[rows], slot=[0], position=[0]))
        try:
            operators = Operators(mixer, owner.cache_argument, self._kernels)
            with ForwardBatch(spans=(), input_ids=spans, state_spans=spans):
                operators(*owner.args, **owner.kwargs)
        except UnfitError:
            return None
        return operators if len(operators.pools) == len(owner.states) else None

    def undo(self) -> None:
        for module in self._mixers:
            del module.forward

    def allocate(self, slots: int) -> None:
        def with_slots(pool: Tensor) -> Tensor:
            return lazy_zeros((slots, *pool.shape[1:]), pool.dtype, self._device)

        self._pools = {state: with_slots(pool) for state, pool in self._pools.items()}
        for operators in self._operators:
            operators.pools = list(map(with_slots, operators.pools))

    def copy(self, source: int, target: int) -> None:
        for pool in self._all_pools():
            pool[target] = pool[source]

    @contextmanager
    def preserved(self, slots: Tensor) -> Iterator[None]:
        """For a trial forward, which must not advance the states."""
        saved = [(pool, pool[slots]) for pool in self._all_pools()]
        try:
            yield
        finally:
            for pool, values in saved:
                pool[slots] = values

    def spans_of(self, spans: Sequence[Span]) -> Tensor | None:
        """For `ForwardBatch.state_spans`."""
        if not self._operators:
            return None
        lengths = [span.stop - span.start for span in spans]
        fields = StateSpans(
            row=list(accumulate(lengths[:-1], initial=0)),
            length=lengths,
            slot=[span.slot for span in spans],
            position=[span.start for span in spans],
        )
        return self._upload(fields)

    def _upload(self, numbers: Sequence[Any]) -> Tensor:
        return to_device(torch.tensor(numbers), self._device)

    def group(self, spans: Sequence[Span]) -> list[SpanGroup]:
        """Put together the spans that have the same length, and that all begin a sequence or all continue one."""
        if not self._pools:
            return []
        slots: dict[tuple[int, bool], list[int]] = defaultdict(list)
        rows: dict[tuple[int, bool], list[int]] = defaultdict(list)
        first_row = 0
        for span in spans:
            length = span.stop - span.start
            kind = (length, span.start == 0)
            slots[kind].append(span.slot)
            rows[kind] += range(first_row, first_row + length)
            first_row += length

        groups = []
        for length, fresh in slots:
            own_rows = self._upload(rows[length, fresh]) if len(slots) > 1 else None
            groups.append(SpanGroup(self._upload(slots[length, fresh]), length, fresh, own_rows))
        return groups

    def run(self, call: Callable[[Cache, slice], Tensor], states: Sequence[_State], group: SpanGroup) -> Tensor:
        """Gather a group's states into a cache, `call` a mixer on it, and scatter the new states back."""
        cache = self._cache
        templates = self._blank if group.fresh else self._filled
        for layer in {state.layer for state in states}:
            cache.layers[layer] = _copy_of(templates[layer])
        if not group.fresh:
            for state in states:
                state.holder(cache)[state.number] = self._pools[state].index_select(0, group.slots)
        if self._stepwise and not group.fresh and group.length > 1:
            output = torch.cat([call(cache, slice(at, at + 1)) for at in range(group.length)], 1)
        else:
            output = call(cache, slice(None))
        for state in states:
            self._pools[state].index_copy_(0, group.slots, state.holder(cache).pop(state.number))
        return output


class _Mixer:
    """The `forward` of a mixer, from `[1, rows, ...]` to the same. It calls the mixer's own once for each group."""

    def __init__(
        self, owner: RecurrentStates, forward: Callable[..., Any], states: list[_State], cache_argument: Any
    ) -> None:
        self.__wrapped__ = forward
        self._owner = owner
        self._states = states
        self._cache_argument = cache_argument

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        groups = current_batch().state_groups
        rows = sum(len(group.slots) * group.length for group in groups)
        outputs = [self._run_group(group, args, kwargs, rows) for group in groups]
        if groups[0].rows is None:
            return outputs[0][None]
        merged = outputs[0].new_empty(rows, *outputs[0].shape[1:])
        for group, output in zip(groups, outputs, strict=True):
            assert group.rows is not None
            merged.index_copy_(0, group.rows, output)
        return merged[None]

    def _run_group(self, group: SpanGroup, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int) -> Tensor:
        arguments = by_key(args, kwargs)
        batched = {}  # the arguments that have a value for each row, as `[spans, positions, ...]`
        for key, value in arguments.items():
            if isinstance(value, Tensor) and value.shape[:2] == (1, rows):
                own_rows = value[0] if group.rows is None else value[0].index_select(0, group.rows)
                batched[key] = own_rows.unflatten(0, (-1, group.length))

        def call(cache: Cache, positions: slice) -> Tensor:
            given = arguments | {key: value[:, positions] for key, value in batched.items()}
            given[self._cache_argument] = cache
            positional = [given.pop(index) for index in range(len(args))]
            return self.__wrapped__(*positional, **given)

        return self._owner.run(call, self._states, group).flatten(0, 1)


def _copy_of(layer: Any) -> Any:
    """A copy of a cache layer that has dicts of its own, and the same tensors."""
    layer = copy.copy(layer)
    vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
    return layer

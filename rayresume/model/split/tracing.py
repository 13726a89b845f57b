"""Learns how a stack of layers is wired, by running a model's forward with no weights and no layers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayresume.model.split.pruning import named_tensors

LENGTH = 7  # of the traced input: no other axis of a hidden state has this size
MOST_OUTPUTS = 4

Origins = frozenset[str | int]  # the names of the tensors, and the layers, that a value was computed from


@dataclass(frozen=True)
class LayerStack:
    path: str  # of the list of layers
    size: int
    argument: str  # a layer's name for the hidden state
    outputs: int  # the length of the tuple that a layer returns, or 0 for a bare tensor
    shape: tuple[int, ...]  # of the hidden state, with -1 for the positions
    cuts: tuple[int, ...]  # the layers, 0 among them, before which nothing but the hidden state crosses
    entry: frozenset[str]  # tensors needed to reach the first layer
    needs: tuple[frozenset[str], ...]  # for each layer: its tensors, and those that go into its arguments
    exit: frozenset[str]  # tensors needed after the last layer

    def needed(self, layers: range) -> frozenset[str]:
        if not layers:
            return frozenset()
        ends = [self.entry] * (layers.start == 0) + [self.exit] * (layers.stop == self.size)
        return frozenset().union(*ends, *self.needs[layers.start : layers.stop])

    def hidden(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
        return args[0] if args else kwargs[self.argument]


def as_output(hidden: Tensor, outputs: int) -> Any:
    return (hidden, *[None] * (outputs - 1)) if outputs else hidden


class _Flow(TorchFunctionMode):
    """Follows each value back to its origins."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Holding each tensor keeps its id from being reused.
        self._known: dict[int, tuple[Tensor, Origins]] = {}
        for name, tensor in named_tensors(model):
            self.mark(tensor, frozenset([name]))

    def mark(self, value: Any, origins: Origins) -> None:
        for tensor in _tensors(value):
            self._known[id(tensor)] = tensor, origins | self.origins(tensor)

    def origins(self, value: Any) -> Origins:
        return frozenset().union(*(self._known[id(each)][1] for each in _tensors(value) if id(each) in self._known))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:  # which would give a placeholder weight its full size
            result = args[0].new_zeros(*args[0].shape[:-1], args[1].shape[0])
        else:
            result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if not (name.endswith("_like") or name.startswith("new_")):  # these take no values from their input
            inputs = args[0] if name in ("to", "type_as") else (args, kwargs)
            self.mark(args[0] if name == "__setitem__" else result, self.origins(inputs))
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def trace(model: nn.Module, path: str, forward: Callable[[], Tensor]) -> LayerStack:
    """Trace the layers at `path` through `forward`. The model's other tensors must be placeholders; it is used up."""
    layers = list(model.get_submodule(path).children())
    argument = next(iter(inspect.signature(layers[0].forward).parameters))
    errors = []
    for outputs in range(MOST_OUTPUTS + 1):  # only the model's loop knows what it expects from a layer
        try:
            return _trace(model, path, layers, argument, outputs, forward)
        except (ValueError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            errors.append(error)
    raise ValueError("its loop over the layers can't be followed") from errors[0]


def _trace(
    model: nn.Module, path: str, layers: list[nn.Module], argument: str, outputs: int, forward: Callable[[], Tensor]
) -> LayerStack:
    flow = _Flow(model)
    calls: list[tuple[int, Origins, Origins]] = []  # a layer, the origins of its hidden state and of the rest
    shapes = set()

    def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop(argument)
        shapes.add(tuple(hidden.shape))
        calls.append((index, flow.origins(hidden), flow.origins((args[1:], kwargs))))
        result = torch.ones_like(hidden)
        flow.mark(result, frozenset([index]))
        return as_output(result, outputs)

    for index, layer in enumerate(layers):
        layer.forward = partial(stand_in, index)
    with torch.no_grad(), flow:
        final = flow.origins(forward())
    if len(shapes) != 1 or LENGTH not in (shape := shapes.pop()):
        raise ValueError("its layers do not all take one hidden state with a row for each position")

    needs: list[set[str]] = [set() for _ in layers]
    cuts = {index for index, _, _ in calls}
    previous = calls[0][0]
    for number, (index, hidden, others) in enumerate(calls):
        if number:  # a stage hands over the next layer's input, so it runs whatever lies between the two layers
            needs[previous] |= _names(hidden)
        needs[index] |= _names(others) | {name for name, _ in named_tensors(layers[index], f"{path}.{index}")}
        cuts -= _crossed(hidden, previous) | _crossed(others, index)
        cuts -= set(range(index + 1, previous + 1))  # a loop goes back
        previous = index
    cuts -= _crossed(final, previous)
    axis = shape.index(LENGTH)
    return LayerStack(
        path=path,
        size=len(layers),
        argument=argument,
        outputs=outputs,
        shape=(*shape[:axis], -1, *shape[axis + 1 :]),
        cuts=tuple(sorted(cuts - {calls[0][0]} | {0})),
        entry=_names(calls[0][1]),
        needs=tuple(map(frozenset, needs)),
        exit=_names(final),
    )


def _names(origins: Origins) -> frozenset[str]:
    return frozenset(each for each in origins if isinstance(each, str))


def _crossed(origins: Origins, layer: int) -> set[int]:
    """The cuts that would part `layer` from earlier ones whose output it uses."""
    return set(range(min((each for each in origins if isinstance(each, int)), default=layer) + 1, layer + 1))

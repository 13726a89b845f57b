"""Learns how a stack of layers is wired, by running a model's forward with no weights and no layers.

Each layer is replaced by a stand-in, and every value is followed back to the tensors and the layers that it came from.
That shows which tensors a stage needs, and where the stack can be cut.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayresume.model.split.pruning import named_tensors

LENGTH = 7  # The traced input has this many positions. No other axis of a hidden state has this size.
MOST_OUTPUTS = 4  # the longest tuple that a layer may return

Origins = frozenset[str | int]  # what a value was computed from: the names of tensors, and the indices of layers


@dataclass(frozen=True)
class LayerStack:
    """A model's list of layers, and how its forward uses them. Tensors are given by their names in the model."""

    path: str  # the module that lists the layers
    size: int  # the number of layers
    argument: str  # the name of a layer's parameter for the hidden state
    outputs: int  # the length of the tuple that a layer returns, or 0 if it returns a bare tensor
    shape: tuple[int, ...]  # the hidden state's shape, with -1 for the positions
    cuts: tuple[int, ...]  # A stage may begin at these layers, 0 among them: only the hidden state crosses there.
    entry: frozenset[str]  # the tensors that are needed to reach the first layer
    needs: tuple[frozenset[str], ...]  # for each layer, its own tensors and those that go into its arguments
    exit: frozenset[str]  # the tensors that are needed after the last layer

    def needed(self, layers: range) -> frozenset[str]:
        """The tensors that a stage with these layers must load."""
        if not layers:
            return frozenset()
        names: frozenset[str] = frozenset().union(*self.needs[layers.start : layers.stop])
        if layers.start == 0:
            names |= self.entry
        if layers.stop == self.size:
            names |= self.exit
        return names

    def hidden(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
        """The hidden state among the arguments of a call to a layer."""
        return args[0] if args else kwargs[self.argument]


def as_output(hidden: Tensor, outputs: int) -> Any:
    """`hidden` in the form that a layer returns it in. `outputs` is as in `LayerStack`."""
    if not outputs:
        return hidden
    return (hidden,) + (None,) * (outputs - 1)


class _Flow(TorchFunctionMode):
    """Follows each value back to its origins."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # The key is a tensor's id. Holding the tensor keeps that id from being reused.
        self._known: dict[int, tuple[Tensor, Origins]] = {}
        for name, tensor in named_tensors(model):
            self.mark(tensor, frozenset([name]))

    def mark(self, value: Any, origins: Origins) -> None:
        """Add `origins` to those of each tensor in `value`."""
        for tensor in tensors_in(value):
            self._known[id(tensor)] = (tensor, origins | self.origins(tensor))

    def origins(self, value: Any) -> Origins:
        """The origins of all the tensors in `value`."""
        origins: set[str | int] = set()
        for tensor in tensors_in(value):
            if id(tensor) in self._known:
                _, tensor_origins = self._known[id(tensor)]
                origins |= tensor_origins
        return frozenset(origins)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:  # The real product would expand a placeholder weight to its full size.
            x, weight = args[:2]
            result = x.new_zeros(*x.shape[:-1], weight.shape[0])
        else:
            result = func(*args, **kwargs)

        name = getattr(func, "__name__", "")
        if name.endswith("_like") or name.startswith("new_"):  # These take no values from their input.
            return result
        # A conversion takes only a dtype or a device from its other arguments.
        inputs = args[0] if name in ("to", "type_as") else (args, kwargs)
        written = args[0] if name == "__setitem__" else result
        self.mark(written, self.origins(inputs))
        return result


def tensors_in(value: Any) -> list[Tensor]:
    """All the tensors in `value`, at any depth."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


class _LayerCall(NamedTuple):
    """One call of a layer during a trace."""

    layer: int
    hidden: Origins  # those of its hidden state
    others: Origins  # those of its other arguments


def trace(model: nn.Module, path: str, forward: Callable[[], Tensor]) -> LayerStack:
    """Trace the layers at `path` while `forward` runs the model. The tensors outside them must be placeholders.

    The layers keep their stand-ins afterwards, so the model is of no use for real work.
    """
    layers = list(model.get_submodule(path).children())
    argument = next(iter(inspect.signature(layers[0].forward).parameters))
    errors = []
    # Only the model's loop knows what a layer must return, so each form is tried.
    for outputs in range(MOST_OUTPUTS + 1):
        try:
            return _trace(model, path, layers, argument, outputs, forward)
        except (ValueError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            errors.append(error)
    raise ValueError("its loop over the layers can't be followed") from errors[0]


def _trace(
    model: nn.Module, path: str, layers: list[nn.Module], argument: str, outputs: int, forward: Callable[[], Tensor]
) -> LayerStack:
    flow = _Flow(model)
    calls: list[_LayerCall] = []
    shapes: set[tuple[int, ...]] = set()

    def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop(argument)
        shapes.add(tuple(hidden.shape))
        calls.append(_LayerCall(index, hidden=flow.origins(hidden), others=flow.origins((args[1:], kwargs))))
        result = torch.ones_like(hidden)
        flow.mark(result, frozenset([index]))
        return as_output(result, outputs)

    for index, layer in enumerate(layers):
        layer.forward = partial(stand_in, index)
    with torch.no_grad(), flow:
        final = flow.origins(forward())

    shape = _hidden_shape(shapes)
    return LayerStack(
        path=path,
        size=len(layers),
        argument=argument,
        outputs=outputs,
        shape=shape,
        cuts=_cuts(calls, final),
        entry=_names(calls[0].hidden),
        needs=_needs(calls, layers, path),
        exit=_names(final),
    )


def _hidden_shape(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    """The one shape that all layers were given, with -1 for the positions."""
    shape = next(iter(shapes), ())
    if len(shapes) != 1 or LENGTH not in shape:
        raise ValueError("its layers do not all take one hidden state with a row for each position")
    axis = shape.index(LENGTH)
    return (*shape[:axis], -1, *shape[axis + 1 :])


def _needs(calls: list[_LayerCall], layers: list[nn.Module], path: str) -> tuple[frozenset[str], ...]:
    """For each layer, the tensors that its stage must load."""
    needs: list[set[str]] = [set() for _ in layers]
    for call in calls:
        needs[call.layer] |= _names(call.others)
        needs[call.layer] |= {name for name, _ in named_tensors(layers[call.layer], f"{path}.{call.layer}")}
    # A stage hands over the next layer's input, so it also runs whatever lies between the two layers.
    for call, next_call in pairwise(calls):
        needs[call.layer] |= _names(next_call.hidden)
    return tuple(map(frozenset, needs))


def _cuts(calls: list[_LayerCall], final: Origins) -> tuple[int, ...]:
    """The layers at which a stage may begin. `final` has the origins of the model's output."""
    cuts = {call.layer for call in calls}
    first = calls[0].layer
    previous = first
    for call in calls:
        cuts -= _crossed(call.hidden, previous)  # The previous layer's stage computes this hidden state.
        cuts -= _crossed(call.others, call.layer)
        cuts -= set(range(call.layer + 1, previous + 1))  # A loop that goes back must stay inside one stage.
        previous = call.layer
    cuts -= _crossed(final, previous)
    # The first stage begins at 0, even if the model never calls the layers before `first`.
    cuts.discard(first)
    cuts.add(0)
    return tuple(sorted(cuts))


def _names(origins: Origins) -> frozenset[str]:
    """The tensors among `origins`."""
    return frozenset(origin for origin in origins if isinstance(origin, str))


def _crossed(origins: Origins, layer: int) -> set[int]:
    """The cuts that would part `layer` from the earlier layers among `origins`."""
    earliest = min((origin for origin in origins if isinstance(origin, int)), default=layer)
    return set(range(earliest + 1, layer + 1))

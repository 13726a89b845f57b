"""Cuts a piece out of a traced forward, and runs it again on other inputs.

A model's own forward does a few things around its layers: it embeds tokens, adds positions, scales logits. Repeating
what the trace saw gives those steps as functions, with no code for single architectures.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rayresume.model.fusion.fuser import UnfitError
from rayresume.model.fusion.trace import ModuleCall, Operation
from rayresume.model.split.tracing import tensors_in

TracedStep = ModuleCall | Operation

# These show a tensor's values to Python, directly or through the size of their result. The model's code may then
# have taken a branch that other inputs would not.
_READS_A_VALUE = {"__bool__", "__contains__", "__float__", "__index__", "__int__", "allclose", "equal", "is_nonzero"}
_READS_A_VALUE |= {"argwhere", "item", "masked_select", "nonzero", "numpy", "tolist", "unique"}
_IN_PLACE = {"__iadd__", "__idiv__", "__imul__", "__isub__", "__itruediv__", "__setitem__"}


class _Slot(NamedTuple):
    """Stands for a tensor that is known only when the subgraph runs."""

    number: int


class _Node(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]  # with a `_Slot` for each computed tensor
    kwargs: dict[str, Any]


def steps_around(call: ModuleCall, layers: Sequence[nn.Module]) -> list[TracedStep]:
    """A traced forward as one list. A module that contains one of `layers` is opened up, and any other is one step."""
    if "forward" in vars(call.module):  # we have wrapped it, and the trace leaves out what our own code calls
        raise UnfitError
    steps: list[TracedStep] = []
    for step in call.steps:
        if isinstance(step, Operation):
            if _is_in_place(step) or _reads_a_value(step):
                raise UnfitError
            steps.append(step)
        elif not isinstance(step, ModuleCall):
            raise UnfitError  # attention outside a layer
        elif step.module not in layers and any(inner.module in layers for inner in step.calls()):
            steps += steps_around(step, layers)
        else:
            steps.append(step)
    return steps


def _is_in_place(operation: Operation) -> bool:
    name = operation.function.__name__
    return name in _IN_PLACE or (name.endswith("_") and not name.startswith("_")) or "out" in operation.kwargs


def _reads_a_value(operation: Operation) -> bool:
    name = operation.function.__name__
    if name == "where":
        return len(operation.args) == 1 and not operation.kwargs  # this form is `nonzero`
    if name == "__getitem__":
        return any(index.dtype is torch.bool for index in tensors_in(operation.args[1]))
    return name in _READS_A_VALUE


class Subgraph:
    """The steps that lead from some of a trace's tensors to others, as a function. Steps that don't are left out.

    A size that the model's code worked out in Python stays as it was traced. So check the result on another size.
    """

    def __init__(
        self, steps: Sequence[TracedStep], inputs: Sequence[Tensor], outputs: Sequence[Tensor], model: nn.Module
    ) -> None:
        """Raises UnfitError if the outputs depend on a tensor that is neither an input nor one of the model's own."""
        self._slots = {id(tensor): _Slot(number) for number, tensor in enumerate(inputs)}
        self._num_slots = len(inputs)
        self._weights = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        self._nodes: list[_Node] = []
        for step in self._needed(steps, outputs):
            self._add(step)
        self._outputs = self._with_slots(list(outputs))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = list(inputs)  # by slot
        for function, args, kwargs in self._nodes:
            result = function(*_fill(args, values), **_fill(kwargs, values))
            values += tensors_in(result)
        return _fill(self._outputs, values)

    def _needed(self, steps: Sequence[TracedStep], outputs: Sequence[Tensor]) -> list[TracedStep]:
        """Work back from the outputs, as far as the inputs."""
        wanted = set(map(id, outputs)) - self._slots.keys()
        needed = []
        for step in reversed(steps):
            made = set(map(id, tensors_in(step.result)))
            if wanted & made:
                needed.append(step)
                used = set(map(id, tensors_in((step.args, step.kwargs))))
                wanted = ((wanted - made) | used) - self._slots.keys()
        return needed[::-1]

    def _add(self, step: TracedStep) -> None:
        if isinstance(step, Operation) and _is_idle_reshape(step):
            self._slots[id(step.result)] = self._with_slots(step.args[0])
            return
        function = step.module if isinstance(step, ModuleCall) else step.function
        self._nodes.append(_Node(function, self._with_slots(step.args), self._with_slots(step.kwargs)))
        for tensor in tensors_in(step.result):
            self._slots[id(tensor)] = _Slot(self._num_slots)
            self._num_slots += 1

    def _with_slots(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._with_slots, value))
        if type(value) is dict:
            return {name: self._with_slots(item) for name, item in value.items()}
        if not isinstance(value, Tensor) or id(value) in self._weights:
            return value
        if id(value) not in self._slots:
            raise UnfitError
        return self._slots[id(value)]


def _is_idle_reshape(operation: Operation) -> bool:
    """Whether it gives a tensor the shape that it already has. Its arguments would tie it to the traced size."""
    return operation.name in ("reshape", "view") and operation.result.shape == operation.args[0].shape


def _fill(template: Any, values: list[Tensor]) -> Any:
    """The same arguments, with each slot's tensor in its place."""
    kind = type(template)
    if kind is _Slot:
        return values[template.number]
    if kind is tuple or kind is list:
        return kind([_fill(item, values) for item in template])
    if kind is dict:
        return {name: _fill(item, values) for name, item in template.items()}
    return template

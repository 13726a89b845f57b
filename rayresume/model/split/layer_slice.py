"""Runs a model's own forward through some of its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.model.split.pruning import MissingModule
from rayresume.model.split.tracing import LayerStack, as_output


class _Exit(Exception):
    """Leaves the forward with the stage's result."""


class LayerSlice:
    """Layers before it pass their input on, its first layer is given the boundary's, and the next one exits."""

    def __init__(self, model: nn.Module, stack: LayerStack, layers: range, head: nn.Module | None = None) -> None:
        self.stack, self.layers = stack, layers
        self.first, self.last = layers.start == 0, layers.stop == stack.size
        self.on_entry: Callable[[list[Any]], None] | None = None  # is shown the first layer's arguments
        self.on_head: Callable[[Tensor, Tensor | None], None] | None = None  # is shown its input, and the wanted rows
        self._axis = stack.shape.index(-1)
        self._row = tuple(size for size in stack.shape if size != -1)
        self._hidden: Tensor | None = None
        self._wanted: Tensor | None = None

        modules: Any = model.get_submodule(stack.path)
        self.modules: list[nn.Module] = list(modules)[layers.start : layers.stop]
        for index, layer in enumerate(modules):
            if index not in layers:
                original = layer.original if isinstance(layer, MissingModule) else layer
                modules[index] = MissingModule(original, self._skip if index < layers.start else self._leave)
        self.modules[0].register_forward_pre_hook(self._enter, with_kwargs=True)
        if self.last and head is not None:
            head.register_forward_pre_hook(self._narrow)

    def __call__(self, forward: Callable[[], Tensor], hidden: Tensor | None, wanted: Tensor | None = None) -> Tensor:
        """From `[positions, values]` to the same, or on the last layers to the output at the `wanted` rows."""
        hidden = None if hidden is None else hidden.view(-1, *self._row).movedim(0, self._axis)
        output = self.batched(forward, hidden, wanted)
        if not self.last:
            return output.movedim(self._axis, 0).flatten(1)
        output = output.flatten(0, -2)
        return output if self._wanted is None else output[self._wanted]

    def batched(self, forward: Callable[[], Tensor], hidden: Tensor | None, wanted: Tensor | None = None) -> Tensor:
        """The same in the model's own layout, which has an axis for the batch."""
        self._hidden, self._wanted = hidden, wanted
        try:
            return forward()
        except _Exit as stop:
            return stop.args[0]
        finally:
            self._hidden = None

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return as_output(self.stack.hidden(args, kwargs), self.stack.outputs)

    def _leave(self, *args: Any, **kwargs: Any) -> Any:
        raise _Exit(self.stack.hidden(args, kwargs))

    def _enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.on_entry:
            self.on_entry([*args, *kwargs.values()])
        hidden, self._hidden = self._hidden, None  # a looped model comes back to this layer
        if hidden is None:
            return None
        hidden = hidden.contiguous()
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {self.stack.argument: hidden})

    def _narrow(self, head: nn.Module, args: tuple[Any, ...]) -> Any:
        """The head is a large share of the work, and most positions need no logits."""
        wanted, self._wanted = self._wanted, None
        if self.on_head:
            self.on_head(args[0].flatten(0, -2), wanted)
        if wanted is None:
            return None
        if not len(wanted):
            raise _Exit(torch.empty(0, 0, device=wanted.device))
        return (args[0].index_select(-2, wanted), *args[1:])

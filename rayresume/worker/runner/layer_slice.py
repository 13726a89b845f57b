"""Runs a model's own forward through only some of its layers. It works for any model that can be split."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.model.split.pruning import MissingModule
from rayresume.model.split.tracing import LayerStack, as_output
from rayresume.worker.forward_batch import ForwardBatch, current_batch, current_batch_or_none


class _Exit(Exception):
    """Leaves the model's forward with the stage's result."""

    def __init__(self, result: Tensor) -> None:
        self.result = result


class LayerSlice:
    """A stage's layers, inside a model whose loop still goes over all layers.

    The layers before the slice hand their input on. The first layer of the slice gets the stage's input in place of
    its own. The first layer after the slice ends the forward, and its input is the stage's output.
    """

    def __init__(self, model: nn.Module, stack: LayerStack, layers: range, head: nn.Module | None = None) -> None:
        self.stack = stack
        self.first = layers.start == 0
        self.last = layers.stop == stack.size
        self._position_axis = stack.shape.index(-1)
        self._row_shape = tuple(size for size in stack.shape if size != -1)

        all_layers: Any = model.get_submodule(stack.path)
        self.modules: list[nn.Module] = list(all_layers)[layers.start : layers.stop]
        for index, layer in enumerate(all_layers):
            if index not in layers:
                original = layer.original if isinstance(layer, MissingModule) else layer
                all_layers[index] = MissingModule(original, self._skip if index < layers.start else self._leave)
        self.modules[0].register_forward_pre_hook(self._enter, with_kwargs=True)
        if self.last and head is not None:
            head.register_forward_pre_hook(_before_head)

    def run(self, batch: ForwardBatch, forward: Callable[[], Tensor]) -> Tensor:
        """`forward` calls the model. Returns `[rows, values]`, or after the last layer the output at `logit_rows`."""
        if batch.hidden is not None:
            batch.hidden = batch.hidden.view(-1, *self._row_shape).movedim(0, self._position_axis)
        output = self.run_in_model_layout(batch, forward)
        if not self.last:
            return output.movedim(self._position_axis, 0).flatten(1)
        output = output.flatten(0, -2)
        if batch.has_selected_rows or batch.logit_rows is None:
            return output
        return output[batch.logit_rows]  # this model uses its head's weights without calling the head

    def run_in_model_layout(self, batch: ForwardBatch, forward: Callable[[], Tensor]) -> Tensor:
        """The same, where `batch.hidden` and the result have the shape that the model's layers take."""
        with batch:
            try:
                return forward()
            except _Exit as leaving:
                return leaving.result

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return as_output(self.stack.hidden(args, kwargs), self.stack.outputs)

    def _leave(self, *args: Any, **kwargs: Any) -> Any:
        raise _Exit(self.stack.hidden(args, kwargs))

    def _enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = current_batch()
        if batch.hidden is None:
            return None
        hidden = batch.hidden.contiguous()
        batch.hidden = None  # a looped model comes back to this layer, and must then get its own input
        if args:
            return (hidden, *args[1:]), kwargs
        return args, kwargs | {self.stack.argument: hidden}


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> Any:
    batch = current_batch_or_none()
    if batch is None:
        return None
    hidden = batch.select_logit_rows(args[0])
    if not batch.needs_logits:
        raise _Exit(torch.empty(0, 0, device=hidden.device))
    return (hidden, *args[1:])

"""A stage as a plain list of fused layers, which runs without transformers' forward.

It is built from a trace of that forward, and is used only if it gives the same bits. Any other stage runs the model's
own forward, through a `LayerSlice`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayresume.kernels.backend import Angles, FusedLayer
from rayresume.kernels.paged import AttentionLayer, StepMetadata
from rayresume.model.fusion.fuser import UnfitError
from rayresume.model.fusion.layers import ANGLES, FusedForward, contiguous_angles
from rayresume.model.fusion.subgraph import Subgraph, TracedStep, steps_around
from rayresume.model.fusion.trace import ModuleCall
from rayresume.model.split.tracing import tensors_in
from rayresume.worker.forward_batch import ForwardBatch
from rayresume.worker.layers.attention import OPTION_NAMES, PagedAttention
from rayresume.worker.runner.loaded import LoadedStage


class _Head(NamedTuple):
    final_norm: Subgraph  # from the last layer's output to the head's input
    logits: Subgraph  # from there on, with any scale or soft cap


class ExplicitModel:
    def __init__(self, loaded: LoadedStage, attention: PagedAttention, traced: ModuleCall) -> None:
        """`traced` is one forward of the model, with its layers fused. Raises UnfitError."""
        model = loaded.model
        part = loaded.decoder
        assert part
        model_call = next(call for call in traced.calls() if call.module is model)
        steps = steps_around(model_call, part.modules)
        layer_calls = _layer_calls(steps, part.modules)
        input_ids = model_call.kwargs["input_ids"]
        positions = model_call.kwargs["position_ids"]

        self._dtype = loaded.dtype
        self._embed = Subgraph(steps, [input_ids, positions], [layer_calls[0].args[0]], model) if part.first else None
        self._rotary = _Rotary(steps, layer_calls, positions, model)
        self._layers: list[FusedLayer] = [_fused(call).kernels for call in layer_calls]
        self._attention_layers = attention.layers()
        if len(self._attention_layers) != len(self._layers):
            raise UnfitError
        self._count_progress = attention.count_progress
        self._stack = loaded.kernels.fuse_stack(self._layers, self._attention_layers) if attention.exact else None

        output = layer_calls[-1].result
        self._head = _head(steps, output, model_call) if part.last else None
        if not part.last and any(_uses(step, output) for step in steps):
            raise UnfitError  # the model changes the output on its way to the next stage

    def takes(self, batch: ForwardBatch) -> bool:
        """Whether the batch is of the kind that was traced."""
        return batch.token_type_ids is None and (batch.hidden is None or batch.hidden.dtype is self._dtype)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Returns `[rows, values]` for the next stage, or on the last stage the logits at `batch.logit_rows`."""
        assert batch.metadata
        positions = batch.metadata.full.positions[None]
        with batch:
            if self._embed:
                (hidden,) = self._embed(batch.input_ids, positions)
            else:
                assert batch.hidden is not None
                hidden = batch.hidden[None]
            angles = self._rotary(hidden, positions)
            if self._head is None:
                return self._run_layers(hidden.contiguous(), angles, batch.metadata, wanted=None)[0]

            # Only a speculator may read the rows that need no logits.
            reads_all_rows = batch.head_inputs is not None and batch.head_inputs.all_rows
            wanted = None if reads_all_rows else batch.logit_rows
            hidden = self._run_layers(hidden.contiguous(), angles, batch.metadata, wanted)
            if hidden.numel():
                (hidden,) = self._head.final_norm(hidden)
            hidden = batch.select_logit_rows(hidden, are_selected=not reads_all_rows)
            if not batch.needs_logits:
                return torch.empty(0, 0, device=hidden.device)
            (logits,) = self._head.logits(hidden)
            return logits.flatten(0, -2)

    def _run_layers(
        self, hidden: Tensor, angles: Sequence[Angles], metadata: StepMetadata, wanted: Tensor | None
    ) -> Tensor:
        """From `[1, rows, width]` to the `wanted` rows of the same. None is for all."""
        if hidden.shape[1] != metadata.full.size:  # the kernels check nothing
            raise UnfitError
        if self._stack and self._stack.takes(metadata):
            self._count_progress()
            hidden = self._stack(hidden, angles, metadata)
            return hidden if wanted is None else hidden.index_select(1, wanted)
        layers = zip(self._layers, self._attention_layers, angles, strict=True)
        for number, (layer, attention, layer_angles) in enumerate(layers, 1):
            q, k, v = layer.before_attention(hidden, layer_angles)
            mixed = _attend(attention, metadata, q, k, v)
            if wanted is not None and number == len(self._layers):  # The other rows have stored their keys and values.
                hidden = hidden.index_select(1, wanted)
                mixed = mixed.index_select(0, wanted)
            if hidden.numel():
                hidden = layer.after_attention(hidden, mixed)
            self._count_progress()
        return hidden


def _attend(attention: AttentionLayer, metadata: StepMetadata, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[1, heads, rows, size]` to `[rows, heads, size]`."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
    return attention.pool.attend(metadata.of_layer(attention.is_windowed), q, k, v, attention.options)


class _Rotary:
    """Computes each layer's rotary angles. Most layers share theirs, and some have none."""

    def __init__(
        self, steps: Sequence[TracedStep], layer_calls: Sequence[ModuleCall], positions: Tensor, model: Any
    ) -> None:
        distinct: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers: list[int | None] = []  # for each layer, which of the distinct angles it takes
        for call in layer_calls:
            if _fused(call).is_rotary:
                angles = call.kwargs[ANGLES]
                distinct.setdefault(id(angles), angles)
                self._numbers.append(list(distinct).index(id(angles)))
            else:
                self._numbers.append(None)
        outputs = tensors_in(list(distinct.values()))

        # A rotary module is given hidden states, but reads only their dtype and device. Any hidden states will do.
        hidden_shape = layer_calls[0].args[0].shape
        makers = [step for step in steps if any(_is_among(tensor, outputs) for tensor in tensors_in(step.result))]
        given = [tensor for step in makers for tensor in tensors_in((step.args, step.kwargs))]
        hidden_states = [tensor for tensor in given if tensor.shape == hidden_shape]
        self._num_hidden_states = len(hidden_states)
        self._compute = Subgraph(steps, [positions, *hidden_states], outputs, model)

    def __call__(self, hidden: Tensor, positions: Tensor) -> list[Angles]:
        tensors = self._compute(positions, *[hidden] * self._num_hidden_states)
        if any(tensor.shape[:2] != hidden.shape[:2] for tensor in tensors):  # the kernels check nothing
            raise UnfitError
        distinct = [contiguous_angles(pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]
        return [None if number is None else distinct[number] for number in self._numbers]


def _layer_calls(steps: Sequence[TracedStep], layers: Sequence[Any]) -> list[ModuleCall]:
    """Raises UnfitError unless each layer ran once, in its fused form, on the output of the layer before."""
    calls = [step for step in steps if isinstance(step, ModuleCall) and step.module in layers]
    if [call.module for call in calls] != list(layers):
        raise UnfitError
    for call in calls:
        mixture = _fused(call).mixture
        called = [step.module for step in call.steps if isinstance(step, ModuleCall)]
        ran_its_own_code = called != ([mixture.module] if mixture else [])
        if ran_its_own_code or call.module._forward_hooks or not OPTION_NAMES.isdisjoint(_fused(call).passed_on):
            raise UnfitError
    if any(later.args[0] is not earlier.result for earlier, later in pairwise(calls)):
        raise UnfitError
    return calls


def _fused(call: ModuleCall) -> FusedForward:
    if not isinstance(call.module.forward, FusedForward):
        raise UnfitError
    return call.module.forward


def _head(steps: Sequence[TracedStep], last_output: Tensor, model_call: ModuleCall) -> _Head:
    model: Any = model_call.module
    calls = [step for step in steps if isinstance(step, ModuleCall) and step.module is model.get_output_embeddings()]
    if len(calls) != 1:
        raise UnfitError
    head_input = calls[0].args[0]
    return _Head(
        final_norm=Subgraph(steps, [last_output], [head_input], model),
        logits=Subgraph(steps, [head_input], [model_call.result.logits], model),
    )


def _uses(step: TracedStep, tensor: Tensor) -> bool:
    return _is_among(tensor, tensors_in((step.args, step.kwargs)))


def _is_among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in tensors)

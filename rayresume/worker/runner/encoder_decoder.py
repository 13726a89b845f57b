"""The paged runner for a model with an encoder: one pass for a batch's new sources, and one for its decoder's rows.

Every stage hands on a row for each position: the encoder's output so far, and then the decoder's.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from rayresume.core.runner import CacheKind, Copies, Pool, Span
from rayresume.kernels.memory import to_device
from rayresume.model.split.pruning import MissingModule
from rayresume.model.verify.support import PAGING_FAILURES, NotPageableError, Support
from rayresume.worker.forward_batch import HeadInputs
from rayresume.worker.layers.cross_attention import EncoderDecoderAttention, PositionBias
from rayresume.worker.runner.base import PROBE_TOKEN, BaseRunner, checked_source_length, probe_span
from rayresume.worker.runner.budget import cache_budget, max_idle_blocks
from rayresume.worker.runner.invariance import same_bits
from rayresume.worker.runner.layer_slice import LayerSlice
from rayresume.worker.runner.loaded import LoadedStage

POSITIONS = "embed_positions"  # transformers' name for a stack's table of absolute positions
PROBE_SOURCE = 3
PROBE_TARGET = 2


class Divided(NamedTuple):
    """A batch's spans, each cut where its source ends. The rows are those of the whole batch."""

    sources: list[Span]
    source_rows: list[int]
    targets: list[Span]
    target_rows: list[int]


def divide(spans: Sequence[Span]) -> Divided:
    divided = Divided([], [], [], [])
    row = 0
    for span in spans:
        source_length = checked_source_length(span)
        target = span
        if span.start == 0:
            divided.sources.append(replace(span, stop=source_length, samples=0, scored=0))
            divided.source_rows.extend(range(row, row + source_length))
            row += source_length
            target = replace(span, start=source_length)
        if target.stop > target.start:
            divided.targets.append(target)
            divided.target_rows.extend(range(row, row + target.stop - target.start))
            row += target.stop - target.start
    return divided


class EncoderDecoderRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, support: Support) -> None:
        """If it raises NotPageableError, the model is left in a state that the cache runner can use."""
        super().__init__(loaded)
        config = loaded.worker_config
        if config.adapters or config.world_size > 1:
            raise NotPageableError("it has an encoder, and adapters or several ranks")
        self._attention = EncoderDecoderAttention(
            self.model, loaded.kernels, loaded.dtype, (), self._count_progress, loaded.cache_dtype
        )
        self._positions = torch.empty(0)  # of this pass's rows, counted from the start of their own stack
        self._no_source = torch.zeros(1, 1, self.width, dtype=loaded.dtype, device=self.device)
        self._discover()

        if self.device.type == "cuda":  # The peak of the largest batch decides the budget.
            long_source = probe_span(0, self.probe_size + 1, scored=1, encoder_length=self.probe_size)
            long_target = probe_span(0, self.probe_size + 1, scored=self.probe_size, encoder_length=1)
            for span in (long_source, long_target):
                self.probe([span] * self.probe_count, drafts=True)
        block_bytes = self._attention.block_bytes(Pool.FULL)
        num_blocks, _ = cache_budget(config, block_bytes, stacks=2, others=loaded.others_bytes)
        self._attention.allocate(num_blocks, 0)
        self.info = self.describe(
            num_blocks=num_blocks,
            block_bytes=block_bytes,
            max_idle_blocks=max_idle_blocks(config, block_bytes),
            cache_kind=CacheKind.POSITIONS if loaded.decoder else CacheKind.NOTHING,
            exact=support.exact and loaded.optimizer.exact and self._attention.exact,
            notes=self._attention.notes,
        )

    def step(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None = None) -> Tensor:
        self._attention.finish_copies()
        sources, source_rows, targets, target_rows = divide(spans)
        encoded = self._encode(sources, self._select(hidden, source_rows)) if sources else None
        decoded = None
        if self.loaded.decoder:
            decoded = self._decode(sources, encoded, targets, self._select(hidden, target_rows), head_inputs)
        if decoded is not None and (self.last or not sources):
            return decoded

        # Where a stage has no layer of the decoder, the decoder's rows don't exist yet.
        output = self._no_source.new_zeros(len(source_rows) + len(target_rows), self.width)
        if encoded is not None:
            output[self._upload(source_rows)] = encoded
        if decoded is not None and targets:
            output[self._upload(target_rows)] = decoded
        return output

    def _encode(self, sources: Sequence[Span], hidden: Tensor | None) -> Tensor:
        """Run this stage's layers of the encoder, if it has any."""
        if self.loaded.encoder:
            batch = self.new_batch(sources, hidden, None)
            batch.logit_rows = None
            batch.kv_cache = self._attention
            self._attention.begin_encoding(sources)
            self._positions = self._upload([position for span in sources for position in range(span.stop)])
            encoder = self.model.get_encoder()
            hidden = self.loaded.encoder.run(batch, lambda: encoder(input_ids=batch.input_ids).last_hidden_state)
        assert hidden is not None
        return hidden.to(self.loaded.dtype)

    def _decode(
        self,
        sources: Sequence[Span],
        encoded: Tensor | None,
        targets: Sequence[Span],
        hidden: Tensor | None,
        head_inputs: HeadInputs | None,
    ) -> Tensor:
        decoder = self.loaded.decoder
        assert decoder
        self._attention.begin_decoding(sources, targets)
        if not targets:  # The layers must still store the sources' keys, so one made-up row goes through them.
            targets = [probe_span(1, 2, scored=0, encoder_length=1)]
            hidden = self._no_source[0].clone()
        batch = self.new_batch(targets, None if decoder.first else hidden, head_inputs)
        batch.kv_cache = self._attention
        positions: list[int] = []
        for span in targets:
            source_length = span.context.prompt.encoder_length
            positions += range(span.start - source_length, span.stop - source_length)
        self._positions = self._upload(positions)
        memory = self._no_source if encoded is None else encoded[None]
        output = decoder.run(batch, lambda: self._run_decoder(batch.input_ids, memory).logits)
        return output if self.last else output.to(self.loaded.dtype)

    def _run_decoder(self, input_ids: Tensor, memory: Tensor) -> Any:
        return self.model(decoder_input_ids=input_ids, encoder_outputs=BaseModelOutput(memory), use_cache=False)

    def _select(self, hidden: Tensor | None, rows: list[int]) -> Tensor | None:
        if hidden is None or len(rows) == len(hidden):
            return hidden
        return hidden.index_select(0, self._upload(rows))

    def _upload(self, numbers: list[int]) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.int64), self.device)

    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None:
        self._attention.copy(copies)

    def free(self, key: int) -> None: ...

    # Starting up

    def _discover(self) -> None:
        """Take over all that depends on a row's position, find the attention calls, and fuse what can be fused."""
        failures: list[Exception] = []
        spans = [probe_span(0, PROBE_SOURCE + PROBE_TARGET, PROBE_TARGET, PROBE_SOURCE)]

        def probe() -> None:
            try:
                self.probe(spans)
            except PAGING_FAILURES as error:
                failures.append(error)  # It is raised later, as the fusion must not stop halfway.

        self.loaded.optimizer.attach_kernels()
        with ExitStack() as undo, torch.inference_mode():
            undo.callback(self._attention.undo)
            for part in self.parts:
                self._replace_positions(part, undo)
                _replace_position_biases(part, undo)
            self.loaded.optimizer.fuse(probe)
            probe()
            if self.loaded.decoder and not (failures or self._attention.sites):
                failures.append(NotPageableError("its attention is its own"))
            if failures:
                raise NotPageableError(str(failures[0])) from failures[0]
            undo.pop_all()
        self._skip_absent_sources(probe)

    def _replace_positions(self, part: LayerSlice, undo: ExitStack) -> None:
        """A stack numbers its rows from 0. So its table is read out once, and each row then takes its own entry."""
        stack = self.model.get_submodule(part.stack.path.rpartition(".")[0])
        module = getattr(stack, POSITIONS, None)
        if module is None:
            return
        if isinstance(module, MissingModule):  # This stage's layers get their input from the stage before.
            _replace(module, "call", lambda *_, **__: self._no_source, undo)
            return
        length = getattr(stack.config, "max_position_embeddings", self.loaded.worker_config.max_model_len)
        length = min(length, self.loaded.worker_config.max_model_len)

        def table_for(token: int) -> Tensor:
            input_ids = torch.full((1, length), token, device=self.device)
            with self.new_batch([probe_span(0, 1, scored=0)], None, None):
                return _output_of(module, lambda: stack(input_ids=input_ids)).reshape(length, -1)

        table = table_for(PROBE_TOKEN)
        if not same_bits(table, table_for(stack.config.pad_token_id or 0)):
            raise NotPageableError("its positions skip padding tokens")
        _replace(module, "forward", lambda *_, **__: table[self._positions], undo)

    def _skip_absent_sources(self, probe: Callable[[], None]) -> None:
        """Most steps have no new source. Then cross-attention's keys and values are not used, so they aren't made."""
        if not self.loaded.decoder:
            return
        readers: list[Any] = []

        def note(module: nn.Module, args: tuple[Tensor]) -> None:
            if args[0].shape[1] == PROBE_SOURCE:
                readers.append(module)

        with ExitStack() as hooks:
            for layer in self.loaded.decoder.modules:
                for module in layer.modules():
                    if isinstance(module, nn.Linear):
                        hooks.enter_context(module.register_forward_pre_hook(note))
            probe()
        for linear in readers:
            linear.forward = _UnlessGiven(self._no_source, linear)


class _UnlessGiven:
    """A linear layer's `forward`, which answers one particular input with zeros."""

    def __init__(self, placeholder: Tensor, linear: nn.Linear) -> None:
        self.__wrapped__ = linear.forward
        self._placeholder = placeholder
        self._zeros = placeholder.new_zeros(1, 1, linear.out_features)

    def __call__(self, x: Tensor) -> Tensor:
        return self._zeros if x is self._placeholder else self.__wrapped__(x)


def _replace_position_biases(part: LayerSlice, undo: ExitStack) -> None:
    for layer in part.modules:
        for module in layer.modules():
            if hasattr(module, "compute_bias"):
                _replace(module, "compute_bias", PositionBias.of(module), undo)
                _replace(module, "has_relative_attention_bias", True, undo)  # Otherwise it would make a bias of zeros.


def _replace(module: nn.Module, name: str, value: object, undo: ExitStack) -> None:
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.update, {name: attributes[name]})
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


class _Stop(Exception):
    pass


def _output_of(module: nn.Module, forward: Callable[[], object]) -> Tensor:
    """Run a forward only until this module has given its output."""
    outputs = []

    def stop(_: nn.Module, args: Any, output: Tensor) -> None:
        outputs.append(output)
        raise _Stop

    with module.register_forward_hook(stop), suppress(_Stop):
        forward()
    return outputs[0]

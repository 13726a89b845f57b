"""The cache runner: one sequence at a time, each with the transformers cache that its model makes for it.

It counts its memory in blocks and slots like any runner, but keeps nothing in them.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.options import NO_WINDOW
from rayresume.core.planning.sizing import NO_FP8_CACHE
from rayresume.core.runner import CacheKind, Copies, Span
from rayresume.errors import ModelError, UsageError
from rayresume.model.verify.support import Method
from rayresume.worker.forward_batch import ForwardBatch, HeadInputs, current_batch
from rayresume.worker.runner import hf_cache
from rayresume.worker.runner.base import PROBE, BaseRunner, checked_source_length, probe_span
from rayresume.worker.runner.budget import cache_budget
from rayresume.worker.runner.loaded import LoadedStage

NOTES = {
    Method.STEPWISE: "This architecture continues a prompt one token at a time, so prompts beyond one chunk are slow.",
    Method.RECOMPUTE: "This architecture has no cache that a stage can keep, so each token runs the whole sequence.",
}


@dataclass
class _Cached:
    """What this stage keeps of one sequence."""

    length: int = 0  # in positions, an encoder's input included
    cache: Any = None
    encoded: Tensor | None = None  # the encoder's output
    inputs: Tensor | None = None  # every row that has entered the stage, for a model with no cache


class _CacheSize(NamedTuple):
    position_bytes: int  # for each position of a sequence
    state_bytes: int  # once for each sequence


class CacheRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, method: Method, why_not_paged: str | None = None) -> None:
        super().__init__(loaded)
        if self.drafter and self.drafter.speculator.attention:
            raise ModelError(f"Prediction layers need paged attention, which this model can't use: {why_not_paged}.")
        if loaded.worker_config.kv_cache_dtype != "auto":
            raise UsageError(f"{NO_FP8_CACHE} The cause is that {why_not_paged}." if why_not_paged else NO_FP8_CACHE)
        self.why_not_paged = why_not_paged
        self.is_rotary = any("rope_type" in vars(module) for module in self.model.modules())
        self._method = method
        self._has_encoder = self.model.config.is_encoder_decoder
        self._cached: dict[int, _Cached] = {}
        self._is_croppable = True  # a cache can be cut back to fewer positions

        loaded.optimizer.attach_kernels()
        for part in self.parts:
            for layer in part.modules:
                layer.register_forward_hook(self._count_progress)
        if loaded.decoder and method is not Method.RECOMPUTE:
            loaded.decoder.modules[0].register_forward_pre_hook(_adopt_cache, with_kwargs=True)

        size = self._measure()
        block_bytes = size.position_bytes * BLOCK_SIZE
        stacks = 2 if self._has_encoder else 1
        budget = cache_budget(loaded.worker_config, block_bytes, size.state_bytes, stacks, loaded.others_bytes)
        notes = []
        if why_not_paged:
            notes.append(f"This model runs one sequence at a time, because {why_not_paged}.")
        if method in NOTES:
            notes.append(NOTES[method])
        self.info = self.describe(
            num_blocks=budget.num_blocks,
            block_bytes=block_bytes,
            exact=False,
            cache_kind=self._cache_kind(),
            num_slots=budget.num_slots,
            slot_bytes=size.state_bytes,
            shares_blocks=False,
            notes=notes,
        )

    def step(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None = None) -> Tensor:
        if any(span.context.window for span in spans):  # admission knows only whether the architecture can be paged
            raise ModelError(NO_WINDOW)
        run_span = self._run_encoder_decoder if self._has_encoder else self._run_decoder_only
        return self.join([run_span(span, rows, head_inputs) for span, rows in _with_rows(spans, hidden)])

    def fork(self, child: int, parent: int, length: int, copies: Copies | None = None) -> None:
        if self.loaded.decoder and length:
            with torch.inference_mode():
                cached = self._cached[parent]
                self._cached[child] = replace(cached, cache=copy.deepcopy(cached.cache))
                self._cut_back(child, length)

    def free(self, key: int) -> None:
        self._cached.pop(key, None)

    def _cut_back(self, key: int, length: int) -> _Cached:
        """A sequence's cache, cut back to `length` positions."""
        if not length:
            self._cached[key] = _Cached()
        cached = self._cached[key]
        if length != cached.length:
            if length > cached.length or not self._is_croppable:
                raise ValueError(f"A cache of {cached.length} positions can't continue from {length}.")
            if cached.cache is not None:
                hf_cache.crop(cached.cache, cached.length - length)
            cached.length = length
        return cached

    def _run_decoder_only(self, span: Span, hidden: Tensor | None, head_inputs: HeadInputs | None) -> Tensor:
        cached = self._cut_back(span.key, span.start)
        if self._method is Method.RECOMPUTE:
            return self._recompute(cached, span, hidden, head_inputs)
        if self._method is not Method.STEPWISE or span.start == 0:
            return self._continue_cache(cached, self.new_batch([span], hidden, head_inputs))
        first_with_logits = span.stop - max(span.samples, span.scored)
        steps = [
            replace(
                span, start=position, stop=position + 1, samples=1 if position >= first_with_logits else 0, scored=0
            )
            for position in range(span.start, span.stop)
        ]
        results = []
        for step, row in _with_rows(steps, hidden):
            results.append(self._continue_cache(cached, self.new_batch([step], row, head_inputs)))
        return self.join(results)

    def _continue_cache(self, cached: _Cached, batch: ForwardBatch) -> Tensor:
        """One forward pass of the decoder over a batch of one span, which begins where the cache ends."""
        (span,) = batch.spans
        inputs: dict[str, Any] = {self.cache_argument: cached.cache, "use_cache": True}
        if cached.encoded is None:
            past = span.start
            inputs |= {"input_ids": batch.input_ids, **self._token_types(batch)}
            # A few rotary models don't ask the cache for their position. Other models may count from their padding id.
            if self.is_rotary:
                inputs["position_ids"] = torch.arange(span.start, span.stop, device=self.device)[None]
        else:
            past = span.start - len(cached.encoded)
            inputs |= {"decoder_input_ids": batch.input_ids, "encoder_outputs": BaseModelOutput(cached.encoded[None])}

        if cached.cache is not None:
            hf_cache.report_length(cached.cache, past)
        batch.cache = cached.cache
        result = self.parts[-1].run(batch, lambda: self.model(**inputs).logits)
        if cached.cache is None:
            cached.cache = batch.cache
            hf_cache.mark_unfilled(cached.cache)
        cached.length = span.stop
        return result

    def _recompute(self, cached: _Cached, span: Span, hidden: Tensor | None, head_inputs: HeadInputs | None) -> Tensor:
        """Run the whole sequence again, for a model with no cache."""
        if hidden is not None:
            cached.inputs = hidden if cached.inputs is None else torch.cat([cached.inputs[: span.start], hidden])
            hidden = cached.inputs.clone()  # a layer may write to its input
        batch = self.new_batch([replace(span, start=0)], hidden, head_inputs)
        inputs = {"input_ids": batch.input_ids, "use_cache": False, **self._token_types(batch)}
        result = self.parts[0].run(batch, lambda: self.model(**inputs).logits)
        cached.length = span.stop
        return result if self.last else result[span.start :]

    def _token_types(self, batch: ForwardBatch) -> dict[str, Tensor]:
        """The model's argument `token_type_ids`, if it needs one. A prefix-LM makes its mask from it."""
        (span,) = batch.spans
        count = span.context.prompt.bidirectional_length
        prefix_type = self.loaded.prefix_type
        if prefix_type is None or span.start >= count:
            return {} if batch.token_type_ids is None else {"token_type_ids": batch.token_type_ids}
        if span.start or span.stop < count:
            raise ValueError(f"Positions {span.start}..{span.stop} cut through a prefix of {count}.")
        other_type = 1 - prefix_type
        types = [prefix_type] * count + [other_type] * (span.stop - count)
        return {"token_type_ids": torch.tensor([types], device=self.device)}

    def _run_encoder_decoder(self, span: Span, hidden: Tensor | None, head_inputs: HeadInputs | None) -> Tensor:
        """A sequence's first positions are the encoder's input, and the rest are the decoder's.

        Every stage hands on a row for each position: the encoder's output so far, and then the decoder's.
        """
        decoder = self.loaded.decoder
        source_length = checked_source_length(span)
        results = []
        if span.start == 0:
            encoded = self._encode(
                replace(span, stop=source_length), None if hidden is None else hidden[:source_length]
            )
            hidden = None if hidden is None else hidden[source_length:]
            if decoder:
                self._cached[span.key] = _Cached(source_length, encoded=encoded.clone())
            if not self.last:
                results.append(encoded)

        target = replace(span, start=max(span.start, source_length))
        if not decoder:  # the decoder's rows don't exist yet
            results.append(
                torch.zeros(target.stop - target.start, self.width, dtype=self.loaded.dtype, device=self.device)
            )
        elif target.stop > target.start:
            batch = self.new_batch([target], None if decoder.first else hidden, head_inputs)
            result = self._continue_cache(self._cut_back(span.key, target.start), batch)
            results.append(result if self.last else result.to(self.loaded.dtype))
        return self.join(results)

    def _encode(self, source: Span, hidden: Tensor | None) -> Tensor:
        """Run this stage's layers of the encoder, if it has any."""
        if self.loaded.encoder:
            batch = self.new_batch([source], hidden, None)
            batch.logit_rows = None
            encoder = self.model.get_encoder()
            hidden = self.loaded.encoder.run(batch, lambda: encoder(input_ids=batch.input_ids).last_hidden_state)
        assert hidden is not None
        return hidden.to(self.loaded.dtype)

    def _cache_kind(self) -> CacheKind:
        if not self.loaded.decoder:
            return CacheKind.NOTHING
        return CacheKind.POSITIONS if self._is_croppable else CacheKind.STATE

    def _measure(self) -> _CacheSize:
        """Run two positions of the decoder and then a third, and see how the cache grows."""
        source_length = 2 if self._has_encoder else 0
        sizes = []
        for start, stop in ((0, source_length + 2), (source_length + 2, source_length + 3)):
            self.probe([probe_span(start, stop, scored=1, encoder_length=source_length)], drafts=True)
            cached = self._cached.get(PROBE, _Cached())
            sizes.append(hf_cache.size_of(cached))
        self._is_croppable = cached.cache is None or hf_cache.is_croppable(cached.cache)
        if self.device.type == "cuda":  # the peak of the largest batch decides the budget
            self.probe(
                [probe_span(0, source_length + self.probe_size, scored=self.probe_size, encoder_length=source_length)]
            )
        self.free(PROBE)

        position_bytes = sizes[1] - sizes[0]
        other_bytes = sizes[0] - 2 * position_bytes
        if self._has_encoder:  # a position of the encoder's input is kept as its output, and as keys and values
            return _CacheSize(max(position_bytes, other_bytes // source_length), state_bytes=0)
        return _CacheSize(position_bytes, state_bytes=0 if self._is_croppable else other_bytes)


def _with_rows(spans: Sequence[Span], hidden: Tensor | None) -> list[tuple[Span, Tensor | None]]:
    """Each span, with its own rows of `hidden`."""
    if hidden is None:
        return [(span, None) for span in spans]
    return list(zip(spans, hidden.split([span.stop - span.start for span in spans]), strict=True))


def _adopt_cache(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Take a new sequence's cache from its first layer's arguments.

    The model knows best which cache it needs. But a stage leaves the forward before the model returns the cache.
    """
    batch = current_batch()
    if batch.cache is not None:
        return
    batch.cache = next((argument for argument in (*args, *kwargs.values()) if isinstance(argument, Cache)), None)
    if batch.cache is None:
        raise ModelError("The model gives its layers no cache. Is it an encoder, with is_decoder=False in its config?")
    hf_cache.keep_all_positions(batch.cache)

"""The cache runner: one sequence at a time, each with the transformers cache that its model makes for it.

It counts its memory in blocks and slots like any runner, but keeps nothing in them.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.options import NO_WINDOW
from rayresume.core.runner import CacheKind, Copies, Span
from rayresume.errors import ModelError
from rayresume.model.verify.support import Method
from rayresume.worker.runner import hf_cache
from rayresume.worker.runner.base import PROBE, BaseRunner, LoadedStage
from rayresume.worker.runner.budget import cache_budget

NOTES = {
    Method.STEPWISE: "This architecture continues a prompt one token at a time, so prompts beyond one chunk are slow.",
    Method.RECOMPUTE: "This architecture has no cache that a stage can keep, so each token runs the whole sequence.",
}


@dataclass
class _Cached:
    length: int = 0  # with an encoder's input
    cache: Any = None
    encoded: Tensor | None = None  # the encoder's output
    inputs: Tensor | None = None  # every row that entered, where there is no cache


class CacheRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, method: Method, why_not_paged: str | None = None) -> None:
        super().__init__(loaded)
        self._method, self.why_not_paged = method, why_not_paged
        notes = [f"This model runs one sequence at a time, because {why_not_paged}."] if why_not_paged else []
        self._cached: dict[int, _Cached] = {}
        self._seq2seq = self.model.config.is_encoder_decoder
        self.is_rotary = any("rope_type" in vars(module) for module in self.model.modules())
        self._croppable = True

        if self.drafter and self.drafter.speculator.attention:
            raise ModelError(f"Prediction layers need paged attention, which this model can't use: {why_not_paged}.")
        loaded.optimize(None)
        for layer in (layer for part in self.parts for layer in part.modules):
            layer.register_forward_hook(self._count)
        position, state = self._measure()
        block_bytes, stacks = position * BLOCK_SIZE, 1 + self._seq2seq
        num_blocks, num_slots = cache_budget(loaded.worker_config, block_bytes, state, stacks, loaded.others_bytes)
        self.info = self.describe(
            num_blocks=num_blocks,
            block_bytes=block_bytes,
            exact=False,
            cache_kind=CacheKind.NOTHING
            if not loaded.decoder
            else CacheKind.POSITIONS
            if self._croppable
            else CacheKind.STATE,
            num_slots=num_slots,
            slot_bytes=state,
            shares_blocks=False,
            notes=[*notes, *filter(None, [NOTES.get(method)])],
        )

    def step(self, spans: Sequence[Span], hidden: Tensor | None) -> Tensor:
        if any(span.context.window for span in spans):  # admission knows only whether the architecture can be paged
            raise ModelError(NO_WINDOW)
        lengths = [span.stop - span.start for span in spans]
        inputs = [None] * len(spans) if hidden is None else hidden.split(lengths)
        run = self._translate if self._seq2seq else self._continue
        return self.join([run(span, rows) for span, rows in zip(spans, inputs, strict=True)])

    def fork(self, child: int, parent: int, length: int, copies: Copies | None = None) -> None:
        if self.loaded.decoder and length:
            with torch.inference_mode():
                cached = self._cached[parent]
                self._cached[child] = replace(cached, cache=copy.deepcopy(cached.cache))
                self._cut_back(child, length)

    def free(self, key: int) -> None:
        self._cached.pop(key, None)

    def _count(self, *_: Any) -> None:
        self.progress += 1

    def _cut_back(self, key: int, length: int) -> _Cached:
        """A sequence's cache, cut back to `length`."""
        if not length:
            self._cached[key] = _Cached()
        cached = self._cached[key]
        if length != cached.length:
            if length > cached.length or not self._croppable:
                raise ValueError(f"A cache of {cached.length} positions can't continue from {length}.")
            if cached.cache is not None:
                hf_cache.crop(cached.cache, cached.length - length)
            cached.length = length
        return cached

    def _continue(self, span: Span, hidden: Tensor | None) -> Tensor:
        cached = self._cut_back(span.key, span.start)
        if self._method is Method.RECOMPUTE:
            return self._recompute(cached, span, hidden)
        if self._method is not Method.STEPWISE or span.start == 0:
            return self._decode_span(cached, span, hidden)
        first_wanted = span.stop - max(span.samples, span.scored)
        steps = [
            replace(span, start=at, stop=at + 1, samples=int(at >= first_wanted), scored=0)
            for at in range(span.start, span.stop)
        ]
        inputs = [None] * len(steps) if hidden is None else hidden.split(1)
        return self.join([self._decode_span(cached, *each) for each in zip(steps, inputs, strict=True)])

    def _decode_span(self, cached: _Cached, span: Span, hidden: Tensor | None) -> Tensor:
        part = self.parts[-1]
        ids = self.token_ids([span])
        inputs: dict[str, Any] = {self.cache_argument: cached.cache, "use_cache": True}
        if cached.encoded is None:
            past = span.start
            inputs |= {"input_ids": ids, **self._token_types(span)}
            if self.is_rotary:  # a few rotary models don't ask the cache; some others count from their padding id
                inputs["position_ids"] = torch.arange(span.start, span.stop, device=self.device)[None]
        else:
            past = span.start - len(cached.encoded)
            inputs |= {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(cached.encoded[None])}
        fresh = cached.cache is None
        if not fresh:
            hf_cache.report_length(cached.cache, past)
        part.on_entry = partial(_adopt_cache, cached) if fresh else None
        result = self.through(part, [span], hidden, **inputs)
        part.on_entry = None
        if fresh:
            hf_cache.mark_unfilled(cached.cache)
        cached.length = span.stop
        return result

    def _recompute(self, cached: _Cached, span: Span, hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            hidden = cached.inputs = (
                hidden if cached.inputs is None else torch.cat([cached.inputs[: span.start], hidden])
            )
        whole = [replace(span, start=0)]
        inputs = {"input_ids": self.token_ids(whole), "use_cache": False, **self._token_types(whole[0])}
        result = self.through(self.parts[0], whole, _copy(hidden), **inputs)
        cached.length = span.stop
        return result if self.last else result[span.start :]

    def _token_types(self, span: Span) -> dict[str, Tensor]:
        count, marked = span.context.bidirectional, self.loaded.prefix_type
        if marked is None or span.start >= count:
            return self.embedded_types([span])
        if span.start or span.stop < count:
            raise ValueError(f"Positions {span.start}..{span.stop} cut through a prefix of {count}.")
        return {
            "token_type_ids": torch.tensor([[marked] * count + [1 - marked] * (span.stop - count)], device=self.device)
        }

    def _translate(self, span: Span, hidden: Tensor | None) -> Tensor:
        """The first `prefix` rows belong to the encoder, and the rest to the decoder."""
        encoder, decoder, prefix = self.loaded.encoder, self.loaded.decoder, span.context.prefix
        if (span.start and span.start < prefix) or span.stop < prefix:
            raise ValueError(f"Positions {span.start}..{span.stop} cut through the encoder's input of {prefix}.")
        rest = replace(span, start=max(span.start, prefix))
        results = []
        if span.start == 0:
            encoded, hidden = (None, None) if hidden is None else (hidden[:prefix], hidden[prefix:])
            if encoder:
                source = [replace(span, stop=prefix)]
                encoded = self.through(encoder, source, encoded, input_ids=self.token_ids(source))
            assert encoded is not None
            results.append(encoded.to(self.loaded.dtype))
            if decoder:
                self._cached[span.key] = _Cached(prefix, encoded=results[0].clone())
        if not decoder:
            results.append(torch.zeros(rest.stop - rest.start, self.width, dtype=self.loaded.dtype, device=self.device))
        elif rest.stop > rest.start:
            result = self._decode_span(self._cut_back(span.key, rest.start), rest, None if decoder.first else hidden)
            results.append(result if self.last else result.to(self.loaded.dtype))
        return self.join(results[span.start == 0 :] if self.last else results)

    def _measure(self) -> tuple[int, int]:
        """The bytes that a sequence takes for each position, and once."""
        prefix = 2 * self._seq2seq
        sizes = []
        for start, stop in ((0, prefix + 2), (prefix + 2, prefix + 3)):
            self.probe(start, stop, prefix, drafts=True)
            cached = self._cached.get(PROBE, _Cached())
            sizes.append(hf_cache.size_of(cached))
        self._croppable = cached.cache is None or hf_cache.is_croppable(cached.cache)
        if self.device.type == "cuda":
            self.probe(0, prefix + self.probe_size, prefix, scored=self.probe_size)
        self.free(PROBE)
        position = sizes[1] - sizes[0]
        if self._seq2seq:  # a position of the encoder's input is kept as its output, and as keys and values
            return max(position, (sizes[0] - 2 * position) // prefix), 0
        return position, 0 if self._croppable else sizes[0] - 2 * position


def _adopt_cache(cached: _Cached, arguments: list[Any]) -> None:
    """A model knows best which cache it needs, but a stage leaves before the model returns it."""
    cached.cache = next((each for each in arguments if isinstance(each, Cache)), None)
    if cached.cache is None:
        raise ModelError("The model gives its layers no cache. Is it an encoder, with is_decoder=False in its config?")
    hf_cache.keep_all_positions(cached.cache)


def _copy(hidden: Tensor | None) -> Tensor | None:
    return None if hidden is None else hidden.clone()

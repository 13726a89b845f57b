"""Adds a speculator's drafts to the last stage's samples, for as long as they pay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rayresume.core.runner import Sample, Span, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.split.layer_slice import LayerSlice
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.layers.tensor_parallel import least_in_step
from rayresume.worker.spec_decode.backoff import DraftDepth
from rayresume.worker.spec_decode.speculators import Speculator

FREE_ROWS = {"cpu": 4, "cuda": 128}  # about as many as a step computes in the time that it takes to read the weights


class Drafter:
    def __init__(self, speculator: Speculator, decoder: LayerSlice, config: WorkerConfig) -> None:
        self.speculator, self._decoder, self._has_ranks = speculator, decoder, config.world_size > 1
        self.policy = DraftDepth(speculator.depth, FREE_ROWS[torch.device(config.device).type])
        self._depth = 0

    def begin(self, spans: Sequence[Span]) -> bool:
        """Call it before each step. Returns whether that step's samples must go through `add_drafts`."""
        limit = max(map(self._limit, spans))
        if not limit:
            return False
        is_decode = all(span.samples == span.stop - span.start for span in spans)
        self._depth = min(limit, self.policy.choose(len(spans), is_decode))
        if self._has_ranks:  # each has its own clock, and they must all call the model's head or none
            self._depth = least_in_step(self._depth)
        return bool(self._depth or self.speculator.attention)

    @contextmanager
    def watching(self) -> Iterator[list[Tensor]]:
        """Collects what the model's head reads: the rows with logits or, for a speculator with a cache, all."""
        found: list[Tensor] = []

        def keep(hidden: Tensor, wanted: Tensor | None) -> None:
            found.append(hidden if wanted is None or self.speculator.attention else hidden[wanted])

        self._decoder.on_head = keep
        try:
            yield found
        finally:
            self._decoder.on_head = None

    def add_drafts(self, spans: Sequence[Span], samples: list[Sample], watched: list[Tensor]) -> list[Sample]:
        rows, drafting, end = {}, [], 0
        for index, (span, sample) in enumerate(zip(spans, samples, strict=True)):
            end += span.stop - span.start if self.speculator.attention else max(span.samples, span.scored)
            if sample.tokens and self._limit(span) and not (sample.forced or sample.drafts):  # a grammar knows better
                self.policy.observe(span.samples - 1, len(sample.tokens) - 1)
                rows[end - span.samples + len(sample.tokens) - 1] = sample.tokens[-1]
                drafting.append(index)
        if self.speculator.attention or (rows and self._depth):
            hidden = torch.cat(watched)[:end]  # a graph pads its batch
            guesses = self.speculator.propose(spans, samples, hidden, rows, self._depth)
            for index, drafts in zip(drafting, guesses, strict=False):
                samples[index] = samples[index]._replace(drafts=drafts[: self._limit(spans[index])])
        return samples

    def probe(self, spans: list[Span], watched: list[Tensor]) -> None:
        """Guess after made-up spans, which also shows a speculator's attention the sizes of its cache."""
        if not watched:
            raise ModelError("This model computes its logits in a way that shows a speculator no hidden states.")
        try:
            self.speculator.propose(spans, [Sample()] * len(spans), torch.cat(watched), {0: 0}, self.speculator.depth)
        except NotPageableError as error:
            raise ModelError(f"A prediction layer can't use paged attention, because {error}.") from error

    def _limit(self, span: Span) -> int:
        options = span.context.options
        if span.context.raw or options.num_beams > 1:
            return 0
        return self.speculator.depth if options.num_draft_tokens is None else options.num_draft_tokens

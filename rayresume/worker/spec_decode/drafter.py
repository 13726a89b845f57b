"""Adds a speculator's drafts to the last stage's samples, for as long as they make decoding faster."""

from collections.abc import Sequence

import torch

from rayresume.core.runner import OutputKind, Sample, Span, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.forward_batch import HeadInputs
from rayresume.worker.layers.tensor_parallel import least_in_step
from rayresume.worker.spec_decode.backoff import DraftDepth
from rayresume.worker.spec_decode.speculators import Speculator

FREE_ROWS = {"cpu": 4, "cuda": 128}  # about as many as a step computes in the time that it takes to read the weights


class Drafter:
    def __init__(self, speculator: Speculator, config: WorkerConfig) -> None:
        self.speculator = speculator
        self.policy = DraftDepth(speculator.depth, FREE_ROWS[torch.device(config.device).type])
        self._has_ranks = config.world_size > 1
        self._has_cache = speculator.attention is not None  # then it must see every position, even with no drafts
        self._depth = 0  # the number of drafts for each sequence in this step

    def begin(self, spans: Sequence[Span]) -> bool:
        """Call it before each step. Returns whether that step's samples must go through `add_drafts`."""
        limit = max(map(self._limit, spans))
        if not limit:
            return False
        is_decode = all(span.samples == span.stop - span.start for span in spans)
        self._depth = min(limit, self.policy.choose(len(spans), is_decode))
        if self._has_ranks:  # each rank has its own clock, and either all must call the model's head or none
            self._depth = least_in_step(self._depth)
        return self._depth > 0 or self._has_cache

    def new_head_inputs(self) -> HeadInputs:
        return HeadInputs(all_rows=self._has_cache)

    def add_drafts(self, spans: Sequence[Span], samples: list[Sample], head_inputs: HeadInputs) -> list[Sample]:
        chosen = {}  # a sequence's last accepted token, by the row of `head_inputs` that it came from
        drafting = []  # the indices of those sequences' spans
        end = 0
        for index, (span, sample) in enumerate(zip(spans, samples, strict=True)):
            end += span.stop - span.start if head_inputs.all_rows else max(span.samples, span.scored)
            grammar_knows_next = sample.forced or sample.drafts
            if sample.tokens and self._limit(span) and not grammar_knows_next:
                num_accepted = len(sample.tokens) - 1
                self.policy.observe(span.samples - 1, num_accepted)
                chosen[end - span.samples + num_accepted] = sample.tokens[-1]
                drafting.append(index)
        if self._has_cache or (chosen and self._depth):
            hidden = torch.cat(head_inputs.tensors)[:end]  # a graph pads its batch
            guesses = self.speculator.propose(spans, samples, hidden, chosen, self._depth)
            for index, drafts in zip(drafting, guesses, strict=False):
                samples[index] = samples[index]._replace(drafts=drafts[: self._limit(spans[index])])
        return samples

    def probe(self, spans: Sequence[Span], head_inputs: HeadInputs) -> None:
        """Draft after made-up spans. This also shows a speculator's attention the sizes of its cache."""
        if not head_inputs.tensors:
            raise ModelError("This model computes its logits in a way that shows a speculator no hidden states.")
        hidden = torch.cat(head_inputs.tensors)
        try:
            self.speculator.propose(spans, [Sample()] * len(spans), hidden, {0: 0}, self.speculator.depth)
        except NotPageableError as error:
            raise ModelError(f"A prediction layer can't use paged attention, because {error}.") from error

    def _limit(self, span: Span) -> int:
        """The most drafts that this span's request allows."""
        options = span.context.options
        if span.context.output_kind is not OutputKind.TOKENS:
            return 0
        return self.speculator.depth if options.num_draft_tokens is None else options.num_draft_tokens

"""A request while it runs: its sequences, and what a sample does to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayresume.core.beams import BeamSearch
from rayresume.core.messages import Open, Origin, Read
from rayresume.core.options import Options
from rayresume.core.recovery import Plan
from rayresume.core.request import FinishReason, Json, Output, Score
from rayresume.core.runner import Candidate, Sample, SequenceInfo
from rayresume.core.text import Detokenizer

_keys = count()


class Repair(NamedTuple):
    """How a sequence catches up while its stages hold different lengths of it."""

    plan: Plan
    reads: list[list[Read]]  # by stage: what is on record at its input
    recorded: list[int]  # by stage: its output is on record up to here


@dataclass(eq=False, slots=True)
class Seq:
    """One list of tokens, which only grows, and one cache on each stage."""

    job: "Job"
    index: int
    tokens: list[int]
    key: int = field(default_factory=_keys.__next__)
    scores: list[Score] = field(default_factory=list)
    finish: FinishReason | None = None
    text: Detokenizer | None = None  # followed only for stop strings and streams

    # The scheduler's
    sent: int = 0  # every stage has, or is about to have, this many positions
    reached: int = 0  # the furthest position ever seen to come out of the last stage
    busy: bool = False  # waiting for a sample
    repair: Repair | None = None
    awaiting: list[int] | None = None  # what each stage holds, while it waits for a sibling to run their prompt

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[len(self.job.prompt) :]

    def open(self) -> Open:
        job = self.job
        context = SequenceInfo(job.options, len(job.prompt), job.prefix, self.index, job.raw)
        return Open(self.key, context, list(self.tokens), job.origin)


class Turnover(NamedTuple):
    """What the stages must hear of after a sample."""

    ended: Sequence[Seq] = ()
    forked: Sequence[tuple[Seq, Seq]] = ()  # (child, parent); the same sequence if it only changed place


def _nothing(*_: object) -> None:
    return None


class Job:
    """Sequences that continue one prompt, each on its own."""

    raw = False

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        detokenizer: Detokenizer | None = None,
        *,
        prefix: int = 0,
        atomic: int = 0,
        origin: Origin | None = None,
    ) -> None:
        assert options.max_new_tokens is not None, "limits are settled at admission"
        self.prompt, self.options = prompt, options
        self.detokenizer = detokenizer or Detokenizer(lambda _: "")  # before any new token
        self.prefix, self.atomic, self.origin = prefix, atomic, origin
        self.limit = len(prompt) + options.max_new_tokens
        self.width = max(options.num_beams, options.num_return_sequences)
        self.sequences = [Seq(self, index, list(prompt)) for index in range(options.num_return_sequences)]
        self.prompt_scores: list[Score] = []
        # Prompt scores are wanted for the positions from here up to the prompt's last.
        self.unscored = prefix if options.prompt_logprobs is not None else None
        self.done = False
        self.error: str | None = None
        self._eos = frozenset(() if options.ignore_eos else options.eos_token_id)
        if options.stop:
            self.follow_text()

        # The owner's
        self.on_tokens: Callable[[Seq], None] = _nothing
        self.on_done: Callable[[Job], None] = _nothing
        self.on_record: Callable[[int, list[int]], list[Read] | None] = _nothing  # (layer, tokens)
        # The scheduler's
        self.turn = 0
        self.room = 0  # positions reserved for each sequence; 0 unless running
        self.strikes = 0  # crashes since it last got anywhere

    def follow_text(self) -> None:
        for seq in self.sequences:
            seq.text = self.detokenizer.after(seq.new_tokens)

    def live(self) -> list[Seq]:
        return [seq for seq in self.sequences if seq.finish is None]

    def restart(self) -> None:
        """Forget samples that were in flight."""
        for seq in self.sequences:
            seq.busy = False

    def take_scores(self, first: int, sample: Sample) -> None:
        """Take the scores that a span gave from position `first` on."""
        if self.unscored is not None:
            self.prompt_scores += sample.prompt_scores[self.unscored - first :]
            self.unscored = self.prefix + len(self.prompt_scores)
            if self.unscored >= len(self.prompt) - 1:
                self.unscored = None

    def advance(self, seq: Seq, sample: Sample) -> Turnover | None:
        """Take the sample at the end of a sequence's known tokens."""
        seq.busy = False
        tokens = seq.tokens
        for at, token in enumerate(sample.tokens):
            tokens.append(token)
            if sample.scores:
                seq.scores.append(sample.scores[at])
            if seq.text is not None:
                seq.text.push(token)
            if seq.finish is None and self._stops(tokens, seq.text):
                seq.finish = "stop"
                break
        else:
            seq.finish = "stop" if sample.stopped else "length" if len(tokens) >= self.limit else None
        if seq.finish is None:
            seq.sent = len(tokens) - 1  # past here, the caches hold rejected drafts
            self.on_tokens(seq)
            return None
        self.done = not self.live()
        return Turnover(ended=[seq])

    def _stops(self, tokens: list[int], text: Detokenizer | None) -> bool:
        if tokens[-1] in self._eos or (text is not None and text.stopped):
            return True
        for phrase in self.options.stop_token_sequences:
            if len(tokens) - len(phrase) >= len(self.prompt) and tuple(tokens[-len(phrase) :]) == phrase:
                return True
        return False

    def outputs(self) -> list[Output]:
        return [self._output(seq.new_tokens, seq.scores, seq.finish or "cancelled") for seq in self.sequences]

    def _output(self, tokens: list[int], scores: Sequence[Score] | None, finish: FinishReason) -> Output:
        scored = self.options.logprobs is not None or self.options.output_logits
        text = self.detokenizer.final_after(tokens)
        return Output(text, tokens, finish, list(scores or ()) if scored else None)


class BeamJob(Job):
    """Sequences that compete: when all have answered, some end and others fork."""

    def begin(self, state: Json | None = None) -> "BeamJob":
        self.search = BeamSearch(self.options, state)
        self.sequences = [Seq(self, index, self.prompt + beam) for index, beam in enumerate(self.search.beams)]
        self._candidates: dict[int, Sequence[Candidate]] = {}
        return self

    def restart(self) -> None:
        super().restart()
        self._candidates = {}

    def advance(self, seq: Seq, sample: Sample) -> Turnover | None:
        self._candidates[seq.index] = sample.candidates
        if len(self._candidates) < len(self.sequences):
            return None
        old = self.sequences
        parents = self.search.advance([self._candidates[seq.index] for seq in old], self._ends)
        self.sequences, forked = [], []
        for index, (at, beam) in enumerate(zip(parents, self.search.beams, strict=False)):
            parent = old[at]
            # A beam's first child takes over its caches.
            child = Seq(self, index, []) if parent in self.sequences else parent
            child.index, child.tokens = index, self.prompt + beam
            child.sent = child.reached = len(child.tokens) - 1
            self.sequences.append(child)
            forked.append((child, parent))
        self.restart()
        self.done = not parents
        return Turnover([seq for seq in old if seq not in self.sequences], forked)

    def _ends(self, new_tokens: list[int]) -> Literal["stop", "length"] | None:
        text = self.detokenizer.after(new_tokens) if self.options.stop else None
        if self._stops(self.prompt + new_tokens, text):
            return "stop"
        return "length" if len(self.prompt) + len(new_tokens) >= self.limit else None

    def outputs(self) -> list[Output]:
        if self.sequences:
            return [self._output([], [], "cancelled")]
        return [self._output(*hypothesis) for hypothesis in self.search.best()]


class ForwardJob(Job):
    """One pass for the logits of the last `keep` positions. Its caches stay for the next to start from."""

    raw = True

    def __init__(self, tokens: list[int], keep: int, parent: "ForwardJob | None" = None) -> None:
        super().__init__(tokens, Options(max_new_tokens=0))
        self.parent, self.unscored = parent, len(tokens) - keep
        self.logits: list[NDArray[np.float32]] = []

    def take_scores(self, first: int, sample: Sample) -> None:
        assert self.unscored is not None and sample.logits is not None
        self.logits.append(sample.logits[self.unscored - first :])
        self.unscored += len(self.logits[-1])

    def advance(self, seq: Seq, sample: Sample) -> Turnover | None:
        self.done = True
        return None

    def take_logits(self) -> NDArray[np.float32]:
        logits, self.logits = self.logits, []
        return np.concatenate(logits) if logits else np.empty((0, 0), np.float32)

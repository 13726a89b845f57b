"""A request inside the engine: its status, its sequences, and what a sample does to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayresume.core.blocks import BlockNames, root_name
from rayresume.core.detokenizer import Detokenizer, OutputParser
from rayresume.core.messages import Origin, Read
from rayresume.core.options import Options
from rayresume.core.recovery import CatchUp, common_prefix
from rayresume.core.request import FinishReason, Output, Score
from rayresume.core.rules import FIRST_RULES
from rayresume.core.runner import Sample, SequenceInfo
from rayresume.errors import ErrorCode

new_key = count().__next__

LONG_FREE_TEXT = 8  # samples


class RequestStatus(Enum):
    WAITING = "waiting"
    RUNNING = "running"  # it has blocks, and the stages know its sequences
    PREEMPTED = "preempted"  # it gave up its blocks, and waits again
    FINISHED = "finished"


class RequestListener:
    """The scheduler's callbacks to whoever added a request."""

    def on_tokens(self, seq: "SequenceState") -> None:
        """A sequence has grown, and goes on."""

    def on_finished(self, request: "RequestState") -> None:
        """Not called for an aborted request."""

    def on_set_aside(self, request: "RequestState", reason: str) -> None:
        """The request has left the engine with no answer."""

    def find_records(self, seq: "SequenceState", layer: int) -> list[Read]:
        """The positions of a sequence whose input to `layer` is on record."""
        return []


@dataclass(eq=False, slots=True)
class SequenceState:
    """One list of tokens, which only grows, and one cache on each stage."""

    request: "RequestState"
    index: int
    tokens: list[int]
    names: BlockNames
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    detokenizer: Detokenizer | None = None  # only for stop strings and streams
    drafts: Sequence[int] = ()  # the last stage's guess at what follows the tokens
    num_free_samples: int = 0  # in a row, after which its grammar fixed nothing
    fork_from: "tuple[SequenceState, int] | None" = None  # whose cache to start from, and how many positions

    # Written by the scheduler
    key: int = field(default_factory=new_key)  # names its caches, and changes when they are freed
    num_scheduled: int = 0  # positions sent to the stages. Placeholders and drafts count for the most they may take.
    num_computed: int = 0  # the furthest position ever seen to come out of the last stage
    num_marked: int = 0  # positions whose blocks are known to be held
    last_batch: int = -1  # the number of the batch that has its latest piece
    num_cached: list[int] | None = None  # by stage. Set only until its catch-up is planned.
    catch_up: CatchUp | None = None  # while its stages hold different lengths of it

    def start_over(self, num_cached: list[int]) -> None:
        self.num_cached, self.catch_up = num_cached, None
        self.num_scheduled = self.num_marked = 0

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def context(self) -> SequenceInfo:
        request = self.request
        return SequenceInfo(
            request.options,
            len(request.prompt),
            prefix=request.prefix,
            index=self.index,
            raw=request.raw,
            grammar=request.grammar,
            wanted=request.wanted(self),
            bidirectional=0 if request.is_encoded else request.atomic,
            token_types=request.token_types,
            is_encoded=request.is_encoded,
            rope_length=request.rope_length,
        )


class Changes(NamedTuple):
    """What the stages must be told after a sample."""

    ended: Sequence[SequenceState] = ()
    renumbered: Sequence[SequenceState] = ()  # or with another change to their context


class RequestState:
    """Sequences that continue one prompt, each on its own.

    The prompt's first `prefix` positions are hidden from the decoding rules, and its first `atomic` run in one piece.
    `rope_length` is the prompt's length, as far as the model's rotary frequencies depend on it.
    Once its sequences are longer than `rope_switch`, the model runs all their positions again, on other frequencies.
    `token_types` are the prompt's, if the model embeds them.
    """

    raw = False  # it wants logits, not tokens

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        detokenizer: Detokenizer | None = None,
        *,
        prefix: int = 0,
        atomic: int = 0,
        rope_length: int = 0,
        rope_switch: int | None = None,
        token_types: Sequence[int] = (),
        grammar: str | None = None,
        parser: OutputParser | None = None,
    ) -> None:
        assert options.max_new_tokens is not None, "limits are settled at admission"
        self.prompt, self.options, self.prefix, self.atomic = prompt, options, prefix, atomic
        self.token_types, self.grammar, self.parser = token_types, grammar, parser
        self._detokenizer = detokenizer or Detokenizer(lambda _: "")  # before any new token
        self.max_length = len(prompt) + options.max_new_tokens
        self._forces = bool(grammar) and options.rules > FIRST_RULES
        self.width, self.window = options.width, options.window
        self.rope_length = rope_length
        self.rope_switch = rope_switch
        self.root = self._root_name()
        self.horizon = self.max_length  # the length to which a sequence may grow on its present caches
        if rope_switch is not None and len(prompt) <= rope_switch:
            self.horizon = min(self.max_length, rope_switch + 1)
        self.sequences = [self._sequence(index) for index in range(options.num_return_sequences)]
        self.prompt_scores: list[Score] = []
        self.first_unscored = prefix if options.prompt_logprobs is not None else None  # None once all are scored
        self.streams = False  # its listener wants each token as it comes
        self.is_background = False  # it gives way to any request that isn't
        self._eos = frozenset(() if options.ignore_eos else options.eos_token_id)
        if options.stop:
            self.detokenize()

        # Written by the scheduler
        self.status = RequestStatus.WAITING
        self.error: str | None = None
        self.error_code: ErrorCode | None = None
        self.priority = 0  # lower goes first
        self.listener = RequestListener()
        self.origin: Origin | None = None
        self.has_run = False  # here or in another engine, so it may have records
        self.num_passes = 0  # by later requests, while it waited
        self.ran_out_alone = False  # of the blocks for its windows
        self.cached_tokens = 0  # of the prompt, when it first ran

    def _root_name(self) -> bytes:
        options = self.options
        determinants: list[object] = [options.adapter, options.cache_salt, self.prompt[: self.atomic], self.rope_length]
        if self.window or self.token_types:  # only then, so that stored names stay
            determinants.append({"window": self.window, "types": self.token_types})
        return root_name(*determinants)

    def is_due_to_switch(self) -> bool:
        """Whether every live sequence has grown past `rope_switch`, and so needs new caches."""
        if self.horizon == self.max_length:
            return False
        live = self.live()
        return bool(live) and all(len(seq.tokens) >= self.horizon for seq in live)

    def switch_rope(self) -> None:
        """Go on as a long prompt would. The sequences must hold no blocks, since their names change."""
        self.rope_length = self.horizon
        self.horizon = self.max_length
        self.root = self._root_name()
        for seq in self.sequences:
            seq.names = BlockNames(self.root)
            seq.num_computed = 0

    def catch_up_with_rope(self) -> None:
        """Call it once a request has been given tokens that were produced elsewhere."""
        if self.is_due_to_switch():
            self.switch_rope()

    def _sequence(self, index: int, new_tokens: Sequence[int] = ()) -> SequenceState:
        return SequenceState(self, index, [*self.prompt, *new_tokens], BlockNames(self.root))

    @property
    def is_encoded(self) -> bool:
        """Whether its `atomic` positions are an encoder's input, rather than the start of a prefix-LM's prompt."""
        return 0 < self.atomic == self.prefix

    @property
    def given_prompt(self) -> list[int]:
        """As it was admitted: with no decoder's start token, and no adapter's virtual tokens."""
        return self.prompt[: self.atomic] if self.is_encoded else self.prompt[self.prefix :]

    def detokenize(self) -> None:
        """Keep each sequence's text up to date from now on."""
        for seq in self.sequences:
            seq.detokenizer = self._detokenizer.after(seq.new_tokens)

    def restore(self, index: int, tokens: list[int], scores: list[Score], finish_reason: FinishReason | None) -> None:
        """Give a sequence the output that an earlier driver committed, or another engine produced."""
        seq = self.sequences[index]
        seq.tokens, seq.scores, seq.finish_reason = self.prompt + tokens, scores, finish_reason
        if seq.detokenizer:
            seq.detokenizer = self._detokenizer.after(tokens)

    def extend(self, index: int, tokens: list[int], scores: list[Score], finish_reason: FinishReason | None) -> None:
        """Keep up with the copy of this request that an engine in another process runs."""
        seq = self.sequences[index]
        seq.tokens += tokens
        seq.scores += scores
        seq.finish_reason = finish_reason
        if self.streams and seq.detokenizer and not finish_reason:
            seq.detokenizer = seq.detokenizer.after(tokens)
            self.listener.on_tokens(seq)

    def live(self) -> list[SequenceState]:
        return [seq for seq in self.sequences if seq.finish_reason is None]

    def runs_ahead(self, seq: SequenceState) -> bool:
        """Whether a sequence's next position may be scheduled while its token is still being sampled.

        A sample may bring a grammar's fixed tokens with it. Those are worth waiting for, but not in a long free text.
        """
        return not self._forces or seq.num_free_samples >= LONG_FREE_TEXT

    def wanted(self, seq: SequenceState) -> Sequence[int]:
        """The tokens whose scores a sequence's next step must give, in place of a sample."""
        return ()

    def scores_prompt(self, seq: SequenceState) -> bool:
        return self.first_unscored is not None and seq is self.live()[0]

    def restart(self, share_prompt: bool) -> None:
        """Forget the samples that were in flight. With `share_prompt`, only the first sequence runs the prompt."""
        first = self.live()[0]
        for seq in self.sequences:
            seq.drafts = ()
            seq.fork_from = (first, len(self.prompt) - 1) if share_prompt and seq is not first else None

    def add_prompt_scores(self, first: int, sample: Sample) -> None:
        """Take the scores that a piece gave from position `first` on."""
        if self.first_unscored is not None:
            self.prompt_scores += sample.prompt_scores[self.first_unscored - first :]
            self.first_unscored = self.prefix + len(self.prompt_scores)
            if self.first_unscored >= len(self.prompt) - 1:
                self.first_unscored = None

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        """Take the sample that follows a sequence's tokens."""
        tokens = seq.tokens
        for at, token in enumerate((*sample.tokens, *sample.forced)):
            tokens.append(token)
            if sample.scores:
                seq.scores.append(sample.scores[at])
            if seq.detokenizer is not None:
                seq.detokenizer.push(token)
            if self._stops(tokens, seq.detokenizer):
                seq.finish_reason = "stop"
                break
        else:
            seq.finish_reason = "stop" if sample.stopped else "length" if len(tokens) >= self.max_length else None
        seq.drafts = sample.drafts
        seq.num_free_samples = 0 if sample.forced else seq.num_free_samples + 1
        return Changes(ended=[seq]) if seq.finish_reason else None

    def _stops(self, tokens: list[int], detokenizer: Detokenizer | None) -> bool:
        if tokens[-1] in self._eos or (detokenizer is not None and detokenizer.stopped):
            return True
        for phrase in self.options.stop_token_sequences:
            if len(tokens) - len(phrase) >= len(self.prompt) and tuple(tokens[-len(phrase) :]) == phrase:
                return True
        return False

    def outputs(self) -> list[Output]:
        return [self._output(seq.new_tokens, seq.scores, seq.finish_reason or "cancelled") for seq in self.sequences]

    def _output(self, tokens: list[int], scores: Sequence[Score] | None, finish_reason: FinishReason) -> Output:
        scored = self.options.logprobs is not None or self.options.output_logits
        # An EOS token may have text, which is no part of what the grammar allowed.
        shown = tokens[:-1] if self.grammar and tokens and tokens[-1] in self._eos else tokens
        text = self._detokenizer.final_after(shown)
        output = Output(text, tokens, finish_reason, list(scores or ()) if scored else None)
        return self.parser.finish(output, shown) if self.parser else output


class ForwardRequest(RequestState):
    """One pass for the logits of the last `keep` positions. Its caches stay, for a later one to start from."""

    raw = True

    def __init__(self, tokens: list[int], keep: int, parent: "ForwardRequest | None", salt: str | None) -> None:
        """A child takes its parent's `salt`."""
        super().__init__(tokens, Options(max_new_tokens=0, cache_salt=parent.options.cache_salt if parent else salt))
        self.first_unscored = len(tokens) - keep
        self._logits: list[NDArray[np.float32]] = []
        if parent is not None:
            length = min(common_prefix(tokens, parent.prompt), len(tokens) - keep)
            self.sequences[0].fork_from = (parent.sequences[0], length)

    def restart(self, share_prompt: bool) -> None:
        """It has no samples, and keeps its parent."""

    def add_prompt_scores(self, first: int, sample: Sample) -> None:
        assert self.first_unscored is not None and sample.logits is not None
        self._logits.append(sample.logits[self.first_unscored - first :])
        self.first_unscored += len(self._logits[-1])

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        seq.finish_reason = "length"
        return Changes()

    def take_logits(self) -> NDArray[np.float32]:
        logits, self._logits = self._logits, []
        return np.concatenate(logits) if logits else np.empty((0, 0), np.float32)

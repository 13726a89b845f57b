"""The contract between a stage and the model runner that holds its layers.

A stage turns the engine's messages into spans, and gives those to its runner. On the last stage, the runner answers
with a sample for each span. On any other stage, it answers with the rows that the next stage takes as its input.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rayresume.core.options import Options, Window
from rayresume.core.prompt import PromptLayout
from rayresume.core.request import Score
from rayresume.core.weights import Checksums
from rayresume.errors import ErrorCode

# What crosses a boundary, with the shape `[positions, bytes]`. A row holds one position's tensors side by side.
# The layout depends only on the model, the dtype and the layer that the rows enter. So a record can still be read
# after the model has been split in another way.
Rows = NDArray[np.uint8]


# The options that a plain sequence may set: they neither edit the logits nor ask for the scores of new tokens.
_PLAIN_OPTIONS = {
    # When to stop
    "max_new_tokens",
    "max_length",
    "eos_token_id",
    "ignore_eos",
    "stop",
    "stop_token_sequences",
    # How to draw a token
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    # What the model is given
    "decoder_start_token_id",
    "decoder_input_ids",
    "adapter",
    "token_type_ids",
    "max_attention_window_size",
    "sink_token_length",
    # Drafts
    "num_draft_tokens",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    # Chat
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "parse_response",
    # Others
    "prompt_logprobs",
    "cache_salt",
    "rules",
    "renormalize_logits",  # only beam search is affected by it
}
_get_other_options = attrgetter(*Options.model_fields.keys() - _PLAIN_OPTIONS)
_DEFAULTS_OF_OTHER_OPTIONS = _get_other_options(Options())


class Pool(IntEnum):
    """A stage's pools of KV blocks, named after the layers that they serve."""

    FULL = 0  # layers that attend to the whole sequence
    WINDOWED = 1  # layers that attend to a sliding window


class CacheKind(Enum):
    """What a stage keeps of a sequence. This decides from which positions the sequence can continue there."""

    POSITIONS = "positions"  # A KV cache. It can continue from any length up to the one that it holds.
    STATE = "state"  # Recurrent state. It can continue from the length that it holds, or start again from 0.
    NOTHING = "nothing"  # Only encoder layers. They can start from 0, or anywhere after the encoder's input.


class OutputKind(Enum):
    """What the last stage makes of a sequence's logits."""

    TOKENS = "tokens"  # It chooses the next token, and checks any drafts.
    CANDIDATES = "candidates"  # It scores some tokens, and a search in the engine chooses among them.
    LOGITS = "logits"  # It returns the logits of each span's `scored` positions as they are.


@dataclass(frozen=True, slots=True)
class SequenceInfo:
    """All that a stage must know about a sequence, apart from its tokens and its blocks."""

    options: Options  # `seed` is always set, and `max_new_tokens` is the request's true limit
    prompt: PromptLayout
    index: int = 0  # the sequence's number within its request
    output_kind: OutputKind = OutputKind.TOKENS
    wanted: Sequence[int] = ()  # the candidates to score. With none, they are the best that a beam can go on with.
    grammar: str | None = None  # the grammar that the new tokens must follow

    # These are derived from the fields above, once, because every step reads them.
    plain: bool = field(init=False)  # the next token is drawn from unedited logits, and nothing else is asked for
    window: Window | None = field(init=False)  # the same as `options.window`

    def __post_init__(self) -> None:
        is_free = self.output_kind is OutputKind.TOKENS and not self.grammar
        is_plain = is_free and _get_other_options(self.options) == _DEFAULTS_OF_OTHER_OPTIONS
        object.__setattr__(self, "plain", is_plain)
        object.__setattr__(self, "window", self.options.window)


@dataclass(slots=True)
class Span:
    """Positions `start..stop` of one sequence, to be run. They replace whatever its cache holds at those positions."""

    key: int  # identifies the sequence's cache
    context: SequenceInfo
    tokens: list[int]  # the sequence's tokens from position 0 to at least `stop`. The runner must not change them.
    start: int
    stop: int

    # At how many of its last positions the runner chooses a next token. All but the first of these hold drafts.
    samples: int = 0
    # How many of its last positions score the token that follows them, if that token is part of the prompt.
    scored: int = 0

    # The sequence's block table, up to at least `stop`. Under a window, only the entries inside the window are valid.
    blocks: Sequence[int] = ()
    slot: int = 0  # where the sequence's recurrent state is kept
    window_blocks: Sequence[int] = ()  # like `blocks`, for the windowed layers
    matcher: Any = None  # what `ModelRunner.matcher` returned for the sequence


class Copies(NamedTuple):
    """What a runner must copy for a fork. Each copy is a pair of (source, target)."""

    blocks: Sequence[list[tuple[int, int]]]  # for each pool, the blocks that parent and child don't share
    slots: tuple[int, int] = (0, 0)


class Candidate(NamedTuple):
    """A token with which a beam or a label may continue."""

    token: int
    logprob: float  # after penalties and constraints
    noise: float  # it is added to the beam's total for ranking, and is 0 unless the request samples
    score: Score | None
    stopped: bool = False  # a custom criterion or the grammar would end the beam at this token


class Sample(NamedTuple):
    """The last stage's answer to one span."""

    tokens: Sequence[int] = ()  # the drafts that were right, and then one more token. A beam gets none.
    scores: Sequence[Score] = ()  # one for each token, if scores were asked for
    prompt_scores: Sequence[Score] = ()  # from the span's `scored` positions
    candidates: Sequence[Candidate] = ()  # a beam or a label gets these in place of tokens
    stopped: bool = False  # a custom criterion or the grammar ended the sequence at its last token
    error: str | None = None  # it fails this request, and no other
    logits: NDArray[np.float32] | None = None  # only for `OutputKind.LOGITS`
    drafts: Sequence[int] = ()  # a guess at the tokens that follow
    forced: Sequence[int] = ()  # the tokens that the grammar fixes after `tokens`. No position had to sample them.
    is_set_aside: bool = False  # the deployment caused the error (say, it lacks memory), so the request stays open
    error_code: ErrorCode | None = None  # the kind of `error`, from which the server chooses its HTTP status


@dataclass(frozen=True)
class WorkerConfig:
    """Which part of a model a worker loads, and with which settings."""

    layers: range  # an encoder's layers are numbered before its decoder's
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str | None = None  # None leaves the weights as they are in the checkpoint
    kv_cache_dtype: str = "auto"  # which is `dtype`, or "fp8"
    exact: bool = True  # False allows kernels whose bits depend on the batch
    max_model_len: int = 2048
    max_sequences: int = 256
    max_batch_tokens: int = 512
    kv_cache_bytes: int | None = None  # None works it out from the device's free memory
    device_share: float = 1.0  # this worker's share of the device's memory, where several workers use one device
    adapters: Mapping[str, Any] = field(default_factory=dict)  # by name, as `describe_adapter` returned them
    speculator: Any = None  # as `open_speculator` returned it
    rank: int = 0
    world_size: int = 1
    rendezvous: str | None = None  # the "host:port" at which rank 0 listens


@dataclass(frozen=True)
class RunnerInfo:
    """What a worker knows once it has loaded its layers."""

    weight_bytes: int
    num_blocks: int  # the size of its KV cache
    block_bytes: int
    dtype: str  # the type that it computes in
    exact: bool  # logits are bit-identical whatever the batch, chunking, threads and split
    is_mixed: bool = False  # only its products are in `dtype`, and what lies between them is float32
    cache_kind: CacheKind = CacheKind.POSITIONS
    num_slots: int | None = None  # each sequence takes one slot of recurrent state. None if there is no such state.
    slot_bytes: int = 0
    num_kept_states: int = 0  # copies of recurrent state that it has room for, beside the slots
    window: int = 0  # the longest window of its windowed layers, whose blocks are in a pool of their own
    num_window_blocks: int | None = None
    window_block_bytes: int = 0

    # The most idle blocks that a pool keeps for the prefix cache. It is set if they take memory that would be free.
    max_idle_blocks: int | None = None
    shares_blocks: bool = True  # its cache is stored in the blocks, so sequences can share them
    device: str = "CPU"  # or the name of the kind of GPU. Bits are exact only within one kind.
    is_async: bool = False  # `ModelRunner.start` may return while the device is still at work
    notes: tuple[str, ...] = ()  # warnings for the user
    checksums: Checksums = field(default_factory=dict, repr=False)  # they cover the weights that it has read

    @property
    def reruns_in_place(self) -> bool:
        """Whether running some positions again leaves the cache of the later positions intact."""
        return self.shares_blocks and self.cache_kind is CacheKind.POSITIONS


class DeviceError(Exception):
    """The device is in an unknown state, so the worker must be replaced."""


class ModelRunner(Protocol):
    """Some layers of a model, and their caches. The stage checks all positions before they get here."""

    info: RunnerInfo
    progress: int  # it grows with every layer that runs, which shows that a slow step is not stuck

    def start(
        self, spans: Sequence[Span], rows: Rows | None, finish_previous: Callable[[], None]
    ) -> Callable[[], Rows | list[Sample]]:
        """Start to run one batch, which has no padding. Returns a function that waits for the output, on any thread.

        The first stage starts from the spans' tokens. Other stages start from `rows`, which may be read-only. The last
        stage's output is one sample for each span.

        A span may begin with -1, in place of a token that the previous step is still choosing. `finish_previous` waits
        for that step and fills them in. A runner that has those tokens on its device can put the call off, or omit it.

        Both calls raise MemoryError where a smaller batch may succeed, or DeviceError. After any error, the stage's
        next `sync` frees all sequences.
        """

    def matcher(self, context: SequenceInfo) -> Any:
        """On the last stage, an object that tracks a sequence's place in its grammar. In any other case, None.

        The object is only a cache, and it has a `copy` method.
        """

    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None:
        """Give `child` the first `length` positions of `parent`'s cache. `copies` says the same in blocks and slots."""

    def keep_state(self, slot: int, place: int) -> None:
        """Copy a slot's recurrent state to one of `num_kept_states` places."""

    def restore_state(self, slot: int, place: int) -> None:
        """Copy it back, to this or another slot."""

    def free(self, key: int) -> None:
        """Drop whatever is kept for a sequence outside its blocks and its slot."""

    def agree(self, ready: bool) -> bool:
        """Whether every tensor-parallel rank is ready for this step. A rank that went on alone would hang."""

    def use_threads(self, count: int) -> None:
        """Use this many cores from the next step on."""

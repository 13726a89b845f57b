"""The contract between a stage and the model runner that holds its layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rayresume.core.options import Options, Window
from rayresume.core.request import Score
from rayresume.core.weights import Checksums
from rayresume.errors import ErrorCode

# What crosses a boundary: `[positions, bytes]`, a position's tensors side by side in its row. The layout
# depends only on the model, the dtype and the layer entered, so that a record outlives a change of split.
Rows = NDArray[np.uint8]


# The options that neither change the logits nor ask for scores. A plain sequence has all others at their defaults.
_NOT_CHOOSING = {"max_new_tokens", "max_length", "eos_token_id", "ignore_eos", "stop", "stop_token_sequences", "seed"}
_NOT_CHOOSING |= {"temperature", "top_k", "top_p", "min_p", "decoder_start_token_id", "adapter", "prompt_logprobs"}
_NOT_CHOOSING |= {"prompt_lookup_num_tokens", "max_matching_ngram_size", "do_sample", "cache_salt", "parse_response"}
_NOT_CHOOSING |= {"tools", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort", "tool_choice"}
_NOT_CHOOSING |= {"token_type_ids", "max_attention_window_size", "sink_token_length", "num_draft_tokens"}
_NOT_CHOOSING |= {"continue_final_message", "rules"}
_NOT_CHOOSING |= {"renormalize_logits"}  # only beams feel it
_choosing = attrgetter(*Options.model_fields.keys() - _NOT_CHOOSING)
_PLAIN = _choosing(Options())


class Pool(IntEnum):
    """A stage's pools of KV blocks, by the layers that they serve."""

    FULL = 0
    WINDOWED = 1


class CacheKind(Enum):
    """What a stage keeps of a sequence, which decides where it can continue from."""

    POSITIONS = "positions"  # a KV cache: from any length up to the one it holds
    STATE = "state"  # recurrent state: from the length it holds, or from 0
    NOTHING = "nothing"  # encoder layers alone: from 0, or anywhere past the encoder's input


@dataclass(frozen=True, slots=True)
class SequenceInfo:
    """All that is fixed about a sequence.

    Its positions are `prefix`, the rest of the prompt, then new tokens. The prefix is an encoder's input
    (which always runs in one span) or a prompt-tuning table's placeholders; decoding rules don't see it.
    """

    options: Options  # with `seed` set, and `max_new_tokens` set to the request's true limit
    prompt_length: int  # with the prefix
    prefix: int = 0
    index: int = 0  # which of its request's sequences this is
    raw: bool = False  # answer with the logits of each span's `scored` positions, and nothing else
    grammar: str | None = None  # that its new tokens must follow
    wanted: Sequence[int] = ()  # answer with the scores of these tokens, as candidates, and choose none
    bidirectional: int = 0  # its first positions, which all attend to each other and so run in one span
    token_types: Sequence[int] = ()  # of its prompt, for the model to embed. New tokens get the last.
    is_encoded: bool = False  # its prefix is an encoder's input
    rope_length: int = 0  # its positions are rotated as in a prompt of at least this length
    plain: bool = field(init=False)  # the next token comes from the model's own logits, and nothing else is wanted
    window: Window | None = field(init=False)  # the options', which every step reads

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", self.options.window)
        object.__setattr__(
            self, "plain", not (self.raw or self.grammar or self.wanted) and _choosing(self.options) == _PLAIN
        )


@dataclass(slots=True)
class Span:
    """Positions `start..stop` of one sequence. They replace whatever its cache holds there."""

    key: int  # names the sequence's cache
    context: SequenceInfo
    tokens: list[int]  # from position 0 to at least `stop`; read only
    start: int
    stop: int
    samples: int = 0  # trailing positions to choose a next token at; all but the first of them hold drafts
    scored: int = 0  # the positions among `stop - scored..stop` that precede a prompt token are to score it
    blocks: Sequence[int] = ()  # its block table, to at least `stop`. Under a window, only the window's are right.
    slot: int = 0  # of its recurrent state
    window_blocks: Sequence[int] = ()  # the same for windowed layers
    matcher: Any = None  # what `ModelRunner.matcher` gave for the sequence


class Copies(NamedTuple):
    """What a fork copies, each as (source, target)."""

    blocks: Sequence[list[tuple[int, int]]]  # by pool: those that parent and child don't share
    slots: tuple[int, int] = (0, 0)


class Candidate(NamedTuple):
    """A token that a beam or a label may go on with."""

    token: int
    logprob: float  # after penalties and constraints
    noise: float  # added to the beam's total when ranking; 0 unless sampling
    score: Score | None
    stopped: bool = False  # a custom criterion or the grammar would end the beam here


class Sample(NamedTuple):
    """The last stage's answer to one span."""

    tokens: Sequence[int] = ()  # the drafts that were right, then one more; none for a beam
    scores: Sequence[Score] = ()  # one a token, if asked for
    prompt_scores: Sequence[Score] = ()
    candidates: Sequence[Candidate] = ()
    stopped: bool = False  # a custom criterion or the grammar ended the sequence at its last token
    error: str | None = None  # fails this request alone
    logits: NDArray[np.float32] | None = None  # for a raw context
    drafts: Sequence[int] = ()  # a guess at the tokens that follow
    forced: Sequence[int] = ()  # the tokens that the grammar fixes after `tokens`. No position had to sample them.
    is_set_aside: bool = False  # the error is this deployment's, such as a lack of memory, so the request stays open
    error_code: ErrorCode | None = None


@dataclass(frozen=True)
class WorkerConfig:
    """Which part of a model a worker loads, and with what."""

    layers: range  # an encoder's layers count before its decoder's
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str | None = None  # None: as the checkpoint is
    exact: bool = True  # False allows kernels whose bits depend on the batch
    max_model_len: int = 2048
    max_sequences: int = 256
    max_batch_tokens: int = 512
    kv_cache_bytes: int | None = None  # None: from the device's free memory
    device_share: float = 1.0  # of the device's memory, where workers share one
    adapters: Mapping[str, Any] = field(default_factory=dict)  # by name, as `describe_adapter` gave them
    speculator: Any = None  # as `open_speculator` gave it
    rank: int = 0
    world_size: int = 1
    rendezvous: str | None = None  # "host:port", at which rank 0 listens


@dataclass(frozen=True)
class RunnerInfo:
    """What a worker found out by loading."""

    weight_bytes: int
    num_blocks: int  # of KV cache
    block_bytes: int
    dtype: str  # of the arithmetic
    exact: bool  # logits are bit-identical whatever the batch, chunking, threads and split
    cache_kind: CacheKind = CacheKind.POSITIONS
    num_slots: int | None = None  # of recurrent state, if it keeps any. A sequence takes one.
    slot_bytes: int = 0
    window: int = 0  # the longest of its windowed layers', whose blocks are in a pool of their own
    num_window_blocks: int | None = None
    window_block_bytes: int = 0
    max_idle_blocks: int | None = None  # kept in a pool for their prefix, if those take memory that is otherwise free
    shares_blocks: bool = True  # its cache lies in the blocks, so that sequences can share them
    device: str = "CPU"  # or the kind of GPU. Exact bits hold on one kind.
    is_async: bool = False  # `start` may return while the device is still at work
    notes: tuple[str, ...] = ()  # warnings for the user
    checksums: Checksums = field(default_factory=dict, repr=False)  # of the weights that it has read

    @property
    def reruns_in_place(self) -> bool:
        """Whether running some positions again leaves the cache of the later ones as it is."""
        return self.shares_blocks and self.cache_kind is CacheKind.POSITIONS


class DeviceError(Exception):
    """The device is in an unknown state, so the worker must be replaced."""


class ModelRunner(Protocol):
    """Some layers of a model, and their caches. Positions are checked before they get here."""

    info: RunnerInfo
    progress: int  # grows with every layer run

    def start(self, spans: Sequence[Span], rows: Rows | None) -> Callable[[], Rows | list[Sample]]:
        """Start one unpadded micro-batch: from tokens on the first stage, to one Sample a span on the last.

        The result waits for the output, on any thread. `rows` may be read-only. Both calls raise MemoryError where a
        smaller batch may succeed, or DeviceError. After any error the stage frees the sequences that took part.
        """

    def takes_placeholders(self, spans: Sequence[Span]) -> bool:
        """Whether these spans may have -1 for a token that the step before is still choosing."""

    def matcher(self, context: SequenceInfo) -> Any:
        """For a sequence with a grammar, the last stage's place in it: a cache with a `copy` method. Otherwise None."""

    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None:
        """Give `child` the first `length` positions of `parent`'s cache. `copies` says the same in blocks and slots."""

    def free(self, key: int) -> None:
        """Drop whatever is kept for a sequence outside the blocks and slots."""

    def agree(self, ready: bool) -> bool:
        """Whether every tensor-parallel rank is ready for this step. One that went on alone would hang."""

    def use_threads(self, count: int) -> None:
        """Use this many cores from the next `run` on."""

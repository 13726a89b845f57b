"""The sequences that a stage holds: the engine's operations change them, and each piece is checked against them."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from rayresume.core.blocks import BLOCK_SIZE, BlockNames
from rayresume.core.messages import (
    PLACEHOLDER,
    Continuation,
    Extend,
    Fork,
    Free,
    KeepState,
    MapWindow,
    Op,
    Open,
    Origin,
    Piece,
    Reuse,
    Sampled,
)
from rayresume.core.recovery import common_prefix, cut
from rayresume.core.runner import CacheKind, ModelRunner, OutputKind, Pool, SequenceInfo, Span
from rayresume.journal.recorder import ActivationRecorder
from rayresume.worker.replay import PositionError

(UNKNOWN,) = PLACEHOLDER


@dataclass(slots=True)
class CachedSequence:
    """A stage's view of one sequence."""

    context: SequenceInfo
    tokens: list[int]
    tables: list[list[int]]  # its block table in each pool
    origin: Origin | None  # None if it is not recorded
    slot: int
    num_cached: int = 0  # the positions that this stage's cache holds
    matcher: Any = None
    following: int | Continuation | None = None  # what its next placeholder stands for, if this stage has sampled that
    # Where its last span stopped, if it has drafts. The engine then knows only an upper bound.
    exact_stop: int | None = None
    names: BlockNames = field(init=False)

    def __post_init__(self) -> None:
        self.names = BlockNames(self.origin.root if self.origin else b"", self.context.prompt.digests)

    def map_window(self, pool: Pool, blocks: Mapping[int, int]) -> None:
        if min(blocks) < len(self.tables[pool]):  # a runner may assume that a list only grows, so this makes a new one
            self.tables[pool] = list(self.tables[pool])
        table = self.tables[pool]
        table += [0] * (max(blocks) + 1 - len(table))
        for index, block in blocks.items():
            table[index] = block


class SequenceTable:
    """The sequences of one stage. It has no lock: the stage holds one around each use."""

    def __init__(self, stage: int, runner: ModelRunner, recorder: ActivationRecorder | None) -> None:
        self.by_key: dict[int, CachedSequence] = {}
        self._stage = stage
        self._runner = runner
        self._recorder = recorder
        self._cache_kind = runner.info.cache_kind
        self._reruns_in_place = runner.info.reruns_in_place

    def apply(self, op: Op) -> None:
        match op:
            case Extend(key, blocks):
                self.by_key[key].tables[Pool.FULL] += blocks
            case Free(key, num_shared):
                self._runner.free(key)
                self.by_key.pop(key, None)
                if self._recorder and num_shared is not None:
                    self._recorder.end(key, num_shared)
            case MapWindow(key, pool, window_blocks):
                self.by_key[key].map_window(pool, window_blocks)
            case Reuse():
                self._reuse(op)
            case KeepState() if self._cache_kind is CacheKind.STATE:
                self._keep_state(op)
            case Open():
                self._open(op)
            case Fork() if self._cache_kind is not CacheKind.NOTHING:
                self._fork(op)

    def _reuse(self, op: Reuse) -> None:
        seq = self.by_key[op.key]
        if op.length <= seq.num_cached:
            return
        if self._cache_kind is CacheKind.STATE:
            assert op.kept_state is not None
            self._runner.restore_state(seq.slot, op.kept_state)
        seq.num_cached = op.length

    def _keep_state(self, op: KeepState) -> None:
        seq = self.by_key[op.key]
        if seq.num_cached != op.length:
            raise PositionError(f"Stage {self._stage} has the state after {seq.num_cached} positions, not {op.length}.")
        self._runner.keep_state(seq.slot, op.place)

    def _open(self, op: Open) -> None:
        old = self.by_key.get(op.key)
        num_cached = 0
        if old:
            num_cached = self._still_cached(old, op)
            if not num_cached:
                self._runner.free(op.key)
        matcher = None
        if op.context.grammar:
            matcher = old.matcher if old else self._runner.matcher(op.context)
        self.by_key[op.key] = CachedSequence(
            context=op.context,
            tokens=list(op.tokens),
            tables=[list(op.blocks), []],
            origin=op.origin,
            slot=op.slot,
            num_cached=num_cached,
            matcher=matcher,
        )
        for window in op.windows:
            self.apply(window)
        if self._recorder:
            self._recorder.interrupt(op.key)

    def _still_cached(self, old: CachedSequence, op: Open) -> int:
        """How much of a sequence's cache is still right when it is opened again: same tokens, in the same places."""
        if op.slot != old.slot:
            return 0
        same = common_prefix(old.tokens, op.tokens)
        if not op.context.window:  # under a window, the engine knows which blocks it has released
            same = min(same, BLOCK_SIZE * common_prefix(old.tables[Pool.FULL], op.blocks))
        return self._cut(old, same)

    def _fork(self, op: Fork) -> None:
        parent = self.by_key[op.parent]
        child = self.by_key[op.child]
        # Without a copy, each new beam would read its whole output again. Any other child has no output yet, and the
        # step before may still be moving its parent's matcher.
        if parent.matcher and child.context.output_kind is OutputKind.CANDIDATES:
            child.matcher = parent.matcher.copy()
        length = self._cut(parent, op.length)
        if length > child.num_cached:
            self._runner.fork(op.child, op.parent, length, op.copies)
            child.num_cached = length

    def _cut(self, seq: CachedSequence, length: int) -> int:
        """The most positions, up to `length`, that a sequence can go on from."""
        return cut(self._cache_kind, seq.num_cached, min(seq.num_cached, length))

    def span(self, piece: Piece, sampled: Sampled, still_sampling: Container[int]) -> Span:
        """Check that a piece continues its sequence's cache, and add its tokens to the sequence.

        `still_sampling` has the keys of the sequences for which the runner is still choosing a token.
        """
        key, start, tokens, samples, scored = piece
        seq = self.by_key.get(key)
        if seq is None:
            raise PositionError(f"Stage {self._stage} was sent positions of a sequence that it doesn't hold.")
        has_drafts = samples > 1 or seq.exact_stop is not None
        if tokens == PLACEHOLDER:
            own_sample = UNKNOWN if key in still_sampling else seq.following
            start, tokens = self._fill_in(seq, start, sampled.get(key, own_sample))
            tokens = tokens[:samples]
            samples = len(tokens)

        continues = start == seq.num_cached or self._cache_kind is CacheKind.NOTHING
        if not continues and start != self._cut(seq, start):
            raise PositionError(f"Stage {self._stage} holds {seq.num_cached} positions, and can't go on from {start}.")
        stop = start + len(tokens)
        # A piece that goes back drops the cache after it, unless it only writes the same values again.
        if not (continues or (self._reruns_in_place and seq.tokens[start:stop] == tokens)):
            seq.num_cached = start
        seq.tokens[start:stop] = tokens
        seq.following = None
        seq.exact_stop = stop if has_drafts else None

        blocks, window_blocks = seq.tables
        # The arguments go by position, as this runs for every sequence in every step.
        return Span(
            key, seq.context, seq.tokens, start, stop, samples, scored, blocks, seq.slot, window_blocks, seq.matcher
        )

    def _fill_in(self, seq: CachedSequence, latest: int, following: int | Continuation | None) -> Continuation:
        """The position and the tokens of a placeholder. The engine expects it at position `latest`, or before."""
        if isinstance(following, int):
            following = Continuation(latest if seq.exact_stop is None else seq.exact_stop, [following])
        earliest = seq.num_cached if seq.exact_stop is None else 0  # only rejected drafts take a sequence back
        if following is None or not earliest <= following.start <= latest:
            raise PositionError(f"Stage {self._stage} has no token for the placeholder at position {latest}.")
        return following

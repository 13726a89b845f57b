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
    MapWindow,
    Op,
    Open,
    Origin,
    Reuse,
    Sampled,
)
from rayresume.core.recovery import common_prefix, cut
from rayresume.core.runner import CacheKind, ModelRunner, Pool, SequenceInfo, Span
from rayresume.journal.recorder import ActivationRecorder
from rayresume.worker.replay import PositionError

(UNKNOWN,) = PLACEHOLDER


@dataclass(slots=True)
class CachedSequence:
    context: SequenceInfo
    tokens: list[int]
    tables: list[list[int]]  # of blocks, by pool
    origin: Origin | None
    slot: int
    num_cached: int = 0
    matcher: Any = None
    following: int | Continuation | None = None  # if this stage has sampled it
    exact_stop: int | None = None  # of its last span, once drafts have made the engine's idea of that a guess
    names: BlockNames = field(init=False)

    def __post_init__(self) -> None:
        self.names = BlockNames(self.origin.root if self.origin else b"")

    def map_window(self, pool: Pool, blocks: Mapping[int, int]) -> None:
        table = self.tables[pool]
        if min(blocks) < len(table):  # a runner may assume that a list only grows
            table = self.tables[pool] = list(table)
        table += [0] * (max(blocks) + 1 - len(table))
        for index, block in blocks.items():
            table[index] = block


class SequenceTable:
    """It has no lock."""

    def __init__(self, stage: int, runner: ModelRunner, recorder: ActivationRecorder | None) -> None:
        self.by_key: dict[int, CachedSequence] = {}
        self._stage, self._runner, self._recorder = stage, runner, recorder
        self._cache_kind, self._reruns_in_place = runner.info.cache_kind, runner.info.reruns_in_place

    def apply(self, op: Op) -> None:
        match op:
            case Extend(key, blocks):
                self.by_key[key].tables[Pool.FULL] += blocks
            case Free(key):
                self._runner.free(key)
                self.by_key.pop(key, None)
            case MapWindow(key, pool, window_blocks):
                self.by_key[key].map_window(pool, window_blocks)
            case Reuse(key, length):
                self.by_key[key].num_cached = max(length, self.by_key[key].num_cached)
            case Open():
                self._open(op)
            case Fork(child, parent, length, copies) if self._cache_kind is not CacheKind.NOTHING:
                if matcher := self.by_key[parent].matcher:  # or each new beam would read its whole output again
                    self.by_key[child].matcher = matcher.copy()
                if (length := self._cut(self.by_key[parent], length)) > self.by_key[child].num_cached:
                    self._runner.fork(child, parent, length, copies)
                    self.by_key[child].num_cached = length

    def _open(self, op: Open) -> None:
        key, context, num_cached = op.key, op.context, 0
        if old := self.by_key.get(key):
            same = common_prefix(old.tokens, op.tokens) if op.slot == old.slot else 0
            if not context.window:  # or else the engine knows which blocks it has released
                same = min(same, BLOCK_SIZE * common_prefix(old.tables[Pool.FULL], op.blocks))
            if not (num_cached := self._cut(old, same)):
                self._runner.free(key)
        matcher = context.grammar and (old.matcher if old else self._runner.matcher(context))
        tables = [list(op.blocks), []]
        self.by_key[key] = CachedSequence(context, list(op.tokens), tables, op.origin, op.slot, num_cached, matcher)
        for window in op.windows:
            self.apply(window)
        if self._recorder:
            self._recorder.interrupt(key)

    def _cut(self, seq: CachedSequence, length: int) -> int:
        """The most positions, up to `length`, that a sequence can go on from."""
        return cut(self._cache_kind, seq.num_cached, min(seq.num_cached, length))

    def span(
        self,
        key: int,
        start: int,
        tokens: list[int],
        samples: int,
        scored: int,
        sampled: Sampled,
        coming: Container[int],
    ) -> Span:
        """Check a piece, and add its tokens to its sequence. The runner is still sampling for those in `coming`."""
        if (seq := self.by_key.get(key)) is None:
            raise PositionError(f"Stage {self._stage} was sent positions of a sequence that it doesn't hold.")
        has_drafts = samples > 1 or seq.exact_stop is not None
        if tokens == PLACEHOLDER:
            start, tokens = self._fill_in(seq, start, sampled.get(key, UNKNOWN if key in coming else seq.following))
            tokens, samples = tokens[:samples], min(samples, len(tokens))
        continues = start == seq.num_cached or self._cache_kind is CacheKind.NOTHING
        if not continues and start != self._cut(seq, start):
            raise PositionError(f"Stage {self._stage} holds {seq.num_cached} positions, and can't go on from {start}.")
        stop, seq.following = start + len(tokens), None
        seq.exact_stop = stop if has_drafts else None
        if not (continues or (self._reruns_in_place and seq.tokens[start:stop] == tokens)):
            seq.num_cached = start
        seq.tokens[start:stop] = tokens
        caches = seq.tables[Pool.FULL], seq.slot, seq.tables[Pool.WINDOWED], seq.matcher
        return Span(key, seq.context, seq.tokens, start, stop, samples, scored, *caches)

    def _fill_in(self, seq: CachedSequence, latest: int, following: int | Continuation | None) -> tuple[int, list[int]]:
        """The position and the tokens of a placeholder, which the engine expects at `latest` or before."""
        if isinstance(following, int):
            following = Continuation(latest if seq.exact_stop is None else seq.exact_stop, [following])
        if (
            following is None
            or following.start > latest
            or (seq.exact_stop is None and following.start < seq.num_cached)
        ):
            raise PositionError(f"Stage {self._stage} has no token for the placeholder at position {latest}.")
        return following

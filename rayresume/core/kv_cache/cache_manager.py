"""The sequences' caches on the stages: their blocks, what each stage holds of them, and the ops that say so.

Stages run batches in order, so a block counts as held from when its last position is scheduled. A batch that fails
ends the epoch, and `reset` then starts over from what the stages report.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from rayresume.core import recovery
from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_manager import BlockManager, NameOf, unnamed
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.kv_cache.window_manager import WindowManager, WindowTable, layer_window
from rayresume.core.messages import Extend, Fork, Free, MapWindow, Op, Open, Reuse
from rayresume.core.recovery import Held
from rayresume.core.request_state import SequenceState, new_key
from rayresume.core.runner import CacheKind, Pool, RunnerInfo


class CacheManager:
    def __init__(self, prefix_cache: bool = True) -> None:
        self.blocks, self.capacity = BlockManager(), Capacity()
        self.request_windows = WindowManager(Pool.FULL, self.blocks.pool)
        self.layer_windows = WindowManager(Pool.WINDOWED, BlockPool())
        self._layer_reach = 0  # of the windowed layers, once a stage has any
        self.ops: list[Op] = []  # for the next batch
        self._prefix_cache = prefix_cache
        self._runners: Sequence[RunnerInfo] = ()

    def __contains__(self, seq: SequenceState) -> bool:
        return seq.key in self.blocks.tables

    @property
    def shares_prefixes(self) -> bool:
        return self._prefix_cache and self.capacity.sharing

    @property
    def has_windows(self) -> bool:
        return self.layer_windows.is_used or self.request_windows.is_used

    def _name_of(self, seq: SequenceState) -> NameOf:
        return partial(seq.names.of, seq.tokens) if self.shares_prefixes else unnamed

    def _windows(self, seq: SequenceState) -> list[WindowManager]:
        """Those that have a table of the sequence's."""
        own = [self.request_windows] if seq.request.window else []
        return [*own, self.layer_windows] if self._layer_reach else own

    # Blocks

    def has_blocks(self, seq: SequenceState) -> bool:
        """For all its known tokens. Windows take theirs piece by piece."""
        table = self.blocks.tables.get(seq.key)
        return table is not None and (len(seq.tokens) <= BLOCK_SIZE * len(table) or bool(seq.request.window))

    def has_room(self, live: Sequence[SequenceState]) -> bool:
        """Whether `reserve` would succeed for each of a request's sequences."""
        needed = 0
        for seq in live:
            if seq.request.window:
                needed += blocks_for(self._first_window(seq))
                continue
            parent, length = seq.fork_from or (seq, 0)
            forked_at = length if parent is live[0] or parent in self else 0
            needed += self.blocks.num_needed(seq.key, len(seq.tokens), forked_at, self._name_of(seq))
        return needed <= self.blocks.num_free and sum(seq not in self for seq in live) <= self.blocks.num_free_slots

    def reserve(self, seq: SequenceState) -> None:
        """Give a sequence the blocks for its known tokens, or for its first window. Windowed layers get none yet."""
        if seq in self:
            self._extend(seq, len(seq.tokens))
            return
        if seq.fork_from and seq.fork_from[0] in self:
            self.blocks.fork(seq.key, seq.fork_from[0].key, seq.fork_from[1])
        self._open_windows(seq)
        if seq.request.window:
            self.request_windows.allocate(seq.key, 0, self._first_window(seq), self._name_of(seq))
        self.blocks.allocate(seq.key, 0 if seq.request.window else len(seq.tokens), self._name_of(seq))
        self.ops.append(self.open(seq))
        seq.start_over([0] * len(self._runners))

    def _first_window(self, seq: SequenceState) -> int:
        """The positions that a sequence with a window reserves as it starts, so that no more start than can run."""
        assert seq.request.window
        return 0 if seq.fork_from or seq in self else min(len(seq.tokens), seq.request.window.size)

    def _open_windows(self, seq: SequenceState) -> None:
        if seq.request.window:
            self.request_windows.open(seq.key, seq.request.window)
        if self._layer_reach:
            self.layer_windows.open(seq.key, layer_window(self._layer_reach, seq.request.window))

    def extend_if_free(self, seq: SequenceState, start: int, stop: int) -> bool:
        """Give a sequence its blocks for `start..stop`. Placeholders and drafts may be surplus, so none preempts."""
        needed = 0 if seq.request.window else self.blocks.num_needed(seq.key, stop)
        if needed > self.blocks.num_free or self.reach(seq, start, stop) < stop:
            return False
        self._extend(seq, stop)
        self.extend_windows(seq, start, stop)
        return True

    def _extend(self, seq: SequenceState, length: int) -> None:
        if not seq.request.window and (added := self.blocks.allocate(seq.key, length, self._name_of(seq))):
            self.ops.append(Extend(seq.key, added))

    def reach(self, seq: SequenceState, start: int, stop: int) -> int:
        """How far towards `stop` its windows have room."""
        for windows in self._windows(seq):
            stop = windows.reach(seq.key, start, stop) if stop > start else stop
        return stop

    def extend_windows(self, seq: SequenceState, start: int, stop: int) -> None:
        for windows in self._windows(seq):
            self._map(seq, windows, windows.allocate(seq.key, start, stop, self._name_of(seq)))

    def release(self, seq: SequenceState, position: int) -> None:
        """Give up the blocks that have left its windows by `position`."""
        for windows in self._windows(seq):
            windows.release(seq.key, position)

    def _map(self, seq: SequenceState, windows: WindowManager, blocks: WindowTable) -> None:
        if blocks:
            self.ops.append(MapWindow(seq.key, windows.kind, dict(blocks)))

    def open(self, seq: SequenceState) -> Open:
        key, table, slot = seq.key, list(self.blocks.tables[seq.key]), self.blocks.slots[seq.key]
        windows = [MapWindow(key, each.kind, dict(each.table(key))) for each in self._windows(seq) if each.table(key)]
        origin = seq.request.origin
        if origin and origin.root != seq.request.root:  # its rotary frequencies have switched
            origin = origin._replace(root=seq.request.root)
        return Open(key, seq.context, list(seq.tokens), table, origin, slot, windows)

    def free(self, sequences: Iterable[SequenceState]) -> None:
        for seq in sequences:
            if seq in self:
                # Where its last token belongs, the caches may hold a rejected draft.
                self.mark(seq, seq.num_marked, min(seq.num_scheduled, len(seq.tokens) - 1))
                self.blocks.free(seq.key)
                for windows in self._windows(seq):
                    windows.free(seq.key)
                self.ops.append(Free(seq.key))
                seq.key = new_key()

    def check_no_leaks(self) -> None:
        self.blocks.pool.check_no_leaks()
        self.layer_windows.pool.check_no_leaks()

    # What the stages hold

    def mark(self, seq: SequenceState, start: int, stop: int, stage: int | None = None, past: bool = False) -> None:
        """Note that a stage, or every one, has run `start..stop`. The blocks that this fills can then be reused.

        If that was in the `past`, a window may have taken other blocks there since.
        """
        if not self.capacity.sharing or start // BLOCK_SIZE >= stop // BLOCK_SIZE:
            return
        stages = (1 << len(self._runners)) - 1 if stage is None else 1 << stage
        table, name_of = self.blocks.tables[seq.key], self._name_of(seq)
        indices = range(start // BLOCK_SIZE, stop // BLOCK_SIZE)
        for index in () if seq.request.window else indices:
            self.blocks.pool.mark(table[index], stages, name_of(index))
        for windows in self._windows(seq):
            for index, block in windows.table(seq.key).items():
                if index in indices and (not past or windows.was_kept(seq.key, index)):
                    windows.pool.mark(block, stages, name_of(index))

    def is_cached(self, seq: SequenceState, index: int) -> bool:
        """Whether a waiting sequence would find its block `index` in the pool."""
        return self.blocks.pool.find(seq.names.of(seq.tokens, index)) is not None

    def fork(self, seq: SequenceState) -> None:
        """Start a sequence from its parent's cache, if the parent's positions have been sent."""
        assert seq.fork_from and seq.num_cached is not None
        parent, length = seq.fork_from
        if min(seq.num_cached) < length and parent in self:
            if parent.num_cached is not None or parent.catch_up or parent.num_scheduled < length:
                return
            length, copies = self.blocks.plan_copies(seq.key, parent.key, length)
            sizes = seq.key, parent.key, length, self.blocks.num_shared(length)
            if not all(windows.can_fork(*sizes) for windows in self._windows(seq)):
                seq.fork_from = None
                return
            for windows in self._windows(seq):
                copies.blocks[windows.kind].extend(windows.fork(*sizes))
                self._map(seq, windows, windows.table(seq.key))
            self.ops.append(Fork(seq.key, parent.key, length, copies))
            forked = (recovery.cut(runner.cache_kind, parent.num_scheduled, length) for runner in self._runners)
            seq.num_cached = list(map(max, seq.num_cached, forked))
        seq.fork_from = None

    def held(self, seq: SequenceState, limit: int) -> list[Held]:
        """Have a sequence reuse what others have computed, up to `limit`, and say what each stage then holds."""
        assert seq.num_cached is not None
        last = len(seq.tokens) - 1
        own = [length if self._can_resume(seq, min(length, last)) else 0 for length in seq.num_cached]
        if length := self._reusable(seq, own, limit):
            for windows in self._windows(seq):
                self._map(seq, windows, windows.attach(seq.key, length, self._name_of(seq)))
            self.ops.append(Reuse(seq.key, length))
        return [self._held(seq, runner, max(length, each)) for runner, each in zip(self._runners, own, strict=True)]

    def _held(self, seq: SequenceState, runner: RunnerInfo, length: int) -> Held:
        kind, atomic = runner.cache_kind, seq.request.atomic
        length = len(seq.tokens) if kind is CacheKind.NOTHING else length

        def cut(position: int) -> int:
            is_kept = position == length or kind is CacheKind.NOTHING or self._can_resume(seq, position)
            return recovery.cut(kind, length, position, atomic) if is_kept else 0

        return Held(length, cut, runner.reruns_in_place and not atomic)

    def _can_resume(self, seq: SequenceState, position: int) -> bool:
        return all(windows.can_resume(seq.key, position) for windows in self._windows(seq))

    def _reusable(self, seq: SequenceState, own: list[int], limit: int) -> int:
        """The longest prefix that every stage holds, as the sequence's own or in blocks that others filled. Or 0."""
        first, stop = min(own) // BLOCK_SIZE, limit // BLOCK_SIZE
        if not self.capacity.sharing or first >= stop:
            return 0
        table, name_of = self.blocks.tables[seq.key], self._name_of(seq)

        def lacking(length: int) -> int:
            return sum(1 << stage for stage, each in enumerate(own) if each < length)

        def absent(length: int) -> Iterator[int]:
            stages = lacking(length)
            for windows in self._windows(seq):
                behind = reversed(windows.behind(seq.key, length))
                yield from (index for index in behind if stages & ~windows.holders(seq.key, index, name_of))

        count = stop if seq.request.window else first
        while count < stop and not lacking((count + 1) * BLOCK_SIZE) & ~self.blocks.pool.holders(table[count]):
            count += 1
        while count > first and (index := next(absent(count * BLOCK_SIZE), None)) is not None:
            count = index  # back to a length whose whole windows are there too
        return count * BLOCK_SIZE if count > first else 0

    def reset(
        self, runners: Sequence[RunnerInfo], sequences: Iterable[SequenceState], cached: Sequence[Mapping[int, int]]
    ) -> set[int]:
        """Begin an epoch with how many positions of each sequence each stage holds.

        A replacement may have less memory. Returns the keys that no longer fit, which the caller must free.
        """
        self._runners, self.capacity = runners, (capacity := Capacity.of(runners))
        self.blocks.sharing = capacity.sharing
        outside = self.blocks.reset(capacity.num_blocks, capacity.num_slots, capacity.max_idle)
        if capacity.window:
            self._layer_reach = self._layer_reach or capacity.window
            self.layer_windows.pool.reset(capacity.num_window_blocks, capacity.max_idle)
        for seq in filter(self.__contains__, sequences):
            self._open_windows(seq)
            seq.start_over(lengths := [stage.get(seq.key, 0) for stage in cached])
            for stage, length in enumerate(lengths):
                self.mark(seq, 0, length, stage, past=True)
        return outside | self.request_windows.outside() | self.layer_windows.outside()

"""The sequences' caches on the stages: their blocks, what each stage holds of them, and the ops that say so.

Stages run batches in order, so a block counts as held from when its last position is scheduled. A batch that fails
ends the epoch, and `reset` then starts over from what the stages report.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from rayresume.core import recovery
from rayresume.core.block_manager import BLOCK_SIZE, BlockManager, NameOf, unnamed
from rayresume.core.capacity import Capacity
from rayresume.core.messages import Extend, Fork, Free, MapWindow, Op, Open, Reuse
from rayresume.core.recovery import Held
from rayresume.core.request_state import SequenceState, new_key
from rayresume.core.runner import CacheKind, RunnerInfo
from rayresume.core.window_manager import WindowManager, WindowTable


class CacheManager:
    def __init__(self, prefix_cache: bool = True) -> None:
        self.blocks, self.capacity = BlockManager(), Capacity()
        self.windows: WindowManager | None = None
        self.ops: list[Op] = []  # for the next batch
        self._prefix_cache = prefix_cache
        self._runners: Sequence[RunnerInfo] = ()

    def __contains__(self, seq: SequenceState) -> bool:
        return seq.key in self.blocks.tables

    @property
    def shares_prefixes(self) -> bool:
        return self._prefix_cache and self.capacity.sharing

    def _name_of(self, seq: SequenceState) -> NameOf:
        return partial(seq.names.of, seq.tokens) if self.shares_prefixes else unnamed

    # Blocks

    def has_blocks(self, seq: SequenceState) -> bool:
        """For all its known tokens."""
        return len(seq.tokens) <= BLOCK_SIZE * len(self.blocks.tables.get(seq.key, ()))

    def has_room(self, live: Sequence[SequenceState]) -> bool:
        """Whether `reserve` would succeed for each of a request's sequences."""
        needed = 0
        for seq in live:
            parent, length = seq.fork_from or (seq, 0)
            forked_at = length if parent is live[0] or parent in self else 0
            needed += self.blocks.num_needed(seq.key, len(seq.tokens), forked_at, self._name_of(seq))
        return needed <= self.blocks.num_free and sum(seq not in self for seq in live) <= self.blocks.num_free_slots

    def reserve(self, seq: SequenceState) -> None:
        """Give a sequence the blocks for its known tokens, but for the windowed layers'."""
        if seq in self:
            self._extend(seq, len(seq.tokens))
            return
        if seq.fork_from and seq.fork_from[0] in self:
            self.blocks.fork(seq.key, seq.fork_from[0].key, seq.fork_from[1])
        self.blocks.allocate(seq.key, len(seq.tokens), self._name_of(seq))
        self.ops.append(self.open(seq))
        seq.start_over([0] * len(self._runners))

    def extend_if_free(self, seq: SequenceState, start: int, stop: int) -> bool:
        """Give a sequence its blocks for `start..stop`. Placeholders and drafts may be surplus, so none preempts."""
        if self.blocks.num_needed(seq.key, stop) > self.blocks.num_free or self.reach(seq, start, stop) < stop:
            return False
        self._extend(seq, stop)
        self.extend_window(seq, start, stop)
        return True

    def _extend(self, seq: SequenceState, length: int) -> None:
        if added := self.blocks.allocate(seq.key, length, self._name_of(seq)):
            self.ops.append(Extend(seq.key, added))

    def reach(self, seq: SequenceState, start: int, stop: int) -> int:
        """How far towards `stop` the windowed layers have room."""
        return self.windows.reach(seq.key, start, stop) if self.windows else stop

    def extend_window(self, seq: SequenceState, start: int, stop: int) -> None:
        if self.windows:
            self._map(seq, self.windows.allocate(seq.key, start, stop, self._name_of(seq)))

    def _map(self, seq: SequenceState, blocks: WindowTable) -> None:
        if blocks:
            self.ops.append(MapWindow(seq.key, blocks))

    def open(self, seq: SequenceState) -> Open:
        table, slot = list(self.blocks.tables[seq.key]), self.blocks.slots[seq.key]
        window = dict(self.windows.tables[seq.key]) if self.windows else None
        return Open(seq.key, seq.context, list(seq.tokens), table, seq.request.origin, slot, window)

    def free(self, sequences: Iterable[SequenceState]) -> None:
        for seq in sequences:
            if seq in self:
                # Where its last token belongs, the caches may hold a rejected draft.
                self.mark(seq, seq.num_marked, min(seq.num_scheduled, len(seq.tokens) - 1))
                self.blocks.free(seq.key)
                if self.windows:
                    self.windows.free(seq.key)
                self.ops.append(Free(seq.key))
                seq.key = new_key()

    def check_no_leaks(self) -> None:
        self.blocks.pool.check_no_leaks()
        if self.windows:
            self.windows.pool.check_no_leaks()

    # What the stages hold

    def mark(self, seq: SequenceState, start: int, stop: int, stage: int | None = None, kept_from: int = 0) -> None:
        """Note that a stage, or every one, has run `start..stop`. The blocks that this fills can then be reused."""
        if not self.capacity.sharing or start // BLOCK_SIZE >= stop // BLOCK_SIZE:
            return
        stages = (1 << len(self._runners)) - 1 if stage is None else 1 << stage
        table, name_of, windows = self.blocks.tables[seq.key], self._name_of(seq), self.windows
        for index in range(start // BLOCK_SIZE, stop // BLOCK_SIZE):
            self.blocks.pool.mark(table[index], stages, name := name_of(index))
            if windows and index >= kept_from and index in windows.tables[seq.key]:
                windows.pool.mark(windows.tables[seq.key][index], stages, name)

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
            if self.windows:
                window_blocks = self.windows.fork(seq.key, parent.key, length, self.blocks.num_shared(length))
                if window_blocks is None:
                    seq.fork_from = None
                    return
                copies = copies._replace(window_blocks=window_blocks)
                self._map(seq, dict(self.windows.tables[seq.key]))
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
            if self.windows:
                self._map(seq, self.windows.attach(seq.key, length, self._name_of(seq)))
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
        return not self.windows or self.windows.can_resume(seq.key, position)

    def _reusable(self, seq: SequenceState, own: list[int], limit: int) -> int:
        """The longest prefix that every stage holds, as the sequence's own or in blocks that others filled. Or 0."""
        first, stop = min(own) // BLOCK_SIZE, limit // BLOCK_SIZE
        if not self.capacity.sharing or first >= stop:
            return 0
        table, name_of, windows = self.blocks.tables[seq.key], self._name_of(seq), self.windows

        def lacking(length: int) -> int:
            return sum(1 << stage for stage, each in enumerate(own) if each < length)

        count = first
        while count < stop and not lacking((count + 1) * BLOCK_SIZE) & ~self.blocks.pool.holders(table[count]):
            count += 1
        while windows and count > first:  # back to a length whose whole window is there too
            stages, behind = lacking(count * BLOCK_SIZE), reversed(windows.behind(count * BLOCK_SIZE))
            absent = next((index for index in behind if stages & ~windows.holders(seq.key, index, name_of)), None)
            if absent is None:
                break
            count = absent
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
            self.windows = self.windows or WindowManager(capacity.window)
            outside |= self.windows.reset(capacity.num_window_blocks, capacity.max_idle)
        for seq in filter(self.__contains__, sequences):
            seq.start_over(lengths := [stage.get(seq.key, 0) for stage in cached])
            for stage, length in enumerate(lengths):
                self.mark(seq, 0, length, stage, self.windows.first_kept(seq.key) if self.windows else 0)
        return outside

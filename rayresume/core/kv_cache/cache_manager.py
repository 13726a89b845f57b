"""The sequences' caches on the stages: their blocks, what each stage holds of them, and the ops that tell the stages.

Stages run batches in order, so a block counts as held as soon as its last position has been scheduled. A batch that
fails ends the epoch, and `reset` then starts over from what the stages report.

There are two kinds of window, and a sequence may have both:

- A request's window comes from its options, and applies to all layers. Its sequences keep their blocks of the full pool
  in `request_windows`. In `blocks` they have only a slot and an empty table.
- A model's windowed layers have a pool of their own. Every sequence keeps its blocks of that pool in `layer_windows`.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from rayresume.core import recovery
from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_manager import BlockManager, NameOf, unnamed
from rayresume.core.kv_cache.block_pool import BlockPool, StageMask
from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.kv_cache.kept_states import Kept, KeptStates
from rayresume.core.kv_cache.window_manager import WindowManager, WindowTable, layer_window
from rayresume.core.messages import Extend, Fork, Free, KeepState, MapWindow, Op, Open, Reuse
from rayresume.core.recovery import Held
from rayresume.core.request_state import SequenceState, new_key
from rayresume.core.runner import CacheKind, Pool, RunnerInfo


class CacheManager:
    """The one owner of a replica's blocks and slots. It has no room until `reset` has told it about the stages."""

    def __init__(self, prefix_cache: bool = True) -> None:
        self.capacity = Capacity()
        self.blocks = BlockManager()
        self.request_windows = WindowManager(Pool.FULL, self.blocks.pool)
        self.layer_windows = WindowManager(Pool.WINDOWED, BlockPool())
        self.kept_states = KeptStates()
        self._layer_reach = 0  # how far back the windowed layers look. It is 0 until a stage reports such layers.
        self._prefix_cache = prefix_cache
        self._runners: Sequence[RunnerInfo] = ()  # one for each stage
        self._ops: list[Op] = []  # the changes that the stages have not been sent yet

    def __contains__(self, seq: SequenceState) -> bool:
        """Whether a sequence has been reserved, and not freed since."""
        return seq.key in self.blocks.tables

    @property
    def shares_prefixes(self) -> bool:
        return self._prefix_cache and self.capacity.sharing

    @property
    def has_windows(self) -> bool:
        return self.layer_windows.is_used or self.request_windows.is_used

    def _name_of(self, seq: SequenceState) -> NameOf:
        """The function that names a sequence's blocks. If prefixes are not shared, blocks get no names."""
        return partial(seq.names.of, seq.tokens) if self.shares_prefixes else unnamed

    def _name_of_new(self, seq: SequenceState) -> NameOf:
        """The function that names the blocks which a new sequence starts with.

        A fork is cut short at a cached block. Recurrent state can't be cut, so such a fork takes blocks of its own.
        """
        return unnamed if seq.fork_from and not self.capacity.rewinds else self._name_of(seq)

    def _window_managers(self, seq: SequenceState) -> list[WindowManager]:
        """The window managers that keep a table for a sequence. For most models and requests there are none."""
        managers = []
        if seq.request.window:
            managers.append(self.request_windows)
        if self._layer_reach:
            managers.append(self.layer_windows)
        return managers

    # Telling the stages

    def take_ops(self) -> list[Op]:
        """Hand over the ops that have built up since the last call."""
        ops = self._ops
        self._ops = []
        return ops

    def describe(self, seq: SequenceState) -> Open:
        """The op that tells a stage all about a sequence, as it is now."""
        windows = []
        for manager in self._window_managers(seq):
            table = manager.table(seq.key)
            if table:
                windows.append(MapWindow(seq.key, manager.kind, dict(table)))
        origin = seq.request.origin
        if origin and origin.root != seq.request.root:  # the request has switched its rotary frequencies
            origin = origin._replace(root=seq.request.root)
        return Open(
            key=seq.key,
            context=seq.context,
            tokens=list(seq.tokens),
            blocks=list(self.blocks.tables[seq.key]),
            origin=origin,
            slot=self.blocks.slots[seq.key],
            windows=windows,
        )

    def reopen(self, seq: SequenceState) -> None:
        """Describe a sequence to the stages again, because its context has changed."""
        self._ops.append(self.describe(seq))

    def _map_window(self, seq: SequenceState, manager: WindowManager, blocks: WindowTable) -> None:
        if blocks:
            self._ops.append(MapWindow(seq.key, manager.kind, dict(blocks)))

    # Taking blocks

    def has_blocks(self, seq: SequenceState) -> bool:
        """Whether a sequence has all that `reserve` would give it."""
        table = self.blocks.tables.get(seq.key)
        if table is None:
            return False
        if seq.request.window:  # it takes its blocks piece by piece
            return True
        return len(seq.tokens) <= BLOCK_SIZE * len(table)

    def has_room(self, live: Sequence[SequenceState]) -> bool:
        """Whether `reserve` would succeed for each of a request's live sequences, in order."""
        num_blocks = 0
        num_slots = 0
        for seq in live:
            if seq not in self:
                num_slots += 1
            if seq.request.window:
                num_blocks += blocks_for(self._first_window_length(seq))
                continue
            forked_at = 0
            if seq.fork_from:
                parent = seq.fork_from.parent
                if parent in self or parent is live[0]:  # the first sequence will have its blocks by then
                    forked_at = seq.fork_from.length
            name_of = self._name_of(seq) if seq in self else self._name_of_new(seq)
            num_blocks += self.blocks.num_needed(seq.key, len(seq.tokens), forked_at, name_of)
        return num_blocks <= self.blocks.num_free and num_slots <= self.blocks.num_free_slots

    def reserve(self, seq: SequenceState) -> None:
        """Give a sequence the blocks for its known tokens, and introduce it to the stages if it is new.

        If its request has a window, it gets only the blocks of its first window. Windowed layers get no blocks yet.
        """
        if seq in self:
            self._extend_table(seq, len(seq.tokens))
            return

        if seq.fork_from and seq.fork_from.parent in self:
            self.blocks.fork(seq.key, seq.fork_from.parent.key, seq.fork_from.length)
        self._open_windows(seq)
        name_of = self._name_of_new(seq)
        if seq.request.window:
            self.request_windows.allocate(seq.key, 0, self._first_window_length(seq), name_of)
            self.blocks.allocate(seq.key, 0)  # this gives it a slot and an empty table
        else:
            self.blocks.allocate(seq.key, len(seq.tokens), name_of)
        self._ops.append(self.describe(seq))
        seq.start_over(num_cached=[0] * len(self._runners))

    def _first_window_length(self, seq: SequenceState) -> int:
        """The positions that a sequence with a window reserves as it starts, so that no more start than can run."""
        assert seq.request.window
        if seq.fork_from or seq in self:  # it will get its parent's window, or it has started already
            return 0
        return min(len(seq.tokens), seq.request.window.size)

    def _open_windows(self, seq: SequenceState) -> None:
        if seq.request.window:
            self.request_windows.open(seq.key, seq.request.window)
        if self._layer_reach:
            self.layer_windows.open(seq.key, layer_window(self._layer_reach, seq.request.window))

    def extend_if_free(self, seq: SequenceState, start: int, stop: int) -> bool:
        """Give a sequence the blocks for `start..stop` if they are free. Returns whether it did.

        This is for placeholders and drafts. They may turn out to be surplus, so no request is preempted for them.
        """
        num_needed = 0 if seq.request.window else self.blocks.num_needed(seq.key, stop)
        if num_needed > self.blocks.num_free or self.reach(seq, start, stop) < stop:
            return False
        self._extend_table(seq, stop)
        self.extend_windows(seq, start, stop)
        return True

    def _extend_table(self, seq: SequenceState, length: int) -> None:
        if seq.request.window:
            return
        added = self.blocks.allocate(seq.key, length, self._name_of(seq))
        if added:
            self._ops.append(Extend(seq.key, added))

    def reach(self, seq: SequenceState, start: int, stop: int) -> int:
        """How far from `start` towards `stop` a sequence can go with the blocks that are free for its windows."""
        for manager in self._window_managers(seq):
            if stop > start:
                stop = manager.reach(seq.key, start, stop)
        return stop

    def extend_windows(self, seq: SequenceState, start: int, stop: int) -> None:
        """Give a sequence's windows the blocks for `start..stop`. The caller has checked with `reach` that they fit."""
        for manager in self._window_managers(seq):
            added = manager.allocate(seq.key, start, stop, self._name_of(seq))
            self._map_window(seq, manager, added)

    # Giving blocks back

    def release(self, seq: SequenceState, position: int) -> None:
        """Release the blocks that have left a sequence's windows by `position`."""
        for manager in self._window_managers(seq):
            manager.release(seq.key, position)

    def free(self, sequences: Iterable[SequenceState]) -> None:
        """Release all blocks of these sequences. Each gets a new key, so that its answers in flight are ignored."""
        for seq in sequences:
            if seq not in self:
                continue
            # Its full blocks go into the prefix cache. The position of its last token may hold a wrong draft.
            num_valid = min(seq.num_scheduled, len(seq.tokens) - 1)
            self.mark(seq, seq.num_marked, num_valid)
            self._ops.append(Free(seq.key, self._num_shared_at_end(seq)))
            self.blocks.free(seq.key)
            self.kept_states.cancel(seq)
            for manager in self._window_managers(seq):
                manager.free(seq.key)
            seq.key = new_key()

    def _num_shared_at_end(self, seq: SequenceState) -> int | None:
        """As in `Free`. Under a request's own window, its table does not tell which positions others have reused."""
        if seq.request.live() or seq.request.window:
            return None
        num_shared = 0
        for block in self.blocks.tables[seq.key]:
            if self.blocks.pool.references(block) <= 1:
                break
            num_shared += BLOCK_SIZE
        return num_shared

    def check_no_leaks(self) -> None:
        self.blocks.pool.check_no_leaks()
        self.layer_windows.pool.check_no_leaks()

    # Forks

    def fork(self, seq: SequenceState) -> None:
        """Start a sequence from its parent's cache, and clear its `fork_from`.

        If the parent's positions have not all been sent yet, this does nothing, and the caller tries again later. If
        the parent's cache has gone or can't be copied, the sequence runs those positions itself.
        """
        assert seq.fork_from and seq.held_before_plan is not None
        parent, length = seq.fork_from
        if min(seq.held_before_plan) < length and parent in self:
            is_planned = parent.held_before_plan is None
            if not is_planned or parent.catch_up or parent.num_scheduled < length:
                return
            self._copy_cache(seq, parent, length)
        seq.fork_from = None

    def _copy_cache(self, child: SequenceState, parent: SequenceState, length: int) -> None:
        """Give `child` as many of the first `length` positions of `parent` as it can get."""
        assert child.held_before_plan is not None
        length, copies = self.blocks.plan_copies(child.key, parent.key, length)
        num_shared = self.blocks.num_shared(length)
        managers = self._window_managers(child)
        if not all(manager.can_fork(child.key, parent.key, length, num_shared) for manager in managers):
            return
        for manager in managers:
            window_copies = manager.fork(child.key, parent.key, length, num_shared)
            copies.blocks[manager.kind].extend(window_copies)
            self._map_window(child, manager, manager.table(child.key))
        self._ops.append(Fork(child=child.key, parent=parent.key, length=length, copies=copies))

        for stage, runner in enumerate(self._runners):
            num_forked = recovery.cut(runner.cache_kind, parent.num_scheduled, length)
            child.held_before_plan[stage] = max(child.held_before_plan[stage], num_forked)

    # What the stages hold

    def mark(self, seq: SequenceState, start: int, stop: int, stage: int | None = None, past: bool = False) -> None:
        """Note that a stage runs `start..stop` of a sequence, so that others can reuse the blocks that this completes.

        With no `stage`, it is every stage. With `past`, the stage ran those positions some time ago. A window may have
        released their blocks since then and taken new ones, which the stage has not filled.
        """
        indices = range(start // BLOCK_SIZE, stop // BLOCK_SIZE)
        if not indices or not self.capacity.sharing:
            return
        all_stages = (1 << len(self._runners)) - 1
        stages = all_stages if stage is None else 1 << stage
        name_of = self._name_of(seq)

        if not seq.request.window:
            table = self.blocks.tables[seq.key]
            for index in indices:
                self.blocks.pool.mark(table[index], stages, name_of(index))
        for manager in self._window_managers(seq):
            for index, block in manager.table(seq.key).items():
                if index not in indices:
                    continue
                if past and not manager.was_kept(seq.key, index):
                    continue
                manager.pool.mark(block, stages, name_of(index))

    def is_cached(self, seq: SequenceState, index: int) -> bool:
        """Whether the pool has a block with the name of a waiting sequence's block at `index`."""
        return self.blocks.pool.find(seq.names.of(seq.tokens, index)) is not None

    def reuse_prefix(self, seq: SequenceState, limit: int) -> list[Held]:
        """Let a sequence reuse up to `limit` positions that others computed. Returns what each stage then holds."""
        assert seq.held_before_plan is not None
        # A stage's own cache of the sequence is of no use if a window has released blocks that it needs to go on.
        last = len(seq.tokens) - 1
        own_lengths = []
        for length in seq.held_before_plan:
            is_usable = self._can_resume(seq, min(length, last))
            own_lengths.append(length if is_usable else 0)

        num_reused = self._reusable_length(seq, own_lengths, limit)
        place = None
        if not self.capacity.rewinds:
            num_reused, place = self._kept_state(seq, num_reused)
        if num_reused:
            for manager in self._window_managers(seq):
                added = manager.skip_to(seq.key, num_reused, self._name_of(seq))
                self._map_window(seq, manager, added)
            self._ops.append(Reuse(seq.key, num_reused, place))

        return [
            self._held(seq, runner, max(own_length, num_reused))
            for runner, own_length in zip(self._runners, own_lengths, strict=True)
        ]

    def _kept_state(self, seq: SequenceState, num_shared: int) -> Kept:
        """Recurrent state can't go on from any block, but only from where it was kept."""
        if self._window_managers(seq):
            return Kept(0, None)
        kept = self.kept_states.longest(seq, num_shared)
        self.kept_states.plan(seq, kept.length, num_shared)
        return kept

    def keep_state_if_due(self, seq: SequenceState) -> None:
        """Call it once the sequence's latest piece is in a batch whose ops have been taken."""
        if seq.num_scheduled == self.kept_states.planned_length(seq):
            self._ops.append(KeepState(seq.key, seq.num_scheduled, self.kept_states.keep(seq)))

    def _held(self, seq: SequenceState, runner: RunnerInfo, length: int) -> Held:
        """Describe a stage that has `length` positions of a sequence, for `recovery.plan`."""
        kind = runner.cache_kind
        unsplittable = seq.request.prompt.layout.unsplittable_length
        if kind is CacheKind.NOTHING:  # it keeps no cache, so it lacks nothing
            length = len(seq.tokens)

        def cut(position: int) -> int:
            has_window = position == length or kind is CacheKind.NOTHING or self._can_resume(seq, position)
            return recovery.cut(kind, length, position, unsplittable) if has_window else 0

        return Held(length=length, cut=cut, in_place=runner.reruns_in_place and not unsplittable)

    def _can_resume(self, seq: SequenceState, position: int) -> bool:
        """Whether a sequence's windows still have the blocks to go on from `position`."""
        return all(manager.can_resume(seq.key, position) for manager in self._window_managers(seq))

    def _reusable_length(self, seq: SequenceState, own_lengths: list[int], limit: int) -> int:
        """The longest prefix, up to `limit`, that each stage holds in its own cache or in blocks that others filled.

        The length is a whole number of blocks. It is 0 if the blocks of others add nothing.
        """
        num_own_blocks = min(own_lengths) // BLOCK_SIZE
        max_blocks = limit // BLOCK_SIZE
        if not self.capacity.sharing or num_own_blocks >= max_blocks:
            return 0

        # Go forwards through the block table for as long as every stage holds the next block.
        if seq.request.window:  # it has no such table
            num_blocks = max_blocks
        else:
            num_blocks = num_own_blocks
            table = self.blocks.tables[seq.key]
            while num_blocks < max_blocks:
                lacking = _stages_short_of((num_blocks + 1) * BLOCK_SIZE, own_lengths)
                if lacking & ~self.blocks.pool.holders(table[num_blocks]):
                    break
                num_blocks += 1

        # Go back from there to a length at which every stage also holds the whole of each window.
        while num_blocks > num_own_blocks:
            length = num_blocks * BLOCK_SIZE
            hole = self._hole_in_windows(seq, length, _stages_short_of(length, own_lengths))
            if hole is None:
                return length
            num_blocks = hole
        return 0

    def _hole_in_windows(self, seq: SequenceState, position: int, stages: StageMask) -> int | None:
        """The index of a block in the windows at `position` that one of `stages` does not hold, or None.

        Each window is searched from its end.
        """
        name_of = self._name_of(seq)
        for manager in self._window_managers(seq):
            for index in reversed(manager.attended_indices(seq.key, position)):
                if stages & ~manager.holders(seq.key, index, name_of):
                    return index
        return None

    # A new epoch

    def reset(
        self, runners: Sequence[RunnerInfo], sequences: Iterable[SequenceState], cached: Sequence[Mapping[int, int]]
    ) -> set[int]:
        """Begin an epoch. For each stage, `cached` maps a sequence's key to the positions that the stage holds.

        A replacement stage may have less memory. Returns the keys that no longer fit, which the caller must free.
        """
        capacity = Capacity.of(runners)
        self.capacity = capacity
        self._runners = runners
        self.blocks.sharing = capacity.sharing
        self.kept_states = KeptStates(capacity.num_kept_states)
        keys_beyond_pool = self.blocks.reset(capacity.num_blocks, capacity.num_slots, capacity.max_idle)
        if capacity.window:
            self._layer_reach = self._layer_reach or capacity.window
            self.layer_windows.pool.reset(capacity.num_window_blocks, capacity.max_idle)

        for seq in sequences:
            if seq not in self:
                continue
            self._open_windows(seq)
            lengths = [stage_lengths.get(seq.key, 0) for stage_lengths in cached]
            seq.start_over(num_cached=lengths)
            for stage, length in enumerate(lengths):
                self.mark(seq, 0, length, stage, past=True)
        return keys_beyond_pool | self.request_windows.keys_beyond_pool() | self.layer_windows.keys_beyond_pool()


def _stages_short_of(length: int, own_lengths: Sequence[int]) -> StageMask:
    """The stages whose own cache of a sequence has fewer than `length` positions."""
    stages = 0
    for stage, own_length in enumerate(own_lengths):
        if own_length < length:
            stages |= 1 << stage
    return stages

"""What a stage's successor can run while the pipeline still works: the positions whose input is on record.

The successor has a cache of its own, with the pipeline's block ids. It fills that in rounds. Each round begins with a
`sync`, and then keeps to the block tables of that moment, whatever the scheduler does with those blocks meanwhile.
What the last round leaves is an ordinary recovery's work.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rayresume.core import recovery
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.messages import Open, Read, Reuse, Step
from rayresume.core.request_state import SequenceState
from rayresume.core.runner import CacheKind, OutputKind, RunnerInfo
from rayresume.core.sched.scheduler import Scheduler

FindRecords = Callable[[SequenceState], list[Read]]


class _Snapshot(NamedTuple):
    """A sequence as it was when the round began."""

    seq: SequenceState
    opened: Open
    num_computed: int


class Round:
    def __init__(self, scheduler: Scheduler, successor: RunnerInfo, find_records: FindRecords | None) -> None:
        """`find_records` is None for a first stage, whose input is the tokens."""
        self._max_tokens = scheduler.max_batch_tokens
        self._find_records = find_records
        self._capacity = Capacity.of([successor])
        self._shares_blocks = self._capacity.rewinds and self._capacity.sharing and scheduler.caches.capacity.sharing
        self._snapshots = []
        if successor.cache_kind is not CacheKind.NOTHING:
            for seq in scheduler.cached_sequences():
                opened = scheduler.caches.describe(seq)
                if self._can_go_early(seq, opened):
                    self._snapshots.append(_Snapshot(seq, opened, min(seq.num_computed, len(seq.tokens) - 1)))
        self._filled: set[int] = set()  # the blocks that the successor holds whole

    def _can_go_early(self, seq: SequenceState, opened: Open) -> bool:
        """A window has no blocks left for its first positions, and a search keeps replacing its sequences."""
        capacity = self._capacity
        if seq.request.window or capacity.window or seq.request.output_kind is OutputKind.CANDIDATES:
            return False
        return opened.slot < capacity.num_slots and max(opened.blocks, default=0) < capacity.num_blocks

    @property
    def sequences(self) -> list[Open]:
        """For the successor's `sync`."""
        return [snapshot.opened for snapshot in self._snapshots]

    def steps(self, held: Mapping[int, int], epoch: int, concurrency: int) -> Iterator[Step]:
        """`held` is the answer to that `sync`. Each step is made only when it is asked for."""

        def new_step() -> Step:
            return Step(epoch=epoch, ops=[], pieces=[], reads={}, unrecorded={}, concurrency=concurrency)

        for opened in self.sequences:
            self._note_filled(opened, held.get(opened.key, 0))
        step = new_step()
        room = self._max_tokens
        # The youngest go first, so that the oldest have ended before their turn.
        for snapshot in reversed(self._snapshots):
            opened = snapshot.opened
            key = opened.key
            if snapshot.seq.key != key:
                continue
            start = held.get(key, 0)
            num_reused = self._num_reusable(snapshot)
            if num_reused > start:
                step.ops.append(Reuse(key, num_reused))
                start = num_reused
            reads, last_stop = self._input_from(snapshot, start)

            unsplittable = opened.context.prompt.unsplittable_length
            while start < last_stop and unsplittable <= last_stop:
                stop = min(last_stop, max(start + room, unsplittable))
                if step.pieces and (room <= 0 or stop - start > room):
                    yield step
                    step = new_step()
                    room = self._max_tokens
                    continue
                step.pieces.append((key, start, opened.tokens[start:stop], 0, 0))
                step.unrecorded[key] = []  # The stage that it succeeds has recorded the output.
                if reads:
                    step.reads[key] = recovery.clip_reads(reads, start, stop)
                self._note_filled(opened, stop)
                room -= stop - start
                start = stop
        if step.pieces or step.ops:
            yield step

    def _input_from(self, snapshot: _Snapshot, start: int) -> tuple[list[Read], int]:
        """The records to read, and how far the input goes on from `start` without a gap."""
        stop = min(snapshot.num_computed, BLOCK_SIZE * len(snapshot.opened.blocks))
        if self._find_records is None or start >= stop:
            return [], stop
        reads = self._find_records(snapshot.seq)
        gaps = recovery.gaps(reads, start, stop)
        return reads, gaps[0].start if gaps else stop

    def _note_filled(self, opened: Open, length: int) -> None:
        if self._shares_blocks:
            self._filled.update(opened.blocks[: length // BLOCK_SIZE])

    def _num_reusable(self, snapshot: _Snapshot) -> int:
        """The length of the prefix whose blocks are filled, be it by this sequence or by others."""
        blocks = snapshot.opened.blocks[: snapshot.num_computed // BLOCK_SIZE]
        num_blocks = next((index for index, block in enumerate(blocks) if block not in self._filled), len(blocks))
        length = BLOCK_SIZE * num_blocks
        return length if length >= snapshot.opened.context.prompt.unsplittable_length else 0

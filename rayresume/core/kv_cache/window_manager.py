"""The blocks of sequences that attend only to a window: in a model's windowed layers, or by a request's options.

A sequence takes them piece by piece, and releases them once they have left its window. While a replacement catches up,
the table has two live parts beside the sink: where the replay has got to, and the window that the other stages hold.
"""

from dataclasses import dataclass, field

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_manager import NameOf, unnamed
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.core.options import Window
from rayresume.core.runner import Pool

WindowTable = dict[int, int]  # from a block's index in its sequence


def most_window_blocks(window: Window) -> int:
    """What a sequence needs to run one more position."""
    return blocks_for(window.sink) + blocks_for(window.recent) + 1


def layer_window(reach: int, asked: Window | None = None) -> Window:
    """What to keep for layers that see no further back than `reach`, under a request's own window."""
    return min(filter(None, (Window(reach), asked)), key=most_window_blocks)


@dataclass(slots=True)
class _Windowed:
    window: Window
    table: WindowTable = field(default_factory=dict)
    first_kept: int = 0  # no block from this index on was ever released
    first_held: int = 0  # at most, the sink aside, so that `release` need not search on every step

    def oldest(self, position: int) -> int:
        """The index of the block where a position's recent ones begin."""
        return max(0, position - self.window.recent + 1) // BLOCK_SIZE


class WindowManager:
    def __init__(self, kind: Pool, pool: BlockPool) -> None:
        self.kind, self.pool = kind, pool
        self._sequences: dict[int, _Windowed] = {}  # by key

    @property
    def is_used(self) -> bool:
        return bool(self._sequences)

    def open(self, key: int, window: Window) -> None:
        self._sequences.setdefault(key, _Windowed(window))

    def table(self, key: int) -> WindowTable:
        return self._sequences[key].table

    def behind(self, key: int, position: int) -> list[int]:
        """The indices of the blocks that a position attends to, itself aside."""
        seq = self._sequences[key]
        oldest = seq.oldest(position)
        return [*range(min(blocks_for(seq.window.sink), oldest)), *range(oldest, blocks_for(position))]

    def was_kept(self, key: int, index: int) -> bool:
        """Whether a block has been the sequence's ever since it first took one there."""
        seq = self._sequences[key]
        return not blocks_for(seq.window.sink) <= index < seq.first_kept

    def can_resume(self, key: int, position: int) -> bool:
        """Whether a stage that has run a sequence as far as `position` can go on from there."""
        seq = self._sequences[key]
        return seq.oldest(position) >= seq.first_kept

    def reach(self, key: int, start: int, stop: int) -> int:
        """How far towards `stop` the free blocks go."""
        missing = self._missing(key, start, stop)[self.pool.num_free :]
        return max(start, missing[0] * BLOCK_SIZE) if missing else stop

    def allocate(self, key: int, start: int, stop: int, name_of: NameOf = unnamed) -> WindowTable:
        """Give positions `start..stop` their blocks, and return those that this added."""
        return self._acquire(key, self._missing(key, start, stop), name_of)

    def holders(self, key: int, index: int, name_of: NameOf) -> int:
        """Of the block that a sequence has there, or else would get."""
        table = self.table(key)
        return self.pool.holders(table[index] if index in table else self.pool.find(name_of(index)))

    def attach(self, key: int, position: int, name_of: NameOf) -> WindowTable:
        """Skip to `position`, whose window others have computed."""
        self.release(key, position)
        return self._acquire(key, [at for at in self.behind(key, position) if at not in self.table(key)], name_of)

    def can_fork(self, child: int, parent: int, length: int, num_shared: int) -> bool:
        num_copied = sum(index >= num_shared for index in self.behind(parent, length))
        return not self.table(child) and self.can_resume(parent, length) and num_copied <= self.pool.num_free

    def fork(self, child: int, parent: int, length: int, num_shared: int) -> list[tuple[int, int]]:
        """Give a new sequence its parent's window at `length`. Returns the blocks to copy."""
        source, table = self.table(parent), self.table(child)
        self.release(child, length)
        for index in self.behind(parent, length):
            table[index] = self.pool.share(source[index]) if index < num_shared else self.pool.acquire()
        return [(source[index], block) for index, block in table.items() if index >= num_shared]

    def release(self, key: int, position: int) -> None:
        """Give up the blocks that no position from this one on attends to."""
        seq = self._sequences[key]
        first, sink = seq.oldest(position), blocks_for(seq.window.sink)
        if first > max(seq.first_held, sink):
            seq.first_held, seq.first_kept = first, max(first, seq.first_kept)
            for index in [index for index in seq.table if sink <= index < first]:
                self.pool.release(seq.table.pop(index))

    def free(self, key: int) -> None:
        for _, block in sorted(self._sequences.pop(key).table.items(), reverse=True):
            self.pool.release(block)

    def outside(self) -> set[int]:
        """The sequences that hold a block beyond the pool, which has shrunk."""
        size = self.pool.num_blocks
        return {key for key, seq in self._sequences.items() if max(seq.table.values(), default=-1) >= size}

    def _missing(self, key: int, start: int, stop: int) -> list[int]:
        table = self.table(key)
        return [index for index in range(start // BLOCK_SIZE, blocks_for(stop)) if index not in table]

    def _acquire(self, key: int, indices: list[int], name_of: NameOf) -> WindowTable:
        seq, added = self._sequences[key], {index: self.pool.acquire(name_of(index)) for index in indices}
        seq.table |= added
        seq.first_held = min([seq.first_held, *indices])
        return added

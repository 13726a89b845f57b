"""The blocks of the layers that attend only to the latest positions. They have a pool of their own.

A sequence takes them piece by piece, and releases them once they have left its window. While a replacement catches up,
the table has two live parts: where the replay has got to, and the window that the other stages still hold.
"""

from collections import defaultdict

from rayresume.core.block_manager import BLOCK_SIZE, NameOf, blocks_for, unnamed
from rayresume.core.block_pool import NO_LIMIT, BlockPool

WindowTable = dict[int, int]  # from a block's index in its sequence


def most_window_blocks(window: int) -> int:
    """What a sequence needs to run one more position."""
    return blocks_for(window) + 1


class WindowManager:
    def __init__(self, window: int, num_blocks: int = 0) -> None:
        self.window, self.pool = window, BlockPool(num_blocks)
        self.tables: dict[int, WindowTable] = defaultdict(dict)  # by sequence key
        self._first_kept: dict[int, int] = {}  # no block from this index on was ever released
        self._first_held: dict[int, int] = {}  # at most, so that `release` need not search on every step

    def behind(self, position: int) -> range:
        """The indices of the blocks that a position attends to, itself aside."""
        return range(max(0, position - self.window + 1) // BLOCK_SIZE, blocks_for(position))

    def first_kept(self, key: int) -> int:
        return self._first_kept.get(key, 0)

    def can_resume(self, key: int, position: int) -> bool:
        """Whether a stage that has run a sequence as far as `position` can go on from there."""
        return self.behind(position).start >= self.first_kept(key)

    def reach(self, key: int, start: int, stop: int) -> int:
        """How far towards `stop` the free blocks go."""
        missing = self._missing(key, start, stop)[self.pool.num_free :]
        return max(start, missing[0] * BLOCK_SIZE) if missing else stop

    def allocate(self, key: int, start: int, stop: int, name_of: NameOf = unnamed) -> WindowTable:
        """Give positions `start..stop` their blocks, and return those that this added."""
        added = {index: self.pool.acquire(name_of(index)) for index in self._missing(key, start, stop)}
        self.tables[key] |= added
        self._first_held[key] = min(start // BLOCK_SIZE, self._first_held.get(key, 0))
        return added

    def holders(self, key: int, index: int, name_of: NameOf) -> int:
        """Of the block that a sequence has there, or else would get."""
        table = self.tables[key]
        return self.pool.holders(table[index] if index in table else self.pool.find(name_of(index)))

    def attach(self, key: int, position: int, name_of: NameOf) -> WindowTable:
        """Skip to `position`, whose window others have computed."""
        self.release(key, position)
        return self.allocate(key, self.behind(position).start * BLOCK_SIZE, position, name_of)

    def fork(self, child: int, parent: int, length: int, num_shared: int) -> list[tuple[int, int]] | None:
        """Give a new sequence its parent's window at `length`. Returns the blocks to copy, or None if it can't."""
        source, table, indices = self.tables[parent], self.tables[child], self.behind(length)
        copied = range(max(indices.start, num_shared), indices.stop)
        if table or not self.can_resume(parent, length) or len(copied) > self.pool.num_free:
            return None
        self.release(child, length)
        table |= {
            index: self.pool.acquire() if index in copied else self.pool.share(source[index]) for index in indices
        }
        return [(source[index], table[index]) for index in copied]

    def release(self, key: int, position: int) -> None:
        """Give up the blocks that no position from this one on attends to."""
        table, first = self.tables[key], self.behind(position).start
        if first > self._first_held.get(key, 0):
            self._first_held[key], self._first_kept[key] = first, max(first, self.first_kept(key))
            for index in [index for index in table if index < first]:
                self.pool.release(table.pop(index))

    def free(self, key: int) -> None:
        self._first_kept.pop(key, None)
        self._first_held.pop(key, None)
        for _, block in sorted(self.tables.pop(key, {}).items(), reverse=True):
            self.pool.release(block)

    def reset(self, num_blocks: int, max_idle: int = NO_LIMIT) -> set[int]:
        """As on `BlockManager`."""
        self.pool.reset(num_blocks, max_idle)
        return {key for key, table in self.tables.items() if max(table.values(), default=-1) >= num_blocks}

    def _missing(self, key: int, start: int, stop: int) -> list[int]:
        table = self.tables[key]
        return [index for index in range(start // BLOCK_SIZE, blocks_for(stop)) if index not in table]

"""The one owner of KV memory. Every stage has a pool with the same block ids, and is told each sequence's table.

A table only grows. A fork shares its parent's full blocks, and gets a copy of the block that it will write into.
So a shared block is only ever written again by a replay, with the same values.
"""

import heapq
from collections import Counter

from rayresume.core.runner import Copies

BLOCK_SIZE = 16  # positions in a block
NO_LIMIT = 1 << 62


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class BlockManager:
    """Each sequence also takes a slot, for recurrent state. With `sharing` off, a fork copies every block."""

    def __init__(self, num_blocks: int = 0, num_slots: int = NO_LIMIT, sharing: bool = True) -> None:
        self.num_blocks, self.num_slots, self.sharing = num_blocks, num_slots, sharing
        self.tables: dict[int, list[int]] = {}  # by sequence key
        self.slots: dict[int, int] = {}
        self._freed_slots: list[int] = []  # a heap
        self._references: Counter[int] = Counter()
        self._freed: list[int] = []  # used again first: on a CPU, a block that was never written takes no memory
        self._next_unused = 0

    @property
    def num_free(self) -> int:
        """Negative if the pool has shrunk below what is in use."""
        return self.num_blocks - len(self._references)

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - len(self.slots)

    def num_needed(self, key: int | None, length: int, forked_at: int = 0) -> int:
        """The free blocks that a sequence needs to hold `length` positions. A new one may be a fork."""
        if key in self.tables:
            return max(0, blocks_for(length) - len(self.tables[key]))
        return blocks_for(length) - self._num_shared(forked_at)

    def allocate(self, key: int, length: int) -> list[int]:
        """Make a sequence's table hold `length` positions, and return the blocks that this added."""
        if self.num_needed(key, length) > self.num_free:
            raise MemoryError(f"Too few of the KV cache's {self.num_blocks} blocks are free for {length} positions.")
        if key not in self.tables:
            self._open(key, [])
        table = self.tables[key]
        added = [self._take() for _ in range(blocks_for(length) - len(table))]
        table += added
        return added

    def fork(self, child: int, parent: int, length: int) -> None:
        """Start a new sequence's table with the blocks that the first `length` positions of `parent` fill."""
        self._open(child, self.tables[parent][: self._num_shared(length)])
        self._references.update(self.tables[child])

    def plan_copies(self, child: int, parent: int, length: int) -> tuple[int, Copies]:
        """The copies that give `child` the first `length` positions of `parent`.

        Also returns how many positions they do give. That is fewer where a copy would overwrite a shared block.
        """
        copies = Copies([], (self.slots[parent], self.slots[child]))
        for index, (source, target) in enumerate(zip(self.tables[parent], self.tables[child], strict=False)):
            if index * BLOCK_SIZE >= length:
                break
            if source != target:
                if self._references[target] > 1:
                    return index * BLOCK_SIZE, copies
                copies.blocks.append((source, target))
        return length, copies

    def free(self, key: int) -> None:
        heapq.heappush(self._freed_slots, self.slots.pop(key))
        for block in reversed(self.tables.pop(key)):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block < self.num_blocks:
                    self._freed.append(block)

    def resize(self, num_blocks: int, num_slots: int = NO_LIMIT) -> set[int]:
        """Returns the sequences that hold a block or a slot beyond the new sizes. The caller must free them."""
        self.num_blocks, self.num_slots, self._next_unused = num_blocks, num_slots, min(self._next_unused, num_blocks)
        self._freed = [block for block in self._freed if block < num_blocks]
        outside = {key for key, table in self.tables.items() if max(table, default=-1) >= num_blocks}
        return outside | {key for key, slot in self.slots.items() if slot >= num_slots}

    def check_no_leaks(self) -> None:
        """For when no sequence should hold a block."""
        if self.tables or self._references or len(self._freed) != self._next_unused:
            raise AssertionError(f"KV blocks leaked: {self._next_unused - len(self._freed)} are not free.")

    def _open(self, key: int, table: list[int]) -> None:
        """The sequence gets the lowest free slot."""
        if self.num_free_slots < 1:
            raise MemoryError(f"All {self.num_slots} slots of recurrent state are taken.")
        self.slots[key] = heapq.heappop(self._freed_slots) if self._freed_slots else len(self.slots)
        self.tables[key] = table

    def _num_shared(self, length: int) -> int:
        return length // BLOCK_SIZE if self.sharing else 0

    def _take(self) -> int:
        if self._freed:
            block = self._freed.pop()
        else:
            block, self._next_unused = self._next_unused, self._next_unused + 1
        self._references[block] = 1
        return block

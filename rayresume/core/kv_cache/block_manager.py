"""Each sequence's block table and slot. Every stage has a pool with the same block ids, and is told the tables.

A table only grows. Sequences share a block when they ask for the same name, or when one is a fork of the other. Only
full blocks are shared, so a shared block is only ever written again with the same values.

Tables that keep only a window are in a `WindowManager`.
"""

import heapq
from collections.abc import Callable

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_pool import NO_LIMIT, BlockPool
from rayresume.core.runner import Copies, Pool

NameOf = Callable[[int], bytes | None]  # from a block's index in a sequence to its name, if it has one


def unnamed(index: int) -> None:
    """The `NameOf` for a sequence whose blocks stay out of the prefix cache."""


class BlockManager:
    """Gives each sequence a block table, and a slot for its recurrent state.

    With `sharing` off, a fork copies all of its parent's blocks.
    """

    def __init__(self, num_blocks: int = 0, num_slots: int = NO_LIMIT, sharing: bool = True) -> None:
        self.pool = BlockPool(num_blocks)
        self.num_slots = num_slots
        self.sharing = sharing
        self.tables: dict[int, list[int]] = {}  # by sequence key
        self.slots: dict[int, int] = {}  # by sequence key
        self._freed_slots: list[int] = []  # a heap

    @property
    def num_free(self) -> int:
        return self.pool.num_free

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - len(self.slots)

    def num_shared(self, length: int) -> int:
        """The number of blocks that a fork at `length` shares with its parent."""
        return length // BLOCK_SIZE if self.sharing else 0

    def num_needed(self, key: int | None, length: int, forked_at: int = 0, name_of: NameOf = unnamed) -> int:
        """The number of free blocks that a sequence needs to hold `length` positions.

        If the sequence has no table yet, `forked_at` is the length at which it will fork from its parent.
        """
        num_held = len(self.tables[key]) if key in self.tables else self.num_shared(forked_at)
        num_needed = 0
        for index in range(num_held, blocks_for(length)):
            block = self.pool.find(name_of(index))
            if not self.pool.references(block):  # sharing a block that is already in use takes no free block
                num_needed += 1
        return num_needed

    def allocate(self, key: int, length: int, name_of: NameOf = unnamed) -> list[int]:
        """Make a sequence's table hold `length` positions, and return the blocks that this added."""
        if self.num_needed(key, length, name_of=name_of) > self.num_free:
            raise MemoryError(f"Too few of the {self.pool.num_blocks} KV blocks are free for {length} positions.")
        if key not in self.tables:
            self._open(key, [])
        table = self.tables[key]
        added = [self.pool.acquire(name_of(index)) for index in range(len(table), blocks_for(length))]
        table += added
        return added

    def fork(self, child: int, parent: int, length: int) -> None:
        """Start a new sequence's table with the blocks that the first `length` positions of `parent` fill."""
        shared = self.tables[parent][: self.num_shared(length)]
        self._open(child, shared)
        for block in shared:
            self.pool.share(block)

    def plan_copies(self, child: int, parent: int, length: int) -> tuple[int, Copies]:
        """Plan the copies that give `child` the first `length` positions of `parent`.

        Returns the number of positions that the child gets, and the copies. The number is below `length` if a copy
        would have overwritten a block that another sequence uses, or whose values a stage holds.
        """
        copies = Copies(blocks=[[] for _ in Pool], slots=(self.slots[parent], self.slots[child]))
        for index, (source, target) in enumerate(zip(self.tables[parent], self.tables[child], strict=False)):
            block_start = index * BLOCK_SIZE
            if block_start >= length:
                break
            if source == target:
                continue
            if self.pool.references(target) > 1 or self.pool.holders(target):
                return block_start, copies
            copies.blocks[Pool.FULL].append((source, target))
        return length, copies

    def free(self, key: int) -> None:
        """Release a sequence's slot and blocks. The last block goes first, so that a prefix is evicted last."""
        heapq.heappush(self._freed_slots, self.slots.pop(key))
        for block in reversed(self.tables.pop(key)):
            self.pool.release(block)

    def reset(self, num_blocks: int, num_slots: int = NO_LIMIT, max_idle: int = NO_LIMIT) -> set[int]:
        """Take new sizes. Returns the keys that hold a block or a slot beyond them, which the caller must free."""
        self.pool.reset(num_blocks, max_idle)
        self.num_slots = num_slots
        beyond_blocks = {key for key, table in self.tables.items() if table and max(table) >= num_blocks}
        beyond_slots = {key for key, slot in self.slots.items() if slot >= num_slots}
        return beyond_blocks | beyond_slots

    def _open(self, key: int, table: list[int]) -> None:
        """Add a sequence with this table, and give it the lowest free slot."""
        if self.num_free_slots < 1:
            raise MemoryError(f"All {self.num_slots} slots of recurrent state are taken.")
        if self._freed_slots:
            self.slots[key] = heapq.heappop(self._freed_slots)
        else:
            self.slots[key] = len(self.slots)
        self.tables[key] = table

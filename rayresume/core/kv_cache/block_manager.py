"""The one owner of KV memory. Every stage has a pool with the same block ids, and is told each sequence's table.

A table only grows. Sequences share a block by its name, or as a fork shares its parent's. Only full blocks are shared,
so one is only ever written again with the same values. Tables that keep only a window are a `WindowManager`'s.
"""

import heapq
from collections.abc import Callable

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_pool import NO_LIMIT, BlockPool
from rayresume.core.runner import Copies, Pool

NameOf = Callable[[int], bytes | None]  # from a block's index in a sequence


def unnamed(index: int) -> None:
    return None


class BlockManager:
    """Each sequence also takes a slot, for recurrent state. With `sharing` off, a fork copies every block."""

    def __init__(self, num_blocks: int = 0, num_slots: int = NO_LIMIT, sharing: bool = True) -> None:
        self.pool, self.num_slots, self.sharing = BlockPool(num_blocks), num_slots, sharing
        self.tables: dict[int, list[int]] = {}  # by sequence key
        self.slots: dict[int, int] = {}
        self._freed_slots: list[int] = []  # a heap

    @property
    def num_free(self) -> int:
        return self.pool.num_free

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - len(self.slots)

    def num_shared(self, length: int) -> int:
        """The blocks that a fork at `length` shares with its parent."""
        return length // BLOCK_SIZE if self.sharing else 0

    def num_needed(self, key: int | None, length: int, forked_at: int = 0, name_of: NameOf = unnamed) -> int:
        """The free blocks that a sequence needs to hold `length` positions. A new one may be a fork."""
        pool, num_held = self.pool, len(self.tables[key]) if key in self.tables else self.num_shared(forked_at)
        return sum(not pool.references(pool.find(name_of(index))) for index in range(num_held, blocks_for(length)))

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
        self._open(child, self.tables[parent][: self.num_shared(length)])
        for block in self.tables[child]:
            self.pool.share(block)

    def plan_copies(self, child: int, parent: int, length: int) -> tuple[int, Copies]:
        """The copies that give `child` the first `length` positions of `parent`.

        Also returns how many positions they do give. That is fewer where a copy would spoil a block for others.
        """
        copies = Copies([[] for _ in Pool], (self.slots[parent], self.slots[child]))
        for index, (source, target) in enumerate(zip(self.tables[parent], self.tables[child], strict=False)):
            if index * BLOCK_SIZE >= length:
                break
            if source != target:
                if self.pool.references(target) > 1 or self.pool.holders(target):
                    return index * BLOCK_SIZE, copies
                copies.blocks[Pool.FULL].append((source, target))
        return length, copies

    def free(self, key: int) -> None:
        heapq.heappush(self._freed_slots, self.slots.pop(key))
        for block in reversed(self.tables.pop(key)):  # so that a prefix outlasts what follows it
            self.pool.release(block)

    def reset(self, num_blocks: int, num_slots: int = NO_LIMIT, max_idle: int = NO_LIMIT) -> set[int]:
        """Returns the sequences that hold a block or a slot beyond the new sizes. The caller must free them."""
        self.pool.reset(num_blocks, max_idle)
        self.num_slots = num_slots
        outside = {key for key, table in self.tables.items() if max(table, default=-1) >= num_blocks}
        return outside | {key for key, slot in self.slots.items() if slot >= num_slots}

    def _open(self, key: int, table: list[int]) -> None:
        """The sequence gets the lowest free slot."""
        if self.num_free_slots < 1:
            raise MemoryError(f"All {self.num_slots} slots of recurrent state are taken.")
        self.slots[key] = heapq.heappop(self._freed_slots) if self._freed_slots else len(self.slots)
        self.tables[key] = table

"""The one owner of KV memory. Every stage has a pool with the same block ids, and is told each sequence's table.

A table only grows. A fork shares its parent's full blocks, and gets a copy of the block that it will write into.
So a shared block is only ever written again by a replay, with the same values.
"""

from collections import Counter

BLOCK_SIZE = 16  # positions in a block


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class BlockManager:
    """Each sequence also takes `state_blocks`, for recurrent state. With `sharing` off, a fork copies every block."""

    def __init__(self, num_blocks: int = 0, state_blocks: int = 0, sharing: bool = True) -> None:
        self.num_blocks, self.state_blocks, self.sharing = num_blocks, state_blocks, sharing
        self.tables: dict[int, list[int]] = {}  # by sequence key
        self._references: Counter[int] = Counter()
        self._freed: list[int] = []  # used again first: on a CPU, a block that was never written takes no memory
        self._next_unused = 0

    @property
    def num_free(self) -> int:
        """Negative if the pool has shrunk below what is in use."""
        return self.num_blocks - len(self._references) - self.state_blocks * len(self.tables)

    def num_needed(self, key: int | None, length: int, forked_at: int = 0) -> int:
        """The free blocks that a sequence needs to hold `length` positions. A new one may be a fork."""
        if key in self.tables:
            return max(0, blocks_for(length) - len(self.tables[key]))
        return blocks_for(length) - self._num_shared(forked_at) + self.state_blocks

    def allocate(self, key: int, length: int) -> list[int]:
        """Make a sequence's table hold `length` positions, and return the blocks that this added."""
        if self.num_needed(key, length) > self.num_free:
            raise MemoryError(f"Too few of the KV cache's {self.num_blocks} blocks are free for {length} positions.")
        table = self.tables.setdefault(key, [])
        added = [self._take() for _ in range(blocks_for(length) - len(table))]
        table += added
        return added

    def fork(self, child: int, parent: int, length: int) -> None:
        """Start a new sequence's table with the blocks that the first `length` positions of `parent` fill."""
        self.tables[child] = self.tables[parent][: self._num_shared(length)]
        self._references.update(self.tables[child])

    def plan_copies(self, child: int, parent: int, length: int) -> tuple[int, list[tuple[int, int]]]:
        """The (source, target) copies that give `child` the first `length` positions of `parent`.

        Also returns how many positions they do give. That is fewer where a copy would overwrite a shared block.
        """
        copies: list[tuple[int, int]] = []
        for index, (source, target) in enumerate(zip(self.tables[parent], self.tables[child], strict=False)):
            if index * BLOCK_SIZE >= length:
                break
            if source != target:
                if self._references[target] > 1:
                    return index * BLOCK_SIZE, copies
                copies.append((source, target))
        return length, copies

    def free(self, key: int) -> None:
        for block in reversed(self.tables.pop(key)):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block < self.num_blocks:
                    self._freed.append(block)

    def resize(self, num_blocks: int) -> set[int]:
        """Returns the sequences that hold blocks beyond the new size. The caller must free them."""
        self.num_blocks, self._next_unused = num_blocks, min(self._next_unused, num_blocks)
        self._freed = [block for block in self._freed if block < num_blocks]
        return {key for key, table in self.tables.items() if max(table, default=-1) >= num_blocks}

    def check_no_leaks(self) -> None:
        """For when no sequence should hold a block."""
        if self.tables or self._references or len(self._freed) != self._next_unused:
            raise AssertionError(f"KV blocks leaked: {self._next_unused - len(self._freed)} are not free.")

    def _num_shared(self, length: int) -> int:
        return length // BLOCK_SIZE if self.sharing else 0

    def _take(self) -> int:
        if self._freed:
            block = self._freed.pop()
        else:
            block, self._next_unused = self._next_unused, self._next_unused + 1
        self._references[block] = 1
        return block

"""The ids of one pool of KV blocks: how many sequences use each, what it is named, and which stages hold its values.

A block is in one of three states:

- In use: at least one sequence refers to it.
- Idle: no sequence refers to it, but it has a name and some stage holds its values. It counts as free, and a sequence
  can find it by its name until its id is needed for something else. The idle blocks are the prefix cache.
- Empty: it has been discarded, or has never been used.
"""

from collections import Counter, OrderedDict

NO_LIMIT = 1 << 62

StageMask = int  # a set of stages, in which bit `i` stands for stage `i`


class BlockPool:
    """Hands out block ids. The caller checks `num_free` before it acquires a block."""

    def __init__(self, num_blocks: int = 0) -> None:
        self.num_blocks = num_blocks
        self._max_idle = NO_LIMIT

        self._references: Counter[int] = Counter()  # for each block in use
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        self._discarded: list[int] = []
        self._next_unused = 0  # no block from this id on has ever been used

        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._holders: dict[int, StageMask] = {}  # the stages that have been sent all of a block's positions

    @property
    def num_free(self) -> int:
        """The number of idle and empty blocks. It is negative if the pool has shrunk below what is in use."""
        return self.num_blocks - len(self._references)

    def find(self, name: bytes | None) -> int | None:
        """The block with this name, if there is one."""
        return self._by_name.get(name) if name else None

    def references(self, block: int | None) -> int:
        """The number of sequences that use a block."""
        return 0 if block is None else self._references[block]

    def holders(self, block: int | None) -> StageMask:
        """The stages that hold a block's values."""
        return 0 if block is None else self._holders.get(block, 0)

    def acquire(self, name: bytes | None = None) -> int:
        """Take a reference to the block with this name. If there is none, it is a new block that no stage holds yet."""
        block = self.find(name)
        if block is None:
            block = self._take()
            self._give_name(block, name)
        return self.share(block)

    def share(self, block: int) -> int:
        """Take a reference to a block, and return the block."""
        self._idle.pop(block, None)
        self._references[block] += 1
        return block

    def mark(self, block: int, stages: StageMask, name: bytes | None) -> None:
        """Note that these stages hold the values of a full block."""
        self._holders[block] = self.holders(block) | stages
        self._give_name(block, name)

    def release(self, block: int) -> None:
        """Drop one reference to a block. After the last, the block stays idle if another sequence could reuse it."""
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]

        is_reusable = block in self._names and block in self._holders and block < self.num_blocks
        if not is_reusable:
            self._discard(block)
            return
        self._idle[block] = None
        if len(self._idle) > self._max_idle:
            self._evict()

    def reset(self, num_blocks: int, max_idle: int = NO_LIMIT) -> None:
        """Take new sizes, and forget what the stages hold. A block in use stays in use, even beyond the new size."""
        while self._idle:
            self._evict()
        self.num_blocks = num_blocks
        self._max_idle = max_idle
        self._next_unused = min(self._next_unused, num_blocks)
        self._discarded = [block for block in self._discarded if block < num_blocks]
        self._holders = {}

    def check_no_leaks(self) -> None:
        """Raise unless every block is free. Call it when no sequence is left."""
        num_lost = self._next_unused - len(self._discarded) - len(self._idle)
        if num_lost or self._references:
            raise AssertionError(f"KV blocks leaked: {num_lost} are not free.")

    def _give_name(self, block: int, name: bytes | None) -> None:
        """If another block has the name already, this block stays without one."""
        if name and name not in self._by_name:
            self._by_name[name] = block
            self._names[block] = name

    def _take(self) -> int:
        """Take an empty block, or else evict an idle one.

        Discarded blocks go before unused ones, because on a CPU a block that was never written takes no memory.
        """
        if self._discarded:
            return self._discarded.pop()
        if self._next_unused < self.num_blocks:
            block = self._next_unused
            self._next_unused += 1
            return block
        self._evict()
        return self._discarded.pop()

    def _evict(self) -> None:
        """Discard the idle block that was used longest ago."""
        block, _ = self._idle.popitem(last=False)
        self._discard(block)

    def _discard(self, block: int) -> None:
        self._holders.pop(block, None)
        name = self._names.pop(block, None)
        if name:
            del self._by_name[name]
        if block < self.num_blocks:
            self._discarded.append(block)

"""The ids of one pool of KV blocks: how many sequences use each, what it is named, and which stages hold its values.

A named block that nobody uses is idle. It counts as free, and keeps its values until its id is needed.
"""

from collections import Counter, OrderedDict

NO_LIMIT = 1 << 62


class BlockPool:
    def __init__(self, num_blocks: int = 0) -> None:
        self.num_blocks, self._max_idle = num_blocks, NO_LIMIT
        self._references: Counter[int] = Counter()
        self._freed: list[int] = []  # used again first: on a CPU, a block that was never written takes no memory
        self._next_unused = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._holders: dict[int, int] = {}  # a bit for each stage that has been sent all of the block's positions

    @property
    def num_free(self) -> int:
        """Negative if the pool has shrunk below what is in use."""
        return self.num_blocks - len(self._references)

    def find(self, name: bytes | None) -> int | None:
        return self._by_name.get(name) if name else None

    def references(self, block: int | None) -> int:
        return 0 if block is None else self._references[block]

    def holders(self, block: int | None) -> int:
        return 0 if block is None else self._holders.get(block, 0)

    def acquire(self, name: bytes | None = None) -> int:
        """The block of that name, which may be a new one that no stage holds yet."""
        if (block := self.find(name)) is None:
            block = self._take()
            self._name(block, name)
        return self.share(block)

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._references[block] += 1
        return block

    def mark(self, block: int, stages: int, name: bytes | None) -> None:
        """Note that these stages hold a full block."""
        self._holders[block] = self.holders(block) | stages
        self._name(block, name)

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block not in self._names or block not in self._holders or block >= self.num_blocks:
            self._discard(block)
            return
        self._idle[block] = None
        if len(self._idle) > self._max_idle:
            self._evict()

    def reset(self, num_blocks: int, max_idle: int = NO_LIMIT) -> None:
        """Take new sizes, and forget what the stages hold. Blocks in use stay so, even those beyond the pool."""
        while self._idle:
            self._evict()
        self.num_blocks, self._max_idle, self._next_unused = num_blocks, max_idle, min(self._next_unused, num_blocks)
        self._freed, self._holders = [block for block in self._freed if block < num_blocks], {}

    def check_no_leaks(self) -> None:
        """For when no block should be in use."""
        if (num_lost := self._next_unused - len(self._freed) - len(self._idle)) or self._references:
            raise AssertionError(f"KV blocks leaked: {num_lost} are not free.")

    def _name(self, block: int, name: bytes | None) -> None:
        if name and name not in self._by_name:
            self._by_name[name], self._names[block] = block, name

    def _take(self) -> int:
        if not self._freed:
            if self._next_unused < self.num_blocks:
                self._next_unused += 1
                return self._next_unused - 1
            self._evict()
        return self._freed.pop()

    def _evict(self) -> None:
        self._discard(self._idle.popitem(last=False)[0])

    def _discard(self, block: int) -> None:
        self._holders.pop(block, None)
        if name := self._names.pop(block, None):
            del self._by_name[name]
        if block < self.num_blocks:
            self._freed.append(block)

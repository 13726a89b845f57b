"""Which pages of the KV cache each sequence has. Forks share pages until they write."""

from collections import Counter
from collections.abc import Callable

from rayresume.core.runner import BLOCK_SIZE, blocks_for


class Pages:
    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        self.count, self._copy = count, copy
        self._tables: dict[int, list[int]] = {}
        self._owners: Counter[int] = Counter()
        self._returned: list[int] = []  # reused first, as a page that was never written takes no memory on a CPU

    @property
    def used(self) -> int:
        return len(self._owners)

    def claim(self, key: int, start: int, stop: int) -> list[int]:
        """Cut a sequence back to `start`, make `start..stop` its own to write, and return its table."""
        table = self._tables.setdefault(key, [])
        while len(table) > blocks_for(start):
            self._release(table.pop())
        if start % BLOCK_SIZE and self._owners[table[-1]] > 1:
            shared, table[-1] = table[-1], self._take()
            self._copy(shared, table[-1])
            self._release(shared)
        while len(table) < blocks_for(stop):
            table.append(self._take())
        return table

    def fork(self, child: int, parent: int, length: int) -> None:
        self._tables[child] = self._tables[parent][: blocks_for(length)] if length else []
        self._owners.update(self._tables[child])

    def free(self, key: int) -> None:
        for page in reversed(self._tables.pop(key, ())):
            self._release(page)

    def _take(self) -> int:
        if self.used == self.count:
            raise MemoryError(f"All {self.count} pages of the KV cache are in use.")
        page = self._returned.pop() if self._returned else self.used
        self._owners[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._owners[page] -= 1
        if not self._owners[page]:
            del self._owners[page]
            self._returned.append(page)

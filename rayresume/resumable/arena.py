"""Memory for many small copies that are freed together."""

import numpy as np

CHUNK_BYTES = 32 * 2**20  # glibc maps a block this large apart from its heap, and NumPy asks for huge pages for it.


class CopyArena:
    """Keeps copies side by side in large chunks.

    In the heap, the copies would split the gaps that a growing KV cache needs, and waste twice their own size.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")  # Not a NumPy view, because each of those would take a block in the heap.

    def copy(self, data: memoryview) -> memoryview:
        """Copy `data` into the current chunk, unless it is large. A chunk is freed with the last copy in it."""
        size = len(data)
        if size == 0 or size > CHUNK_BYTES // 4:
            return on_its_own(data)
        if size > len(self._free):
            self._free = np.empty(CHUNK_BYTES, np.uint8).data
        copy = self._free[:size]
        self._free = self._free[size:]
        copy[:] = data
        return copy


def on_its_own(data: memoryview) -> memoryview:
    """Copy `data` into memory of its own, outside any arena."""
    return np.array(data).data

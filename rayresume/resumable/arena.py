"""Memory for many small copies that are freed together."""

import numpy as np

CHUNK_BYTES = 32 * 2**20  # glibc maps a block this large apart from its heap, and NumPy asks for huge pages for it.


class CopyArena:
    """In the heap, the copies would split the gaps that a growing KV cache needs, and waste twice their own size."""

    def __init__(self) -> None:
        self._free = memoryview(b"")  # Even a view of an array has a block in the heap.

    def copy(self, data: memoryview) -> memoryview:
        """A chunk is freed with the last copy in it."""
        if not 0 < (size := len(data)) <= CHUNK_BYTES // 4:
            return on_its_own(data)
        if size > len(self._free):
            self._free = np.empty(CHUNK_BYTES, np.uint8).data
        copy, self._free = self._free[:size], self._free[size:]
        copy[:] = data
        return copy


def on_its_own(data: memoryview) -> memoryview:
    """A copy in no arena."""
    return np.array(data).data

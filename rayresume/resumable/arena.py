"""Memory for many small copies that are freed together."""

import numpy as np

CHUNK_BYTES = 32 * 2**20  # glibc maps a block this large apart from its heap, and NumPy asks for huge pages for it.


class Arena:
    """In the heap, the copies would split the gaps that a growing KV cache needs, and waste twice their own size."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def copy(self, data: np.ndarray | memoryview) -> np.ndarray:
        """Of bytes in one dimension. A chunk is freed with the last copy in it."""
        if (size := len(data)) > CHUNK_BYTES // 4:
            return np.array(data)
        if size > len(self._free):
            self._free = np.empty(CHUNK_BYTES, np.uint8)
        copy, self._free = self._free[:size], self._free[size:]
        copy[:] = data
        return copy

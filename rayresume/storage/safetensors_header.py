"""The header of a safetensors file, read without torch and without the rest of the file.

A file has three parts: the header's length in 8 bytes, the header as JSON, and the bytes of the tensors.
Nothing here checks the header's values. A damaged header raises a ValueError, a TypeError or a KeyError, either when it
is parsed or when a field is asked for, and each caller explains that in its own words.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

LENGTH_BYTES = 8
_METADATA = "__metadata__"


def header_end(first_bytes: bytes) -> int:
    """The offset at which the header ends and the tensors' bytes begin. It needs the file's first `LENGTH_BYTES`."""
    return LENGTH_BYTES + int.from_bytes(first_bytes[:LENGTH_BYTES], "little")


def encode_header(metadata: Mapping[str, str], tensors: Mapping[str, Any]) -> bytes:
    """All of a file that comes before the tensors' bytes. Each tensor has a `dtype`, a `shape` and `data_offsets`."""
    text = json.dumps({_METADATA: metadata, **tensors}, separators=(",", ":")).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


class SafetensorsHeader:
    """A file's metadata, and the type, shape and place of each of its tensors."""

    def __init__(self, text: bytes, end: int) -> None:
        """`text` is the file's bytes from `LENGTH_BYTES` to `end`, which `header_end` gives."""
        self._end = end
        self._fields = json.loads(text)
        if not isinstance(self._fields, dict):
            raise TypeError("the header is not a JSON object")

    @classmethod
    def read(cls, read_range: Callable[[int, int], bytes]) -> "SafetensorsHeader":
        """Read a header with two calls of `read_range(start, stop)`."""
        end = header_end(read_range(0, LENGTH_BYTES))
        return cls(read_range(LENGTH_BYTES, end), end)

    @property
    def metadata(self) -> dict[str, str]:
        return self._fields[_METADATA]

    def tensor_names(self) -> list[str]:
        return [name for name in self._fields if name != _METADATA]

    def dtype(self, name: str) -> str:
        """The format's own name for the tensor's type, such as "BF16"."""
        return self._fields[name]["dtype"]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._fields[name]["shape"])

    def byte_range(self, name: str) -> tuple[int, int]:
        """Where the tensor's bytes start and stop, counted from the beginning of the file."""
        start, stop = self._fields[name]["data_offsets"]
        return self._end + start, self._end + stop

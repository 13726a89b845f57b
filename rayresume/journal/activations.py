"""Activation records: what crossed a boundary, in objects that prove themselves.

A recorded span names its tokens and a hash of all else that determines it, and counts only as far as those match
the sequence that asks. So stale writers, rejected drafts and a new split need no special case.
"""

import json
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import xxhash

from rayresume.core.messages import Extent
from rayresume.core.runner import Rows
from rayresume.storage.store import Store

VERSION = "1"  # apart from the run directory's: any other is a cache miss
FIRST_READ = 32 << 10  # most headers fit


class SpanLabel(NamedTuple):
    """Whose rows a span holds."""

    request: int
    sequence: int
    start: int
    tokens: list[int]
    history: str  # `History.before(start)`


class History:
    """A running hash of a salt, a boundary and a sequence's tokens."""

    def __init__(self, salt: str, boundary: str) -> None:
        self._seed = f"{salt}/{boundary}/".encode()
        self._hash, self._length = xxhash.xxh3_128(self._seed), 0

    def before(self, tokens: list[int], position: int) -> str:
        """Cheap while `position` grows. The tokens before the last position asked for must not have changed."""
        if position < self._length:
            self._hash, self._length = xxhash.xxh3_128(self._seed), 0
        self._hash.update(array("i", tokens[self._length : position]).tobytes())
        self._length = position
        return self._hash.hexdigest()


def encode(spans: Sequence[tuple[SpanLabel, Rows]]) -> bytes:
    index = [{**label._asdict(), "checksum": xxhash.xxh3_64_hexdigest(rows.data)} for label, rows in spans]
    metadata = {"version": VERSION, "spans": json.dumps(index, separators=(",", ":"))}
    return safetensors.numpy.save({"rows": np.concatenate([rows for _, rows in spans])}, metadata)


def read_index(store: Store, name: str, size: int) -> list[tuple[SpanLabel, Extent]]:
    """An object's spans, from its header alone. Raises ValueError if that is damaged."""
    head = store.get(name, 0, FIRST_READ)
    offset = 8 + int.from_bytes(head[:8], "little")
    if offset > size:
        raise ValueError("truncated")
    if offset > len(head):
        head += store.get(name, len(head), offset)
    try:
        header = json.loads(head[8:offset])
        if header["__metadata__"]["version"] != VERSION:
            return []
        spans, width = [], int(header["rows"]["shape"][1])
        for span in json.loads(header["__metadata__"]["spans"]):
            tokens = [int(token) for token in span["tokens"]]
            label = SpanLabel(int(span["request"]), int(span["sequence"]), int(span["start"]), tokens, span["history"])
            spans.append((label, Extent(name, offset, width * len(tokens), span["checksum"], label.start, len(tokens))))
            offset += width * len(tokens)
    except (KeyError, IndexError, TypeError, OverflowError) as error:
        raise ValueError("its header makes no sense") from error
    if offset != size:
        raise ValueError("truncated")
    return spans


def read_rows(store: Store, extents: Sequence[Extent]) -> list[Rows]:
    """Some spans of one object, in one request. Raises ValueError if any is damaged."""
    first = min(extent.offset for extent in extents)
    data = memoryview(store.get(extents[0].name, first, max(extent.offset + extent.size for extent in extents)))
    spans = [data[extent.offset - first :][: extent.size] for extent in extents]
    if any(xxhash.xxh3_64_hexdigest(span) != extent.checksum for span, extent in zip(spans, extents, strict=True)):
        raise ValueError("its checksum is wrong")
    return [np.frombuffer(span, np.uint8).reshape(e.length, -1) for span, e in zip(spans, extents, strict=True)]

"""Activation records: what crossed a boundary, in objects that prove themselves.

A recorded span names its tokens and the block before them, and serves any sequence as far as those match. So shared
prefixes, stale writers, rejected drafts and a new split need no special case.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from rayresume.core.blocks import BLOCK_SIZE, BlockNames
from rayresume.core.messages import Extent, Origin
from rayresume.core.runner import Rows
from rayresume.storage.store import Store

VERSION = "2"  # apart from the run directory's: any other is a cache miss
FIRST_READ = 32 << 10  # most headers fit


class SpanLabel(NamedTuple):
    """All that determines a span's rows, given the boundary."""

    request: int  # that it was computed for
    scope: str
    parent: bytes  # the name of the block before the one that it starts in
    start: int
    tokens: list[int]  # from the beginning of the block that it starts in

    @classmethod
    def of(cls, origin: Origin, names: BlockNames, tokens: list[int], start: int, stop: int) -> "SpanLabel":
        parent = names.before(tokens, start)
        return cls(origin.request, origin.scope, parent, start, tokens[start - start % BLOCK_SIZE : stop])

    @property
    def stop(self) -> int:
        return self.start - self.start % BLOCK_SIZE + len(self.tokens)


def encode(spans: Sequence[tuple[SpanLabel, Rows]]) -> bytes:
    """A safetensors file with one tensor. That library would copy the rows three times, and hold the GIL."""
    labels = [
        (request, scope, parent.hex(), start, tokens, xxhash.xxh3_64_hexdigest(rows.data))
        for (request, scope, parent, start, tokens), rows in spans
    ]
    index = json.dumps(labels, separators=(",", ":"))
    shape = sum(len(rows) for _, rows in spans), spans[0][1].shape[1]
    metadata = {"version": VERSION, "spans": index, "checksum": xxhash.xxh3_64_hexdigest(index.encode())}
    tensor = {"dtype": "U8", "shape": shape, "data_offsets": [0, shape[0] * shape[1]]}
    header = json.dumps({"__metadata__": metadata, "rows": tensor}, separators=(",", ":")).encode()
    return b"".join([len(header).to_bytes(8, "little"), header, *(rows.data for _, rows in spans)])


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
        metadata, width, spans = header["__metadata__"], int(header["rows"]["shape"][1]), []
        if metadata["version"] != VERSION:
            return []
        if xxhash.xxh3_64_hexdigest(metadata["spans"].encode()) != metadata["checksum"]:
            raise ValueError("its header's checksum is wrong")
        for request, scope, parent, start, tokens, checksum in json.loads(metadata["spans"]):
            label = SpanLabel(request, scope, bytes.fromhex(parent), start, tokens)
            spans.append(
                (label, Extent(name, offset, width * (label.stop - start), checksum, start, label.stop - start))
            )
            offset += spans[-1][1].size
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

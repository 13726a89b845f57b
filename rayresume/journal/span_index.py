"""The recorded spans of one boundary, by what they hold."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from rayresume.core.blocks import BLOCK_SIZE, BlockNames
from rayresume.core.messages import Extent, Read
from rayresume.core.recovery import common_prefix
from rayresume.journal.activations import RecordedSpan, SpanLabel


def _order(span: RecordedSpan) -> tuple[list[int], Extent]:
    return span.label.tokens, span.extent


class SpanIndex:
    """Finds the recorded spans that match a sequence's tokens.

    The spans that start at one place are sorted by their tokens. So the best match for a sequence is next to the place
    where its own tokens would be inserted.
    """

    def __init__(self) -> None:
        self._spans: dict[bytes, dict[int, list[RecordedSpan]]] = {}  # by parent block, and then by first position

    def add(self, span: RecordedSpan) -> None:
        by_start = self._spans.setdefault(span.label.parent, {})
        spans = by_start.setdefault(span.label.start, [])
        insort(spans, span, key=_order)

    def remove(self, span: RecordedSpan) -> None:
        label = span.label
        by_start = self._spans[label.parent]
        spans = by_start[label.start]
        del spans[bisect_left(spans, _order(span), key=_order)]
        if not spans:
            del by_start[label.start]
        if not by_start:
            del self._spans[label.parent]

    def find(self, names: BlockNames, tokens: list[int]) -> list[Read]:
        """The positions of `tokens` that are on record, in order and without overlaps."""
        reads = []
        covered = 0  # where the last read stops
        for first, limit in _lookups(names, len(tokens)):
            block_start = first - first % BLOCK_SIZE
            by_start = self._spans.get(names.parent_of(tokens, first), {})
            for start, spans in sorted(by_start.items()):
                num_matching, extent = _best_match(spans, tokens, block_start)
                read_start = max(covered, start)
                read_stop = min(block_start + num_matching, limit)
                # A few tokens that match by chance aren't worth a request to the store. A short match counts only if
                # it reaches the end of the span or of the sequence.
                is_worthwhile = num_matching >= BLOCK_SIZE or read_stop in (start + extent.length, len(tokens))
                if is_worthwhile and read_stop > read_start:
                    reads.append(Read(extent, read_start, read_stop))
                    covered = read_stop
        return reads


def _lookups(names: BlockNames, length: int) -> Iterator[tuple[int, int]]:
    """Each position at which a span's parent changes, with the position up to which such a span can be used.

    The parent changes with each block, and with each digest. Past the next digest, equal tokens prove nothing.
    """
    for part in names.parts(0, length):
        yield part.start, part.stop
        next_block = part.start - part.start % BLOCK_SIZE + BLOCK_SIZE
        for block_start in range(next_block, part.stop, BLOCK_SIZE):
            yield block_start, part.stop


def _best_match(spans: list[RecordedSpan], tokens: list[int], block_start: int) -> tuple[int, Extent]:
    """How many of the tokens from `block_start` on the best span has, and that span's extent."""

    def wanted(label: SpanLabel) -> list[int]:
        """As much of the sequence as a comparison with this label needs. A longer slice would only cost time."""
        return tokens[block_start : block_start + len(label.tokens) + 1]

    place = bisect_left(spans, True, key=lambda span: span.label.tokens >= wanted(span.label))
    neighbours = spans[max(0, place - 1) : place + 1]
    return max((common_prefix(label.tokens, wanted(label)), extent) for label, extent in neighbours)

"""The recorded spans of one boundary, by what they hold."""

from bisect import bisect_left, insort

from rayresume.core.blocks import BLOCK_SIZE, BlockNames
from rayresume.core.messages import Extent, Read
from rayresume.core.recovery import common_prefix
from rayresume.journal.activations import SpanLabel

RecordedSpan = tuple[SpanLabel, Extent]


def _order(span: RecordedSpan) -> tuple[list[int], Extent]:
    return span[0].tokens, span[1]


class SpanIndex:
    """The spans that start at one place are sorted by their tokens, so a sequence's best match is a neighbour."""

    def __init__(self) -> None:
        self._spans: dict[bytes, dict[int, list[RecordedSpan]]] = {}  # by parent block, and start

    def add(self, span: RecordedSpan) -> None:
        insort(self._spans.setdefault(span[0].parent, {}).setdefault(span[0].start, []), span, key=_order)

    def remove(self, span: RecordedSpan) -> None:
        parent, start = span[0].parent, span[0].start
        spans = self._spans[parent][start]
        del spans[bisect_left(spans, _order(span), key=_order)]
        if not spans:
            del self._spans[parent][start]
        if not self._spans[parent]:
            del self._spans[parent]

    def find(self, names: BlockNames, tokens: list[int]) -> list[Read]:
        """The positions of `tokens` that are on record, in order and without overlaps."""
        reads, covered = [], 0
        for first in range(0, len(tokens), BLOCK_SIZE):
            for start, spans in sorted(self._spans.get(names.before(tokens, first), {}).items()):
                length, extent = _best_match(spans, tokens, first)
                # A few tokens that match by chance aren't worth a request to the store.
                is_worthwhile = length >= BLOCK_SIZE or first + length in (start + extent.length, len(tokens))
                if is_worthwhile and first + length > max(covered, start):
                    reads.append(Read(extent, max(covered, start), covered := first + length))
        return reads


def _best_match(spans: list[RecordedSpan], tokens: list[int], first: int) -> tuple[int, Extent]:
    """The span that has the most of the tokens from `first` on, and how many."""

    def beside(label: SpanLabel) -> list[int]:
        return tokens[first : first + len(label.tokens) + 1]

    at = bisect_left(spans, True, key=lambda span: span[0].tokens >= beside(span[0]))
    return max((common_prefix(label.tokens, beside(label)), extent) for label, extent in spans[max(0, at - 1) : at + 1])

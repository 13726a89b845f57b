"""Shared attention: rows whose sequences begin with the same blocks read those blocks once, together.

Such rows form a bundle. Attention first takes each bundle as one tile, over the keys that its rows share, and keeps
each row's running softmax. Then each row goes on from there, over its own keys.

A row's bits don't change. The shared keys end where one of the kernel's partitions ends, so the row goes through the
same steps in the same order as it does alone.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.tiles import WHOLE, Integers, Tiles

# The keys in a partition of each attention kernel
CPU_PARTITION = 128
GPU_PARTITION = 256

BUNDLE = 16  # the most rows in a bundle. Larger ones would be too few to keep all cores busy.


class Sharing(NamedTuple):
    """A batch's bundles, as arrays on the host or as tensors on the device."""

    # `[fields of Tiles, bundles]`. A bundle's `row` counts in `members`. It stands at position 0, and its
    # `bidirectional` is the number of shared keys, so each of its queries sees exactly those.
    bundles: Any
    members: Any  # the batch's rows, bundle after bundle
    shared: Any  # for each row of the batch, the number of keys that its bundle attends to, or 0


class _Candidate(NamedTuple):
    # The last block of each partition before the tile. A block follows from all tokens up to it, so two sequences
    # that have the same block there have the same keys and values before it.
    marks: list[int]
    span: int
    rows: range


def find_sharing(tiles: Integers, tables: Sequence[Sequence[int]], num_rows: int, partition: int) -> Sharing | None:
    """`tiles` is `[fields of Tiles, tiles]`, and `tables` has a block table for each of them. None is for no bundle."""
    bundles = []
    members: list[int] = []
    shared = np.zeros(num_rows, np.int64)
    for group, partitions in _groups(_candidates(tiles, tables, partition)):
        rows = [row for candidate in group for row in candidate.rows]
        bundle = Tiles(
            span=group[0].span,
            row=len(members),
            position=0,
            length=len(rows),
            bidirectional=partitions * partition,
            recent=WHOLE.recent,
            sink=0,
        )
        bundles.append(bundle)
        members += rows
        shared[rows] = bundle.bidirectional
    if not bundles:
        return None
    return Sharing(np.array(bundles, np.int64).T.copy(), np.array(members, np.int64), shared)


def _candidates(tiles: Integers, tables: Sequence[Sequence[int]], partition: int) -> list[_Candidate]:
    """The short tiles that see all earlier keys, in an order that puts those with the same beginning side by side."""
    blocks = partition // BLOCK_SIZE
    fields = Tiles._make(tiles)
    can_share = (fields.position >= partition) & (fields.length <= BUNDLE // 2) & (fields.recent == WHOLE.recent)
    first_marks = {index: tables[index][blocks - 1] for index in np.flatnonzero(can_share).tolist()}
    counts = Counter(first_marks.values())
    indices = [index for index, mark in first_marks.items() if counts[mark] > 1]

    candidates = []
    for index, tile in zip(indices, map(Tiles._make, tiles.T[indices].tolist()), strict=True):
        marks = list(tables[index][blocks - 1 : tile.position // BLOCK_SIZE : blocks])
        candidates.append(_Candidate(marks, tile.span, range(tile.row, tile.row + tile.length)))
    return sorted(candidates, key=lambda candidate: candidate.marks)


def _groups(candidates: Sequence[_Candidate]) -> list[tuple[Sequence[_Candidate], int]]:
    """Runs of two or more candidates, each with the number of partitions that they all share."""
    groups = []
    start = 0
    while start < len(candidates):
        first = candidates[start]
        partitions = len(first.marks)
        rows = len(first.rows)
        count = 1
        for candidate in candidates[start + 1 : start + BUNDLE]:
            common = min(partitions, _common_length(first.marks, candidate.marks))
            # n candidates that share p partitions save (n - 1) * p reads. One more may lower p.
            saves_more = count * common > (count - 1) * partitions
            if not saves_more or rows + len(candidate.rows) > BUNDLE:
                break
            partitions = common
            rows += len(candidate.rows)
            count += 1
        if count > 1:
            groups.append((candidates[start : start + count], partitions))
        start += count
    return groups


def _common_length(first: list[int], second: list[int]) -> int:
    """The number of marks up to the last one that both have. It looks from the end, where most rows differ."""
    length = min(len(first), len(second))
    if first[0] != second[0]:
        return 0
    while first[length - 1] != second[length - 1]:
        length -= 1
    return length

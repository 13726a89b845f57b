"""A step's input rows: those on record in the journal, and the rest from the stage before."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rayresume.core.messages import Boundary, Extent, Read, RunRef
from rayresume.core.recovery import gaps
from rayresume.core.runner import Rows
from rayresume.errors import MissingObjectError, StoreError
from rayresume.journal.activations import read_rows
from rayresume.storage.store import Store

READERS = 8  # of recorded objects, at once


class PositionError(Exception):
    """Input that doesn't continue a cache. Computing it would give nonsense, and no other error."""


class RecordError(Exception):
    """A run's records can't be read. With no damaged `objects`, the store is down."""

    def __init__(self, message: str, run: RunRef, objects: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.run, self.objects = run, objects


def read_records(
    reads: Mapping[RunRef, list[Read]], stores: Callable[[RunRef], Store], on_progress: Callable[[], None]
) -> dict[Extent, Rows]:
    """The recorded spans that `reads` lie in, with one request for each object."""
    wanted: dict[tuple[RunRef, str], dict[Extent, None]] = defaultdict(dict)
    for run, each in reads.items():
        for read in each:
            wanted[run, read.extent.name][read.extent] = None

    def fetch(run: RunRef, name: str) -> dict[Extent, Rows]:
        extents = list(wanted[run, name])
        try:
            rows = read_rows(stores(run), extents)
        except StoreError as error:
            raise RecordError(str(error), run) from None
        except (MissingObjectError, ValueError) as error:
            raise RecordError(str(error), run, (name,)) from None
        on_progress()
        return {extent: part.copy() for extent, part in zip(extents, rows, strict=True)}

    with ThreadPoolExecutor(READERS) as readers:
        return {
            extent: rows for found in readers.map(fetch, *zip(*wanted, strict=True)) for extent, rows in found.items()
        }


def gather_rows(
    layout: list[tuple[int, int, int]], reads: Mapping[int, list[Read]], records: dict[Extent, Rows], upstream: Boundary
) -> Rows:
    """The rows of each (key, start, stop) in `layout`."""
    if not reads and layout == upstream.layout and upstream.rows is not None:
        return upstream.rows
    given, row = {}, 0
    for key, start, stop in upstream.layout:
        assert upstream.rows is not None
        given[key] = (start, stop, upstream.rows[row : row + stop - start])
        row += stop - start
    parts: list[Rows] = []
    for key, start, stop in layout:
        first, last, rows = given.get(key, (stop, stop, None))
        own = {
            read.start: records[read.extent][read.start - read.extent.start :][: read.stop - read.start]
            for read in reads.get(key, ())
        }
        for gap in gaps(reads.get(key, ()), start, stop):
            if rows is None or gap.start < first or gap.stop > last:
                raise PositionError(f"Nothing supplied positions {gap.start}..{gap.stop} of a sequence.")
            own[gap.start] = rows[gap.start - first : gap.stop - first]
        parts += (own[position] for position in sorted(own))
    return np.concatenate(parts)

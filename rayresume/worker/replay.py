"""A step's input rows: those on record in the journal, and the rest from the stage before."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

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
        self.run = run
        self.objects = objects


def read_records(
    reads: Mapping[RunRef, list[Read]], stores: Callable[[RunRef], Store], on_progress: Callable[[], None]
) -> dict[Extent, Rows]:
    """The recorded spans that `reads` lie in, with one request for each object."""
    wanted: dict[tuple[RunRef, str], dict[Extent, None]] = defaultdict(dict)  # each object's extents, once each
    for run, run_reads in reads.items():
        for read in run_reads:
            wanted[run, read.extent.name][read.extent] = None

    def fetch(run_and_name: tuple[RunRef, str]) -> dict[Extent, Rows]:
        run, name = run_and_name
        extents = list(wanted[run, name])
        try:
            rows = read_rows(stores(run), extents)
        except StoreError as error:
            raise RecordError(str(error), run) from None
        except (MissingObjectError, ValueError) as error:
            raise RecordError(str(error), run, (name,)) from None
        on_progress()
        return {extent: part.copy() for extent, part in zip(extents, rows, strict=True)}

    records: dict[Extent, Rows] = {}
    with ThreadPoolExecutor(READERS) as readers:
        for fetched in readers.map(fetch, list(wanted)):
            records |= fetched
    return records


class _Supplied(NamedTuple):
    """The rows that the stage before has computed for positions `start..stop` of a sequence."""

    start: int
    stop: int
    rows: Rows


def gather_rows(
    layout: list[tuple[int, int, int]], reads: Mapping[int, list[Read]], records: dict[Extent, Rows], upstream: Boundary
) -> Rows:
    """The input rows for each (key, start, stop) in `layout`, in order."""
    if not reads and layout == upstream.layout and upstream.rows is not None:  # no sequence is catching up
        return upstream.rows
    supplied_by_key = _split(upstream)
    parts: list[Rows] = []
    for key, start, stop in layout:
        by_position = {}
        for read in reads.get(key, ()):
            offset = read.extent.start
            by_position[read.start] = records[read.extent][read.start - offset : read.stop - offset]
        supplied = supplied_by_key.get(key)
        for gap in gaps(reads.get(key, ()), start, stop):
            if supplied is None or gap.start < supplied.start or gap.stop > supplied.stop:
                raise PositionError(f"Nothing supplied positions {gap.start}..{gap.stop} of a sequence.")
            by_position[gap.start] = supplied.rows[gap.start - supplied.start : gap.stop - supplied.start]
        parts += (by_position[position] for position in sorted(by_position))
    return np.concatenate(parts)


def _split(boundary: Boundary) -> dict[int, _Supplied]:
    supplied = {}
    row = 0
    for key, start, stop in boundary.layout:
        assert boundary.rows is not None
        supplied[key] = _Supplied(start, stop, boundary.rows[row : row + stop - start])
        row += stop - start
    return supplied

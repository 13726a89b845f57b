"""The driver's side of the activation records: what is on record, and keeping that small."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from rayresume.core.messages import Extent, Failure, Read
from rayresume.core.request_state import SequenceState
from rayresume.core.runner import Rows
from rayresume.errors import MissingObjectError, StoreError
from rayresume.journal.activations import SpanLabel, encode, read_index, read_rows
from rayresume.journal.format import ACTIVATIONS
from rayresume.journal.span_index import RecordedSpan, SpanIndex
from rayresume.storage.retry import attempt
from rayresume.storage.store import Store

log = logging.getLogger("rayresume")

Spans = list[RecordedSpan]

FALLEN_BEHIND = (
    "The stages write more activation records than the driver can index, so some are deleted unread. "
    "No result changes, but a fault would recompute those positions."
)


class ActivationIndex:
    """Built from the store's own objects, so it is right whoever wrote them."""

    REPACK_BELOW, REPACK_BYTES = 0.25, 32 << 20
    GARBAGE_SWEEPS = 12  # for which a recovery can keep garbage. In a large fleet, some replica is always in one.

    def __init__(self, store: Store, writer: str) -> None:
        self._store, self._writer, self._numbers = store, writer, count()
        self._objects: dict[str, Spans] = {}
        self._spans: dict[tuple[str, str], SpanIndex] = defaultdict(SpanIndex)  # by boundary and scope
        self._garbage: dict[str, int] = {}  # off the record and yet to be deleted, with the sweep that found it
        self._sweeps = 0
        self._unreachable = self._has_fallen_behind = False

    def find(self, boundary: str, scope: str, seq: SequenceState) -> list[Read]:
        """The positions of a sequence that are on record, in order and without overlaps."""
        return self._spans[boundary, scope].find(seq.names, seq.tokens)

    async def refresh(self, most_spans: float = math.inf) -> None:
        """Learn of the objects written since the last time. Those past `most_spans` are given up unread."""
        listed = await attempt(self._store.list, ACTIVATIONS)
        new = [name for name in listed if name not in self._objects and name not in self._garbage]
        while new and most_spans > 0:
            some, new = new[:8], new[8:]
            await asyncio.gather(*(self._index(name, listed[name]) for name in some))
            most_spans -= sum(len(self._objects.get(name, ())) for name in some)
        if new and not self._has_fallen_behind:
            self._has_fallen_behind = True
            log.warning(FALLEN_BEHIND)
        for name in new:
            self._discard(name)

    async def _index(self, name: str, size: int) -> None:
        try:
            spans = await attempt(read_index, self._store, name, size)
        except MissingObjectError:
            return
        except ValueError as error:
            self.discard_damaged(name, str(error))
            return
        if name not in self._objects and name not in self._garbage:
            self._objects[name] = spans
            for span in spans:
                self._spans[_boundary(name), span[0].scope].add(span)

    def discard_damaged(self, name: str, reason: str) -> None:
        if name not in self._garbage:
            log.warning("The activation record %s/%s is unusable (%s): recomputing.", self._store.url, name, reason)
            self._discard(name)

    def _discard(self, name: str) -> None:
        self._garbage.setdefault(name, self._sweeps)
        for span in self._objects.pop(name, []):
            self._spans[_boundary(name), span[0].scope].remove(span)

    def report(self, failure: Failure) -> None:
        """Take a stage's word that it could not read."""
        for name in failure.objects:
            self.discard_damaged(name, failure.message)
        if not failure.objects:
            log.warning("Stage %d can't read the journal (%s): recomputing.", failure.stage, failure.message)
            self._unreachable = True

    async def prepare(self, seconds: float) -> None:
        """Get ready for a recovery's plans. With the store out, nothing counts as on record."""
        try:
            if not self._unreachable:
                await asyncio.wait_for(self.refresh(), seconds)
                return
        except (StoreError, TimeoutError) as error:
            log.warning("Can't list the activation records (%s): recomputing.", str(error) or "too slow")
        self._objects, self._unreachable = {}, False
        self._spans.clear()

    async def sweep(
        self,
        is_finished: Callable[[int], bool],
        sequences: Iterable[SequenceState],
        is_catching_up: Callable[[], bool],
    ) -> None:
        """Delete the objects that nothing needs, and repack those that are mostly so.

        A span is needed until its own request finishes, and then while one of `sequences` has it in its prompt.
        """
        objects = list(self._objects.items())
        spent = {extent for _, spans in objects for label, extent in spans if is_finished(label.request)}
        spent -= await self._read_by(sequences) if spent else set()
        sparse: dict[str, list[tuple[str, Spans]]] = {}
        for name, spans in objects:
            live = [span for span in spans if span[1] not in spent]
            if not live:
                self._discard(name)
            elif _size(live) < self.REPACK_BELOW * _size(spans):
                sparse.setdefault(_boundary(name), []).append((name, live))
        for boundary, remaining in sparse.items():
            while remaining:
                await self._repack(boundary, remaining)
        # A plan made before a repack still names the old objects.
        self._sweeps += 1
        found_by = self._sweeps - self.GARBAGE_SWEEPS * is_catching_up()
        if names := sorted(name for name, sweep in self._garbage.items() if sweep <= found_by):
            await attempt(self._store.delete, names)
            for name in names:
                self._garbage.pop(name, None)

    async def _read_by(self, sequences: Iterable[SequenceState]) -> set[Extent]:
        extents: set[Extent] = set()
        for seq in sequences:
            for index in list(self._spans.values()):
                extents.update(read.extent for read in index.find(seq.names, seq.request.prompt))
            await asyncio.sleep(0)  # the engine shares this loop
        return extents

    async def _repack(self, boundary: str, objects: list[tuple[str, Spans]]) -> None:
        """Move the live spans of some of `objects`, which it consumes, into a new one."""
        moved: list[tuple[SpanLabel, Rows]] = []
        names, size = [], 0
        while objects and size < self.REPACK_BYTES:
            name, live = objects.pop()
            try:
                rows = await attempt(read_rows, self._store, [extent for _, extent in live])
            except (MissingObjectError, ValueError) as error:
                self.discard_damaged(name, str(error))
                continue
            moved += [(label, part.copy()) for (label, _), part in zip(live, rows, strict=True)]
            names.append(name)
            size += _size(live)
        if moved:
            packed = f"{ACTIVATIONS}/{boundary}/{self._writer}-{next(self._numbers):08d}.safetensors"
            data = await attempt(encode, moved)
            await attempt(self._store.put, packed, data, durable=False)
            await self._index(packed, len(data))
            for name in names:
                self._discard(name)


def _boundary(name: str) -> str:
    return name.split("/")[1]


def _size(spans: Spans) -> int:
    return sum(extent.size for _, extent in spans)

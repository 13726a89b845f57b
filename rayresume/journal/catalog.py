"""The driver's side of the activation records: what is on record, and keeping that small."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count

from rayresume.core.messages import Extent, Failure, Read
from rayresume.core.recovery import common_prefix
from rayresume.core.runner import Rows
from rayresume.errors import MissingObjectError, StoreError
from rayresume.journal.activations import History, SpanLabel, encode, read_index, read_rows
from rayresume.journal.format import ACTIVATIONS
from rayresume.storage.retry import attempt
from rayresume.storage.store import Store

log = logging.getLogger("rayresume")

Spans = list[tuple[SpanLabel, Extent]]


class ActivationIndex:
    """Built from the store's own objects, so it is right whoever wrote them."""

    REPACK_BELOW, REPACK_BYTES = 0.25, 32 << 20

    def __init__(self, store: Store, writer: str) -> None:
        self._store, self._writer, self._numbers = store, writer, count()
        self._objects: dict[str, Spans] = {}
        self._by_request: dict[tuple[str, int], dict[str, Spans]] = {}  # (boundary, request) -> name -> spans
        self._garbage: set[str] = set()  # off the record, and yet to be deleted
        self._unreachable = False

    def find(self, boundary: str, request: int, salt: str, tokens: list[int]) -> list[Read]:
        """The positions of `tokens` that are on record, in order and without overlaps."""
        objects = self._by_request.get((boundary, request))
        if not objects:
            return []
        history, reads, covered = History(salt, boundary), [], 0
        for label, extent in sorted((span for spans in objects.values() for span in spans), key=lambda s: s[1].start):
            stop = label.start + common_prefix(label.tokens, tokens[label.start : label.start + extent.length])
            if stop > max(covered, label.start) and label.history == history.before(tokens, label.start):
                reads.append(Read(extent, max(covered, label.start), stop))
                covered = stop
        return reads

    async def refresh(self) -> None:
        """Learn of the objects written since the last time."""
        listed = await attempt(self._store.list, ACTIVATIONS)
        new = [name for name in listed if name not in self._objects and name not in self._garbage]
        for first in range(0, len(new), 8):
            await asyncio.gather(*(self._index(name, listed[name]) for name in new[first : first + 8]))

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
                self._by_request.setdefault((_boundary(name), span[0].request), {}).setdefault(name, []).append(span)

    def discard_damaged(self, name: str, reason: str) -> None:
        if name not in self._garbage:
            log.warning("The activation record %s/%s is unusable (%s): recomputing.", self._store.url, name, reason)
            self._discard(name)

    def _discard(self, name: str) -> None:
        self._garbage.add(name)
        for request in {label.request for label, _ in self._objects.pop(name, [])}:
            objects = self._by_request[_boundary(name), request]
            del objects[name]
            if not objects:
                del self._by_request[_boundary(name), request]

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
        self._objects, self._by_request, self._unreachable = {}, {}, False

    async def sweep(self, is_finished: Callable[[int], bool], is_catching_up: Callable[[], bool]) -> None:
        """Delete the objects of finished requests, and repack those that are mostly so."""
        sparse: dict[str, list[tuple[str, Spans]]] = {}
        for name, spans in list(self._objects.items()):
            live = [span for span in spans if not is_finished(span[0].request)]
            if not live:
                self._discard(name)
            elif _size(live) < self.REPACK_BELOW * _size(spans):
                sparse.setdefault(_boundary(name), []).append((name, live))
        for boundary, objects in sparse.items():
            while objects:
                await self._repack(boundary, objects)
        # A plan made before a repack still names the old objects.
        if self._garbage and not is_catching_up():
            names = sorted(self._garbage)
            await attempt(self._store.delete, names)
            self._garbage.difference_update(names)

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

"""A stage's side of the activation records: rows are kept at once, and written behind by several threads."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

import numpy as np

from rayresume.core.blocks import BlockNames
from rayresume.core.messages import Origin, RunRef
from rayresume.core.runner import Rows
from rayresume.errors import StoreError
from rayresume.journal.activations import SpanLabel, encode
from rayresume.journal.format import ACTIVATIONS
from rayresume.storage.store import Store

log = logging.getLogger("rayresume")

RECORD_EVERY = 1.0  # seconds
WRITERS = 8  # S3 takes under 100 MB/s on one connection

# (key, origin, block names, all its tokens, first position, stop, first row) of a sequence's part of a step's output
Recorded = tuple[int, Origin, BlockNames, list[int], int, int, int]


@dataclass(eq=False, slots=True)
class _Object:
    """The rows of some steps, and which of them each span has."""

    run: RunRef
    name: str
    steps: list[Rows] = field(default_factory=list)
    spans: list[tuple[SpanLabel, list[int]]] = field(default_factory=list)
    latest: dict[int, tuple[SpanLabel, list[int]]] = field(default_factory=dict)  # by sequence key
    num_rows: int = 0
    size: int = 0

    def encode(self) -> bytes:
        rows = np.concatenate(self.steps)
        return encode([(label, rows[indices]) for label, indices in self.spans])


class ActivationRecorder:
    """Bounded: when the store can't keep up, rows are dropped, which costs only their recomputation."""

    OBJECT_BYTES, MAX_BYTES = 8 << 20, 192 << 20

    def __init__(self, boundary: str, writer: str, stores: Callable[[RunRef], Store]) -> None:
        self._stores = stores
        self._names = (f"{ACTIVATIONS}/{boundary}/{writer}-{number:08d}.safetensors" for number in count())
        self._open: dict[RunRef, _Object] = {}
        self._queue: deque[_Object] = deque()
        self._writing: Counter[RunRef] = Counter()
        self._errors: dict[RunRef, str] = {}  # why each run's latest write failed
        self._paused: set[RunRef] = set()  # after a failure, until the next round
        self._kept_bytes = 0
        self._changed = threading.Condition()
        self.num_dropped = 0  # positions

    @property
    def error(self) -> str | None:
        return min(self._errors.copy().values(), default=None)

    def add(self, rows: Rows, pieces: Iterable[Recorded]) -> None:
        """Keep a step's `rows`, which must not change."""
        with self._changed:
            if self._kept_bytes and self._kept_bytes + rows.nbytes > self.MAX_BYTES:
                for key, *_, start, stop, _ in pieces:
                    self.num_dropped += stop - start
                    self.interrupt(key)  # these rows may have replaced rejected drafts
                return
            first_rows: dict[RunRef, int] = {}
            for key, origin, names, tokens, start, stop, row in pieces:
                if (run := origin.run) not in first_rows:
                    first_rows[run] = self._keep(run, rows)
                kept, row = self._open[run], first_rows[run] + row
                span = kept.latest.get(key)
                if span and span[0].start + len(span[1]) == start:
                    span[0].tokens.extend(tokens[start:stop])
                else:
                    span = kept.latest[key] = SpanLabel.of(origin, names, tokens, start, stop), []
                    kept.spans.append(span)
                span[1].extend(range(row, row + stop - start))
            self._close([run for run in first_rows if self._open[run].size >= self.OBJECT_BYTES])

    def _keep(self, run: RunRef, rows: Rows) -> int:
        kept = self._open[run] = self._open.get(run) or _Object(run, next(self._names))
        kept.steps.append(rows)
        kept.num_rows, kept.size = kept.num_rows + len(rows), kept.size + rows.nbytes
        self._kept_bytes += rows.nbytes
        return kept.num_rows - len(rows)

    def _close(self, runs: list[RunRef]) -> None:
        self._queue += map(self._open.pop, runs)
        if self._next():
            self._changed.notify_all()

    def interrupt(self, key: int) -> None:
        """The sequence's next rows may have another history."""
        with self._changed:
            for kept in self._open.values():
                kept.latest.pop(key, None)

    def flush(self, timeout: float | None = None) -> None:
        """Write all that is kept, beside the writers if there are any. What the store refuses waits for the next."""
        for _ in range(self._begin_round()):
            self._write_next()
        with self._changed:
            self._changed.wait_for(lambda: not self._writing.total(), timeout)

    def _begin_round(self) -> int:
        """Queue all that is kept, and return how many objects wait."""
        with self._changed:
            self._paused.clear()
            self._close(list(self._open))
            return len(self._queue)

    def start_writers(self, count: int = WRITERS) -> None:
        for work in (self._keep_time, *[self._keep_writing] * count):
            threading.Thread(target=work, name="rayresume-recorder", daemon=True).start()

    def _keep_time(self) -> NoReturn:
        while True:
            time.sleep(RECORD_EVERY)
            self._begin_round()

    def _keep_writing(self) -> NoReturn:
        while True:
            with self._changed:
                self._changed.wait_for(self._next)
            self._write_next()

    def _next(self) -> _Object | None:
        return next((kept for kept in self._queue if kept.run not in self._paused), None)

    def _write_next(self) -> None:
        with self._changed:
            if (kept := self._next()) is None:
                return
            self._queue.remove(kept)
            self._writing[kept.run] += 1
        refusal, num_lost = None, 0
        try:
            self._stores(kept.run).put(kept.name, kept.encode(), durable=False)
        except StoreError as error:
            refusal = str(error)
        except Exception:  # records are a cache: losing some must not end the writing of the rest
            log.exception("Could not record activations.")
            num_lost = sum(len(indices) for _, indices in kept.spans)
        with self._changed:
            if refusal is None:
                self._kept_bytes, self.num_dropped = self._kept_bytes - kept.size, self.num_dropped + num_lost
                self._errors.pop(kept.run, None)
            else:
                self._errors[kept.run] = refusal
                self._paused.add(kept.run)
                self._queue.appendleft(kept)
            self._writing -= Counter([kept.run])
            self._changed.notify_all()

    def forget(self, run: RunRef) -> None:
        """Write no more for a run. Returns once the writes under way have ended."""
        with self._changed:
            while True:
                self._close([run] * (run in self._open))
                self._kept_bytes -= sum(kept.size for kept in self._queue if kept.run == run)
                self._queue = deque(kept for kept in self._queue if kept.run != run)
                if not self._writing[run]:
                    self._errors.pop(run, None)
                    return
                self._changed.wait()

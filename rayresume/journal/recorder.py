"""A stage's side of the activation records: rows are kept at once, and written behind."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np

from rayresume.core.messages import Origin, RunRef
from rayresume.core.runner import Rows
from rayresume.errors import StoreError
from rayresume.journal.activations import SpanLabel, encode
from rayresume.journal.format import ACTIVATIONS
from rayresume.storage.store import Store

Recorded = tuple[Origin, int, int, list[int], int]  # with the sequence key, first position, tokens and first row


@dataclass(slots=True)
class _OpenSpan:
    label: SpanLabel
    rows: list[int]  # among all the rows kept since the last flush


class ActivationRecorder:
    """Bounded: when the store can't keep up, rows are dropped, which costs only their recomputation."""

    OBJECT_BYTES, MAX_BYTES = 8 << 20, 96 << 20

    def __init__(self, boundary: str, writer: str, stores: Callable[[RunRef], Store]) -> None:
        self._stores = stores
        self._names = (f"{ACTIVATIONS}/{boundary}/{writer}-{number:08d}.safetensors" for number in count())
        self._spans: dict[RunRef, list[_OpenSpan]] = {}
        self._last: dict[int, _OpenSpan] = {}  # by sequence key
        self._unwritten: deque[tuple[RunRef, str, bytes]] = deque()
        self._rows: list[Rows] = []
        self._num_rows = self._fresh_bytes = self._queued_bytes = 0
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self.error: str | None = None  # why the last flush left something unwritten
        self.due = threading.Event()  # there is enough for an object

    def add(self, rows: Rows, pieces: Iterable[Recorded], label: Callable[..., SpanLabel]) -> None:
        """Keep a step's `rows`, which must not change.

        `label(origin, key, start, tokens)` is called for a piece that doesn't continue its sequence's last.
        """
        with self._adding:
            if self._fresh_bytes + self._queued_bytes + rows.nbytes > self.MAX_BYTES:
                return
            for origin, key, start, tokens, row in pieces:
                span = self._last.get(key)
                if span is not None and span.label.start + len(span.rows) == start:
                    span.label.tokens.extend(tokens)
                else:
                    self._last[key] = span = _OpenSpan(label(origin, key, start, tokens), [])
                    self._spans.setdefault(origin.run, []).append(span)
                span.rows += range(self._num_rows + row, self._num_rows + row + len(tokens))
            if self._spans:
                self._rows.append(rows)
                self._num_rows, self._fresh_bytes = self._num_rows + len(rows), self._fresh_bytes + rows.nbytes
        if self._fresh_bytes >= self.OBJECT_BYTES:
            self.due.set()

    def interrupt(self, key: int) -> None:
        """The sequence's next rows may have another history."""
        self._last.pop(key, None)

    def flush(self, timeout: float = -1) -> None:
        """Write all that is kept, one object a run. What the store refuses waits for the next flush."""
        if not self._writing.acquire(timeout=timeout):
            return
        try:
            self.due.clear()
            with self._adding:
                spans, kept = self._spans, self._rows
                self._spans, self._last, self._rows, self._num_rows, self._fresh_bytes = {}, {}, [], 0, 0
            rows = np.concatenate(kept) if kept else np.empty((0, 0), np.uint8)
            for run, each in spans.items():
                data = encode([(span.label, rows[span.rows]) for span in each])
                self._unwritten.append((run, next(self._names), data))
                self._queued_bytes += len(data)
            self._write()
        finally:
            self._writing.release()

    def _write(self) -> None:
        failed: dict[RunRef, str] = {}
        for _ in range(len(self._unwritten)):
            item = run, name, data = self._unwritten.popleft()
            if run not in failed:
                try:
                    self._stores(run).put(name, data, durable=False)
                    self._queued_bytes -= len(data)
                    continue
                except StoreError as error:
                    failed[run] = str(error)
            self._unwritten.append(item)
        self.error = next(iter(failed.values()), None)

    def forget(self, run: RunRef) -> None:
        """Write no more for a run. Returns once a write under way has ended."""
        with self._writing, self._adding:
            self._spans.pop(run, None)
            self._last = {}
            self._unwritten = deque(item for item in self._unwritten if item[0] != run)
            self._queued_bytes = sum(len(data) for *_, data in self._unwritten)

"""One stage in a plain process: it checks positions, replays, computes and records."""

import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from rayresume.core.messages import (
    Answer,
    Boundary,
    Extent,
    Failure,
    Fork,
    Free,
    Op,
    Open,
    Origin,
    RunRef,
    StageStatus,
    Step,
)
from rayresume.core.recovery import common_prefix, cut
from rayresume.core.runner import CacheKind, DeviceError, ModelRunner, Rows, SequenceInfo, Span
from rayresume.errors import MissingObjectError, StoreError, StoreRefusedError
from rayresume.journal.activations import History, SpanLabel, read_rows
from rayresume.journal.reader import read_run
from rayresume.journal.recorder import ActivationRecorder
from rayresume.storage.store import Store

Fetch = Callable[[], Boundary | Failure | None]

READERS = 8  # of recorded objects, at once


class PositionError(Exception):
    """Input that doesn't continue a cache. Computing it would give nonsense, and no other error."""


@dataclass(slots=True)
class _Held:
    context: SequenceInfo
    tokens: list[int]
    origin: Origin | None
    history: History | None
    filled: int = 0


class Stage:
    """`step` and `sync` run one at a time. The other methods may be called meanwhile, from any thread."""

    def __init__(
        self,
        index: int,
        compute: ModelRunner,
        stores: Callable[[RunRef], Store],
        output: str | None,
        writer: str,
        cores: int = 1,
        ranks: int = 1,
    ) -> None:
        """`output` names the boundary to record, if any."""
        self.index, self.compute, self._stores, self._output = index, compute, stores, output or ""
        self._cores, self._ranks, self._sharing = cores // ranks, ranks, 1
        self.recorder = ActivationRecorder(output, writer, stores) if output else None
        self.epoch = 0  # steps of an earlier one are dropped
        self._held: dict[int, _Held] = {}
        self._memory = compute.info.memory
        self._busy = False
        self._progress = self._computed = self._replayed = 0

    def ping(self, epoch: int = 0) -> StageStatus:
        self.epoch = max(self.epoch, epoch)
        trouble = self.recorder.trouble if self.recorder else None
        return StageStatus(self._busy, self._progress + self.compute.progress, self._computed, self._replayed, trouble)

    def sees(self, run: RunRef) -> bool:
        """Whether the driver's run directory is there from here too. True if the store is out."""
        try:
            return (read_run(self._stores(run)) or {}).get("id") == run.id
        except StoreError as error:
            return not isinstance(error, StoreRefusedError)

    def flush(self) -> None:
        if self.recorder:
            self.recorder.flush(timeout=10)

    def forget(self, run: RunRef) -> None:
        for held in list(self._held.values()):
            if held.origin and held.origin.run == run:
                held.origin = None
        if self.recorder:
            self.recorder.forget(run)

    def sync(self, epoch: int, census: list[Open], sharing: int = 1) -> dict[int, int]:
        """Begin an epoch: keep only the listed sequences, and say how much of each is cached.

        `sharing` stages, this one included, run on the same cores.
        """
        self.epoch, self._sharing = max(self.epoch, epoch), sharing
        listed = {entry.key for entry in census}
        for key in self._held.keys() - listed:
            self._apply(Free(key))
        for entry in census:
            self._apply(entry)
        return {key: held.filled for key, held in self._held.items()}

    def step(self, step: Step, fetch: Fetch) -> Answer:
        """Run a micro-batch on what `fetch` gives from the stage before. A failure ends the epoch."""
        self._busy = True
        try:
            answer = self._step(step, fetch)
        except Exception as error:
            for key, *_ in step.pieces:
                self._cut_to_nothing(key)
            answer = _failure(self.index, error)
        finally:
            self._busy = False
            self._progress += 1
        if isinstance(answer, Failure):
            self.epoch = max(self.epoch, step.epoch + 1)
        return answer

    def _inputs(self, step: Step, fetch: Fetch) -> tuple[dict[Extent, Rows], Boundary | None] | Failure:
        if step.epoch < self.epoch:
            return Failure(self.index, "stale")
        replayed = self._read(step) if step.reads else {}  # while the stage before is still at work
        if isinstance(replayed, Failure):
            return replayed
        upstream = fetch()
        return upstream if isinstance(upstream, Failure) else (replayed, upstream)

    def _step(self, step: Step, fetch: Fetch) -> Answer:
        inputs = self._inputs(step, fetch)
        agreed = self._ranks == 1 or self.compute.agree(not isinstance(inputs, Failure))
        if isinstance(inputs, Failure):
            return inputs
        if not agreed:
            return Failure(self.index, "stale")
        replayed, upstream = inputs
        for op in step.ops:
            self._apply(op)
        if not step.pieces:
            return Boundary([], None)
        spans = [self._check(*piece) for piece in step.pieces]
        layout = [(span.key, span.start, span.stop) for span in spans]
        rows = None if upstream is None else _gather(layout, step, replayed, upstream)

        self.compute.use_threads(max(1, self._cores // min(step.crowd, self._sharing)))
        output = self.compute.run(spans, rows)
        for span in spans:
            self._held[span.key].filled = span.stop
            self._computed += span.stop - span.start
        self._replayed += sum(read.stop - read.start for reads in step.reads.values() for read in reads)
        if isinstance(output, list):
            return output
        if self.recorder:
            self._record(self.recorder, spans, output, step.recorded)
        return Boundary(layout, output)

    def _apply(self, op: Op) -> None:
        match op:
            case Open(key, context, tokens, origin):
                filled = 0
                if old := self._held.get(key):
                    filled = cut(self._memory, old.filled, min(old.filled, common_prefix(old.tokens, tokens)))
                    if not filled:
                        self._cut_to_nothing(key)
                history = History(origin.salt, self._output) if origin else None
                self._held[key] = _Held(context, list(tokens), origin, history, filled)
                if self.recorder:
                    self.recorder.interrupt(key)
            case Fork(child, parent, length) if self._memory is not CacheKind.NOTHING:
                filled = self._held[parent].filled
                length = cut(self._memory, filled, min(filled, length))
                if length > self._held[child].filled:
                    self.compute.free(child)
                    self.compute.fork(child, parent, length)
                    self._held[child].filled = length
            case Free(key):
                self.compute.free(key)
                self._held.pop(key, None)

    def _cut_to_nothing(self, key: int) -> None:
        self.compute.free(key)
        if key in self._held:
            self._held[key].filled = 0

    def _check(self, key: int, start: int, tokens: list[int], samples: int, scored: int) -> Span:
        held = self._held.get(key)
        if held is None:
            raise PositionError(f"Stage {self.index} was sent positions of a sequence that it doesn't hold.")
        continues = start == held.filled or start == cut(self._memory, held.filled, min(held.filled, start))
        if not continues and self._memory is not CacheKind.NOTHING:
            raise PositionError(f"Stage {self.index} holds {held.filled} positions, and can't go on from {start}.")
        held.tokens[start : start + len(tokens)] = tokens
        return Span(key, held.context, held.tokens, start, start + len(tokens), samples, scored)

    def _read(self, step: Step) -> dict[Extent, Rows] | Failure:
        """The recorded spans that a step replays, with one request for each object."""
        origins = {op.key: op.origin for op in step.ops if isinstance(op, Open)}
        wanted: dict[tuple[RunRef, str], dict[Extent, None]] = defaultdict(dict)
        for key, reads in step.reads.items():
            origin = origins.get(key) or self._held[key].origin
            if origin is None:  # its run has closed
                return Failure(self.index, "stale")
            for read in reads:
                wanted[origin.run, read.extent.name][read.extent] = None

        def fetch(run: RunRef, name: str) -> dict[Extent, Rows] | Failure:
            extents = list(wanted[run, name])
            try:
                rows = read_rows(self._stores(run), extents)
            except StoreError as error:
                return Failure(self.index, "record", str(error), run)
            except (MissingObjectError, ValueError) as error:
                return Failure(self.index, "record", str(error), run, (name,))
            self._progress += 1
            return {extent: part.copy() for extent, part in zip(extents, rows, strict=True)}

        found: dict[Extent, Rows] = {}
        with ThreadPoolExecutor(READERS) as readers:
            for fetched in readers.map(fetch, *zip(*wanted, strict=True)):
                if isinstance(fetched, Failure):
                    readers.shutdown(cancel_futures=True)
                    return fetched
                found |= fetched
        return found

    def _record(self, recorder: ActivationRecorder, spans: list[Span], rows: Rows, recorded: dict[int, int]) -> None:
        row = 0
        for span in spans:
            held, first = self._held[span.key], max(span.start, recorded.get(span.key, 0))
            # Past its input, an encoder has nothing to say.
            stop = min(span.stop, span.context.prefix) if self._memory is CacheKind.NOTHING else span.stop
            if held.origin and first < stop:
                tokens, part = held.tokens[first:stop], rows[row + first - span.start : row + stop - span.start]
                recorder.add(held.origin.run, span.key, first, tokens, part, partial(_label, held, first, tokens))
            row += span.stop - span.start


def _failure(stage: int, error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure(stage, "memory", f"out of memory: {error}")
    trace = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return Failure(stage, "device" if isinstance(error, DeviceError) else "error", f"{error!r}\n{trace}")


def _label(held: _Held, start: int, tokens: list[int]) -> SpanLabel:
    assert held.origin and held.history
    return SpanLabel(held.origin.request, held.context.index, start, tokens, held.history.before(held.tokens, start))


def _gather(layout: list[tuple[int, int, int]], step: Step, replayed: dict[Extent, Rows], upstream: Boundary) -> Rows:
    """A step's input: for each piece, its rows on record and then those from the stage before."""
    if not step.reads and layout == upstream.layout and upstream.rows is not None:
        return upstream.rows
    given, row = {}, 0
    for key, start, stop in upstream.layout:
        assert upstream.rows is not None
        given[key] = (start, stop, upstream.rows[row : row + stop - start])
        row += stop - start
    parts = []
    for key, position, stop in layout:
        for extent, first, last in step.reads.get(key, ()):
            if first == position:
                parts.append(replayed[extent][first - extent.start : last - extent.start])
                position = last
        if position < stop:
            first, last, rows = given.get(key, (stop, stop, None))
            if rows is None or first > position or last != stop:
                raise PositionError(f"Nothing supplied positions {position}..{stop} of a sequence.")
            parts.append(rows[position - first :])
    return np.concatenate(parts)

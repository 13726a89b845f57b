"""One stage in a plain process: it checks positions, runs its layers and records their output."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rayresume.core.messages import (
    PLACEHOLDER,
    Answer,
    Boundary,
    Continuation,
    Extent,
    Failure,
    Free,
    Open,
    Read,
    RunRef,
    Sampled,
    StageStatus,
    Step,
    StepOutput,
)
from rayresume.core.runner import CacheKind, DeviceError, ModelRunner, Rows, Sample, Span
from rayresume.errors import CredentialsError, StoreError, StoreRefusedError
from rayresume.journal.reader import read_run
from rayresume.journal.recorder import ActivationRecorder, Recorded
from rayresume.storage.store import Store
from rayresume.worker.replay import RecordError, gather_rows, read_records
from rayresume.worker.sequences import UNKNOWN, CachedSequence, SequenceTable
from rayresume.worker.spec_decode.prompt_lookup import prompt_lookup

# Waits for a step's inputs. These are the answer of the stage before, or for the first stage, the last stage's answers
# to the steps that its placeholders follow.
Fetch = Callable[[], Sequence[Answer]]

_NO_DETAILS = Sample()[1:]


@dataclass(eq=False, slots=True)
class StartedStep:
    """A step that the runner may still be working on."""

    step: Step
    spans: list[Span]
    sequences: dict[int, CachedSequence]  # by key, as a later step may free them
    sampled: Sampled
    output: Callable[[], Rows | list[Sample]]
    answer: Answer | None = None


class Stage:
    """`step`, `start` and `sync` run one at a time. The other methods may be called meanwhile, from any thread."""

    def __init__(
        self,
        index: int,
        runner: ModelRunner,
        stores: Callable[[RunRef], Store],
        output: str | None,
        writer: str,
        cores: int = 1,
        ranks: int = 1,
    ) -> None:
        """`output` names the boundary to record, if any."""
        self.index, self.runner, self._stores = index, runner, stores
        self._cores, self._ranks, self._stages_on_host = cores // ranks, ranks, 1
        self.recorder = ActivationRecorder(output, writer, stores) if output else None
        self.epoch = 0  # steps of an earlier one are dropped
        self._table = SequenceTable(index, runner, self.recorder)
        self.sequences = self._table.by_key
        self._has_failed = False  # in the middle of a step, on whose blocks any sequence may have counted
        self._activity: Literal["idle", "waiting", "working"] = "idle"
        self._progress = self._computed = self._replayed = 0
        self._latest: StartedStep | None = None
        self._changing = threading.RLock()  # the sequences, which both ends of a step do

    def step(self, step: Step, fetch: Fetch) -> Answer:
        """Run a micro-batch. A failure ends the epoch."""
        return self.finish(self.start(step, fetch))

    def start(self, step: Step, fetch: Fetch) -> StartedStep | Answer:
        """Give the runner a step while it may still have the one before. That one is finished on return."""
        self._activity, previous = "working", self._latest
        try:
            started = self._start(step, fetch)
        except Exception as error:
            started, self._has_failed = _failure(self.index, error), True
        if isinstance(started, Failure):
            self.epoch = max(self.epoch, step.epoch + 1)
        if previous:
            self.finish(previous)
        self._latest, self._activity = started if isinstance(started, StartedStep) else None, "idle"
        self._progress += 1
        return started

    def finish(self, started: StartedStep | Answer) -> Answer:
        """Wait for a step's output, and record it."""
        if not isinstance(started, StartedStep):
            return started
        try:
            output = started.output() if started.answer is None else []
            with self._changing:
                started.answer = started.answer or self._answer(started, output)
        except Exception as error:
            self._has_failed = True
            started.answer, self.epoch = _failure(self.index, error), max(self.epoch, started.step.epoch + 1)
        return started.answer

    def _start(self, step: Step, fetch: Fetch) -> StartedStep | Answer:
        inputs = self._inputs(step, fetch)
        agreed = self._ranks == 1 or self.runner.agree(not isinstance(inputs, Failure))
        if isinstance(inputs, Failure):
            return inputs
        if not agreed:
            return Failure(self.index, "stale")
        records, sampled, upstream = inputs
        before = self._latest
        if before and _needs_drafts(step, sampled, before) and isinstance(earlier := self.finish(before), Failure):
            return earlier
        with self._changing:
            for op in step.ops:
                self._table.apply(op)
            unfinished = self._latest if self._latest and self._latest.answer is None else None
            spans = [
                self._table.span(*piece, sampled, unfinished.sequences if unfinished else ()) for piece in step.pieces
            ]
        if not spans:
            return Boundary({}, [], None)
        if unfinished and any(span.tokens[span.start] == UNKNOWN for span in spans):
            answer = None if self.runner.takes_placeholders(spans) else self.finish(unfinished)
            if isinstance(answer, Failure):
                return answer

        self.runner.use_threads(max(1, self._cores // min(step.concurrency, self._stages_on_host)))
        rows = upstream and gather_rows(_layout(spans), step.reads, records, upstream)
        output, sequences = self.runner.start(spans, rows), {}
        for span in spans:
            seq = sequences[span.key] = self.sequences[span.key]
            seq.num_cached = max(seq.num_cached, span.stop)
            self._computed += span.stop - span.start
        self._replayed += sum(read.stop - read.start for reads in step.reads.values() for read in reads)
        return StartedStep(step, spans, sequences, sampled, output)

    def _inputs(self, step: Step, fetch: Fetch) -> tuple[dict[Extent, Rows], Sampled, Boundary | None] | Failure:
        """The records to replay, the tokens for the placeholders, and the rows from the stage before."""
        if step.epoch < self.epoch:
            return Failure(self.index, "stale")
        records = self._read(step) if step.reads else {}  # while the stage before is still at work
        if isinstance(records, Failure):
            return records
        self._activity = "waiting"
        answers = fetch()
        self._activity = "working"
        sampled: Sampled = {}
        for answer in answers:
            if isinstance(answer, Failure):
                return answer
            sampled |= answer.tokens
        return records, sampled, next((answer for answer in answers if isinstance(answer, Boundary)), None)

    def _read(self, step: Step) -> dict[Extent, Rows] | Failure:
        origins = {op.key: op.origin for op in step.ops if isinstance(op, Open)}
        reads: dict[RunRef, list[Read]] = defaultdict(list)
        for key, each in step.reads.items():
            if (origin := origins.get(key) or self.sequences[key].origin) is None:  # its run has closed
                return Failure(self.index, "stale")
            reads[origin.run] += each
        try:
            return read_records(reads, self._stores, self._count_progress)
        except RecordError as error:
            return Failure(self.index, "record", str(error), error.run, error.objects)

    def _count_progress(self) -> None:
        self._progress += 1

    def _answer(self, started: StartedStep, output: Rows | list[Sample]) -> Answer:
        if not isinstance(output, list):
            if self.recorder:
                self.recorder.add(output, self._to_record(started))
            return Boundary(started.sampled, _layout(started.spans), output)
        tokens, details = Sampled(), {}
        for span, sample in zip(started.spans, output, strict=True):
            context = span.context
            if context.options.prompt_lookup_num_tokens and sample.tokens:
                known = [*span.tokens[context.prefix : span.stop - span.samples + 1], *sample.tokens, *sample.forced]
                sample = sample._replace(drafts=prompt_lookup(known, context.options) or sample.drafts)
            if span.samples:
                # After an error a placeholder may still be on its way. Any token will do, as its result is dropped.
                token = tokens[span.key] = sample.tokens[-1] if sample.tokens else 0
                if span.samples > 1 or sample.drafts:
                    start = span.stop - span.samples + max(1, len(sample.tokens))
                    tokens[span.key] = Continuation(start, [token, *sample.drafts])
                if span.tokens[span.stop : span.stop + 1] == PLACEHOLDER:  # the next step has started
                    span.tokens[span.stop] = token
                else:
                    started.sequences[span.key].following = tokens[span.key]
            if span.samples > 1 or len(sample.tokens) != 1 or sample[1:] != _NO_DETAILS:
                details[span.key] = sample
        return StepOutput(tokens, details)

    def _to_record(self, started: StartedStep) -> Iterator[Recorded]:
        row, unrecorded, is_encoder = 0, started.step.unrecorded, self.runner.info.cache_kind is CacheKind.NOTHING
        for span in started.spans:
            seq, parts = started.sequences[span.key], unrecorded.get(span.key, (span,))
            for part in parts:
                stop = min(part.stop, span.context.prefix) if is_encoder else part.stop  # it has no output past that
                if part.start < stop and (origin := seq.origin):
                    yield span.key, origin, seq.names, span.tokens, part.start, stop, row + part.start - span.start
            row += span.stop - span.start

    # Outside the step

    def sync(self, epoch: int, sequences: list[Open], stages_on_host: int = 1) -> dict[int, int]:
        """Begin an epoch: keep only the listed sequences, and say how many positions of each are cached."""
        if epoch < self.epoch:  # from an engine that has been replaced
            return {}
        if self._latest:
            self.finish(self._latest)
        self.epoch, self._stages_on_host = max(self.epoch, epoch), stages_on_host
        kept, self._has_failed = set() if self._has_failed else {entry.key for entry in sequences}, False
        for key in self.sequences.keys() - kept:
            self._table.apply(Free(key))
        for entry in sequences:
            self._table.apply(entry)
        return {key: seq.num_cached for key, seq in self.sequences.items()}

    def ping(self, epoch: int = 0) -> StageStatus:
        self.epoch = max(self.epoch, epoch)
        progress = self._progress + self.runner.progress
        dropped, error = (self.recorder.num_dropped, self.recorder.error) if self.recorder else (0, None)
        activity = "working" if (latest := self._latest) and latest.answer is None else self._activity
        return StageStatus(activity, progress, self._computed, self._replayed, dropped, error, self.runner.info.notes)

    def sees(self, run: RunRef) -> bool:
        """Whether the driver's run directory is there from here too. True if the store is down."""
        try:
            return (read_run(self._stores(run)) or {}).get("id") == run.id
        except StoreError as error:
            return not isinstance(error, StoreRefusedError | CredentialsError)

    def flush(self) -> None:
        if self.recorder:
            self.recorder.flush(timeout=10)

    def forget(self, run: RunRef) -> None:
        for seq in list(self.sequences.values()):
            if seq.origin and seq.origin.run == run:
                seq.origin = None
        if self.recorder:
            self.recorder.forget(run)


def _needs_drafts(step: Step, sampled: Sampled, before: StartedStep) -> bool:
    """Whether a placeholder depends on more of the step before than one token, which a runner could hand on itself."""
    if before.answer is not None:
        return False
    checked = {span.key for span in before.spans if span.samples > 1}
    waiting = (piece for piece in step.pieces if piece[2] == PLACEHOLDER and piece[0] not in sampled)
    return any(samples > 1 or key in checked for key, _, _, samples, _ in waiting)


def _layout(spans: list[Span]) -> list[tuple[int, int, int]]:
    return [(span.key, span.start, span.stop) for span in spans]


def _failure(stage: int, error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure(stage, "memory", f"out of memory: {error}")
    trace = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return Failure(stage, "device" if isinstance(error, DeviceError) else "error", f"{error!r}\n{trace}")

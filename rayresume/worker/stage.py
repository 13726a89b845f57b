"""One stage in a plain process: it checks positions, runs its layers and records their output."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rayresume.core.block_manager import BLOCK_SIZE
from rayresume.core.messages import (
    PLACEHOLDER,
    Answer,
    Boundary,
    Extend,
    Extent,
    Failure,
    Fork,
    Free,
    Op,
    Open,
    Origin,
    Read,
    RunRef,
    StageStatus,
    Step,
    StepOutput,
)
from rayresume.core.recovery import common_prefix, cut
from rayresume.core.runner import CacheKind, DeviceError, ModelRunner, Rows, Sample, SequenceInfo, Span
from rayresume.errors import CredentialsError, StoreError, StoreRefusedError
from rayresume.journal.activations import History, SpanLabel
from rayresume.journal.reader import read_run
from rayresume.journal.recorder import ActivationRecorder, Recorded
from rayresume.sample.drafts import draft
from rayresume.storage.store import Store
from rayresume.worker.replay import PositionError, RecordError, gather_rows, read_records

# Waits for a step's inputs. These are the answer of the stage before, or for the first stage, the last stage's answers
# to the steps that its placeholders follow.
Fetch = Callable[[], Sequence[Answer]]

_NO_DETAILS = Sample()[1:]


@dataclass(slots=True)
class CachedSequence:
    context: SequenceInfo
    tokens: list[int]
    blocks: list[int]
    origin: Origin | None
    history: History | None
    num_cached: int = 0
    next_token: int | None = None  # if this stage has sampled it


class Stage:
    """`step` and `sync` run one at a time. The other methods may be called meanwhile, from any thread."""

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
        self.index, self.runner, self._stores, self._output = index, runner, stores, output or ""
        self._cores, self._ranks, self._stages_on_host = cores // ranks, ranks, 1
        self.recorder = ActivationRecorder(output, writer, stores) if output else None
        self.epoch = 0  # steps of an earlier one are dropped
        self.sequences: dict[int, CachedSequence] = {}
        self._cache_kind = runner.info.cache_kind
        self._activity: Literal["idle", "waiting", "working"] = "idle"
        self._progress = self._computed = self._replayed = 0

    def step(self, step: Step, fetch: Fetch) -> Answer:
        """Run a micro-batch. A failure ends the epoch."""
        self._activity = "working"
        try:
            answer = self._step(step, fetch)
        except Exception as error:
            for key, *_ in step.pieces:
                self._clear(key)
            answer = _failure(self.index, error)
        finally:
            self._activity = "idle"
            self._progress += 1
        if isinstance(answer, Failure):
            self.epoch = max(self.epoch, step.epoch + 1)
        return answer

    def _step(self, step: Step, fetch: Fetch) -> Answer:
        inputs = self._inputs(step, fetch)
        agreed = self._ranks == 1 or self.runner.agree(not isinstance(inputs, Failure))
        if isinstance(inputs, Failure):
            return inputs
        if not agreed:
            return Failure(self.index, "stale")
        records, sampled, upstream = inputs
        for op in step.ops:
            self._apply(op)
        spans = [self._span(*piece, sampled) for piece in step.pieces]
        layout = [(span.key, span.start, span.stop) for span in spans]
        if not spans:
            return Boundary({}, [], None)

        self.runner.use_threads(max(1, self._cores // min(step.concurrency, self._stages_on_host)))
        output = self.runner.run(spans, upstream and gather_rows(layout, step.reads, records, upstream))

        for key, start, stop in layout:
            self.sequences[key].num_cached = stop
            self._computed += stop - start
        self._replayed += sum(read.stop - read.start for reads in step.reads.values() for read in reads)
        if isinstance(output, list):
            return self._answer(spans, output)
        if self.recorder:
            self.recorder.add(output, self._to_record(spans, step.recorded), self._label)
        return Boundary(sampled, layout, output)

    def _inputs(self, step: Step, fetch: Fetch) -> tuple[dict[Extent, Rows], dict[int, int], Boundary | None] | Failure:
        """The records to replay, the tokens for the placeholders, and the rows from the stage before."""
        if step.epoch < self.epoch:
            return Failure(self.index, "stale")
        records = self._read(step) if step.reads else {}  # while the stage before is still at work
        if isinstance(records, Failure):
            return records
        self._activity = "waiting"
        answers = fetch()
        self._activity = "working"
        sampled: dict[int, int] = {}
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

    def _apply(self, op: Op) -> None:
        match op:
            case Extend(key, blocks):
                self.sequences[key].blocks += blocks
            case Free(key):
                self.runner.free(key)
                self.sequences.pop(key, None)
            case Open(key, context, tokens, blocks, origin):
                num_cached = 0
                if old := self.sequences.get(key):
                    same = min(common_prefix(old.tokens, tokens), BLOCK_SIZE * common_prefix(old.blocks, blocks))
                    if not (num_cached := self._cut(old, same)):
                        self._clear(key)
                history = History(origin.salt, self._output) if origin and self.recorder else None
                self.sequences[key] = CachedSequence(context, list(tokens), list(blocks), origin, history, num_cached)
                if self.recorder:
                    self.recorder.interrupt(key)
            case Fork(child, parent, length, copies) if self._cache_kind is not CacheKind.NOTHING:
                if (length := self._cut(self.sequences[parent], length)) > self.sequences[child].num_cached:
                    self.runner.fork(child, parent, length, copies)
                    self.sequences[child].num_cached = length

    def _cut(self, seq: CachedSequence, length: int) -> int:
        """The most positions, up to `length`, that a sequence can go on from."""
        return cut(self._cache_kind, seq.num_cached, min(seq.num_cached, length))

    def _clear(self, key: int) -> None:
        self.runner.free(key)
        if key in self.sequences:
            self.sequences[key].num_cached = 0

    def _span(
        self, key: int, start: int, tokens: list[int], samples: int, scored: int, sampled: dict[int, int]
    ) -> Span:
        """Check a piece, and add its tokens to its sequence."""
        if (seq := self.sequences.get(key)) is None:
            raise PositionError(f"Stage {self.index} was sent positions of a sequence that it doesn't hold.")
        continues = start == seq.num_cached or self._cache_kind is CacheKind.NOTHING
        if not continues and start != self._cut(seq, start):
            raise PositionError(f"Stage {self.index} holds {seq.num_cached} positions, and can't go on from {start}.")
        if tokens == PLACEHOLDER:
            if (token := sampled.get(key, seq.next_token)) is None or not continues:
                raise PositionError(f"Stage {self.index} has no token for the placeholder at position {start}.")
            tokens = [token]
        stop, seq.next_token = start + len(tokens), None
        seq.tokens[start:stop] = tokens
        return Span(key, seq.context, seq.tokens, start, stop, samples, scored, seq.blocks)

    def _answer(self, spans: list[Span], samples: list[Sample]) -> StepOutput:
        tokens, details = {}, {}
        for span, sample in zip(spans, samples, strict=True):
            context = span.context
            if context.options.prompt_lookup_num_tokens and sample.tokens:
                known = [*span.tokens[context.prefix : span.stop - span.samples + 1], *sample.tokens]
                sample = sample._replace(drafts=draft(known, context.options) or ())
            if span.samples:
                # After an error a placeholder may still be on its way. Any token will do, as its result is dropped.
                tokens[span.key] = self.sequences[span.key].next_token = sample.tokens[0] if sample.tokens else 0
            if len(sample.tokens) != 1 or sample[1:] != _NO_DETAILS:
                details[span.key] = sample
        return StepOutput(tokens, details)

    def _to_record(self, spans: list[Span], recorded: dict[int, int]) -> Iterator[Recorded]:
        row, is_encoder = 0, self._cache_kind is CacheKind.NOTHING
        for span in spans:
            first = max(span.start, recorded[span.key]) if span.key in recorded else span.start
            stop = min(span.stop, span.context.prefix) if is_encoder else span.stop  # it has no output past its input
            if first < stop and (origin := self.sequences[span.key].origin):
                yield origin, span.key, first, span.tokens[first:stop], row + first - span.start
            row += span.stop - span.start

    def _label(self, origin: Origin, key: int, start: int, tokens: list[int]) -> SpanLabel:
        seq = self.sequences[key]
        assert seq.history
        return SpanLabel(origin.request, seq.context.index, start, tokens, seq.history.before(seq.tokens, start))

    # Outside the step

    def sync(self, epoch: int, sequences: list[Open], stages_on_host: int = 1) -> dict[int, int]:
        """Begin an epoch: keep only the listed sequences, and say how many positions of each are cached."""
        self.epoch, self._stages_on_host = max(self.epoch, epoch), stages_on_host
        for key in self.sequences.keys() - {entry.key for entry in sequences}:
            self._apply(Free(key))
        for entry in sequences:
            self._apply(entry)
        return {key: seq.num_cached for key, seq in self.sequences.items()}

    def ping(self, epoch: int = 0) -> StageStatus:
        self.epoch = max(self.epoch, epoch)
        progress, error = self._progress + self.runner.progress, self.recorder.error if self.recorder else None
        return StageStatus(self._activity, progress, self._computed, self._replayed, error)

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


def _failure(stage: int, error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure(stage, "memory", f"out of memory: {error}")
    trace = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return Failure(stage, "device" if isinstance(error, DeviceError) else "error", f"{error!r}\n{trace}")

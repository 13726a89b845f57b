"""One run while a driver owns it: requests go to the fleet, and results are committed, then delivered."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from rayresume.aio import best_effort, now, race, spawn
from rayresume.core.messages import Origin, Read, RunRef
from rayresume.core.request import Chunk, Json, Result
from rayresume.core.request_state import RequestListener, RequestState, SequenceState
from rayresume.driver.heartbeat import Heartbeat, encode
from rayresume.driver.provenance import ProvenanceWriter
from rayresume.driver.tracker import RequestTracker, ResultCheck, TrackedRequest
from rayresume.engine.fleet.fleet import Fleet
from rayresume.errors import OwnershipError, ResumableError, StoreError, UsageError
from rayresume.inputs.admission import Admission, InputProcessor
from rayresume.journal.catalog import ActivationIndex
from rayresume.journal.format import ACTIVATIONS, STATUS, digest
from rayresume.journal.log import Log
from rayresume.journal.ownership import HEARTBEAT, Run
from rayresume.outputs.chunks import StreamChunker
from rayresume.storage.retry import attempt

log = logging.getLogger("rayresume")

COMMIT_EVERY, SWEEP_EVERY = 1.0, 5.0
SWEEP_SPANS = 200_000  # that one sweep indexes: about 3 s and 250 MB
MAX_SET_ASIDE = 1024  # requests, each of which stays in memory and in every snapshot
GRACE, WAIT = 0.7, 15.0  # seconds for optional work: when told to stop, and otherwise


@dataclass
class RunClient:
    """The callbacks of whoever opened a run. They are called on the event loop, so they must not block."""

    on_result: Callable[[int, Result], None]
    on_chunk: Callable[[Chunk], None] | None = None  # set if it streams
    on_set_aside: Callable[[int, str], None] = lambda *_: None  # it stays open, unless the client cancels it
    on_status: Callable[[Json], None] = lambda _: None
    code: Callable[[int], Json] = lambda _: {}  # a live request's custom processors and criteria
    window: int = 1024  # the most requests that it keeps unanswered
    owner: Json = field(default_factory=dict)
    is_background: bool = False
    check_result: ResultCheck | None = None
    weight_stamps: dict[str, str] = field(default_factory=dict)


class ActiveRun(RequestListener):
    def __init__(self, fleet: Fleet, processor: InputProcessor, run: Run, journal: Log, client: RunClient) -> None:
        self._fleet, self._processor, self._run, self._log, self._client = fleet, processor, run, journal, client
        self._ref = RunRef(run.id, run.store.url, journal.writer)
        self._tracker = RequestTracker(processor, client.check_result)
        self._activations = ActivationIndex(run.store, journal.writer)
        self._heartbeat = Heartbeat(run, journal, client.owner, fleet.stats())
        self._provenance = ProvenanceWriter(run.store, fleet.monitor, run.provenance, client.weight_stamps)
        self._scope: str | None = None  # known once the stages are up; until then requests wait
        self._recording = True
        self._priority = 0
        self._input_ended = False
        self._set_aside: dict[int, str] = {}  # why, by request number
        self._closing: str | None = None
        self._error: BaseException | None = None
        self._due = asyncio.Event()  # somebody is waiting for the next commit
        self._optional_work: list[asyncio.Future[None]] = []
        for number, live in journal.state.live.items():
            self._track(self._tracker.restore(live, client.code(number)))

    def admit(self, *admissions: Admission) -> None:
        """Take the next inputs that the log wants."""
        for admission in () if self._closing else admissions:
            self._track(self._tracker.admit(admission))

    def end_input(self) -> None:
        self._input_ended = not self._closing  # after a stop, some inputs were never taken
        self._commit_soon()

    def cancel(self, number: int) -> None:
        """Finish a request with what it has so far."""
        if (tracked := self._tracker.live.get(number)) and tracked.state and not self._closing:
            self._set_aside.pop(number, None)
            self._fleet.router.abort(tracked.state)
            self._finish(tracked)

    def stop(self, error: BaseException | None = None) -> None:
        """Commit what there is and leave the run to be resumed. `run` then raises `error`, if there is one."""
        if not self._closing:
            self._log.retry.seconds = GRACE
            self._closing = "interrupted" if error is None or isinstance(error, ResumableError) else "failed"
            self._error = error
            self._abort_all()
            self._due.set()

    async def run(self) -> None:
        """Until every input has its result committed, or `stop`."""
        self._fleet.activations[self._ref] = self._activations
        self._fleet.unfinished[self._ref] = self._num_unfinished
        try:
            await race(self._commit_all(), self._write_heartbeats(), self._start_and_sweep())
        except (StoreError, OwnershipError) as error:
            self._closing, self._error = "lost", self._error or error
        finally:
            self._closing = self._closing or "lost"
            self._abort_all()
            del self._fleet.activations[self._ref], self._fleet.unfinished[self._ref]
        await self._close()
        if self._error and self._closing != "done":
            raise self._error

    # Requests

    def _track(self, tracked: TrackedRequest) -> None:
        if self._client.on_chunk:
            tracked.chunker = StreamChunker(tracked.admission.number)
            if tracked.state is not None:
                tracked.state.streams = True
                tracked.state.detokenize()
        if tracked.state is None:
            self._finish(tracked)
        elif self._scope is not None:
            self._submit(tracked.admission.number, tracked.state)

    def _submit(self, number: int, request: RequestState) -> None:
        assert self._scope is not None
        request.is_background = self._client.is_background
        origin = Origin(self._ref, number, self._scope, request.root)
        self._fleet.router.add(request, self, origin if self._recording else None, after=self._priority)
        self._priority = request.priority

    def on_tokens(self, seq: SequenceState) -> None:
        if self._client.on_chunk and (chunker := self._tracker.by_state[seq.request].chunker):
            self._client.on_chunk(chunker.grown(seq))

    def on_finished(self, request: RequestState) -> None:
        self._finish(self._tracker.by_state[request])

    def on_set_aside(self, request: RequestState, reason: str) -> None:
        admission = self._tracker.by_state[request].admission
        if not self._set_aside:
            log.warning("Request %r is set aside, and the others go on. %s", admission.id, reason)
        self._set_aside[admission.number] = reason
        self._client.on_set_aside(admission.number, reason)
        self._commit_soon()

    def _num_unfinished(self) -> int:
        state = self._log.state
        unread = 0 if self._input_ended else (state.total(self._run.fields) or 0) - state.done
        return max(unread, len(self._tracker.live)) - len(self._set_aside)

    def _is_drained(self) -> bool:
        """Whether there will be no more results."""
        return self._input_ended and len(self._tracker.live) == len(self._set_aside)

    def _left_open(self) -> ResumableError:
        number, reason = min(self._set_aside.items())
        which = f"Request {self._tracker.live[number].admission.id!r}"
        which += f" and {len(self._set_aside) - 1} more are" if len(self._set_aside) > 1 else " is"
        return ResumableError(f"{which} still open. {reason} The other results are kept, and the same call goes on.")

    def find_records(self, seq: SequenceState, layer: int) -> list[Read]:
        if (origin := seq.request.origin) is None:
            return []
        return self._activations.find(self._processor.shape.boundary(layer), origin.scope, seq)

    def _finish(self, tracked: TrackedRequest) -> None:
        self._tracker.finish(tracked)
        self._commit_soon()

    def _commit_soon(self) -> None:
        tracker = self._tracker
        streams, crowded = self._client.on_chunk is not None, len(tracker.finished) >= self._client.window // 4
        if streams or crowded or self._is_drained():
            self._due.set()

    def _abort_all(self) -> None:
        for request in self._tracker.by_state:
            self._fleet.router.abort(request)

    # Three things that go on at once

    async def _commit_all(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), COMMIT_EVERY)
            self._due.clear()
            if self._input_ended and not self._tracker.live:
                self._closing = "done"
            elif not self._closing and (self._is_drained() or len(self._set_aside) >= MAX_SET_ASIDE):
                self._closing, self._error = "interrupted", self._left_open()
                self._abort_all()
            closing = self._closing
            records, results = self._tracker.collect(self._log.state, final=bool(closing))
            if self._run.named or closing != "done":  # or else the run is about to be removed
                await self._provenance.save(self._log)
            if records or closing:
                await self._log.commit(records + ([{"type": "close", "state": closing}] if closing else []))
            for tracked, result in results:
                self._deliver(tracked, result)
            if closing:
                return
            if self._log.is_long:
                await self._log.compact()

    def _deliver(self, tracked: TrackedRequest, result: Result) -> None:
        if tracked.chunker and self._client.on_chunk:
            for chunk in tracked.chunker.finished(result):
                self._client.on_chunk(chunk)
        self._client.on_result(tracked.admission.number, result)
        tokens = sum(len(output.token_ids) for output in result.outputs)
        self._fleet.monitor.metrics.finished(result.finish_reason, tokens)

    async def _write_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.gather(self._write_status("running"), asyncio.sleep(HEARTBEAT))

    async def _write_status(self, state: str) -> None:
        stats = replace(self._fleet.stats(), exact=self._provenance.exact)
        waiting_for = self._log.retry.trouble or stats.waiting_for
        status = self._heartbeat.beat(stats, state, waiting_for, str(self._error) if self._error else None)
        self._client.on_status(status)
        await self._optional(attempt(self._run.store.put, STATUS, encode(status), durable=False))

    async def _optional(self, work: Awaitable[None]) -> None:
        """Do what may fail without harm. Closing waits for it, or its write could land after the last."""
        self._optional_work = [each for each in self._optional_work if not each.done()] + [spawn(work)]
        with contextlib.suppress(StoreError):
            await asyncio.shield(self._optional_work[-1])

    async def _start_and_sweep(self) -> NoReturn:
        await self._fleet.started.wait()
        self._provenance.begin()
        await self._probe()
        if self._log.state.live:
            await self._activations.prepare(self._log.retry.seconds)
        identity: Mapping[str, object] = self._run.fields["identity"]
        runners = self._fleet.monitor.runners
        numerics = [[runners[0].dtype, runners[0].exact], *sorted({runner.device for runner in runners} - {"CPU"})]
        self._scope = digest([identity["model"], identity.get("adapters"), numerics])[:16]
        for request, tracked in self._tracker.by_state.items() if not self._closing else ():
            self._submit(tracked.admission.number, request)
        took = 0.0
        while True:
            await asyncio.sleep(max(SWEEP_EVERY, 20 * took))
            began = now()
            await self._optional(self._sweep())
            took = min(now() - began, 3.0)

    async def _sweep(self) -> None:
        await self._activations.refresh(SWEEP_SPANS)
        sequences = [seq for request in self._tracker.by_state for seq in request.live()[:1]]
        await self._activations.sweep(self._log.state.is_finished, sequences, self._fleet.is_catching_up)

    async def _probe(self) -> None:
        stages = self._fleet.up() if self._fleet.has_boundaries else []
        if False in await best_effort(WAIT, *(stage.sees(self._ref) for stage in stages)):
            problem = f"Not every stage can see {self._ref.url}"
            cure = "Use storage that all nodes share and have credentials for, such as s3://"
            if self._run.named:
                self.stop(UsageError(f"{problem}. {cure}."))
            else:
                log.warning("%s, so a lost stage is recomputed, not replayed. %s, as $RAYRESUME_STORE.", problem, cure)
                self._recording = False

    async def _close(self) -> None:
        fleet, store, state = self._fleet, self._run.store, self._closing or ""
        flushes = [stage.flush() for stage in fleet.up()] if state == "interrupted" else []
        await best_effort({"done": WAIT, "lost": 0}.get(state, GRACE), *self._optional_work, *flushes)
        forgetting = spawn(best_effort(WAIT, *(stage.forget(self._ref) for stage in fleet.up())))
        if state == "lost":  # another driver owns the run now, or the store is down
            return
        if state == "done":
            await forgetting
            if not self._run.named:
                return  # its caller removes it
            await fleet.refresh()
            with contextlib.suppress(StoreError):  # the next call, or `clean`, finishes this
                await self._log.compact()
                await attempt(lambda: store.delete(store.list(ACTIVATIONS)))
        await best_effort(GRACE if state != "done" else WAIT, self._write_status(state))

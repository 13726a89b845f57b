"""One run while a driver has it: requests go to the engine, and what comes back is committed, then told."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from rayresume.aio import best_effort, now, race, spawn
from rayresume.core.admission import Admission, InputProcessor
from rayresume.core.chunks import StreamChunker
from rayresume.core.messages import Origin, RunRef
from rayresume.core.request import Chunk, Json, Result
from rayresume.engine.engine import Engine
from rayresume.engine.heartbeat import Heartbeat, encode
from rayresume.engine.tracker import RequestTracker, TrackedRequest
from rayresume.errors import OwnershipError, ResumableError, StoreError, UsageError
from rayresume.journal.catalog import ActivationIndex
from rayresume.journal.format import ACTIVATIONS, STATUS, digest
from rayresume.journal.log import Log
from rayresume.journal.ownership import HEARTBEAT, Run
from rayresume.storage.retry import attempt

log = logging.getLogger("rayresume")

COMMIT_EVERY, SWEEP_EVERY = 1.0, 5.0
GRACE, PATIENCE = 0.7, 15.0  # for what is nice to get done: when told to stop, and otherwise


@dataclass
class RunClient:
    """Whoever a session works for. Called on the event loop, so it must not block."""

    on_result: Callable[[int, Result], None]
    on_chunk: Callable[[Chunk], None] | None = None  # set if it streams
    on_status: Callable[[Json], None] = lambda _: None
    code: Callable[[int], Json] = lambda _: {}  # a live request's custom processors and criteria
    window: int = 1024  # the most requests that it keeps unanswered
    owner: Json = field(default_factory=dict)


class ActiveRun:
    def __init__(self, engine: Engine, processor: InputProcessor, run: Run, journal: Log, caller: RunClient) -> None:
        self._engine, self._processor, self._run, self._log, self._caller = engine, processor, run, journal, caller
        self._ref = RunRef(run.id, run.store.url, journal.writer)
        self._ledger = RequestTracker(processor)
        self._catalog = ActivationIndex(run.store, journal.writer)
        self._heartbeat = Heartbeat(run, journal, caller.owner, engine.stats())
        self._salt: str | None = None  # known once the stages are up; until then jobs wait
        self._recording = True
        self._turn = 0
        self._input_ended = False
        self._closing: str | None = None
        self._error: BaseException | None = None
        self._due = asyncio.Event()  # somebody is waiting for the next commit
        self._chores: list[asyncio.Future[None]] = []
        for number, live in journal.state.live.items():
            self._take(self._ledger.restore(live, caller.code(number)))

    def admit(self, *admissions: Admission) -> None:
        """Take the next inputs that the log wants."""
        for admission in () if self._closing else admissions:
            self._take(self._ledger.admit(admission))

    def end_input(self) -> None:
        self._input_ended = not self._closing  # after a stop, some inputs were never taken
        self._hurry()

    def cancel(self, number: int) -> None:
        """Finish a request with what it has so far."""
        if (entry := self._ledger.live.get(number)) and entry.job and not self._closing:
            self._engine.drop(entry.job)
            self._finish(entry)

    def stop(self, error: BaseException | None = None) -> None:
        """Commit what there is and leave the run to be resumed. `run` then raises `error`, if there is one."""
        if not self._closing:
            self._closing = "interrupted" if error is None or isinstance(error, ResumableError) else "failed"
            self._error = error
            self._log.retry.seconds = GRACE
            self._drop_all()
            self._due.set()

    async def run(self) -> None:
        """Until every input has its result committed, or `stop`."""
        self._engine.catalogs[self._ref] = self._catalog
        try:
            await race(self._commit_all(), self._beat(), self._serve())
        except (StoreError, OwnershipError) as error:
            self._closing, self._error = "lost", self._error or error
        finally:
            self._closing = self._closing or "lost"
            self._drop_all()
            del self._engine.catalogs[self._ref]
        await self._close()
        if self._error and self._closing != "done":
            raise self._error

    # Requests

    def _take(self, entry: TrackedRequest) -> None:
        number, job, on_chunk = entry.admission.number, entry.job, self._caller.on_chunk
        if on_chunk:
            entry.chunker = StreamChunker(number)
        if job is None:
            self._finish(entry)
            return
        job.on_done = lambda _: self._finish(entry)
        if on_chunk and (chunker := entry.chunker):
            job.follow_text()
            job.on_tokens = lambda seq: on_chunk(chunker.grown(seq))
        if self._salt is not None:
            self._launch(entry)

    def _launch(self, entry: TrackedRequest) -> None:
        number, job = entry.admission.number, entry.job
        assert job is not None
        if self._recording:
            # The whole prompt counts: an encoder reads ahead, and some rotary embeddings go by its length.
            salt, boundary = digest([self._salt, job.options.adapter, job.prompt])[:32], self._processor.shape.boundary
            job.origin = Origin(self._ref, number, salt)
            job.on_record = lambda layer, tokens: self._catalog.find(boundary(layer), number, salt, tokens)
        self._turn = self._engine.add(job, after=self._turn)

    def _finish(self, entry: TrackedRequest) -> None:
        self._ledger.finish(entry)
        self._hurry()

    def _hurry(self) -> None:
        ledger = self._ledger
        streams, crowded = self._caller.on_chunk is not None, len(ledger.finished) >= self._caller.window // 4
        if streams or crowded or (self._input_ended and not ledger.live):
            self._due.set()

    def _drop_all(self) -> None:
        for entry in self._ledger.live.values():
            if entry.job:
                self._engine.drop(entry.job)

    # Three things that go on at once

    async def _commit_all(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), COMMIT_EVERY)
            self._due.clear()
            if self._input_ended and not self._ledger.live:
                self._closing = "done"
            closing = self._closing
            records, results = self._ledger.collect(self._log.state)
            if records or closing:
                await self._log.commit(records + ([{"type": "close", "state": closing}] if closing else []))
            for entry, result in results:
                self._tell(entry, result)
            if closing:
                return
            if self._log.is_long:
                await self._log.compact()

    def _tell(self, entry: TrackedRequest, result: Result) -> None:
        if entry.chunker and self._caller.on_chunk:
            for chunk in entry.chunker.finished(result):
                self._caller.on_chunk(chunk)
        self._caller.on_result(entry.admission.number, result)
        self._engine.metrics.finished(result.finish_reason, sum(len(output.token_ids) for output in result.outputs))

    async def _beat(self) -> NoReturn:
        while True:
            await asyncio.gather(self._write_status("running"), asyncio.sleep(HEARTBEAT))

    async def _write_status(self, state: str) -> None:
        stats = self._engine.stats()
        waiting_for = self._log.retry.trouble or stats.waiting_for
        status = self._heartbeat.beat(stats, state, waiting_for, str(self._error) if self._error else None)
        self._caller.on_status(status)
        await self._chore(attempt(self._run.store.put, STATUS, encode(status), durable=False))

    async def _chore(self, work: Awaitable[None]) -> None:
        """Do what may fail without harm. Closing waits for it, or its write could land after the last."""
        self._chores = [chore for chore in self._chores if not chore.done()] + [spawn(work)]
        with contextlib.suppress(StoreError):
            await asyncio.shield(self._chores[-1])

    async def _serve(self) -> NoReturn:
        await self._engine.started.wait()
        await self._probe()
        if self._log.state.live:
            await self._catalog.prepare(self._log.retry.seconds)
        identity: Mapping[str, object] = self._run.fields["identity"]
        numerics = [[info.dtype, info.exact] for info in self._engine.info[:1]]
        self._salt = digest([identity["model"], identity.get("adapters"), numerics])
        for entry in list(self._ledger.live.values()) if not self._closing else ():
            self._launch(entry)
        took = 0.0
        while True:
            await asyncio.sleep(max(SWEEP_EVERY, 20 * took))
            began = now()
            await self._chore(self._sweep())
            took = min(now() - began, 3.0)

    async def _sweep(self) -> None:
        await self._catalog.refresh()
        await self._catalog.sweep(self._log.state.is_finished, self._engine.replaying)

    async def _probe(self) -> None:
        stages = await self._engine.supervisor.ready()
        if len(stages) > 1 and False in await best_effort(PATIENCE, *(stage.sees(self._ref) for stage in stages)):
            problem = f"Not every stage can see {self._ref.url}"
            cure = "Use storage that all nodes share and have credentials for, such as s3://"
            if self._run.named:
                self.stop(UsageError(f"{problem}. {cure}."))
            else:
                log.warning("%s, so a lost stage is recomputed, not replayed. %s, as $RAYRESUME_STORE.", problem, cure)
                self._recording = False

    async def _close(self) -> None:
        supervisor, store, state = self._engine.supervisor, self._run.store, self._closing or ""
        flushes = [stage.flush() for stage in supervisor.up()] if state == "interrupted" else []
        await best_effort({"done": PATIENCE, "lost": 0}.get(state, GRACE), *self._chores, *flushes)
        forgetting = spawn(best_effort(PATIENCE, *(stage.forget(self._ref) for stage in supervisor.up())))
        if state == "lost":  # the run is another's now, or the store is out
            return
        if state == "done":
            await forgetting
            if not self._run.named:
                return  # its caller removes it
            await supervisor.refresh()
            with contextlib.suppress(StoreError):  # the next call, or `clean`, finishes this
                await self._log.compact()
                await attempt(lambda: store.delete(store.list(ACTIVATIONS)))
        await best_effort(GRACE if state != "done" else PATIENCE, self._write_status(state))

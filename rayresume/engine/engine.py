"""The loop: schedule, submit, absorb. Any fault ends the epoch, and the next begins with a recovery."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from rayresume.aio import best_effort, now, race, spawn
from rayresume.core.batch import Batch
from rayresume.core.crashes import CrashTracker
from rayresume.core.messages import Answer, Failure, RunRef
from rayresume.core.request_state import Job
from rayresume.core.runner import RunnerInfo
from rayresume.core.scheduler import Scheduler
from rayresume.core.stats import Metrics, Recovery, StageStats, Stats
from rayresume.engine.supervisor import Fault, Supervisor
from rayresume.executor.interface import StageHandle, StageLostError
from rayresume.journal.catalog import ActivationIndex

log = logging.getLogger("rayresume")

STORE_WITHIN = 10.0  # seconds, after which a recovery recomputes what the store has not come up with
REGROW_AFTER = 500  # steps without running out of memory, after which micro-batches double again


class Flight(NamedTuple):
    batch: Batch
    answer: "asyncio.Future[Answer]"
    left: float


class Engine:
    def __init__(self, supervisor: Supervisor, scheduler: Scheduler, metrics: Metrics | None = None) -> None:
        self.supervisor, self.scheduler, self.metrics = supervisor, scheduler, metrics or Metrics()
        self.catalogs: dict[RunRef, ActivationIndex] = {}  # of the open runs
        self.recoveries: list[Recovery] = []
        self.info: Sequence[RunnerInfo] = ()
        self.started = asyncio.Event()
        self._blame = CrashTracker(scheduler)
        self._flights: deque[Flight] = deque()
        self._wake = asyncio.Event()
        self._faults: list[Fault] = []  # not yet recovered from
        self._backlog: tuple[int, int] | None = None  # of the recovery under way
        self._waiting_for: str | None = None
        self._largest, self._roomy_steps = scheduler.max_batch_tokens, 0

    def add(self, job: Job, after: int = 0) -> int:
        self._wake.set()
        return self.scheduler.add(job, after)

    def drop(self, job: Job) -> None:
        self.scheduler.drop(job)
        self._wake.set()

    async def run(self) -> NoReturn:
        """Work until cancelled, or until there is no way to go on."""
        await race(self.supervisor.run(), self._work())
        raise AssertionError("neither returns")

    async def _work(self) -> NoReturn:
        while True:
            failure = None
            try:
                failure = await race(self._epoch(), self.supervisor.trouble.wait())
            except StageLostError as error:
                failure = Failure(-1, "upstream", error.cause)
            finally:
                flights, self._flights = self._flights, deque()
                for flight in flights:
                    flight.answer.cancel()
            await self._diagnose(failure if isinstance(failure, Failure) else None, [f.batch for f in flights])

    async def _epoch(self) -> Failure:
        stages = await self.supervisor.ready()
        await self._recover(stages)
        while True:
            self._wake.clear()
            while self._flights and self._flights[0].answer.done():
                batch, answer, left = self._flights[0]
                if isinstance(samples := answer.result(), Failure):
                    return samples
                self._flights.popleft()
                self.scheduler.absorb(batch, samples if isinstance(samples, list) else [])
                self.metrics.stepped(batch.rows, now() - left)
                self._regrow()
            if self._backlog is not None and not self.replaying():
                self._report()
            self._submit(stages)
            await self._wake.wait()

    def _submit(self, stages: list[StageHandle]) -> None:
        """Keep a micro-batch in flight for each stage."""
        self._blame.isolate()
        batches: list[Batch] = []
        while len(self._flights) + len(batches) < len(stages) and (batch := self.scheduler.schedule(len(stages))):
            batches.append(batch)
        crowd = len(self._flights) + len(batches)
        for batch in batches:
            ticket = None
            for stage, step in zip(stages, batch.steps(len(stages), self.supervisor.epoch, crowd), strict=True):
                ticket = stage.step(step, ticket)
            assert ticket is not None
            self._flights.append(Flight(batch, spawn(ticket), now()))
            self._flights[-1].answer.add_done_callback(lambda _: self._wake.set())

    async def _recover(self, stages: list[StageHandle]) -> None:
        """Have the stages flush and report, see what is on record, and plan."""
        self._waiting_for = "the stages to report"
        census, epoch = self.scheduler.census(), self.supervisor.epoch
        hosts = Counter(stage.workers[0].host for stage in stages)
        syncs = [spawn(stage.sync(epoch, census, hosts[stage.workers[0].host])) for stage in stages]
        filled = await asyncio.gather(*syncs)
        if census:
            self._waiting_for = "the journal's activation records"
            await best_effort(STORE_WITHIN, *(stage.flush() for stage in stages))
            await asyncio.gather(*(catalog.prepare(STORE_WITHIN) for catalog in list(self.catalogs.values())))
        if not self.info:
            for note in dict.fromkeys(note for stage in stages for note in stage.info.notes):
                log.warning("%s", note)
        self.info = [stage.info for stage in stages]
        self.scheduler.resume(self.info, filled)
        self._backlog, self._waiting_for = self.scheduler.backlog(), None
        self.started.set()

    def replaying(self) -> bool:
        """Whether any sequence is still catching up."""
        return any(flight.batch.repairs for flight in self._flights) or any(
            seq.repair or seq.sent < seq.reached for job in self.scheduler.running for seq in job.live()
        )

    def _report(self) -> None:
        (replayed, recomputed), self._backlog = self._backlog or (0, 0), None
        for fault in self._faults:
            recovery = Recovery(fault.stage, fault.cause, now() - fault.noticed, replayed, recomputed, fault.time)
            self.recoveries.append(recovery)
            self.metrics.recovered(recovery)
            log.warning(
                "Stage %d was lost (%s) and replaced in %.1f s: %d positions replayed from the journal, %d recomputed.",
                *(fault.stage, fault.cause, recovery.seconds, replayed, recomputed),
            )
        self._faults = []
        self.supervisor.executor.settled()

    async def _diagnose(self, failure: Failure | None, batches: list[Batch]) -> None:
        """Find out why the flow stopped, and see that the same thing doesn't stop it for ever."""
        crash = self._handle(failure, batches) if failure else None
        faults = await self.supervisor.check()
        self._faults += faults
        if faults:  # they explain whatever else went wrong
            crash = next((f"stage {fault.stage}: {fault.cause}" for fault in faults if fault.crashed), None)
        elif failure and failure.kind in ("error", "memory") and crash:
            log.warning("A step failed, and will be tried again: %s", crash.partition("\n")[0])
        if crash:
            jobs = [seq.job for batch in batches for seq in batch.frontier()]
            blameless = not faults and failure is not None and failure.kind in ("upstream", "stale")
            await asyncio.sleep(self._blame.crashed([] if blameless else jobs, crash))

    def _handle(self, failure: Failure, batches: list[Batch]) -> str | None:
        """Deal with a failed step. Returns its cause, unless it is sure not to fail that way again."""
        if failure.kind == "record":
            if failure.run and (catalog := self.catalogs.get(failure.run)):
                catalog.report(failure)
            return None
        slot = self.supervisor.slots[failure.stage]
        # Ranks that failed in mid-layer may be out of step with each other.
        broken = failure.kind in ("error", "memory") and slot.handle and len(slot.handle.workers) > 1
        if slot.handle and (failure.kind == "device" or broken):
            cause = failure.message.partition("\n")[0]
            self.supervisor.lose(slot, slot.handle, StageLostError(cause, crashed=True))
        if failure.kind == "memory" and (halved := batches[0].rows // 2) and halved < self.scheduler.max_batch_tokens:
            log.warning("Stage %d ran out of memory: micro-batches shrink to %d positions.", failure.stage, halved)
            self.scheduler.max_batch_tokens, self._roomy_steps = halved, 0
            return None
        return f"stage {failure.stage}: {failure.message}" if failure.stage >= 0 else failure.message

    def _regrow(self) -> None:
        self._roomy_steps += 1
        if self._roomy_steps % REGROW_AFTER == 0:
            self.scheduler.max_batch_tokens = min(self._largest, 2 * self.scheduler.max_batch_tokens)

    def stats(self) -> Stats:
        stages = [
            StageStats(
                layers,
                slot.handle.workers if slot.handle else [],
                slot.pulse.tokens_computed,
                slot.pulse.tokens_replayed,
            )
            for layers, slot in zip(self.scheduler.layers, self.supervisor.slots, strict=True)
        ]
        return Stats(
            exact=bool(self.info) and all(stage.exact for stage in self.info),
            spares_ready=self.supervisor.executor.spares_ready,
            recoveries=list(self.recoveries),
            stages=stages,
            waiting_for=self.supervisor.waiting_for or self._waiting_for,
            kv_pages=self.scheduler.pages,
            kv_pages_free=self.scheduler.free_pages,
        )

"""The loop: schedule, execute, update. Any fault ends the epoch, and the next begins with a recovery."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from rayresume.aio import best_effort, now, race, spawn
from rayresume.core.batch import Batch
from rayresume.core.crashes import CrashTracker
from rayresume.core.messages import Answer, Failure, Origin, RunRef, StepOutput
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.core.runner import RunnerInfo
from rayresume.core.scheduler import Scheduler
from rayresume.core.stats import Metrics, Recovery, StageStats, Stats
from rayresume.engine.supervisor import Fault, Supervisor
from rayresume.errors import ResumableError
from rayresume.executor.interface import AnswerRef, StageHandle, StageLostError
from rayresume.journal.catalog import ActivationIndex

log = logging.getLogger("rayresume")

STORE_WITHIN = 10.0  # seconds, after which a recovery recomputes what the store has not delivered
REGROW_AFTER = 500  # steps without running out of memory, after which micro-batches double again
QUEUED_BATCHES = 1  # in flight beyond one for each stage, so that no stage waits for the engine


class InFlight(NamedTuple):
    batch: Batch
    ref: AnswerRef  # the last stage's
    answer: "asyncio.Future[Answer]"
    sent_at: float


class Engine:
    def __init__(self, supervisor: Supervisor, scheduler: Scheduler, metrics: Metrics | None = None) -> None:
        self.supervisor, self.scheduler, self.metrics = supervisor, scheduler, metrics or Metrics()
        self.activations: dict[RunRef, ActivationIndex] = {}  # of the open runs
        self.recoveries: list[Recovery] = []
        self.runners: Sequence[RunnerInfo] = ()
        self.started = asyncio.Event()
        self._crashes = CrashTracker(scheduler)
        self._in_flight: dict[int, InFlight] = {}  # by batch number, oldest first
        self._wake = asyncio.Event()
        self._faults: list[Fault] = []  # not yet recovered from
        self._is_recovering = False  # until every sequence has caught up
        self._waiting_for: str | None = None
        self._exact = True  # once lost, it stays lost
        self._largest_batch, self._good_steps = scheduler.max_batch_tokens, 0

    def add(
        self, request: RequestState, listener: RequestListener, origin: Origin | None = None, after: int = 0
    ) -> None:
        self.scheduler.add(request, listener, origin, after)
        self._wake.set()

    def abort(self, request: RequestState) -> None:
        self.scheduler.abort(request)
        self._wake.set()

    async def run(self) -> NoReturn:
        """Work until cancelled, or until there is no way to go on."""
        await race(self.supervisor.run(), self._run_epochs())
        raise AssertionError("neither returns")

    async def _run_epochs(self) -> NoReturn:
        while True:
            try:
                failure = await race(self._run_epoch(), self.supervisor.stage_lost.wait())
            except StageLostError as error:
                failure = Failure(-1, "upstream", error.cause)
            finally:
                dropped, self._in_flight = self._in_flight.values(), {}
                for each in dropped:
                    each.answer.cancel()
            await self._diagnose(failure if isinstance(failure, Failure) else None, [each.batch for each in dropped])

    # The step

    async def _run_epoch(self) -> Failure:
        stages = await self.supervisor.ready()
        await self._recover(stages)
        while True:
            self._wake.clear()
            while (oldest := next(iter(self._in_flight.values()), None)) and oldest.answer.done():
                if isinstance(output := oldest.answer.result(), Failure):
                    return output
                self._update(oldest, output)
            if self._is_recovering and not self.is_catching_up():
                self._report_recovery()
            self._execute(stages)
            await self._wake.wait()

    def _execute(self, stages: list[StageHandle]) -> None:
        """Schedule batches while there is room in the pipeline, and submit each to every stage."""
        self._crashes.isolate()
        room = len(stages) + QUEUED_BATCHES - len(self._in_flight)
        batches, cached = list[Batch](), self.scheduler.tokens_cached
        while len(batches) < room and (batch := self.scheduler.schedule()):
            batches.append(batch)
        if self.scheduler.tokens_cached > cached:
            self.metrics.cached(self.scheduler.tokens_cached - cached)
        unanswered = [*(each.batch for each in self._in_flight.values()), *batches]
        concurrency = sum(all(number < unanswered[0].number for number in batch.depends_on) for batch in unanswered)
        for batch in batches:
            # A lone stage has the tokens that it sampled. Any other first stage fetches them from the last.
            inputs = [self._in_flight[number].ref for number in sorted(batch.depends_on) if len(stages) > 1]
            for stage, step in zip(stages, batch.steps(len(stages), self.supervisor.epoch, concurrency), strict=True):
                inputs = [stage.step(step, inputs)]
            answer = stages[-1].answer(inputs[0])
            answer.add_done_callback(lambda _: self._wake.set())
            self._in_flight[batch.number] = InFlight(batch, inputs[0], answer, now())

    def _update(self, done: InFlight, output: Answer) -> None:
        del self._in_flight[done.batch.number]
        self.scheduler.update(done.batch, output if isinstance(output, StepOutput) else StepOutput({}, {}))
        self.metrics.stepped(done.batch.num_tokens, now() - done.sent_at)
        self._good_steps += 1
        if self._good_steps % REGROW_AFTER == 0:
            self.scheduler.max_batch_tokens = min(self._largest_batch, 2 * self.scheduler.max_batch_tokens)

    # Faults

    async def _recover(self, stages: list[StageHandle]) -> None:
        """Have the stages flush and report, see what is on record, and plan."""
        self._waiting_for = "the stages to report"
        sequences, epoch = self.scheduler.begin_recovery(), self.supervisor.epoch
        hosts = Counter(stage.workers[0].host for stage in stages)
        syncs = [spawn(stage.sync(epoch, sequences, hosts[stage.workers[0].host])) for stage in stages]
        cached = await asyncio.gather(*syncs)
        if sequences:
            self._waiting_for = "the journal's activation records"
            await best_effort(STORE_WITHIN, *(stage.flush() for stage in stages))
            await asyncio.gather(*(index.prepare(STORE_WITHIN) for index in list(self.activations.values())))
        self._take_runners([stage.info for stage in stages])
        self.scheduler.end_recovery(self.runners, cached)
        self._is_recovering, self._waiting_for = True, None
        self.started.set()

    def _take_runners(self, runners: Sequence[RunnerInfo]) -> None:
        self.supervisor.warn_once(note for runner in runners for note in runner.notes)
        if len(dtypes := {runner.dtype for runner in (*self.runners, *runners)}) > 1:  # a boundary would be misread
            raise ResumableError(
                f"The stages' GPUs default to {' and '.join(sorted(dtypes))}. Use one kind of GPU, or set dtype."
            )
        for index, (old, new) in enumerate(zip(self.runners, runners, strict=False)):
            if self._exact and new.device != old.device:
                log.warning(
                    "Stage %d moved from %s to %s, so this run is no longer bit-exact.", index, old.device, new.device
                )
                self._exact = False
        self.runners, self._exact = runners, self._exact and all(runner.exact for runner in runners)

    def is_catching_up(self) -> bool:
        return any(each.batch.catch_ups for each in self._in_flight.values()) or self.scheduler.is_catching_up()

    def _report_recovery(self) -> None:
        replayed, recomputed, self._is_recovering = self.scheduler.num_replayed, self.scheduler.num_recomputed, False
        for fault in self._faults:
            recovery = Recovery(fault.stage, fault.cause, now() - fault.noticed, replayed, recomputed, fault.time)
            self.recoveries.append(recovery)
            self.metrics.recovered(recovery)
            log.warning(
                "Stage %d was lost (%s) and replaced in %.1f s: %d positions replayed from the journal, %d recomputed.",
                *(fault.stage, fault.cause, recovery.seconds, replayed, recomputed),
            )
        self._faults = []
        self.supervisor.executor.refill_spares()

    async def _diagnose(self, failure: Failure | None, batches: list[Batch]) -> None:
        """Find out why the epoch ended, and see that the same thing doesn't end every one."""
        crash = self._handle(failure, batches) if failure else None
        faults = await self.supervisor.next_epoch()
        self._faults += faults
        if faults:  # they explain whatever else went wrong
            crash = next((f"stage {fault.stage}: {fault.cause}" for fault in faults if fault.crashed), None)
        elif failure and failure.kind in ("error", "memory") and crash:
            log.warning("A step failed, and will be tried again: %s", crash.partition("\n")[0])
        if crash:
            blameless = not faults and failure is not None and failure.kind in ("upstream", "stale")
            requests = [] if blameless else [request for batch in batches for request in batch.advancing()]
            await asyncio.sleep(self._crashes.crashed(requests, crash, not faults or any(f.evidence for f in faults)))

    def _handle(self, failure: Failure, batches: list[Batch]) -> str | None:
        """Deal with a failed step. Returns its cause, unless it is sure not to fail that way again."""
        if failure.kind == "record":
            if failure.run and (index := self.activations.get(failure.run)):
                index.report(failure)
            return None
        slot = self.supervisor.slots[failure.stage]
        # Ranks that failed in mid-layer may be out of step with each other.
        broken = failure.kind in ("error", "memory") and slot.handle and len(slot.handle.workers) > 1
        if slot.handle and (failure.kind == "device" or broken):
            cause = failure.message.partition("\n")[0]
            self.supervisor.lose(slot, slot.handle, StageLostError(cause, evidence=True))
        halved = batches[0].num_tokens // 2 if failure.kind == "memory" else 0
        if 0 < halved < self.scheduler.max_batch_tokens:
            log.warning("Stage %d ran out of memory: micro-batches shrink to %d positions.", failure.stage, halved)
            self.scheduler.max_batch_tokens, self._good_steps = halved, 0
            return None
        return f"stage {failure.stage}: {failure.message}" if failure.stage >= 0 else failure.message

    def stats(self) -> Stats:
        stages = [
            StageStats(
                layers,
                slot.handle.workers if slot.handle else [],
                slot.status.tokens_computed,
                slot.status.tokens_replayed,
            )
            for layers, slot in zip(self.scheduler.layers, self.supervisor.slots, strict=True)
        ]
        return Stats(
            exact=bool(self.runners) and self._exact,
            spares_ready=self.supervisor.executor.spares_ready,
            recoveries=list(self.recoveries),
            stages=stages,
            waiting_for=self.supervisor.waiting_for or self._waiting_for,
            kv_pages=self.scheduler.caches.capacity.num_blocks,
            kv_pages_free=self.scheduler.caches.blocks.num_free,
            tokens_cached=self.scheduler.tokens_cached,
            records_dropped=self.supervisor.records_dropped,
        )

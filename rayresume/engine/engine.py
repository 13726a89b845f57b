"""One replica's step loop: schedule, execute, update. It holds nothing durable, and starts no process.

An epoch is `sync`, `catch_up` and `run`. Any fault ends it, and `diagnose` comes before the next.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, NoReturn

from rayresume.aio import now, spawn
from rayresume.core.messages import Answer, Failure, Origin, StepOutput
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.core.sched.batch import Batch
from rayresume.core.sched.crashes import CrashTracker
from rayresume.core.sched.scheduler import Scheduler
from rayresume.core.stats import Metrics, Worker
from rayresume.engine.protocol import CaughtUp, EngineStatus, Fault
from rayresume.executor.interface import AnswerRef, StageClient, StageLostError

REGROW_AFTER = 500  # steps without running out of memory, after which micro-batches double again
QUEUED_BATCHES = 1  # in flight beyond one for each stage, so that no stage waits for the engine
STALLED_AFTER = 5.0  # seconds, after which a step that has not ended counts towards the engine's speed


class EngineConfig(NamedTuple):
    max_sequences: int
    max_batch_tokens: int
    prefix_cache: bool = True


class InFlight(NamedTuple):
    batch: Batch
    ref: AnswerRef  # the last stage's
    answer: "asyncio.Future[Answer]"
    sent_at: float


class Engine:
    worker: Worker | None = None  # it has no process of its own

    def __init__(self, config: EngineConfig, split: Sequence[range], metrics: Metrics) -> None:
        self.scheduler, self.metrics = Scheduler(split, *config), metrics
        self._crashes = CrashTracker(self.scheduler)
        self._stages: Sequence[StageClient] = ()
        self._epoch = 0
        self._cached: list[dict[int, int]] = []  # what the stages answered to `sync`
        self._in_flight: dict[int, InFlight] = {}  # by batch number, oldest first
        self._wake = asyncio.Event()
        self._largest_batch, self._good_steps = config.max_batch_tokens, 0
        self._decode_seconds: deque[float] = deque(maxlen=16)

    def add(self, request: RequestState, listener: RequestListener, origin: Origin | None, after: int | None) -> None:
        self.scheduler.add(request, listener, origin, after)
        self._wake.set()

    def abort(self, request: RequestState) -> None:
        self.scheduler.abort(request)
        self._wake.set()

    async def keep_alive(self) -> NoReturn:
        await asyncio.Event().wait()
        raise AssertionError("it lives as long as its process")

    def close(self) -> list[RequestState]:
        """Give back the unfinished requests, for another engine to go on with."""
        self._drop_batches()
        return [request for request in self.scheduler.withdraw_all() if request.listener is not self._crashes]

    # An epoch

    async def sync(self, stages: Sequence[StageClient], epoch: int) -> bool | Failure:
        """Ask the stages what they hold. Returns whether any sequence is under way, and so may need records."""
        self._stages, self._epoch = stages, epoch
        sequences, hosts = self.scheduler.begin_recovery(), Counter(stage.workers[0].host for stage in stages)
        syncs = [spawn(stage.sync(epoch, sequences, hosts[stage.workers[0].host])) for stage in stages]
        try:
            self._cached = await asyncio.gather(*syncs)
        except StageLostError as error:
            return Failure(-1, "upstream", error.cause)
        return bool(sequences)

    async def catch_up(self) -> CaughtUp | Failure:
        """Step until every sequence is where it was."""
        self.scheduler.end_recovery([stage.info for stage in self._stages], self._cached)
        self._wake.clear()
        self._execute()
        while self._in_flight:
            await self._wake.wait()
            if failure := self._update():
                return failure
            if not self._is_catching_up():
                break
            self._execute()
        return CaughtUp(self.scheduler.num_replayed, self.scheduler.num_recomputed)

    async def run(self) -> Failure:
        while not (failure := self._update()):
            self._execute()
            await self._wake.wait()
        return failure

    def _execute(self) -> None:
        """Schedule batches while there is room in the pipeline, and submit each to every stage."""
        self._crashes.isolate()
        stages, batches, cached = self._stages, list[Batch](), self.scheduler.totals.tokens_cached
        room = len(stages) + QUEUED_BATCHES - len(self._in_flight)
        while len(batches) < room and (batch := self.scheduler.schedule()):
            batches.append(batch)
        if self.scheduler.totals.tokens_cached > cached:
            self.metrics.cached(self.scheduler.totals.tokens_cached - cached)
        unanswered = [*(each.batch for each in self._in_flight.values()), *batches]
        concurrency = sum(all(number < unanswered[0].number for number in batch.depends_on) for batch in unanswered)
        for batch in batches:
            # A lone stage has the tokens that it sampled. Any other first stage fetches them from the last.
            inputs = [self._in_flight[number].ref for number in sorted(batch.depends_on) if len(stages) > 1]
            for stage, step in zip(stages, batch.steps(len(stages), self._epoch, concurrency), strict=True):
                inputs = [stage.step(step, inputs)]
            answer = stages[-1].answer(inputs[0])
            answer.add_done_callback(lambda _: self._wake.set())
            self._in_flight[batch.number] = InFlight(batch, inputs[0], answer, now())

    def _update(self) -> Failure | None:
        """Take the answers that have come, in order."""
        self._wake.clear()
        while (done := next(iter(self._in_flight.values()), None)) and done.answer.done():
            try:
                output = done.answer.result()
            except StageLostError as error:
                return Failure(-1, "upstream", error.cause)
            if isinstance(output, Failure):
                return output
            batch, seconds = done.batch, now() - done.sent_at
            del self._in_flight[batch.number]
            self.scheduler.update(batch, output if isinstance(output, StepOutput) else StepOutput({}, {}))
            self.metrics.stepped(batch.num_tokens, seconds)
            if 0 < batch.num_tokens == len(batch.pieces):
                self._decode_seconds.append(seconds)
            self._good_steps += 1
            if self._good_steps % REGROW_AFTER == 0:
                self.scheduler.max_batch_tokens = min(self._largest_batch, 2 * self.scheduler.max_batch_tokens)
        return None

    # Faults

    async def diagnose(self, failure: Failure | None, faults: list[Fault]) -> str | None:
        """See that what ended this epoch doesn't end every one. Returns a warning for the user, if there is any."""
        batches, warning, crash = self._drop_batches(), None, None
        halved = batches[0].num_tokens // 2 if failure and failure.kind == "memory" else 0
        if failure and 0 < halved < self.scheduler.max_batch_tokens:
            warning = f"Stage {failure.stage} ran out of memory: micro-batches shrink to {halved} positions."
            self.scheduler.max_batch_tokens, self._good_steps = halved, 0
        elif failure and failure.kind != "record":
            crash = f"stage {failure.stage}: {failure.message}" if failure.stage >= 0 else failure.message
        if faults:  # they explain whatever else went wrong
            crash = next((f"stage {fault.stage}: {fault.cause}" for fault in faults if fault.crashed), None)
        elif failure and failure.kind in ("error", "memory") and crash:
            warning = "A step failed, and will be tried again: " + crash.partition("\n")[0]
        if crash:
            blameless = not faults and failure is not None and failure.kind in ("upstream", "stale")
            requests = [] if blameless else [request for batch in batches for request in batch.advancing()]
            await asyncio.sleep(self._crashes.crashed(requests, crash, not faults or any(f.evidence for f in faults)))
        return warning

    def _drop_batches(self) -> list[Batch]:
        dropped, self._in_flight = self._in_flight.values(), {}
        for each in dropped:
            each.answer.cancel()
        return [each.batch for each in dropped]

    def _is_catching_up(self) -> bool:
        return any(each.batch.catch_ups for each in self._in_flight.values()) or self.scheduler.is_catching_up()

    @property
    def status(self) -> EngineStatus:
        scheduler, oldest = self.scheduler, next(iter(self._in_flight.values()), None)
        waited = now() - oldest.sent_at if oldest else 0
        return EngineStatus(
            num_running=len(scheduler.running),
            num_blocked=scheduler.num_blocked,
            num_advances=scheduler.num_advances,
            totals=copy(scheduler.totals),
            kv_pages=scheduler.caches.capacity.num_blocks,
            kv_pages_free=scheduler.caches.blocks.num_free,
            is_catching_up=self._is_catching_up(),
            has_suspect=self._crashes.has_suspect,
            # The least, since any one step may have queued behind a prefill.
            token_seconds=waited if waited > STALLED_AFTER else min(self._decode_seconds, default=0),
        )

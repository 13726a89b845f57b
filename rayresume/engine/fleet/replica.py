"""One copy of the pipeline, as the driver runs it: its stages, its engine, and the epochs that they go through."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

from rayresume.aio import best_effort, now, race
from rayresume.core.messages import Failure, RunRef
from rayresume.core.request_state import RequestState
from rayresume.core.sched.crashes import MAX_CRASHES
from rayresume.core.stats import Recovery, ReplicaState, ReplicaStats, StageStats, Totals
from rayresume.core.topology import parts_of
from rayresume.engine.client import EngineClient
from rayresume.engine.fleet.monitor import Monitor
from rayresume.engine.fleet.supervisor import StageListener, Supervisor
from rayresume.engine.protocol import CaughtUp, EngineStatus, Fault
from rayresume.engine.timeouts import TICK
from rayresume.errors import StageError
from rayresume.executor.interface import Executor, StageHandle, StageLostError
from rayresume.journal.catalog import ActivationIndex

log = logging.getLogger("rayresume")

STORE_WITHIN = 10.0  # seconds, after which a recovery recomputes what the store has not delivered


@dataclass
class Shared:
    """What the replicas of a fleet have in common."""

    executor: Executor
    monitor: Monitor
    activations: Mapping[RunRef, ActivationIndex]  # the index of each open run's records
    on_ready: Callable[[], None]  # called when a replica can take requests
    numbers_replicas: bool  # as in `FleetLayout`
    # The replicas draw their epochs from one counter, because a stage may pass from one replica to another.
    epochs: Iterator[int] = field(default_factory=lambda: count(1))


class Replica(StageListener):
    def __init__(self, index: int, split: Sequence[range], shared: Shared) -> None:
        self.index = index
        self.split = split
        self._shared = shared
        self.stages: list[Supervisor | None] = [None] * len(split)  # None for a stage that has no reservation
        self.engine: EngineClient | None = None  # set from when the replica is whole until it is disbanded
        self.is_ready = False  # whether its engine is stepping
        self._has_been_ready = False  # with this engine
        self._has_caught_up = False  # in this epoch
        self._epoch = 0
        self._changed = asyncio.Event()  # A stage has joined or come up.
        self._stage_lost = asyncio.Event()
        self._new_faults: list[Fault] = []  # since the epoch began
        self._faults: list[Fault] = []  # earlier ones, which it has not yet recovered from
        self._waiting_for: str | None = None  # what the present epoch needs before it can step
        self._totals = Totals()  # of its earlier engines
        self._engine_crashes = 0  # in a row, with no progress

    # Its stages

    def take(self, stages: Sequence[Supervisor]) -> None:
        self.stages = list(stages)
        for stage, part in zip(stages, parts_of(self.split), strict=True):
            stage.assign(part, self)
        self._changed.set()

    def give_up(self, stage: Supervisor) -> None:
        self.stages[self.stages.index(stage)] = None
        stage.listener = StageListener()

    def present(self) -> list[Supervisor]:
        """The stages that have a reservation, whether or not they are up."""
        return [stage for stage in self.stages if stage]

    def up(self) -> list[StageHandle]:
        """The stages that are loaded and alive."""
        return [stage.handle for stage in self.present() if stage.handle]

    @property
    def is_whole(self) -> bool:
        return self.engine is not None and None not in self.stages

    @property
    def is_up(self) -> bool:
        return self._has_been_ready and len(self.up()) == len(self.stages)

    async def refresh(self) -> None:
        """Ping every stage now. One that is slow to answer is left to its supervisor."""
        pings = [stage.ping(stage.handle) for stage in self.present() if stage.handle]
        await best_effort(TICK, *pings)

    def name_of(self, stage: int | None) -> str:
        name = "the engine" if stage is None else f"stage {stage}"
        if self._shared.numbers_replicas:
            return f"{name} of replica {self.index}"
        return name

    def is_working(self) -> bool:
        return any(stage.status.activity == "working" for stage in self.present())

    def on_up(self) -> None:
        self._changed.set()

    def on_lost(self, stage: int | None, error: StageLostError) -> None:
        fault = Fault(
            stage=stage,
            cause=error.cause,
            crashed=error.crashed,
            evidence=error.evidence,
            noticed=now(),
            time=time.time(),
        )
        self._new_faults.append(fault)
        self.is_ready = False
        self._stage_lost.set()

    # Its engine

    async def run(self, engine: EngineClient) -> None:
        """Run one epoch after another, until the engine is lost."""
        try:
            await race(engine.keep_alive(), self._run_epochs(engine))
        except StageLostError as error:
            self.on_lost(None, error)
            if engine.status.num_advances:
                self._engine_crashes = 0
            if error.crashed:
                self._engine_crashes += 1
            if self._engine_crashes >= MAX_CRASHES:
                raise StageError(f"{self.name_of(None).capitalize()} crashed {MAX_CRASHES} times: {error}") from None

    def disband(self) -> list[RequestState]:
        """Stop the engine, once `run` has ended or been cancelled, and return its requests. The stages stay loaded."""
        assert self.engine is not None
        self._totals = self.status.totals
        requests = self.engine.close()
        self.engine = None
        self._waiting_for = None
        self.is_ready = False
        self._has_been_ready = False
        self._begin_epoch()
        return requests

    def _begin_epoch(self) -> None:
        self._epoch = next(self._shared.epochs)
        for stage in self.present():
            stage.epoch = self._epoch

    def _take_faults(self) -> list[Fault]:
        """Return the new faults, and keep them until they are reported as recoveries."""
        self._stage_lost.clear()
        faults = self._new_faults
        self._new_faults = []
        self._faults += faults
        return faults

    async def _run_epochs(self, engine: EngineClient) -> NoReturn:
        self._take_faults()
        self._begin_epoch()
        while True:
            outcome = await race(self._run_epoch(engine), self._stage_lost.wait())
            self.is_ready = False
            failure = outcome if isinstance(outcome, Failure) else None
            if failure:
                self._handle(failure)
            # The pings find the dead. They also carry the new epoch, so the stages drop the steps of the old one.
            self._begin_epoch()
            await self.refresh()
            warning = await engine.diagnose(failure, self._take_faults())
            if warning:
                subject = f"Replica {self.index}: " if self._shared.numbers_replicas else ""
                log.warning("%s%s", subject, warning)

    async def _run_epoch(self, engine: EngineClient) -> Failure:
        """Wait for the stages, recover whatever they lack, and step until something fails."""
        while len(self.up()) < len(self.stages):
            self._changed.clear()
            await self._changed.wait()
        handles = self.up()
        stages = [handle.client for handle in handles]

        self._waiting_for = "the stages to report"
        has_sequences = await engine.sync(stages, self._epoch)
        if isinstance(has_sequences, Failure):
            return has_sequences
        if has_sequences:
            self._waiting_for = "the journal's activation records"
            await self._index_records(handles)
        self._shared.monitor.take_runners(self.split, [stage.info for stage in stages])

        self.is_ready = True
        self._has_been_ready = True
        self._has_caught_up = False
        self._waiting_for = None
        self._shared.on_ready()
        caught_up = await engine.catch_up()
        if isinstance(caught_up, Failure):
            return caught_up

        self._has_caught_up = True
        self._report_recovery(caught_up)
        self._shared.executor.refill_spares()
        return await engine.run()

    async def _index_records(self, handles: list[StageHandle]) -> None:
        """Have the stages write their records, and then find out what is in the store."""
        await best_effort(STORE_WITHIN, *(handle.flush() for handle in handles))
        indexes = list(self._shared.activations.values())
        await asyncio.gather(*(index.prepare(STORE_WITHIN) for index in indexes))

    def _handle(self, failure: Failure) -> None:
        """Stop using what a step has found to be broken: a record, or a stage that is still alive."""
        if failure.kind == "record":
            if failure.run and failure.run in self._shared.activations:
                self._shared.activations[failure.run].report(failure)
            return
        if failure.stage < 0:
            return
        stage = self.stages[failure.stage]
        if stage is None or stage.handle is None:
            return
        # Ranks that failed in mid-layer may be out of step with each other.
        ranks_may_differ = failure.kind in ("error", "memory") and len(stage.handle.client.workers) > 1
        if failure.kind == "device" or ranks_may_differ:
            cause = failure.message.partition("\n")[0]
            stage.lose(stage.handle, StageLostError(cause, evidence=True))

    # What it says of itself

    def _report_recovery(self, caught_up: CaughtUp) -> None:
        for recovery in self._record_recoveries(replayed=caught_up.replayed, recomputed=caught_up.recomputed):
            log.warning(
                "%s was lost (%s) and replaced in %.1f s: %d positions replayed from the journal, %d recomputed.",
                self.name_of(recovery.stage).capitalize(),
                recovery.cause,
                recovery.seconds,
                recovery.replayed,
                recovery.recomputed,
            )

    def report_move(self, moved: int) -> None:
        """Report the open faults as recovered from, since the replica's requests are moving to other replicas."""
        self._take_faults()
        for recovery in self._record_recoveries(moved=moved):
            name = self.name_of(recovery.stage).capitalize()
            log.warning("%s was lost (%s): %d requests move to other replicas.", name, recovery.cause, moved)

    def _record_recoveries(self, *, replayed: int = 0, recomputed: int = 0, moved: int = 0) -> list[Recovery]:
        """Turn each open fault into a recovery, and tell the monitor of it."""
        recoveries = []
        for fault in self._faults:
            recovery = Recovery(
                stage=fault.stage,
                cause=fault.cause,
                seconds=now() - fault.noticed,
                replayed=replayed,
                recomputed=recomputed,
                time=fault.time,
                replica=self.index,
                moved=moved,
            )
            self._shared.monitor.recovered(recovery)
            recoveries.append(recovery)
        self._faults = []
        return recoveries

    @property
    def status(self) -> EngineStatus:
        """The status of its engine. The totals include those of its earlier engines."""
        status = self.engine.status if self.engine else EngineStatus()
        return status._replace(totals=status.totals + self._totals)

    @property
    def state(self) -> ReplicaState:
        if not self.is_whole:
            return "waiting"
        if self.is_ready and self._has_caught_up:
            return "running"
        if self._has_been_ready or self._faults:
            return "recovering"
        return "starting"

    @property
    def waiting_for(self) -> str | None:
        """What the replica needs before it can work, in words. None if it needs nothing."""
        room = self._shared.executor.room_for_a_stage
        without_room = []
        not_up = []
        for index, stage in enumerate(self.stages):
            if stage is None:
                without_room.append(f"{room} for {self.name_of(index)}")
            elif stage.handle is None:
                not_up.append(f"{self.name_of(index)} to {stage.needs_to}")
        if without_room or not_up:
            return "; ".join(without_room + not_up)
        if self.engine is None or not self.engine.has_started:
            return f"{self.name_of(None)} to start"
        return self._waiting_for

    def stats(self) -> ReplicaStats:
        return ReplicaStats(
            state=self.state,
            stages=[_stage_stats(layers, stage) for layers, stage in zip(self.split, self.stages, strict=True)],
            requests_done=self.status.totals.finished,
            engine=self.engine.worker if self.engine else None,
        )


def _stage_stats(layers: range, stage: Supervisor | None) -> StageStats:
    if stage is None or stage.handle is None:
        return StageStats(layers, workers=[], tokens_computed=0, tokens_replayed=0)
    return StageStats(
        layers,
        workers=stage.handle.client.workers,
        tokens_computed=stage.status.tokens_computed,
        tokens_replayed=stage.status.tokens_replayed,
    )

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
from rayresume.engine.engine import Engine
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
    activations: Mapping[RunRef, ActivationIndex]  # of the open runs
    on_ready: Callable[[], None]  # a replica can take requests
    is_lone: bool
    epochs: Iterator[int] = field(default_factory=lambda: count(1))  # a stage may pass from one replica to another


class Replica(StageListener):
    def __init__(self, index: int, split: Sequence[range], shared: Shared) -> None:
        self.index, self.split, self._shared = index, split, shared
        self.stages: list[Supervisor | None] = [None] * len(split)  # None: it has no room
        self.engine: Engine | EngineClient | None = None  # from when it is whole until it is disbanded
        self.is_ready = False  # its engine is stepping
        self._has_caught_up = self._has_been_ready = False
        self._epoch = 0
        self._changed, self._stage_lost = asyncio.Event(), asyncio.Event()
        self._new_faults: list[Fault] = []  # since the epoch began
        self._faults: list[Fault] = []  # not yet recovered from
        self._waiting_for: str | None = None
        self._totals = Totals()  # of its earlier engines
        self._engine_crashes = 0  # in a row, with no progress

    # Its stages

    def take(self, stages: Sequence[Supervisor]) -> None:
        self.stages = list(stages)
        for stage, part in zip(stages, parts_of(self.split), strict=True):
            stage.assign(part, self)
        self._changed.set()

    def give_up(self, stage: Supervisor) -> None:
        self.stages[self.stages.index(stage)], stage.listener = None, StageListener()

    def present(self) -> list[Supervisor]:
        return [stage for stage in self.stages if stage]

    def up(self) -> list[StageHandle]:
        return [stage.handle for stage in self.present() if stage.handle]

    @property
    def is_whole(self) -> bool:
        return self.engine is not None and None not in self.stages

    @property
    def is_up(self) -> bool:
        return self._has_been_ready and len(self.up()) == len(self.stages)

    async def refresh(self) -> None:
        """Ping every stage now. One that is slow to answer is left to its supervisor."""
        await best_effort(TICK, *(stage.ping(stage.handle) for stage in self.present() if stage.handle))

    def name_of(self, stage: int | None) -> str:
        name = "the engine" if stage is None else f"stage {stage}"
        return name if self._shared.is_lone else f"{name} of replica {self.index}"

    def is_working(self) -> bool:
        return any(stage.status.activity == "working" for stage in self.present())

    def on_up(self) -> None:
        self._changed.set()

    def on_lost(self, stage: int | None, error: StageLostError) -> None:
        self._new_faults.append(Fault(stage, error.cause, error.crashed, error.evidence, now(), time.time()))
        self.is_ready = False
        self._stage_lost.set()

    # Its engine

    async def run(self, engine: Engine | EngineClient) -> None:
        """Until the engine is lost."""
        try:
            await race(engine.keep_alive(), self._run_epochs(engine))
        except StageLostError as error:
            self.on_lost(None, error)
            self._engine_crashes = error.crashed + (0 if engine.status.num_advances else self._engine_crashes)
            if self._engine_crashes >= MAX_CRASHES:
                raise StageError(f"{self.name_of(None).capitalize()} crashed {MAX_CRASHES} times: {error}") from None

    def disband(self) -> list[RequestState]:
        """Stop the engine, once `run` has ended or been cancelled, and return its requests. The stages stay loaded."""
        assert self.engine is not None
        self._totals = self.status.totals
        requests, self.engine, self._waiting_for = self.engine.close(), None, None
        self.is_ready = self._has_been_ready = False
        self._begin_epoch()
        return requests

    def _begin_epoch(self) -> None:
        self._epoch = next(self._shared.epochs)
        for stage in self.present():
            stage.epoch = self._epoch

    def _take_faults(self) -> list[Fault]:
        self._stage_lost.clear()
        faults, self._new_faults = self._new_faults, []
        self._faults += faults
        return faults

    async def _run_epochs(self, engine: Engine | EngineClient) -> NoReturn:
        self._take_faults()
        self._begin_epoch()
        while True:
            ended = await race(self._run_epoch(engine), self._stage_lost.wait())
            failure, self.is_ready = ended if isinstance(ended, Failure) else None, False
            if failure:
                self._handle(failure)
            # The new epoch stops the flow, and its pings find the dead.
            self._begin_epoch()
            await self.refresh()
            if warning := await engine.diagnose(failure, self._take_faults()):
                log.warning("%s", warning if self._shared.is_lone else f"Replica {self.index}: {warning}")

    async def _run_epoch(self, engine: Engine | EngineClient) -> Failure:
        shared = self._shared
        while len(handles := self.up()) < len(self.stages):
            self._changed.clear()
            await self._changed.wait()
        self._waiting_for, stages = "the stages to report", [handle.client for handle in handles]
        if isinstance(has_sequences := await engine.sync(stages, self._epoch), Failure):
            return has_sequences
        if has_sequences:
            self._waiting_for = "the journal's activation records"
            await best_effort(STORE_WITHIN, *(handle.flush() for handle in handles))
            await asyncio.gather(*(index.prepare(STORE_WITHIN) for index in list(shared.activations.values())))
        shared.monitor.take_runners(self.split, [stage.info for stage in stages])
        self.is_ready, self._has_been_ready, self._has_caught_up, self._waiting_for = True, True, False, None
        shared.on_ready()
        if isinstance(caught_up := await engine.catch_up(), Failure):
            return caught_up
        self._has_caught_up = True
        self._report_recovery(caught_up)
        shared.executor.refill_spares()
        return await engine.run()

    def _handle(self, failure: Failure) -> None:
        if failure.kind == "record":
            if failure.run and (index := self._shared.activations.get(failure.run)):
                index.report(failure)
        elif failure.stage >= 0 and (stage := self.stages[failure.stage]) and stage.handle:
            # Ranks that failed in mid-layer may be out of step with each other.
            is_broken = failure.kind in ("error", "memory") and len(stage.handle.client.workers) > 1
            if failure.kind == "device" or is_broken:
                stage.lose(stage.handle, StageLostError(failure.message.partition("\n")[0], evidence=True))

    # What it says of itself

    def _report_recovery(self, caught_up: CaughtUp) -> None:
        for recovery in self._recoveries(*caught_up, moved=0):
            log.warning(
                "%s was lost (%s) and replaced in %.1f s: %d positions replayed from the journal, %d recomputed.",
                *(self.name_of(recovery.stage).capitalize(), recovery.cause, recovery.seconds, *caught_up),
            )

    def report_move(self, moved: int) -> None:
        """Its faults are made good by its requests' move to the other replicas."""
        self._take_faults()
        for recovery in self._recoveries(0, 0, moved):
            name = self.name_of(recovery.stage).capitalize()
            log.warning("%s was lost (%s): %d requests move to other replicas.", name, recovery.cause, moved)

    def _recoveries(self, replayed: int, recomputed: int, moved: int) -> Iterator[Recovery]:
        faults, self._faults = self._faults, []
        for fault in faults:
            seconds = now() - fault.noticed
            recovery = Recovery(fault.stage, fault.cause, seconds, replayed, recomputed, fault.time, self.index, moved)
            self._shared.monitor.recovered(recovery)
            yield recovery

    @property
    def status(self) -> EngineStatus:
        """Its engine's, with the counts of its earlier ones."""
        status = self.engine.status if self.engine else EngineStatus()
        return status._replace(totals=status.totals + self._totals)

    @property
    def state(self) -> ReplicaState:
        if not self.is_whole:
            return "waiting"
        if self.is_ready and self._has_caught_up:
            return "running"
        return "recovering" if self._has_been_ready or self._faults else "starting"

    @property
    def waiting_for(self) -> str | None:
        room, name = self._shared.executor.room_for_a_stage, self.name_of
        stages = list(enumerate(self.stages))
        needs = [f"{room} for {name(index)}" for index, stage in stages if not stage]
        needs += [f"{name(index)} to {stage.needs_to}" for index, stage in stages if stage and not stage.handle]
        has_engine = isinstance(self.engine, Engine) or (self.engine and self.engine.worker)
        return "; ".join(needs) or (self._waiting_for if has_engine else f"{name(None)} to start")

    def stats(self) -> ReplicaStats:
        stages = [
            StageStats(layers, stage.handle.client.workers, stage.status.tokens_computed, stage.status.tokens_replayed)
            if stage and stage.handle
            else StageStats(layers, [], 0, 0)
            for layers, stage in zip(self.split, self.stages, strict=True)
        ]
        return ReplicaStats(
            self.state, stages, self.status.totals.finished, self.engine.worker if self.engine else None
        )

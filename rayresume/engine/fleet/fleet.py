"""All of a driver's replicas: it asks for room, groups what it holds into pipelines, and regroups after a loss.

Every change wakes one loop, which compares what there is with what there should be. `core/topology.py` decides.
"""

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from rayresume.aio import best_effort, race, spawn
from rayresume.core import topology
from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.messages import RunRef
from rayresume.core.options import Options
from rayresume.core.request_state import RequestState
from rayresume.core.stats import Metrics, Stats, Totals
from rayresume.engine.client import EngineClient
from rayresume.engine.engine import Engine, EngineConfig
from rayresume.engine.fleet.monitor import Monitor
from rayresume.engine.fleet.replica import Replica, Shared
from rayresume.engine.fleet.router import Router
from rayresume.engine.fleet.supervisor import Supervisor
from rayresume.engine.timeouts import TICK, Timeouts
from rayresume.errors import ResumableError, StageError
from rayresume.executor.interface import Executor, StageHandle
from rayresume.journal.catalog import ActivationIndex

log = logging.getLogger("rayresume")

SAVE_WITHIN = 0.3  # seconds for each of two steps that let a moving request replay. What misses them is recomputed.
SHRINK_AFTER = 30  # ticks for which "auto" has had more replicas than the work can use
MAX_ASKED = 64  # requests for room that are open at once


@dataclass(frozen=True)
class FleetConfig:
    splits: Sequence[Sequence[range]]  # that a pipeline may have. It has the longest whenever it can.
    engine: EngineConfig
    replicas: int | Literal["auto"] = 1
    timeouts: Timeouts = field(default_factory=Timeouts)


class Fleet:
    def __init__(self, executor: Executor, config: FleetConfig, metrics: Metrics | None = None) -> None:
        self.executor, self.config, self.monitor = executor, config, Monitor(metrics or Metrics())
        self.activations: dict[RunRef, ActivationIndex] = {}  # of the open runs
        self.unfinished: dict[RunRef, Callable[[], int]] = {}  # their requests, with those that they have yet to read
        self.started = asyncio.Event()
        self._splits = {len(split): split for split in config.splits}
        self._split = self._splits[max(self._splits)]
        self._shared = Shared(executor, self.monitor, self.activations, self._on_ready, config.replicas == 1)
        count = 1 if config.replicas == "auto" else config.replicas
        self.replicas = [Replica(index, self._split, self._shared) for index in range(count)]
        self.router = Router(self.replicas, config.engine.max_sequences)
        self._stages: list[Supervisor] = []  # one for each reservation
        self._retired: list[Supervisor] = []  # that keep failing. They stay reserved, or we would get them again.
        self._asked: list[tuple[int, asyncio.Future[None]]] = []
        self._tasks: dict[Supervisor | Replica, asyncio.Future[None]] = {}
        self._saving: list[asyncio.Future[None]] = []
        self._changed, self._failed = asyncio.Event(), asyncio.get_running_loop().create_future()
        self._short_for = self._idle_for = 0.0  # seconds with the wrong number of GPUs for a pipeline; with none whole
        self._demand: deque[int] = deque([count], maxlen=SHRINK_AFTER)  # replicas, at the last ticks
        self._running_at_most = config.engine.max_sequences  # requests on a replica, as far as is known
        self._totals = Totals()  # of replicas that have been given back

    async def run(self) -> NoReturn:
        """Work until cancelled, or until there is no way to go on."""
        try:
            await race(self._reconcile(), self._tick(), self._failed)
        finally:
            for task in (*self._tasks.values(), *(task for _, task in self._asked)):
                task.cancel()
            for replica in self.replicas:
                if replica.engine:
                    replica.disband()
        raise AssertionError("none returns")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        def ended(task: "asyncio.Future[None]") -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failed.done():
                self._failed.set_exception(error)
            self._changed.set()

        (task := spawn(work)).add_done_callback(ended)
        return task

    async def _reconcile(self) -> NoReturn:
        while True:
            self._changed.clear()
            self._saving = [task for task in self._saving if not task.done()]
            self._resplit()
            self._shrink()
            if not self._saving:  # a survivor that is given other layers takes its unwritten records with it
                self._regroup()
            self._ask_for_room()
            await self._changed.wait()

    async def _tick(self) -> NoReturn:
        timeouts = self.config.timeouts
        while True:
            await asyncio.sleep(TICK)
            is_settled = min(len(self._stages), max(self._splits)) == len(self._split)
            self._short_for = 0 if is_settled else self._short_for + TICK
            self._idle_for = 0 if self._whole() else self._idle_for + TICK
            if self._idle_for == 2 * TICK:
                log.warning("Waiting up to %.0f s for %s.", timeouts.capacity, self.waiting_for)
            if self._idle_for >= timeouts.capacity:
                raise ResumableError(
                    f"Stopped after waiting {self._idle_for:.0f} s for {self.waiting_for}. "
                    "The run can be resumed once the cluster has room."
                )
            self._demand.append(self._replicas_needed())
            for replica, requests in self.router.rebalance():
                self._move(requests, replica)
            self.monitor.metrics.replicas(Counter(replica.state for replica in self.replicas))
            self._changed.set()

    # How many replicas

    def _whole(self) -> set[Replica]:
        return {replica for replica in self.replicas if replica.is_whole}

    def _replicas_needed(self) -> int:
        if self.config.replicas != "auto":
            return self.config.replicas
        if full := [replica.status.num_running for replica in self.replicas if replica.status.num_blocked]:
            self._running_at_most = max(1, sum(full) // len(full))
        requests = max(self.router.num_requests, sum(count() for count in self.unfinished.values()))
        return max(1, math.ceil(requests / self._running_at_most))

    def _replicas_kept(self) -> int:
        return max(self._demand)

    def _shrink(self) -> None:
        """Give back what the work has not needed for a while, the least useful first."""

        def use(replica: Replica) -> tuple[bool, bool, bool, int]:
            return replica.is_whole, replica.is_ready, replica not in self.router.slow, replica.status.num_running

        while (kept := self._replicas_kept()) < len(self.replicas):
            self._dismiss(surplus := min(reversed(self.replicas), key=use))
            self._totals += surplus.status.totals
            if (last := self.replicas.pop()) is not surplus:
                self.replicas[surplus.index], last.index = last, surplus.index
        if len(whole := self._whole()) >= kept and len(self._split) == max(self._splits):
            for stage in [stage for stage in self._stages if stage.listener not in whole]:
                self._release(stage)

    def _ask_for_room(self) -> None:
        may_resplit = len(self._split) < max(self._splits) or self._is_overdue()
        # Retired GPUs are not made up for, or a fault of the model's own would take every GPU in turn.
        replicas = max(1, self._demand[-1] - math.ceil(len(self._retired) / max(self._splits)))
        replicas = min(replicas, len(self._stages) // max(self._splits) + MAX_ASKED)
        counts = self._splits.keys() if may_resplit else [max(self._splits)]
        wanted, asked = topology.requests_for_room(len(self._stages), counts, replicas), []
        for count, task in self._asked:
            if count in wanted and not task.done():
                wanted.remove(count)
                asked.append((count, task))
            else:
                task.cancel()
        self._asked = asked + [(count, self._spawn(self._reserve(count))) for count in wanted]

    async def _reserve(self, count: int) -> None:
        for reservation in await self.executor.reserve(count):
            self._stages.append(stage := Supervisor(reservation, self.config.timeouts, self.monitor))
            self._tasks[stage] = self._spawn(self._keep_stage(stage))

    # Stages

    async def _keep_stage(self, stage: Supervisor) -> None:
        try:
            await stage.run()
        except StageError as error:
            self._retire([stage], error)
        else:
            self._release(stage)

    def _release(self, stage: Supervisor) -> None:
        self._remove(stage)
        stage.reservation.release()

    def _retire(self, stages: list[Supervisor], error: StageError) -> None:
        """One bad GPU must not stop a fleet. It stops one that has too few others for a pipeline."""
        if len(self._stages) - len(stages) < max(self._splits):
            raise error
        log.warning("%s The other replicas go on without it.", error)
        for stage in stages:
            self._remove(stage)
            self._retired.append(stage)
            self._tasks[stage] = self._spawn(self._keep_retired(stage))

    async def _keep_retired(self, stage: Supervisor) -> None:
        await stage.reservation.lost()
        stage.reservation.release()
        self._retired.remove(stage)
        del self._tasks[stage]

    def _remove(self, stage: Supervisor) -> None:
        self._stages.remove(stage)
        self._tasks.pop(stage).cancel()
        if isinstance(replica := stage.listener, Replica):
            replica.give_up(stage)
            # A lone replica's requests have nowhere to go, so its other stages keep their caches.
            if not self._shared.is_lone:
                self._disband(replica)

    # Replicas

    def _is_overdue(self) -> bool:
        timeouts = self.config.timeouts
        return self._short_for >= min(timeouts.resplit, timeouts.capacity / 2)  # or the run would stop first

    def _resplit(self) -> None:
        is_loading = len(self._stages) > len(self._split) and not self.is_up  # so more room costs nothing to take
        overdue = is_loading or self._is_overdue()
        count = topology.stage_count(len(self._stages), self._splits.keys(), len(self._split), overdue)
        if count != len(self._split):
            log.warning("Re-splitting from %d stages to %d, for the room that there is.", len(self._split), count)
            self._split, self._short_for = self._splits[count], 0
            for replica in self.replicas:
                self._dismiss(replica)
                replica.split, replica.stages = self._split, [None] * count

    def _regroup(self) -> None:
        whole = self._whole()
        pool = [stage for stage in self._stages if stage.listener not in whole]
        owners = [stage.listener if isinstance(stage.listener, Replica) else None for stage in pool]
        holdings = [
            topology.Holding(stage.reservation.node, stage.part, owner.index if owner else None)
            for stage, owner in zip(pool, owners, strict=True)
        ]
        pipelines = topology.regroup(holdings, topology.parts_of(self._split), self._replicas_kept() - len(whole))
        for index in (index for pipeline in pipelines for index in pipeline):
            if owner := owners[index]:
                owner.give_up(pool[index])
        for pipeline in pipelines:
            former = Counter(owner for index in pipeline if (owner := owners[index]))
            candidates = [*(owner for owner, _ in former.most_common()), *self.replicas]
            if (replica := next((each for each in candidates if not each.present()), None)) is None:
                self.replicas.append(replica := Replica(len(self.replicas), self._split, self._shared))
            replica.take([pool[index] for index in pipeline])
            if replica.engine is None:
                self._start_engine(replica, pool[pipeline[0]].reservation.node)

    def _start_engine(self, replica: Replica, node: str) -> None:
        if self._shared.is_lone:
            replica.engine = Engine(self.config.engine, self._split, self.monitor.metrics)
        else:
            handle = self.executor.launch_engine(replica.index, self._split, node)
            replica.engine = EngineClient(handle, self._split, self.config.timeouts, self.router.dispatch)
        self._tasks[replica] = self._spawn(self._keep_replica(replica, replica.engine))

    async def _keep_replica(self, replica: Replica, engine: Engine | EngineClient) -> None:
        try:
            await replica.run(engine)
        except StageError as error:
            self._retire(replica.present(), error)
        self._disband(replica)

    def _disband(self, replica: Replica) -> None:
        """Stop a replica's engine, and move its requests."""
        if replica.engine:
            self._tasks.pop(replica).cancel()
            requests = replica.disband()
            if not self._shared.is_lone:
                replica.report_move(len(requests))
            self._saving.append(self._move(requests, replica))

    def _dismiss(self, replica: Replica) -> None:
        self._disband(replica)
        for stage in replica.present():
            replica.give_up(stage)

    def _move(self, requests: list[RequestState], source: Replica) -> "asyncio.Future[None]":
        """Queue requests again, once what their replica has computed for them is on record."""

        async def requeue(stages: list[StageHandle]) -> None:
            if any(request.has_run for request in requests):
                await best_effort(SAVE_WITHIN, *(stage.flush() for stage in stages))
                await best_effort(SAVE_WITHIN, *(index.refresh() for index in self.activations.values()))
            self.router.enqueue(requests)

        self.router.hold(requests)
        return self._spawn(requeue(source.up()))

    def _on_ready(self) -> None:
        self.started.set()
        self.router.dispatch()

    # What a run or a user asks of it

    def up(self) -> list[StageHandle]:
        return [stage.handle for stage in self._stages if stage.handle]

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.refresh() for replica in self.replicas))

    @property
    def is_up(self) -> bool:
        return any(replica.is_up for replica in self.replicas)

    @property
    def has_boundaries(self) -> bool:
        return max(self._splits) > 1

    @property
    def waiting_for(self) -> str | None:
        """What the replica that is nearest to working lacks."""
        return max(self.replicas, key=lambda each: (each.is_ready, len(each.up()), len(each.present()))).waiting_for

    def is_catching_up(self) -> bool:
        return any(replica.status.is_catching_up for replica in self.replicas)

    def shortfall(self, prompt_length: int, options: Options, max_length: int) -> str | None:
        capacity = Capacity.of(self.monitor.runners)
        return capacity.shortfall(prompt_length, options, max_length, self.config.engine.max_sequences)

    def stats(self) -> Stats:
        replicas, first = [replica.stats() for replica in self.replicas], self.replicas[0].status
        totals = sum((replica.status.totals for replica in self.replicas), self._totals)
        return Stats(
            exact=self.monitor.exact,
            spares_ready=self.executor.spares_ready,
            recoveries=list(self.monitor.recoveries),
            stages=replicas[0].stages,
            waiting_for=self.waiting_for,
            kv_pages=first.kv_pages,
            kv_pages_free=first.kv_pages_free,
            tokens_cached=totals.tokens_cached,
            tokens_drafted=totals.tokens_drafted,
            acceptance_rate=totals.drafts_accepted / totals.tokens_drafted if totals.tokens_drafted else None,
            records_dropped=self.monitor.records_dropped,
            replicas=replicas,
        )

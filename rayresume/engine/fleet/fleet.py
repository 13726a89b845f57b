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
from rayresume.engine.client import EngineClient, EngineSpec
from rayresume.engine.engine import EngineConfig
from rayresume.engine.fleet.layout import MANY_REPLICAS, ONE_REPLICA, FleetLayout
from rayresume.engine.fleet.monitor import Monitor
from rayresume.engine.fleet.replica import Replica, Shared
from rayresume.engine.fleet.supervisor import Supervisor
from rayresume.engine.timeouts import TICK, Timeouts
from rayresume.errors import ResumableError, StageError
from rayresume.executor.interface import Executor, StageHandle
from rayresume.journal.catalog import ActivationIndex

log = logging.getLogger("rayresume")

# Seconds that a moving request waits for its records to be written, and again for them to be indexed. Records that
# are later than that are recomputed.
SAVE_WITHIN = 0.3
SHRINK_AFTER = 30  # With replicas="auto", a replica is given back once the work has not needed it for so many ticks.
MAX_ASKED = 64  # requests for room that are open at once


@dataclass(frozen=True)
class FleetConfig:
    splits: Sequence[Sequence[range]]  # the ways to split the model. A pipeline has the longest whenever it can.
    engine: EngineConfig
    replicas: int | Literal["auto"] = 1
    timeouts: Timeouts = field(default_factory=Timeouts)

    @property
    def layout(self) -> FleetLayout:
        """This is the only place that tells one replica from many."""
        return ONE_REPLICA if self.replicas == 1 else MANY_REPLICAS


class Fleet:
    def __init__(self, executor: Executor, config: FleetConfig, metrics: Metrics | None = None) -> None:
        self.executor = executor
        self.config = config
        self.monitor = Monitor(metrics or Metrics())
        self.started = asyncio.Event()  # set once a replica has been ready
        # Each open run enters itself in these two.
        self.activations: dict[RunRef, ActivationIndex] = {}
        self.unfinished: dict[RunRef, Callable[[], int]] = {}  # counts its open requests, and those it has yet to read

        self._layout = config.layout
        self._splits = {len(split): split for split in config.splits}  # by number of stages
        self._max_stages = max(self._splits)
        self._split = self._splits[self._max_stages]
        self._shared = Shared(
            executor=executor,
            monitor=self.monitor,
            activations=self.activations,
            on_ready=self._on_ready,
            numbers_replicas=self._layout.numbers_replicas,
        )
        count = 1 if config.replicas == "auto" else config.replicas
        self.replicas = [Replica(index, self._split, self._shared) for index in range(count)]
        self.router = self._layout.router(self.replicas, config.engine.max_sequences)

        self._stages: list[Supervisor] = []  # one for each reservation
        self._retired: list[Supervisor] = []  # These keep failing. They stay reserved, or we would get them again.
        self._asked: list[tuple[int, asyncio.Future[None]]] = []  # open requests for room, with their numbers of stages
        self._tasks: dict[Supervisor | Replica, asyncio.Future[None]] = {}
        self._saving: list[asyncio.Future[None]] = []  # These write the records of disbanded replicas.
        self._changed = asyncio.Event()
        self._failed = asyncio.get_running_loop().create_future()  # gets the first error of any task
        self._misfit_for = 0.0  # seconds for which the split has not matched the number of GPUs
        self._idle_for = 0.0  # seconds for which no replica has been whole
        self._demand: deque[int] = deque([count], maxlen=SHRINK_AFTER)  # the replicas needed at each of the last ticks
        self._requests_per_replica = config.engine.max_sequences  # how many one can run at once, as far as is known
        self._totals = Totals()  # of the replicas that have been given back

    async def run(self) -> NoReturn:
        """Work until cancelled, or until there is no way to go on."""
        try:
            await race(self._reconcile(), self._tick(), self._failed)
        finally:
            for task in self._tasks.values():
                task.cancel()
            for _, task in self._asked:
                task.cancel()
            for replica in self.replicas:
                if replica.engine:
                    replica.disband()
        raise AssertionError("none returns")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        """Start a task whose end wakes the fleet, and whose error stops it."""
        task = spawn(work)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Future[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if error and not self._failed.done():
            self._failed.set_exception(error)
        self._changed.set()

    async def _reconcile(self) -> NoReturn:
        while True:
            self._changed.clear()
            self._saving = [task for task in self._saving if not task.done()]
            self._resplit()
            self._shrink()
            # A surviving stage that is given other layers starts again, and would lose its unwritten records.
            if not self._saving:
                self._regroup()
            self._ask_for_room()
            await self._changed.wait()

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK)
            split_fits = min(len(self._stages), self._max_stages) == len(self._split)
            self._misfit_for = 0 if split_fits else self._misfit_for + TICK
            self._idle_for = 0 if self._whole() else self._idle_for + TICK
            self._check_patience()
            self._demand.append(self._replicas_needed())
            for replica, requests in self.router.rebalance():
                self._move(requests, replica)
            self.monitor.metrics.replicas(Counter(replica.state for replica in self.replicas))
            self._changed.set()

    def _check_patience(self) -> None:
        """While no replica is whole, warn once, and stop in the end."""
        patience = self.config.timeouts.capacity
        if self._idle_for == 2 * TICK:
            log.warning("Waiting up to %.0f s for %s.", patience, self.waiting_for)
        if self._idle_for >= patience:
            raise ResumableError(
                f"Stopped after waiting {self._idle_for:.0f} s for {self.waiting_for}. "
                "The run can be resumed once the cluster has room."
            )

    # How many replicas

    def _whole(self) -> set[Replica]:
        return {replica for replica in self.replicas if replica.is_whole}

    def _replicas_needed(self) -> int:
        if self.config.replicas != "auto":
            return self.config.replicas
        # A replica that has no room to start a request shows how many really fit.
        running_when_full = [replica.status.num_running for replica in self.replicas if replica.status.num_blocked]
        if running_when_full:
            self._requests_per_replica = max(1, sum(running_when_full) // len(running_when_full))
        unfinished = sum(count() for count in self.unfinished.values())
        requests = max(self.router.num_requests, unfinished)
        return max(1, math.ceil(requests / self._requests_per_replica))

    def _replicas_kept(self) -> int:
        return max(self._demand)

    def _shrink(self) -> None:
        """Give back the replicas and the loose stages that the work has not needed for a while."""
        kept = self._replicas_kept()
        while len(self.replicas) > kept:
            self._drop_replica(min(reversed(self.replicas), key=self._usefulness))
        whole = self._whole()
        if len(whole) >= kept and len(self._split) == self._max_stages:
            for stage in self._stages_outside(whole):
                self._release(stage)

    def _usefulness(self, replica: Replica) -> tuple[bool, bool, bool, int]:
        return replica.is_whole, replica.is_ready, replica not in self.router.slow, replica.status.num_running

    def _drop_replica(self, surplus: Replica) -> None:
        """Remove a replica. The last one takes its index, so that the indices have no gap."""
        self._dismiss(surplus)
        self._totals += surplus.status.totals
        last = self.replicas.pop()
        if last is not surplus:
            last.index = surplus.index
            self.replicas[surplus.index] = last

    def _ask_for_room(self) -> None:
        """Keep the open requests for room that are still wanted, cancel the others, and make the missing ones."""
        missing = self._room_wanted()
        still_open = []
        for count, task in self._asked:
            if count in missing and not task.done():
                missing.remove(count)
                still_open.append((count, task))
            else:
                task.cancel()
        self._asked = still_open
        for count in missing:
            self._asked.append((count, self._spawn(self._reserve(count))))

    def _room_wanted(self) -> list[int]:
        """The number of stages in each request for room that should be open."""
        # Retired GPUs are not made up for, or a fault of the model's own would take every GPU in turn.
        retired_replicas = math.ceil(len(self._retired) / self._max_stages)
        replicas = max(1, self._demand[-1] - retired_replicas)
        replicas = min(replicas, len(self._stages) // self._max_stages + MAX_ASKED)
        may_resplit = len(self._split) < self._max_stages or self._is_overdue()
        stage_counts = self._splits.keys() if may_resplit else [self._max_stages]
        return topology.requests_for_room(len(self._stages), stage_counts, replicas)

    async def _reserve(self, count: int) -> None:
        for reservation in await self.executor.reserve(count):
            stage = Supervisor(reservation, self.config.timeouts, self.monitor)
            self._stages.append(stage)
            self._tasks[stage] = self._spawn(self._keep_stage(stage))

    # Stages

    def _stages_outside(self, replicas: set[Replica]) -> list[Supervisor]:
        return [stage for stage in self._stages if stage.listener not in replicas]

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
        """Stop using stages that keep failing. Raises `error` only if too few others are left for a pipeline."""
        if len(self._stages) - len(stages) < self._max_stages:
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
        replica = _replica_of(stage)
        if replica:
            replica.give_up(stage)
            if not self._layout.mends_in_place:
                self._disband(replica)

    # Replicas

    def _is_overdue(self) -> bool:
        """Whether the fleet has waited long enough for room to make do with another split."""
        timeouts = self.config.timeouts
        # The re-split must come well before the capacity timeout, which stops the run.
        return self._misfit_for >= min(timeouts.resplit, timeouts.capacity / 2)

    def _resplit(self) -> None:
        # While the stages are still loading, it costs nothing to spread over more room.
        can_spread_for_free = len(self._stages) > len(self._split) and not self.is_up
        overdue = can_spread_for_free or self._is_overdue()
        count = topology.stage_count(len(self._stages), self._splits.keys(), len(self._split), overdue)
        if count == len(self._split):
            return
        log.warning("Re-splitting from %d stages to %d, for the room that there is.", len(self._split), count)
        self._split = self._splits[count]
        self._misfit_for = 0
        for replica in self.replicas:
            self._dismiss(replica)
            replica.split = self._split
            replica.stages = [None] * count

    def _regroup(self) -> None:
        """Make whole replicas out of the stages that are in none."""
        whole = self._whole()
        pool = self._stages_outside(whole)
        holdings = [_holding(stage) for stage in pool]
        wanted = self._replicas_kept() - len(whole)
        pipelines = []
        for indices in topology.regroup(holdings, topology.parts_of(self._split), wanted):
            pipelines.append([pool[index] for index in indices])

        # Every chosen stage leaves its replica first, so that the emptied replicas can be used again.
        former_owners = [self._take_from_owners(stages) for stages in pipelines]
        for stages, owners in zip(pipelines, former_owners, strict=True):
            replica = self._empty_replica(preferred=owners)
            replica.take(stages)
            if replica.engine is None:
                self._start_engine(replica, stages[0].reservation.node)

    def _take_from_owners(self, stages: list[Supervisor]) -> list[Replica]:
        """Take stages out of their replicas. Returns those replicas, with the one that had most of the stages first."""
        owners: Counter[Replica] = Counter()
        for stage in stages:
            owner = _replica_of(stage)
            if owner:
                owner.give_up(stage)
                owners[owner] += 1
        return [owner for owner, _ in owners.most_common()]

    def _empty_replica(self, preferred: list[Replica]) -> Replica:
        """A replica that has no stages: a preferred one if possible, or else any other, or else a new one."""
        for replica in [*preferred, *self.replicas]:
            if not replica.present():
                return replica
        replica = Replica(len(self.replicas), self._split, self._shared)
        self.replicas.append(replica)
        return replica

    def _start_engine(self, replica: Replica, node: str) -> None:
        spec = EngineSpec(
            config=self.config.engine,
            split=self._split,
            replica=replica.index,
            node=node,
            executor=self.executor,
            timeouts=self.config.timeouts,
            metrics=self.monitor.metrics,
            on_report=self.router.dispatch,
        )
        replica.engine = self._layout.start_engine(spec)
        self._tasks[replica] = self._spawn(self._keep_replica(replica, replica.engine))

    async def _keep_replica(self, replica: Replica, engine: EngineClient) -> None:
        try:
            await replica.run(engine)
        except StageError as error:
            self._retire(replica.present(), error)
        self._disband(replica)

    def _disband(self, replica: Replica) -> None:
        """Stop a replica's engine, and move its requests."""
        if replica.engine is None:
            return
        self._tasks.pop(replica).cancel()
        requests = replica.disband()
        # A replica that is mended in place gets its requests back, and reports its faults when they have caught up.
        if not self._layout.mends_in_place:
            replica.report_move(len(requests))
        self._saving.append(self._move(requests, replica))

    def _dismiss(self, replica: Replica) -> None:
        """Disband a replica, and take its stages away."""
        self._disband(replica)
        for stage in replica.present():
            replica.give_up(stage)

    def _move(self, requests: list[RequestState], source: Replica) -> "asyncio.Future[None]":
        """Queue requests again, once what their replica has computed for them is on record."""
        self.router.hold(requests)
        return self._spawn(self._requeue(requests, source.up()))

    async def _requeue(self, requests: list[RequestState], stages: list[StageHandle]) -> None:
        if any(request.has_run for request in requests):
            await best_effort(SAVE_WITHIN, *(stage.flush() for stage in stages))
            await best_effort(SAVE_WITHIN, *(index.refresh() for index in self.activations.values()))
        self.router.enqueue(requests)

    def _on_ready(self) -> None:
        self.started.set()
        self.router.dispatch()

    # What a run or a user asks of it

    def up(self) -> list[StageHandle]:
        """All the stages that are loaded and alive."""
        return [stage.handle for stage in self._stages if stage.handle]

    async def refresh(self) -> None:
        """Ping the stages, so that `stats` is up to date."""
        await asyncio.gather(*(replica.refresh() for replica in self.replicas))

    @property
    def is_up(self) -> bool:
        return any(replica.is_up for replica in self.replicas)

    @property
    def has_boundaries(self) -> bool:
        return self._max_stages > 1

    @property
    def waiting_for(self) -> str | None:
        """What the replica that is nearest to working still needs."""
        return max(self.replicas, key=_readiness).waiting_for

    def is_catching_up(self) -> bool:
        return any(replica.status.is_catching_up for replica in self.replicas)

    def shortfall(self, prompt_length: int, options: Options, max_length: int) -> str | None:
        """Why such a request could never fit in the stages' caches, or None if it fits."""
        capacity = Capacity.of(self.monitor.runners)
        return capacity.shortfall(prompt_length, options, max_length, self.config.engine.max_sequences)

    def stats(self) -> Stats:
        replicas = [replica.stats() for replica in self.replicas]
        first = self.replicas[0].status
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


def _replica_of(stage: Supervisor) -> Replica | None:
    return stage.listener if isinstance(stage.listener, Replica) else None


def _holding(stage: Supervisor) -> topology.Holding:
    owner = _replica_of(stage)
    return topology.Holding(node=stage.reservation.node, part=stage.part, replica=owner.index if owner else None)


def _readiness(replica: Replica) -> tuple[bool, int, int]:
    return replica.is_ready, len(replica.up()), len(replica.present())

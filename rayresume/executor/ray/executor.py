"""Room, stages and engines on a Ray cluster. The driver owns every actor, so a stage outlives its engine."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayresume.aio import best_effort, spawn
from rayresume.core.topology import Part
from rayresume.executor.ray import placement_groups, ray_private
from rayresume.executor.ray.actor import ActorLocation, StageSpec
from rayresume.executor.ray.actor_handle import ActorHandle
from rayresume.executor.ray.allocator import ANSWER_WITHIN, Allocator
from rayresume.executor.ray.engine_actor import MakeServer, RayEngineHandle
from rayresume.executor.ray.spares import Spares
from rayresume.executor.ray.stage_handle import RayStageHandle
from rayresume.model.loader.source import ModelSource
from rayresume.storage.retry import attempt

NODES_EVERY = 1.0  # seconds between looks at the cluster's nodes, unless a stage has just been lost
MAX_STOPPED = 4096  # actors that are remembered, in case their processes linger


class RayExecutor:
    def __init__(self, source: ModelSource, gpus: float, ranks: int, spares: int) -> None:
        self.gpus, self.ranks = gpus, ranks  # a worker's share of a GPU; workers to a stage
        self.spec: Callable[[Part], StageSpec]  # set before the first load
        self.spares = Spares(spares, source, self.name, self._nodes)
        self.reservations: list[RayReservation] = []
        self.stopped: deque[ActorLocation] = deque(maxlen=MAX_STOPPED)
        self.lost_nodes: dict[str, str] = {}  # with the cause
        self.nodes_changed, self.nodes_in_doubt = asyncio.Condition(), asyncio.Event()
        self._source, self._id, self._lives = source, secrets.token_hex(3), count()
        self._early: tuple[int, asyncio.Future[list[RayReservation]]] | None = None
        self._warm_ups: list[asyncio.Future[None]] = []
        self._allocator = Allocator(gpus, ranks)
        placement_groups.release_orphans()

    @property
    def spares_ready(self) -> int:
        return len(self.spares.ready)

    @property
    def room_for_a_stage(self) -> str:
        gpus = self.gpus * self.ranks
        return f"a node with {gpus:g} free GPU{'s' * (gpus > 1)}" if gpus else "a node with a free CPU"

    def name(self, what: str) -> str:
        return f"rayresume-{self._id}-{what}-{next(self._lives)}"

    def _nodes(self) -> list[str]:
        return [reservation.node for reservation in self.reservations for _ in range(self.ranks)]

    async def run(self) -> NoReturn:
        await asyncio.gather(self._watch_nodes(), self.spares.run(), self._allocator.work)
        raise AssertionError("the nodes are watched until this is cancelled")

    async def _watch_nodes(self) -> NoReturn:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.nodes_in_doubt.wait(), NODES_EVERY)
            self.nodes_in_doubt.clear()
            (lost,) = await best_effort(ANSWER_WITHIN, attempt(_lost_nodes))
            async with self.nodes_changed:
                self.lost_nodes |= lost or {}
                self.nodes_changed.notify_all()

    # Room

    def launch_early(self, stages: int) -> None:
        """Have the first actors do their imports while the driver does its own."""

        async def launch() -> list[RayReservation]:
            reservations = await self._reserve(stages)
            for stage, reservation in enumerate(reservations):
                self._warm_ups.append(spawn(self._warm_up(reservation.start_actors(stage))))
            return reservations

        self._early = stages, spawn(launch())

    async def _warm_up(self, handle: RayStageHandle) -> None:
        """Only once the actors have answered, so that the supervisor is already watching if one freezes in it."""
        await handle.start()
        for each in handle.actors:
            each.actor.warm_up.remote(self._source)

    async def reserve(self, count: int) -> "list[RayReservation]":
        if self._early:
            (stages, early), self._early = self._early, None
            if stages == count:
                return await early
            for reservation in () if early.cancel() else early.result():
                reservation.release()
        return await self._reserve(count)

    async def _reserve(self, count: int) -> "list[RayReservation]":
        new = [RayReservation(self, *each) for each in await self._allocator.reserve(count)]
        self.reservations += new
        return new

    # Engines

    def serve_with(self, make: MakeServer) -> None:
        """Set before the first engine. It holds a tokenizer, so it is sent to each node once."""
        self._make_server = ray.put(make)

    def launch_engine(self, replica: int, split: Sequence[range], node: str) -> RayEngineHandle:
        return RayEngineHandle(self.name(f"engine{replica}"), node, self._make_server, split, replica)

    def refill_spares(self) -> None:
        self.spares.no_recovery.set()

    def close(self) -> None:
        self._allocator.close()
        if self._early:
            self._early[1].cancel()
        for reservation in list(self.reservations):
            reservation.release()


def _lost_nodes() -> dict[str, str]:
    draining = dict.fromkeys(ray_private.draining_nodes(), "its node is being drained")
    return draining | {node["NodeID"]: "its node died" for node in ray.nodes() if not node["Alive"]}


class RayReservation:
    """A stage's placement group. It keeps the GPU for a replacement."""

    def __init__(self, executor: RayExecutor, group: Any, node: str) -> None:
        self._executor, self._group, self._home = executor, group, node
        self.node = node  # on CPUs, a spare may have taken the stage elsewhere
        self._placed: list[ActorHandle] = []  # the last actors that Ray placed in the group, and gave its GPUs to
        self._handle: RayStageHandle | None = None
        self._part: Part | None = None

    def launch(self, part: Part) -> RayStageHandle:
        is_first, self._part = self._part is None, part
        if is_first and self._handle:  # it was launched early
            return self._handle
        if not is_first:
            self._executor.nodes_in_doubt.set()
        return self.start_actors(part.stage)

    def start_actors(self, stage: int) -> RayStageHandle:
        executor = self._executor
        executor.spares.no_recovery.clear()
        if actors := executor.spares.take(executor.ranks, self._suits):
            self.node = actors[0].where.node if actors[0].where else self._home
        else:
            strategies = (PlacementGroupSchedulingStrategy(self._group, rank) for rank in range(executor.ranks))
            name, self.node = f"stage{stage}", self._home
            actors = self._placed = [
                ActorHandle(executor.name(name), num_gpus=executor.gpus, scheduling_strategy=strategy)
                for strategy in strategies
            ]
        self._handle = RayStageHandle(actors, self._specs, executor.stopped)
        return self._handle

    def _suits(self, node: str) -> bool:
        """Whether a spare on this node can take the stage. It has to be told which GPU is ours."""
        knows_gpus = node == self._home and bool(self._placed) and all(each.where for each in self._placed)
        return node not in self._executor.lost_nodes and (knows_gpus or not self._executor.gpus)

    def _specs(self) -> list[StageSpec]:
        assert self._part is not None
        spec, executor = self._executor.spec(self._part), self._executor
        if not executor.gpus:
            return [spec] * executor.ranks
        return [spec._replace(gpus=each.where.gpus) for each in self._placed if each.where]

    async def lost(self) -> str:
        async with self._executor.nodes_changed:
            return await self._executor.nodes_changed.wait_for(lambda: self._executor.lost_nodes.get(self.node, ""))

    def release(self) -> None:
        if self in self._executor.reservations:
            self._executor.reservations.remove(self)
            if self._handle:
                self._handle.stop()
            ray.util.remove_placement_group(self._group)

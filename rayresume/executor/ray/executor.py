"""Stages as Ray actors.

Each stage has a placement group of its own, which outlives its actors: it keeps the GPU for the replacement, moves
when its node dies, and can be given up alone when its node is drained.
"""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayresume.aio import now, spawn
from rayresume.core.messages import Answer, Open, RunRef, StageStatus, Step
from rayresume.core.runner import DeviceError, RunnerInfo
from rayresume.core.stats import Worker
from rayresume.errors import RayResumeError, ResumableError, StageError
from rayresume.executor.interface import AnswerRef, StageLostError
from rayresume.executor.ray import placement_groups, ray_private
from rayresume.executor.ray.actor import ActorLocation, StageSpec
from rayresume.executor.ray.actor_handle import ActorHandle, result
from rayresume.executor.ray.spares import Spares
from rayresume.executor.ray.wire import pack
from rayresume.model.loader.source import ModelSource
from rayresume.storage.retry import attempt


@dataclass
class Reservation:
    """A stage's placement group, which outlives its actors."""

    group: Any
    where: list[ActorLocation] = field(default_factory=list)  # of the last actors that Ray placed in it


class RayExecutor:
    def __init__(self, source: ModelSource, gpus: float, ranks: int, spares: int) -> None:
        self.gpus, self.ranks = gpus, ranks  # a worker's share of a GPU; workers to a stage
        self.spec: Callable[[int], StageSpec]  # set before the first load
        self.spares = Spares(spares, source, self._name, self._nodes)
        self._source, self._id, self._lives = source, secrets.token_hex(3), count()
        self._reservations: dict[int, Reservation] = {}
        self._handles: dict[int, RayStageHandle] = {}
        self._early: set[int] = set()
        self._warm_ups: list[asyncio.Future[None]] = []
        self._draining: set[str] = set()
        self._asked_at = float("-inf")
        placement_groups.release_orphans()

    @property
    def spares_ready(self) -> int:
        return len(self.spares.ready)

    def launch_early(self, stages: int) -> None:
        """Have the first actors do their imports while the driver does its own."""
        for stage in range(stages):
            self._warm_ups.append(spawn(self._warm_up(self.launch(stage))))
            self._early.add(stage)

    async def _warm_up(self, handle: "RayStageHandle") -> None:
        """Only once the actors have answered, so that the supervisor is already watching if one freezes in it."""
        await handle.start()
        for each in handle.actors:
            each.actor.warm_up.remote(self._source)

    def launch(self, stage: int) -> "RayStageHandle":
        if stage in self._early:
            self._early.remove(stage)
            return self._handles[stage]
        self.spares.no_recovery.clear()
        reservation = self._reservations.get(stage)
        if reservation is None or (reservation.where and reservation.where[0].node in self._draining):
            if reservation is not None:
                ray.util.remove_placement_group(reservation.group)
            bundle = {"CPU": placement_groups.MIN_CPU, **({"GPU": self.gpus} if self.gpus else {})}
            reservation = self._reservations[stage] = Reservation(placement_groups.reserve([bundle] * self.ranks))
        actors = self.spares.take(self.ranks, lambda node: self._suits(reservation, node)) or [
            ActorHandle(
                self._name(f"stage{stage}"),
                num_gpus=self.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, rank),
            )
            for rank in range(self.ranks)
        ]
        self._handles[stage] = RayStageHandle(self, stage, reservation, actors)
        return self._handles[stage]

    def refill_spares(self) -> None:
        self.spares.no_recovery.set()

    def close(self) -> None:
        for handle in self._handles.values():
            handle.stop()
        for reservation in self._reservations.values():
            ray.util.remove_placement_group(reservation.group)

    async def draining(self) -> set[str]:
        if now() - self._asked_at > 0.9:
            self._asked_at = now()
            self._draining |= await attempt(ray_private.draining_nodes)
        return self._draining

    def _suits(self, reservation: Reservation, node: str) -> bool:
        if node in self._draining:
            return False
        if not self.gpus:
            return True
        table = ray.util.placement_group_table(reservation.group)
        held = table["state"] == "CREATED" and table["bundles_to_node_id"][0] == node
        return held and bool(reservation.where) and reservation.where[0].node == node

    def _name(self, what: str) -> str:
        return f"rayresume-{self._id}-{what}-{next(self._lives)}"

    def _nodes(self) -> list[str]:
        return [handle.workers[0].node for handle in self._handles.values() for _ in handle.workers]


class RayStageHandle:
    """One instance of one stage: an actor for each tensor-parallel rank. Only the first one's answers are used."""

    info: RunnerInfo

    def __init__(self, executor: RayExecutor, stage: int, reservation: Reservation, actors: list[ActorHandle]) -> None:
        self._executor, self._stage, self._reservation, self.actors = executor, stage, reservation, actors
        self._is_placed = actors[0].where is None  # not spares
        self._where: list[ActorLocation] = []
        self._stopped, self._step_numbers = False, count()
        self.workers: list[Worker] = []

    async def start(self) -> None:
        self._where = await asyncio.gather(*(spawn(each.start()) for each in self.actors))
        if self._is_placed:
            self._reservation.where = self._where

    async def lacks(self) -> str | None:
        table = await attempt(ray.util.placement_group_table, self._reservation.group)
        if table["state"] == "CREATED" or not self._is_placed:
            return None
        gpus = self._executor.gpus * self._executor.ranks
        return f"a node with {gpus:g} free GPU{'s' * (gpus > 1)}" if gpus else "a node with a free CPU"

    async def load(self) -> None:
        spec, host, port = self._executor.spec(self._stage), self._where[0].ip, self._where[0].port
        loads = []
        for rank, each in enumerate(self.actors):
            worker_config = replace(
                spec.worker_config, rank=rank, rendezvous=f"{host}:{port}" if self.actors[1:] else None
            )
            gpus = self._reservation.where[rank].gpus if self._executor.gpus else None
            own = spec._replace(worker_config=worker_config, gpus=gpus, output=None if rank else spec.output)
            loads.append(spawn(self._load(each, own)))
        info = await asyncio.gather(*loads)
        self.info = replace(info[0], num_blocks=min(rank.num_blocks for rank in info))
        ranks = zip(self.actors, self._where, info, strict=True)
        self.workers = [Worker(at.pid, at.node, own.weight_bytes, each.name, at.host) for each, at, own in ranks]

    async def _load(self, each: ActorHandle, spec: StageSpec) -> RunnerInfo:
        try:
            loaded = await each.call("load", spec)
        except StageLostError as lost:
            error = lost.__cause__
            # Another try is no use against a plain exception, unless it may come from a rank that died.
            plain = isinstance(error, RayTaskError) and not isinstance(error.cause, DeviceError | MemoryError)
            if plain and len(self.actors) == 1:
                raise StageError(f"Stage {self._stage} can't load: {lost.cause}") from None
            raise
        if isinstance(loaded, ResumableError) and loaded.exit_code == ResumableError.exit_code:
            raise StageLostError(str(loaded), crashed=True)
        if isinstance(loaded, RayResumeError):
            raise loaded
        return loaded

    async def is_draining(self) -> bool:
        return self._where[0].node in await self._executor.draining()

    def step(self, step: Step, inputs: Sequence[AnswerRef]) -> AnswerRef:
        arguments = (pack(step), inputs) if inputs else (pack(step),)
        if self.info.is_async:
            self.actors[0].actor.start.remote(number := next(self._step_numbers), *arguments)
            return self.actors[0].actor.finish.remote(number)
        first, *_ = [each.actor.step.remote(*arguments) for each in self.actors]
        return first

    def answer(self, ref: AnswerRef) -> "asyncio.Future[Answer]":
        return result(ref)

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            for each in self.actors:
                each.kill()

    async def _all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(spawn(each.call(method, *args)) for each in self.actors))

    async def ping(self, epoch: int) -> StageStatus:
        return (await self._all("ping", epoch))[0]

    async def sync(self, epoch: int, sequences: list[Open], stages_on_host: int) -> dict[int, int]:
        return (await self._all("sync", epoch, sequences, stages_on_host))[0]

    async def flush(self) -> None:
        await self._all("flush")

    async def sees(self, run: RunRef) -> bool:
        return all(await self._all("sees", run))

    async def forget(self, run: RunRef) -> None:
        await self._all("forget", run)

"""Stages as Ray actors.

Each stage has a placement group of its own, which outlives its actors: it keeps the GPU for the replacement, moves
when its node dies, and can be given up alone when its node is drained.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayresume.core.compute import DeviceError, Traits
from rayresume.core.stats import Worker
from rayresume.core.step import Answer, Open, Pulse, RunRef, Step
from rayresume.errors import RayResumeError, ResumableError, StageError
from rayresume.journal.retry import attempt
from rayresume.model.source import Source
from rayresume.runtime import groups, ray_private
from rayresume.runtime.actor import Role, Whereabouts
from rayresume.runtime.fleet import StageLostError
from rayresume.runtime.remote import Remote, result
from rayresume.runtime.spares import Spares
from rayresume.runtime.waiting import now, spawn


@dataclass
class Seat:
    """What a stage's actors come and go in."""

    group: Any
    where: list[Whereabouts] = field(default_factory=list)  # of the last actors that Ray placed in it


@dataclass(frozen=True)
class Ticket:
    """A step's answer: a ref for the next stage, and an awaitable for the driver."""

    ref: Any

    def __await__(self) -> Generator[Any, None, Answer]:
        return result(self.ref).__await__()


class RayFleet:
    def __init__(self, source: Source, gpus: float, ranks: int, spares: int) -> None:
        self.gpus, self.ranks = gpus, ranks  # a worker's share of a GPU; workers to a stage
        self.role: Callable[[int], Role]  # set before the first load
        self.spares = Spares(spares, source, self._name, self._nodes)
        self._source, self._id, self._lives = source, secrets.token_hex(3), count()
        self._seats: dict[int, Seat] = {}
        self._handles: dict[int, RayHandle] = {}
        self._early: set[int] = set()
        self._draining: set[str] = set()
        self._asked_at = float("-inf")
        groups.release_orphans()

    @property
    def spares_ready(self) -> int:
        return len(self.spares.ready)

    def launch_early(self, stages: int) -> None:
        """Have the first actors do their imports while the driver does its own."""
        for stage in range(stages):
            for remote in self.launch(stage).remotes:
                remote.actor.warm_up.remote(self._source)
            self._early.add(stage)

    def launch(self, stage: int) -> "RayHandle":
        if stage in self._early:
            self._early.remove(stage)
            return self._handles[stage]
        self.spares.calm.clear()
        seat = self._seats.get(stage)
        if seat is None or (seat.where and seat.where[0].node in self._draining):
            if seat is not None:
                ray.util.remove_placement_group(seat.group)
            bundle = {"CPU": groups.SLIVER, **({"GPU": self.gpus} if self.gpus else {})}
            seat = self._seats[stage] = Seat(groups.reserve([bundle] * self.ranks))
        remotes = self.spares.take(self.ranks, lambda node: self._suits(seat, node)) or [
            Remote(
                self._name(f"stage{stage}"),
                num_gpus=self.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(seat.group, rank),
            )
            for rank in range(self.ranks)
        ]
        self._handles[stage] = RayHandle(self, stage, seat, remotes)
        return self._handles[stage]

    def settled(self) -> None:
        self.spares.calm.set()

    def close(self) -> None:
        for handle in self._handles.values():
            handle.stop()
        for seat in self._seats.values():
            ray.util.remove_placement_group(seat.group)

    async def draining(self) -> set[str]:
        if now() - self._asked_at > 0.9:
            self._asked_at = now()
            self._draining |= await attempt(ray_private.draining_nodes)
        return self._draining

    def _suits(self, seat: Seat, node: str) -> bool:
        if node in self._draining:
            return False
        if not self.gpus:
            return True
        table = ray.util.placement_group_table(seat.group)
        held = table["state"] == "CREATED" and table["bundles_to_node_id"][0] == node
        return held and bool(seat.where) and seat.where[0].node == node

    def _name(self, what: str) -> str:
        return f"rayresume-{self._id}-{what}-{next(self._lives)}"

    def _nodes(self) -> list[str]:
        return [handle.workers[0].node for handle in self._handles.values() for _ in handle.workers]


class RayHandle:
    """One life of one stage: an actor for each tensor-parallel rank, of which the first speaks for all."""

    traits: Traits

    def __init__(self, fleet: RayFleet, stage: int, seat: Seat, remotes: list[Remote]) -> None:
        self._fleet, self._stage, self._seat, self.remotes = fleet, stage, seat, remotes
        self._seated = remotes[0].where is None  # not spares
        self._where: list[Whereabouts] = []
        self._stopped = False
        self.workers: list[Worker] = []

    async def start(self) -> None:
        self._where = await asyncio.gather(*(spawn(remote.start()) for remote in self.remotes))
        if self._seated:
            self._seat.where = self._where

    async def lacks(self) -> str | None:
        table = await attempt(ray.util.placement_group_table, self._seat.group)
        if table["state"] == "CREATED" or not self._seated:
            return None
        gpus = self._fleet.gpus * self._fleet.ranks
        return f"a node with {gpus:g} free GPU{'s' * (gpus > 1)}" if gpus else "a node with a free CPU"

    async def load(self) -> None:
        role, host, port = self._fleet.role(self._stage), self._where[0].ip, self._where[0].port
        loads = []
        for rank, remote in enumerate(self.remotes):
            placement = replace(role.placement, rank=rank, rendezvous=f"{host}:{port}" if self.remotes[1:] else None)
            gpus = self._seat.where[rank].gpus if self._fleet.gpus else None
            own = role._replace(placement=placement, gpus=gpus, output=None if rank else role.output)
            loads.append(spawn(self._load(remote, own)))
        traits = await asyncio.gather(*loads)
        self.traits = replace(traits[0], pages=min(rank.pages for rank in traits))
        ranks = zip(self.remotes, self._where, traits, strict=True)
        self.workers = [Worker(at.pid, at.node, own.weight_bytes, remote.name, at.host) for remote, at, own in ranks]

    async def _load(self, remote: Remote, role: Role) -> Traits:
        try:
            loaded = await remote.call("load", role)
        except StageLostError as lost:
            error = lost.__cause__
            # Another try is no use against a plain exception, unless it may come from a rank that died.
            plain = isinstance(error, RayTaskError) and not isinstance(error.cause, DeviceError | MemoryError)
            if plain and len(self.remotes) == 1:
                raise StageError(f"Stage {self._stage} can't load: {lost.cause}") from None
            raise
        if isinstance(loaded, ResumableError) and loaded.exit_code == ResumableError.exit_code:
            raise StageLostError(str(loaded), crashed=True)
        if isinstance(loaded, RayResumeError):
            raise loaded
        return loaded

    async def is_draining(self) -> bool:
        return self._where[0].node in await self._fleet.draining()

    def step(self, step: Step, upstream: Awaitable[Answer] | None) -> Ticket:
        refs = [upstream.ref] if isinstance(upstream, Ticket) else []
        return Ticket(*[remote.actor.step.remote(step, refs) for remote in self.remotes][:1])

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            for remote in self.remotes:
                remote.kill()

    async def _all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(spawn(remote.call(method, *args)) for remote in self.remotes))

    async def ping(self, epoch: int) -> Pulse:
        return (await self._all("ping", epoch))[0]

    async def sync(self, epoch: int, census: list[Open], sharing: int) -> dict[int, int]:
        return (await self._all("sync", epoch, census, sharing))[0]

    async def flush(self) -> None:
        await self._all("flush")

    async def sees(self, run: RunRef) -> bool:
        return all(await self._all("sees", run))

    async def forget(self, run: RunRef) -> None:
        await self._all("forget", run)

"""Actors that have done their imports and compiled their kernels, and can become any stage."""

import asyncio
import logging
from collections.abc import Callable

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayresume.aio import best_effort, spawn, within
from rayresume.core.sched.crashes import MAX_CRASHES, backoff
from rayresume.executor.interface import StageLostError
from rayresume.executor.ray.actor_handle import ActorHandle
from rayresume.executor.ray.placement_groups import MIN_CPU
from rayresume.model.loader.source import ModelSource

log = logging.getLogger("rayresume")

PING_EVERY, PING_TIMEOUT, WARM_TIMEOUT = 1.0, 15.0, 600.0


class Spares:
    """They hold no GPU: a spare uses the one that the stage's placement group keeps for it."""

    def __init__(
        self, count: int, source: ModelSource, name: Callable[[str], str], nodes: Callable[[], list[str]]
    ) -> None:
        self._count, self._source, self._name, self._nodes = count, source, name, nodes
        self.ready: list[ActorHandle] = []
        self.no_recovery = asyncio.Event()  # no recovery is under way, which a new spare's imports would slow

    def take(self, count: int, usable: Callable[[str], bool]) -> list[ActorHandle]:
        """`count` spares on one node that `usable` accepts, or none."""
        for node in dict.fromkeys(spare.where.node for spare in self.ready if spare.where):
            there = [spare for spare in self.ready if spare.where and spare.where.node == node][:count]
            if len(there) == count and usable(node):
                self.ready = [spare for spare in self.ready if spare not in there]
                return there
        return []

    async def run(self) -> None:
        await asyncio.gather(*(self._keep(place) for place in range(self._count)))

    async def _keep(self, place: int) -> None:
        crashes = 0
        while crashes < MAX_CRASHES:
            await self.no_recovery.wait()
            nodes = self._nodes()
            beside = NodeAffinitySchedulingStrategy(nodes[place % len(nodes)], soft=True) if nodes else None
            # Ray puts an actor that asks for nothing on a random node, whatever its soft affinity.
            spare, taken = ActorHandle(self._name("spare"), num_cpus=MIN_CPU, scheduling_strategy=beside), False
            try:
                await asyncio.wait_for(self._warm(spare), WARM_TIMEOUT)
                self.ready.append(spare)
                crashes = 0
                while spare in self.ready and await best_effort(PING_TIMEOUT, spare.call("ping", 0)) != [None]:
                    await asyncio.sleep(PING_EVERY)
                taken = spare not in self.ready
            except (StageLostError, TimeoutError) as error:
                crashes += getattr(error, "crashed", True)
                then = "trying again" if crashes < MAX_CRASHES else "going on without it"
                log.warning("A spare was lost while warming up (%s): %s.", str(error) or "it took too long", then)
            finally:
                if spare in self.ready:
                    self.ready.remove(spare)
                if not taken:
                    spare.kill()
            await asyncio.sleep(backoff(crashes))

    async def _warm(self, spare: ActorHandle) -> None:
        await spare.start()
        warming = spawn(spare.call("warm_up", self._source))
        while not await within(PING_EVERY, warming):
            await asyncio.wait_for(spare.call("ping", 0), PING_TIMEOUT)  # it may freeze in its imports
        warming.result()

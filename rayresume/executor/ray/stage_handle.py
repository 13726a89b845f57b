"""One instance of one stage: an actor for each tensor-parallel rank. Steps are answered by the first."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray import cloudpickle
from ray.exceptions import RayTaskError

from rayresume.aio import spawn
from rayresume.core.messages import Answer, Open, RunRef, StageStatus, Step
from rayresume.core.runner import DeviceError, RunnerInfo
from rayresume.core.stats import Worker
from rayresume.core.weights import merged
from rayresume.errors import RayResumeError, ResumableError, StageError
from rayresume.executor.interface import AnswerRef, StageClient, StageLostError
from rayresume.executor.ray.actor import ActorLocation, StageSpec
from rayresume.executor.ray.actor_handle import ActorHandle, result
from rayresume.executor.ray.wire import pack


async def _on_all(actors: list[ActorHandle], method: str, *args: Any) -> list[Any]:
    return await asyncio.gather(*(spawn(each.call(method, *args)) for each in actors))


@dataclass
class RayStageClient:
    actors: list[ActorHandle]
    workers: list[Worker]
    info: RunnerInfo
    num_steps: int = 0

    def step(self, step: Step, inputs: Sequence[AnswerRef]) -> AnswerRef:
        arguments = (pack(step), inputs) if inputs else (pack(step),)
        if self.info.is_async:
            self.num_steps += 1
            self.actors[0].actor.start.remote(number := (step.epoch, self.num_steps), *arguments)
            return self.actors[0].actor.finish.remote(number)
        first, *_ = [each.actor.step.remote(*arguments) for each in self.actors]
        return first

    def answer(self, ref: AnswerRef) -> "asyncio.Future[Answer]":
        return result(ref)

    async def sync(self, epoch: int, sequences: list[Open], stages_on_host: int) -> dict[int, int]:
        """A stage holds a sequence only if its ranks agree on it. One that has failed has dropped its caches."""
        first, *others = await _on_all(self.actors, "sync", epoch, pack(sequences), stages_on_host)
        return {key: length if all(rank.get(key) == length for rank in others) else 0 for key, length in first.items()}


class RayStageHandle:
    client: StageClient

    def __init__(
        self, actors: list[ActorHandle], specs: Callable[[], list[StageSpec]], stopped: deque[ActorLocation]
    ) -> None:
        """`specs` gives each rank's, once the actors have answered. `stopped` is shared by all of a driver's stages."""
        self.actors = actors
        self._specs = specs
        self._stopped_actors = stopped
        self._where: list[ActorLocation] = []
        self._stopped = False

    async def start(self) -> None:
        self._where = await asyncio.gather(*(spawn(each.start()) for each in self.actors))

    async def load(self) -> None:
        rendezvous = f"{self._where[0].ip}:{self._where[0].port}" if self.actors[1:] else None
        predecessors = [each.process for each in self._stopped_actors if each.node == self._where[0].node]
        loads = []
        for rank, (each, spec) in enumerate(zip(self.actors, self._specs(), strict=True)):
            worker_config = replace(spec.worker_config, rank=rank, rendezvous=rendezvous)
            own = spec._replace(
                worker_config=worker_config, output=None if rank else spec.output, predecessors=predecessors
            )
            loads.append(spawn(self._load(each, own)))
        info = await asyncio.gather(*loads)
        ranks = zip(self.actors, self._where, info, strict=True)
        workers = [Worker(at.process.pid, at.node, own.weight_bytes, each.name, at.host) for each, at, own in ranks]
        num_blocks = min(rank.num_blocks for rank in info)
        whole = replace(info[0], num_blocks=num_blocks, checksums=merged(rank.checksums for rank in info))
        self.client = RayStageClient(self.actors, workers, whole)

    async def _load(self, each: ActorHandle, spec: StageSpec) -> RunnerInfo:
        try:
            loaded = await each.call("load", cloudpickle.dumps(spec))
        except StageLostError as lost:
            error = lost.__cause__
            # Another try is no use against a plain exception, unless it may come from a rank that died.
            plain = isinstance(error, RayTaskError) and not isinstance(error.cause, DeviceError | MemoryError)
            if plain and len(self.actors) == 1:
                raise StageError(f"Stage {spec.stage} can't load: {lost.cause}") from None
            raise
        if isinstance(loaded, ResumableError) and loaded.exit_code == ResumableError.exit_code:
            raise StageLostError(str(loaded), crashed=True)
        if isinstance(loaded, RayResumeError):
            raise loaded
        return loaded

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._stopped_actors += self._where
            for each in self.actors:
                each.kill()

    async def ping(self, epoch: int) -> StageStatus:
        return (await _on_all(self.actors, "ping", epoch))[0]

    async def flush(self) -> None:
        await _on_all(self.actors, "flush")

    async def sees(self, run: RunRef) -> bool:
        return all(await _on_all(self.actors, "sees", run))

    async def forget(self, run: RunRef) -> None:
        await _on_all(self.actors, "forget", run)

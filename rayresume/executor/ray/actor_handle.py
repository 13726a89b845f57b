"""One actor as the driver sees it: its calls are awaitable, and its death is a `StageLostError`."""

import asyncio
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from rayresume.executor.interface import StageLostError
from rayresume.executor.ray.actor import ActorLocation, StageActor
from rayresume.executor.ray.cluster import NAMESPACE


class ActorHandle:
    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        self.actor = StageActor.options(name=name, namespace=NAMESPACE, **options).remote()  # type: ignore[attr-defined]
        self.where: ActorLocation | None = None

    async def start(self) -> ActorLocation:
        self.where = await self.call("location")
        return self.where

    async def call(self, method: str, *args: Any) -> Any:
        return await result(getattr(self.actor, method).remote(*args))

    def kill(self) -> None:
        ray.kill(self.actor)


async def result(ref: Any) -> Any:
    try:
        # Ray completes its future even if we have stopped waiting, and complains if that was cancelled.
        return await asyncio.shield(_unwatched(asyncio.wrap_future(ref.future())))
    except RayError as error:
        raise explain(error) from error


def _unwatched(future: "asyncio.Future[Any]") -> "asyncio.Future[Any]":
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def explain(error: RayError) -> StageLostError:
    text = str(error)
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        return StageLostError(text, crashed=True)
    if isinstance(error, RayTaskError):
        return StageLostError(f"{getattr(error, 'cause', error)!r}\n{text}", crashed=True)
    if isinstance(error, OutOfMemoryError) or "running low on memory" in text:
        return StageLostError("killed because its node ran out of memory", crashed=True)
    if isinstance(error, ActorDiedError):
        if "ray.kill" in text:
            return StageLostError("killed by ray.kill")
        if error.preempted or "its node has died" in text or "node was terminated" in text:
            return StageLostError("its node was preempted" if error.preempted else "its node died")
    return StageLostError("its process died" if isinstance(error, RayActorError) else text, crashed=True)

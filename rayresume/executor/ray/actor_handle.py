"""One actor as the driver sees it: its calls are awaitable, and its death is a `StageLostError`."""

import asyncio
import contextlib
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from rayresume.aio import spawn
from rayresume.executor.interface import StageLostError
from rayresume.executor.ray.actor import ActorLocation, StageActor
from rayresume.executor.ray.cluster import NAMESPACE
from rayresume.executor.ray.wire import unpack


class ActorHandle:
    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        self.actor = StageActor.options(name=name, namespace=NAMESPACE, **options).remote()  # type: ignore[attr-defined]
        self.where: ActorLocation | None = None

    async def start(self) -> ActorLocation:
        """Wait until the actor answers, and say where it is."""
        if self.where is None:
            self.where = await self.call("location")
        return self.where

    async def call(self, method: str, *args: Any) -> Any:
        return await result(getattr(self.actor, method).remote(*args))

    def kill(self) -> None:
        ray.kill(self.actor)


def result(ref: Any) -> "asyncio.Future[Any]":
    """A call's result. Cancelling the future only stops the wait."""
    loop = asyncio.get_running_loop()
    future = spawn(loop.create_future())

    def settle(done: "Future[Any]") -> None:
        if future.done():
            return
        error = done.exception()
        if error is None:
            future.set_result(unpack(done.result()))
        elif isinstance(error, RayError):
            lost = explain(error)
            lost.__cause__ = error
            future.set_exception(lost)
        else:
            future.set_exception(error)

    def wake(done: "Future[Any]") -> None:
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            loop.call_soon_threadsafe(settle, done)

    ref.future().add_done_callback(wake)
    return future


def explain(error: RayError) -> StageLostError:
    """Why an actor was lost, and whether its own work may be to blame."""
    text = str(error)
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        return StageLostError(text, crashed=True)
    if isinstance(error, RayTaskError):
        return StageLostError(f"{getattr(error, 'cause', error)!r}\n{text}", evidence=True)
    if isinstance(error, OutOfMemoryError) or "running low on memory" in text:
        return StageLostError("killed because its node ran out of memory", evidence=True)
    if isinstance(error, ActorDiedError):
        if "ray.kill" in text:
            return StageLostError("killed by ray.kill")
        if error.preempted:
            return StageLostError("its node was preempted")
        if "its node has died" in text or "node was terminated" in text:
            return StageLostError("its node died")
    if isinstance(error, RayActorError):
        return StageLostError("its process died", crashed=True)
    return StageLostError(text, crashed=True)

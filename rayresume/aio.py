"""Small ways of waiting, on whatever clock the event loop has."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


def now() -> float:
    return asyncio.get_running_loop().time()


def spawn(work: Awaitable[T]) -> "asyncio.Future[T]":
    """Start some work. If it fails and nobody asks for its result, asyncio does not log the error."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(_mark_error_seen)
    return future


def _mark_error_seen(future: "asyncio.Future[Any]") -> None:
    if not future.cancelled():
        future.exception()


class _First(asyncio.Future[Any]):
    """A future whose result is the first of several futures to end.

    When one ends, or this is cancelled, it cancels all the others in the same turn of the event loop. So none of them
    takes another step, even in a race inside a race.
    """

    def __init__(self, futures: "list[asyncio.Future[Any]]") -> None:
        super().__init__()
        self._futures = futures
        for future in futures:
            future.add_done_callback(self._settle)

    def _settle(self, _: object) -> None:
        if not self.done():
            self.set_result(next(future for future in self._futures if future.done()))
            self.cancel()

    def cancel(self, msg: Any = None) -> bool:
        for future in self._futures:
            future.cancel()
        return super().cancel(msg)


async def race(*works: Awaitable[Any]) -> Any:
    """The result or error of whichever ends first. The others are cancelled."""
    winner = await _First([spawn(work) for work in works])
    return winner.result()


async def within(seconds: float, future: "asyncio.Future[Any]") -> bool:
    """Wait up to `seconds` for a future, and return whether it is done. It is not cancelled if it is late."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def wait_at_most(seconds: float | None, event: asyncio.Event) -> None:
    """Wait until the event is set, or the time is up. With None, there is no limit."""
    await asyncio.sleep(0)  # Other tasks get a turn even if the event is set already.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def best_effort(seconds: float, *works: Awaitable[T]) -> list[T | None]:
    """Run the works at once. Returns the result of each, or None if it failed or was late. Late ones are cancelled."""
    futures = [spawn(work) for work in works]
    try:
        if futures:
            await asyncio.wait(futures, timeout=seconds)
        return [_result_or_none(future) for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _result_or_none(future: "asyncio.Future[T]") -> T | None:
    if not future.done() or future.cancelled() or future.exception():
        return None
    return future.result()

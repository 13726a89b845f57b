"""Small ways of waiting, on whatever clock the event loop has."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


def now() -> float:
    return asyncio.get_running_loop().time()


def spawn(work: Awaitable[T]) -> "asyncio.Future[T]":
    """Start work whose error nobody may ever ask for."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


class _First(asyncio.Future[Any]):
    """Cancels its contestants at once, so that none of them, however deeply nested, takes another step."""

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
    return (await _First([spawn(work) for work in works])).result()


async def within(seconds: float, future: "asyncio.Future[Any]") -> bool:
    """Whether `future` is done by then. It goes on either way."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def best_effort(seconds: float, *works: Awaitable[T]) -> list[T | None]:
    """Each one's result, or None if it failed or was late."""
    futures = [spawn(work) for work in works]
    try:
        if futures:
            await asyncio.wait(futures, timeout=seconds)
        return [f.result() if f.done() and not f.cancelled() and not f.exception() else None for f in futures]
    finally:
        for future in futures:
            future.cancel()

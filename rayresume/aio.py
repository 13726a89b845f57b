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


async def race(*works: Awaitable[Any]) -> Any:
    """The result or error of whichever ends first. The others are cancelled."""
    futures = [spawn(work) for work in works]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in futures if future.done()).result()
    finally:
        for future in futures:
            future.cancel()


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

"""Runs a blocking call for a caller that is on an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar

from rayresume.driver.call import Abandoned
from rayresume.driver.prompts import Prompts

T = TypeVar("T")


async def in_thread(make: Callable[[], Prompts], items: Callable[[Prompts], Iterable[T]]) -> AsyncGenerator[T, None]:
    """Yield `items(make())`, which are produced in another thread.

    Each call has a thread of its own. With a pool, the pool's size would limit how many calls share a batch.
    Closing or cancelling this stops the call's requests, and waits until they have stopped.
    """
    loop = asyncio.get_running_loop()
    prompts = await asyncio.to_thread(make)
    arrived = asyncio.Queue[Any]()  # the items, and then `ended`
    ended = loop.create_future()  # Its result is the call's error, or None.

    def post(call: Callable[[Any], None], value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(call, value)

    def work() -> None:
        error = None
        try:
            for item in items(prompts):
                post(arrived.put_nowait, item)
        except (Exception, Abandoned) as raised:
            error = raised
        post(ended.set_result, error)

    ended.add_done_callback(arrived.put_nowait)
    threading.Thread(target=work, name="rayresume-call", daemon=True).start()
    try:
        while (item := await arrived.get()) is not ended:
            yield item
    finally:
        prompts.abandon()
        await asyncio.shield(ended)
    error = ended.result()
    if error:
        raise error

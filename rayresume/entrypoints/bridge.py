"""A blocking call, for a caller on an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar

from rayresume.driver.call import Abandoned
from rayresume.driver.prompts import Prompts

T = TypeVar("T")


async def in_thread(make: Callable[[], Prompts], items: Callable[[Prompts], Iterable[T]]) -> AsyncGenerator[T, None]:
    """Each call has a thread of its own: with a pool, its size would limit how many share a batch.

    Closing or cancelling this stops the call's requests, and waits until they have stopped.
    """
    loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Any]()
    prompts, ended = await asyncio.to_thread(make), loop.create_future()

    def post(call: Callable[[Any], None], value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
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
    if error := ended.result():
        raise error

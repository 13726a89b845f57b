"""The retry loop for storage calls, for async callers and blocking ones."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from rayresume.errors import StoreError, StoreRefusedError

T = TypeVar("T")
log = logging.getLogger("rayresume")

FIRST_PAUSE = 0.1  # seconds
LONGEST_PAUSE = 2.0


async def attempt(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Make a blocking call once, off the event loop's thread."""
    return await asyncio.get_running_loop().run_in_executor(None, partial(call, *args, **kwargs))


class Retrier:
    """Repeats a call after a `StoreError`, for `seconds` in all, but not after a refusal.

    `min_attempts` is for slow calls, where one failure can use up all the time. `trouble` describes the current outage.
    """

    def __init__(self, seconds: float, quiet: bool = False, min_attempts: int = 1) -> None:
        self.seconds = seconds
        self._quiet = quiet
        self._min_attempts = min_attempts
        self.trouble: str | None = None

    async def __call__(self, call: Callable[..., T], *args: Any) -> T:
        """Retry a blocking call, off the event loop's thread."""
        clock = asyncio.get_running_loop().time
        return await self._retry(partial(attempt, call, *args), clock, asyncio.sleep)

    def blocking(self, call: Callable[..., T], *args: Any) -> T:
        """Retry a blocking call on this thread. It needs no event loop."""

        async def run(function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments)

        coroutine = self._retry(partial(run, call, *args), clock=time.monotonic, sleep=partial(run, time.sleep))
        try:
            coroutine.send(None)  # Nothing in this coroutine suspends, so one step runs it to its end.
        except StopIteration as finished:
            return finished.value
        raise AssertionError("a blocking call was suspended")

    async def _retry(
        self, call: Callable[[], Awaitable[T]], clock: Callable[[], float], sleep: Callable[[float], Awaitable[None]]
    ) -> T:
        began = clock()
        pause = FIRST_PAUSE
        failures = 0
        while True:
            try:
                result = await call()
            except StoreRefusedError:
                raise
            except StoreError as error:
                failures += 1
                if failures >= self._min_attempts and clock() - began + pause > self.seconds:
                    raise StoreError(
                        f"Gave up on the store after {clock() - began:.0f} s. Nothing committed is lost: the same "
                        f"call continues once it is back. {error}"
                    ) from None
                if self.trouble is None and not self._quiet:
                    log.warning("Retrying the store for up to %.0f s. %s", self.seconds, error)
                self.trouble = f"the store: {error}"
                await sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self.trouble = None
                return result

"""Store calls from the event loop: off its thread, and again for as long as there is hope."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rayresume.errors import StoreError, StoreRefusedError

T = TypeVar("T")
log = logging.getLogger("rayresume")


async def attempt(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(None, partial(call, *args, **kwargs))


class Retrier:
    """Retries a call for `seconds` in all. `trouble` says what is being waited out."""

    def __init__(self, seconds: float, quiet: bool = False) -> None:
        self.seconds, self._quiet = seconds, quiet
        self.trouble: str | None = None

    async def __call__(self, call: Callable[..., T], *args: Any) -> T:
        clock = asyncio.get_running_loop().time
        began, pause = clock(), 0.1
        while True:
            try:
                result = await attempt(call, *args)
            except StoreRefusedError:
                raise
            except StoreError as error:
                if clock() - began + pause > self.seconds:
                    raise StoreError(
                        f"Gave up on the store after {clock() - began:.0f} s. Nothing committed is lost: the same "
                        f"call continues once it is back. {error}"
                    ) from None
                if self.trouble is None and not self._quiet:
                    log.warning("Retrying the store for up to %.0f s. %s", self.seconds, error)
                self.trouble = f"the store: {error}"
                await asyncio.sleep(pause)
                pause = min(2 * pause, 2.0)
            else:
                self.trouble = None
                return result

"""How long a driver waits for its processes.

Waits are counted in ticks, not read off the clock: a driver that was itself frozen must not blame others.
"""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from rayresume.aio import spawn, within
from rayresume.errors import StageError
from rayresume.executor.interface import StageLostError

TICK = 1.0

T = TypeVar("T")


@dataclass(frozen=True)
class Timeouts:
    frozen: float = 15.0  # without an answer to a ping
    stuck: float = 300.0  # in one layer
    capacity: float = 1800.0  # without room in the cluster
    resplit: float = 60.0  # without room, before a pipeline makes do with fewer stages
    load: float = 3600.0
    store: float = 120.0


async def start_of(starting: Awaitable[T], whose: str, timeouts: Timeouts) -> T:
    if await _ends_within(timeouts.load, started := spawn(starting)):
        return started.result()
    raise StageError(f"The process of {whose} did not start in {timeouts.load:.0f} s.")


async def answer_of(call: Awaitable[T], seconds: float) -> T:
    """The result of a call that a live process answers within so long."""
    if await _ends_within(seconds, answer := spawn(call)):
        return answer.result()
    raise StageLostError(f"frozen: no answer for {seconds:.0f} s")


async def _ends_within(seconds: float, call: "asyncio.Future[T]") -> bool:
    try:
        while not await within(TICK, call):
            if (seconds := seconds - TICK) <= 0:
                return False
        return True
    finally:
        call.cancel()

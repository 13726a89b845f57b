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

TICK = 1.0  # seconds

T = TypeVar("T")


@dataclass(frozen=True)
class Timeouts:
    """Each is a number of seconds."""

    frozen: float = 15.0  # without an answer to a ping
    stuck: float = 300.0  # in one layer
    capacity: float = 1800.0  # without room in the cluster
    resplit: float = 60.0  # without room, before a pipeline makes do with fewer stages
    load: float = 3600.0  # for a stage's process to start, and again for it to load
    store: float = 120.0  # for which a failing store is tried again


async def start_of(starting: Awaitable[T], whose: str, timeouts: Timeouts) -> T:
    """Wait for a process to start. Raises `StageError` if it takes longer than a load may."""
    started = spawn(starting)
    if await _ends_within(timeouts.load, started):
        return started.result()
    raise StageError(f"The process of {whose} did not start in {timeouts.load:.0f} s.")


async def answer_of(call: Awaitable[T], seconds: float) -> T:
    """The result of a call to a process. If there is none within `seconds`, the process counts as frozen."""
    answer = spawn(call)
    if await _ends_within(seconds, answer):
        return answer.result()
    raise StageLostError(f"frozen: no answer for {seconds:.0f} s")


async def _ends_within(seconds: float, call: "asyncio.Future[T]") -> bool:
    """Whether the call ends in time. If it doesn't, it is cancelled."""
    seconds_left = seconds
    try:
        while not await within(TICK, call):
            seconds_left -= TICK
            if seconds_left <= 0:
                return False
        return True
    finally:
        call.cancel()

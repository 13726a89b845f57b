"""How the engine reaches stages. Ray actors serve this, and so does the simulation."""

from collections.abc import Awaitable
from typing import Protocol

from rayresume.core.messages import Answer, Open, RunRef, StageStatus, Step
from rayresume.core.runner import RunnerInfo
from rayresume.core.stats import Worker


class StageLostError(Exception):
    """A stage is gone. `crashed` unless it is known that its work had no part in that."""

    def __init__(self, cause: str, crashed: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.crashed = cause, crashed


class StageHandle(Protocol):
    """One life of one stage, be it one worker or several. Any awaited call may raise `StageLostError`, or hang."""

    workers: list[Worker]  # once loaded
    info: RunnerInfo  # once loaded

    async def start(self) -> None:
        """Wait until the processes answer."""

    async def lacks(self) -> str | None:
        """What the cluster has no room for, if that is what keeps them from starting."""

    async def load(self) -> None: ...

    async def is_draining(self) -> bool: ...

    def step(self, step: Step, upstream: Awaitable[Answer] | None) -> Awaitable[Answer]:
        """Submit a step, chained to the stage before. Only the last stage's answer is awaited."""

    def stop(self) -> None: ...

    # As on `Stage`

    async def ping(self, epoch: int) -> StageStatus: ...

    async def sync(self, epoch: int, census: list[Open], sharing: int) -> dict[int, int]: ...

    async def flush(self) -> None: ...

    async def sees(self, run: RunRef) -> bool: ...

    async def forget(self, run: RunRef) -> None: ...


class Executor(Protocol):
    @property
    def spares_ready(self) -> int: ...

    def launch(self, stage: int) -> StageHandle:
        """Begin a stage's next life."""

    def settled(self) -> None:
        """Every stage is up and has caught up, so there is time to refill the spares."""

"""How the engine reaches stages. Ray actors implement this, and so does the simulation."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from rayresume.core.messages import Answer, Open, RunRef, StageStatus, Step
from rayresume.core.runner import RunnerInfo
from rayresume.core.stats import Worker

AnswerRef = Any  # names a step's answer, so that another stage can fetch it without waiting for the engine


class StageLostError(Exception):
    """A stage is gone.

    It `crashed` unless it is known that its work had no part in that. There is `evidence` if it is known that it had.
    """

    def __init__(self, cause: str, crashed: bool = False, evidence: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.crashed, self.evidence = cause, crashed or evidence, evidence


class StageHandle(Protocol):
    """One instance of one stage, be it one worker or several. Any awaited call may raise `StageLostError`, or hang."""

    workers: list[Worker]  # once loaded
    info: RunnerInfo  # once loaded

    async def start(self) -> None:
        """Wait until the processes answer."""

    async def lacks(self) -> str | None:
        """What the cluster has no room for, if that is what keeps them from starting."""

    async def load(self) -> None: ...

    async def is_draining(self) -> bool: ...

    def step(self, step: Step, inputs: Sequence[AnswerRef]) -> AnswerRef:
        """Submit a step. Steps run in order, each once the stage has fetched its `inputs`."""

    def answer(self, ref: AnswerRef) -> "asyncio.Future[Answer]": ...

    def stop(self) -> None: ...

    # As on `Stage`

    async def ping(self, epoch: int) -> StageStatus: ...

    async def sync(self, epoch: int, sequences: list[Open], stages_on_host: int) -> dict[int, int]: ...

    async def flush(self) -> None: ...

    async def sees(self, run: RunRef) -> bool: ...

    async def forget(self, run: RunRef) -> None: ...


class Executor(Protocol):
    @property
    def spares_ready(self) -> int: ...

    def launch(self, stage: int) -> StageHandle:
        """Start a new instance of a stage."""

    def refill_spares(self) -> None:
        """Called when every stage is up and has caught up, so that a spare's imports slow no recovery."""

"""Plain forward passes on the stages, for `as_transformers()`. They survive a lost stage, but no journal has them."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from rayresume.core.request_state import ForwardJob, Job
from rayresume.entrypoints.driver import Driver
from rayresume.errors import StageError, UsageError

Row = tuple[list[int], int | None, int]  # all tokens; the handle of a row to share a prefix with; logits to keep


class Forwards:
    def __init__(self, driver: Driver, owner: object) -> None:
        self._driver, self._engine, self._owner = driver, driver.start(), owner  # which must not be collected
        self._jobs: dict[int, ForwardJob] = {}
        self._handles = count()

    def forward(self, rows: Sequence[Row]) -> list[tuple[int, NDArray[np.float32]]]:
        """For each row, a handle on its caches and the logits of its last positions."""
        self._driver.start()
        processor = self._driver.processor
        if (longest := max((len(tokens) for tokens, *_ in rows), default=0)) > processor.max_model_len:
            raise UsageError(f"The input is too long: {longest} tokens, where the limit is {processor.max_model_len}.")
        return self._driver.background.wait(self._run([(processor.tokens(tokens), *rest) for tokens, *rest in rows]))  # type: ignore[misc]

    async def _run(self, rows: Sequence[Row]) -> list[tuple[int, NDArray[np.float32]]]:
        jobs = {
            next(self._handles): ForwardJob(tokens, keep, None if parent is None else self._jobs.get(parent))
            for tokens, parent, keep in rows
        }
        self._jobs |= jobs
        pending, done = set[Job](jobs.values()), asyncio.Event()

        def on_done(job: Job) -> None:
            pending.remove(job)
            if not pending:
                done.set()

        try:
            for job in jobs.values():
                job.on_done = on_done
                self._engine.add(job)
            if jobs:
                await self._driver.unless_failed(done)
            if error := next((job.error for job in jobs.values() if job.error), None):
                raise StageError(error)
        except BaseException:
            self._drop(jobs)
            raise
        return [(handle, job.take_logits()) for handle, job in jobs.items()]

    def release(self, handles: Iterable[int]) -> None:
        """Free caches. Safe from any thread, at any time."""
        self._driver.background.post(self._drop, list(handles))

    def _drop(self, handles: Iterable[int]) -> None:
        for handle in handles:
            if job := self._jobs.pop(handle, None):
                self._engine.drop(job)

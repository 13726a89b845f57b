"""Keeps every stage alive: starts it, watches it, and starts it again."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from rayresume.aio import best_effort, now, race, spawn, within
from rayresume.core.crashes import MAX_CRASHES, backoff
from rayresume.core.messages import StageStatus
from rayresume.errors import ResumableError, StageError
from rayresume.executor.interface import Executor, StageHandle, StageLostError

log = logging.getLogger("rayresume")

# Waits are counted in ticks, not read off the clock: a driver that was itself frozen must not blame its stages.
TICK = 1.0
DROPPED_RECORDS = (
    "The store can't keep up with the activation records, so some are dropped. "
    "No result changes, but a fault would recompute those positions."
)


@dataclass(frozen=True)
class Timeouts:
    frozen: float = 15.0  # without an answer to a ping
    stuck: float = 300.0  # in one layer
    capacity: float = 1800.0  # without room in the cluster
    load: float = 3600.0
    store: float = 120.0


class Fault(NamedTuple):
    stage: int
    cause: str
    crashed: bool
    evidence: bool
    noticed: float  # on the loop's clock
    time: float


@dataclass
class Slot:
    """A stage's place in the pipeline, which outlives its processes."""

    index: int
    handle: StageHandle | None = None  # while it is up
    status: StageStatus = field(default_factory=StageStatus)
    waiting_for: str | None = None
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Supervisor:
    def __init__(self, executor: Executor, stages: int, timeouts: Timeouts) -> None:
        self.executor, self.timeouts = executor, timeouts
        self.slots = [Slot(index, waiting_for=f"stage {index} to start") for index in range(stages)]
        self.epoch = 0
        self.records_dropped = 0  # by all stages, past and present
        self.stage_lost = asyncio.Event()  # a stage has been lost since the last `next_epoch`
        self._all_up = asyncio.Event()
        self._faults: list[Fault] = []
        self._warned: set[str] = set()

    async def run(self) -> NoReturn:
        await race(*(self._keep(slot) for slot in self.slots))
        raise AssertionError("stages are kept until this is cancelled")

    def up(self) -> list[StageHandle]:
        return [slot.handle for slot in self.slots if slot.handle]

    async def ready(self) -> list[StageHandle]:
        while len(self.up()) < len(self.slots):
            await self._all_up.wait()
        return self.up()

    @property
    def waiting_for(self) -> str | None:
        return "; ".join(slot.waiting_for for slot in self.slots if slot.waiting_for) or None

    async def next_epoch(self) -> list[Fault]:
        """Stop the flow with a new epoch, find the dead by pinging, and return the faults since the last check."""
        self.epoch += 1
        await self.refresh()
        self.stage_lost.clear()
        faults, self._faults = self._faults, []
        return faults

    async def refresh(self) -> None:
        """Ping every stage now. One that is slow to answer is left to `_watch`."""
        await best_effort(TICK, *(self._ping(slot, slot.handle) for slot in self.slots if slot.handle))

    def lose(self, slot: Slot, handle: StageHandle, error: StageLostError) -> None:
        if slot.handle is handle:
            slot.handle, slot.status, slot.waiting_for = None, StageStatus(), f"stage {slot.index} to be replaced"
            self._faults.append(Fault(slot.index, error.cause, error.crashed, error.evidence, now(), time.time()))
            self._all_up.clear()
            slot.lost.set()
            self.stage_lost.set()

    async def _ping(self, slot: Slot, handle: StageHandle) -> None:
        try:
            status = await handle.ping(self.epoch)
        except StageLostError as error:
            self.lose(slot, handle, error)
            raise
        if slot.handle is handle:
            if status.record_error and not slot.status.record_error:
                log.warning(
                    "Stage %d can't record its output, so a fault would cost more. %s", slot.index, status.record_error
                )
            if (dropped := status.records_dropped - slot.status.records_dropped) > 0:
                self.records_dropped += dropped
                self.warn_once([DROPPED_RECORDS])
            slot.status = status
            self.warn_once(status.notes)

    def warn_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._warned:
                self._warned.add(note)
                log.warning("%s", note)

    async def _keep(self, slot: Slot) -> NoReturn:
        crashes = 0
        while True:
            handle = self.executor.launch(slot.index)
            slot.lost.clear()
            try:
                await self._start(slot, handle)
                await race(self._serve(slot, handle), self._watch(slot, handle))
            except StageLostError as error:
                self.lose(slot, handle, error)
                if not slot.lost.is_set():
                    crashes += error.crashed
                    if crashes >= MAX_CRASHES:
                        raise StageError(f"Stage {slot.index} crashed {crashes} times while loading: {error}") from None
                    log.warning("Stage %d was lost while loading (%s): starting it again.", slot.index, error)
            finally:
                handle.stop()
            crashes = 0 if slot.lost.is_set() else crashes
            await asyncio.sleep(backoff(crashes))

    async def _start(self, slot: Slot, handle: StageHandle) -> None:
        started = spawn(handle.start())
        try:
            without_room = starting = 0.0
            while not await within(TICK, started):
                (lacking,) = await best_effort(self.timeouts.frozen, handle.lacks())
                slot.waiting_for = f"{lacking} for stage {slot.index}" if lacking else f"stage {slot.index} to start"
                without_room, starting = (without_room + TICK, 0) if lacking else (0, starting + TICK)
                if without_room == 2 * TICK:
                    log.warning("Waiting up to %.0f s for %s.", self.timeouts.capacity, slot.waiting_for)
                if without_room >= self.timeouts.capacity:
                    raise ResumableError(
                        f"Stopped after waiting {without_room:.0f} s for {slot.waiting_for}. "
                        "The run can be resumed once the cluster has room."
                    )
                if starting >= self.timeouts.load:
                    raise StageError(f"The process of stage {slot.index} did not start in {starting:.0f} s.")
            started.result()
        finally:
            started.cancel()

    async def _serve(self, slot: Slot, handle: StageHandle) -> None:
        slot.waiting_for = f"stage {slot.index} to load"
        try:
            await asyncio.wait_for(handle.load(), self.timeouts.load)
        except TimeoutError:
            raise StageError(f"Stage {slot.index} did not load in {self.timeouts.load:.0f} s.") from None
        slot.handle, slot.waiting_for = handle, None
        if len(self.up()) == len(self.slots):
            self._all_up.set()
        await slot.lost.wait()

    async def _watch(self, slot: Slot, handle: StageHandle) -> NoReturn:
        stalled = 0.0
        while True:
            before, silent, ping = slot.status.progress, 0.0, spawn(self._ping(slot, handle))
            try:
                while not await within(TICK, ping):
                    silent += TICK
                    if silent >= self.timeouts.frozen:
                        raise StageLostError(f"frozen: no answer for {silent:.0f} s")
                ping.result()
            finally:
                ping.cancel()

            # A stage that waits for another one's answer is not stuck while any stage is working.
            blocked = slot.status.activity == "waiting" and any(s.status.activity == "working" for s in self.slots)
            is_stalled = slot.status.activity != "idle" and slot.status.progress == before and not blocked
            stalled = stalled + TICK if is_stalled else 0
            if stalled >= self.timeouts.stuck:
                raise StageLostError(f"stuck: no progress for {stalled:.0f} s", evidence=True)
            if await best_effort(self.timeouts.frozen, handle.is_draining()) == [True]:
                await best_effort(self.timeouts.frozen, handle.flush())
                raise StageLostError("its node is being drained")
            await asyncio.sleep(TICK)

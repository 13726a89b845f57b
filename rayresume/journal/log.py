"""Writing the commit log, which is also the fence between drivers."""

import time

from rayresume.core.request import Json
from rayresume.errors import OwnershipError
from rayresume.journal.format import LOG, RESULTS, SNAPSHOTS, numbered, numbers, seal
from rayresume.journal.reader import latest_snapshot, read_state
from rayresume.journal.state import State
from rayresume.storage.retry import Retrier, attempt
from rayresume.storage.store import Store


class Log:
    """One driver's hold on a run's log. Its calls must not overlap."""

    # Compact after this many entries, or bytes beyond those of the last snapshot: what a resume has to read.
    MAX_ENTRIES, MAX_BYTES = 64, 2 << 20

    def __init__(self, store: Store, run_id: str, writer: str, retry: Retrier, retain: float | None = None):
        self.store, self.run_id, self.writer, self.retry = store, run_id, writer, retry
        self.retain = retain  # seconds for which results are kept; None: for good
        self.state = State()
        self._bytes = 0
        self._compacted = time.time()

    async def claim(self, owner: Json, since: int | None = None, reopen: bool = False) -> None:
        """Take the run, unless it is done or was taken after entry `since`. Its last driver's next append collides."""
        for _ in range(100):
            self.state = await self.retry(read_state, self.store, self.run_id)
            if self.state.closed == "done" and not reopen:
                return
            if since is not None and max(self.state.claims, default=-1) > since:
                raise OwnershipError(f"Another driver has just taken {self.store.url}.")
            claimed = await self._append([{"type": "claim", **owner}])
            # Our number may have been free only because a compaction had just deleted its entry.
            if claimed and await self.retry(latest_snapshot, self.store) < self.state.number:
                return
        raise OwnershipError(f"Can't claim {self.store.url}: its driver keeps committing first.")

    async def commit(self, records: list[Json]) -> None:
        if not await self._append(records):
            raise OwnershipError(f"Another driver has taken over {self.store.url}, so this one has stopped.")

    async def _append(self, records: list[Json]) -> bool:
        number = self.state.number + 1
        header = {"run": self.run_id, "number": number, "writer": self.writer, "previous": self.state.checksum}
        data, checksum = await attempt(seal, header, records)
        # A retry sends the same bytes, so a write whose reply was lost doesn't collide with itself.
        if not await self.retry(self.store.create, numbered(LOG, number), data):
            return False
        self.state.enter(number, checksum, records)
        self._bytes += len(data)
        return True

    @property
    def is_long(self) -> bool:
        entries = self.state.number - self.state.snapshot
        return entries >= self.MAX_ENTRIES or self._bytes >= self.MAX_BYTES or self._is_stale

    @property
    def _is_stale(self) -> bool:
        """Results expire by compaction, so a quiet log must compact too."""
        state, now = self.state, time.time()
        if self.retain is None or now < self._compacted + self.retain / 10:
            return False
        return bool(state.finished) or any(when + self.retain < now for _, when in state.results[:1])

    async def compact(self) -> None:
        """Replace the entries so far by a snapshot and a results object."""
        state, now = self.state, time.time()
        if state.finished:
            await self._write(RESULTS, {}, state.finished)
            state.results, state.finished = [*state.results, [state.number, round(now)]], []
        if self.retain is not None:
            state.results = [[number, when] for number, when in state.results if when + self.retain >= now]
        self._bytes = -await self._write(SNAPSHOTS, state.summary(), list(state.live_records()))
        state.snapshot, self._compacted = state.number, now

        # Claims stay for good: each is the fence of the driver before it.
        keep = {LOG: set(state.claims), SNAPSHOTS: {state.number}}
        if self.retain is not None:
            keep[RESULTS] = {int(number) for number, _ in state.results}
        for folder, kept in keep.items():
            found = numbers(await self.retry(self.store.list, folder))
            if covered := [numbered(folder, n) for n in found if n <= state.number and n not in kept]:
                await self.retry(self.store.delete, covered)

    async def _write(self, folder: str, header: Json, records: list[Json]) -> int:
        data, _ = await attempt(seal, {**header, "run": self.run_id, "number": self.state.number}, records)
        await self.retry(self.store.put, numbered(folder, self.state.number), data)
        return len(data)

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

    # These limit what a resume has to read. The log is compacted after this many entries,
    MAX_ENTRIES = 64
    # or once its entries are larger than the last snapshot by this many bytes.
    MAX_BYTES = 2 << 20
    CLAIM_ATTEMPTS = 100

    def __init__(self, store: Store, run_id: str, writer: str, retry: Retrier, retain: float | None = None):
        self.store = store
        self.run_id = run_id
        self.writer = writer
        self.retry = retry
        self.retain = retain  # Results are kept for this many seconds. None keeps them forever.
        self.state = State()
        self._bytes = 0  # the size of the entries since the last compaction, less the size of its snapshot
        self._compacted_at = time.time()

    async def claim(self, owner: Json, since: int | None = None, reopen: bool = False) -> None:
        """Take the run by appending a claim. The next append of the driver before this one then collides.

        A run that is done is only read, unless `reopen`. Raises `OwnershipError` if another driver has claimed the run
        after the entry numbered `since`.
        """
        for _ in range(self.CLAIM_ATTEMPTS):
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
        """Write the next entry. Returns False if another driver has written an entry of that number first."""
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
        """Whether it is time to compact."""
        entries = self.state.number - self.state.snapshot
        return entries >= self.MAX_ENTRIES or self._bytes >= self.MAX_BYTES or self._is_stale

    @property
    def _is_stale(self) -> bool:
        """Results expire by compaction, so a quiet log must compact too."""
        now = time.time()
        if self.retain is None or now < self._compacted_at + self.retain / 10:
            return False
        if self.state.finished:
            return True
        if not self.state.results:
            return False
        _, oldest_written_at = self.state.results[0]
        return oldest_written_at + self.retain < now

    async def compact(self) -> None:
        """Replace the entries so far by a snapshot and a results object."""
        state = self.state
        now = time.time()
        if state.finished:
            await self._write(RESULTS, {}, state.finished)
            # These are new lists, because a copy of the state may share the old ones.
            state.results = [*state.results, [state.number, round(now)]]
            state.finished = []
        if self.retain is not None:
            state.results = [[number, when] for number, when in state.results if when + self.retain >= now]
        snapshot_bytes = await self._write(SNAPSHOTS, state.summary(), list(state.live_records()))
        self._bytes = -snapshot_bytes
        self._compacted_at = now
        state.snapshot = state.number

        # Claims are never deleted: each is the fence of the driver before it.
        keep = {LOG: set(state.claims), SNAPSHOTS: {state.number}}
        if self.retain is not None:
            keep[RESULTS] = {int(number) for number, _ in state.results}
        for folder, kept in keep.items():
            listed = numbers(await self.retry(self.store.list, folder))
            covered = [numbered(folder, number) for number in listed if number <= state.number and number not in kept]
            if covered:
                await self.retry(self.store.delete, covered)

    async def _write(self, folder: str, header: Json, records: list[Json]) -> int:
        """Write a snapshot or a results object under the number of the last entry. Returns its size."""
        data, _ = await attempt(seal, {**header, "run": self.run_id, "number": self.state.number}, records)
        await self.retry(self.store.put, numbered(folder, self.state.number), data)
        return len(data)

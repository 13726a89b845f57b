"""Reading a run directory, whether or not a driver is writing it."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain

from rayresume.core.request import Json
from rayresume.errors import MissingObjectError, UsageError
from rayresume.journal.format import (
    LOG,
    RESULTS,
    RUN,
    SNAPSHOTS,
    STATUS,
    DamagedError,
    Sealed,
    decode_run,
    numbered,
    numbers,
    unseal,
)
from rayresume.journal.state import State
from rayresume.storage.store import Store

READERS = 16


def read_run(store: Store) -> Json | None:
    try:
        return decode_run(store.get(RUN), store.url)
    except MissingObjectError:
        return None


def require_run(store: Store) -> Json:
    if (fields := read_run(store)) is None:
        raise UsageError(f"There is no run at {store.url}: it has no {RUN}.")
    return fields


def read_status(store: Store) -> Json:
    """The driver's last word. It is advisory, so a missing or damaged one is merely empty."""
    try:
        status = json.loads(store.get(STATUS))
    except (MissingObjectError, ValueError):
        return {}
    return status if isinstance(status, dict) else {}


def read_sealed(store: Store, run_id: str, folder: str, number: int) -> Sealed:
    key = numbered(folder, number)
    try:
        sealed = unseal(store.get(key))
    except MissingObjectError:
        raise DamagedError(store.url, key, "is missing") from None
    if sealed is None:
        raise DamagedError(store.url, key, "is damaged: its checksum is wrong")
    if (sealed.header["run"], sealed.header["number"]) != (run_id, number):
        raise DamagedError(store.url, key, "belongs to another run, or under another name")
    return sealed


def latest_snapshot(store: Store) -> int:
    return max(numbers(store.list(SNAPSHOTS)), default=-1)


def read_state(store: Store, run_id: str) -> State:
    """The latest snapshot and the entries after it. Costs what the live requests do, not the history."""
    snapshot = latest_snapshot(store)
    while True:
        state, damage = read_sound(store, run_id, snapshot)
        # A compaction may have deleted what we were reading, but only after writing a later snapshot.
        snapshot, before = latest_snapshot(store), snapshot
        if snapshot == before:
            if damage:
                raise damage
            return state


def read_sound(store: Store, run_id: str, snapshot: int) -> tuple[State, DamagedError | None]:
    """The state as far as the log is sound, and what is wrong after that."""
    state = State()
    try:
        if snapshot >= 0:
            sealed = read_sealed(store, run_id, SNAPSHOTS, snapshot)
            state = State.restore(sealed.header, sealed.records)
        for entry in _entries(store, run_id, range(snapshot + 1, max(numbers(store.list(LOG)), default=-1) + 1)):
            number = entry.header["number"]
            if entry.header["previous"] != state.checksum:
                raise DamagedError(store.url, numbered(LOG, number), "does not follow the entry before it")
            state.enter(number, entry.checksum, entry.records)
    except DamagedError as damage:
        return state, damage
    return state, None


def _entries(store: Store, run_id: str, wanted: range) -> Iterator[Sealed]:
    """Several at a time, or a bucket's latency adds up to seconds."""
    with ThreadPoolExecutor(READERS) as readers:
        for first in range(0, len(wanted), READERS):
            yield from readers.map(partial(read_sealed, store, run_id, LOG), wanted[first : first + READERS])


def read_finished(store: Store, run_id: str, state: State) -> Iterator[Json]:
    """The finish records in input order."""
    objects = (read_sealed(store, run_id, RESULTS, int(number)).records for number, _ in state.results)
    return (_sorted_on_disk if state.is_reordered else _nearly_sorted)(chain(objects, [state.finished]), state)


def _sorted_on_disk(objects: Iterable[list[Json]], state: State) -> Iterator[Json]:
    """A request's last record counts, unless it is being redone."""
    with closing(sqlite3.connect("", check_same_thread=False)) as scratch:  # a temporary file
        scratch.execute("CREATE TABLE finished (request INTEGER PRIMARY KEY, record TEXT)")
        for records in objects:
            rows = ((each["request"], json.dumps(each)) for each in records if state.is_finished(each["request"]))
            scratch.executemany("REPLACE INTO finished VALUES (?, ?)", rows)
        yield from (json.loads(record) for (record,) in scratch.execute("SELECT record FROM finished ORDER BY request"))


def _nearly_sorted(objects: Iterable[list[Json]], state: State) -> Iterator[Json]:
    """Holds only the records that finished ahead of an earlier one."""
    ahead: dict[int, Json] = {}
    expected = 0
    for records in objects:
        ahead |= {record["request"]: record for record in records}
        while expected < state.cursor and (expected in ahead or not state.is_finished(expected)):
            if expected in ahead:
                yield ahead.pop(expected)
            expected += 1
    yield from (ahead[index] for index in sorted(ahead))  # those after results that have expired

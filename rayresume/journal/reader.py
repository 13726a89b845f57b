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
from rayresume.journal.upgrade import upgrade_run, upgrade_snapshot, upgrade_status
from rayresume.storage.store import Store

READERS = 16


def read_run(store: Store) -> Json | None:
    """The fields of run.json, or None if there is no run here."""
    try:
        return upgrade_run(decode_run(store.get(RUN), store.url))
    except MissingObjectError:
        return None


def require_run(store: Store) -> Json:
    fields = read_run(store)
    if fields is None:
        raise UsageError(f"There is no run at {store.url}: it has no {RUN}.")
    return fields


def read_status(store: Store) -> Json:
    """What the driver last wrote to status.json. That is advisory, so a missing or damaged file reads as empty."""
    try:
        return upgrade_status(json.loads(store.get(STATUS)))
    except (MissingObjectError, ValueError, TypeError):
        return {}


def read_sealed(store: Store, run_id: str, folder: str, number: int) -> Sealed:
    """Read a log entry, a snapshot or a results object. Raises `DamagedError` unless it is sound."""
    key = numbered(folder, number)
    try:
        sealed = unseal(store.get(key))
    except MissingObjectError:
        raise DamagedError(store.url, key, "is missing") from None
    if sealed is None:
        raise DamagedError(store.url, key, "is damaged: its checksum is wrong")
    if sealed.header["run"] != run_id or sealed.header["number"] != number:
        raise DamagedError(store.url, key, "belongs to another run, or under another name")
    return sealed


def latest_snapshot(store: Store) -> int:
    """The number of the latest snapshot, or -1 if there is none."""
    return _last_number(store, SNAPSHOTS)


def _last_number(store: Store, folder: str) -> int:
    return max(numbers(store.list(folder)), default=-1)


def read_state(store: Store, run_id: str) -> State:
    """Read the latest snapshot and the entries after it. The cost grows with live requests, not with history."""
    snapshot = latest_snapshot(store)
    while True:
        state, damage = read_sound(store, run_id, snapshot)
        # A compaction may have deleted what we were reading, but only after writing a later snapshot.
        latest = latest_snapshot(store)
        if latest == snapshot:
            if damage:
                raise damage
            return state
        snapshot = latest


def read_sound(store: Store, run_id: str, snapshot: int) -> tuple[State, DamagedError | None]:
    """The state as far as the log is sound, and what is wrong after that."""
    state = State()
    try:
        if snapshot >= 0:
            sealed = read_sealed(store, run_id, SNAPSHOTS, snapshot)
            state = State.restore(upgrade_snapshot(sealed.header), sealed.records)
        last_entry = _last_number(store, LOG)
        for entry in _entries(store, run_id, range(snapshot + 1, last_entry + 1)):
            number = entry.header["number"]
            if entry.header["previous"] != state.checksum:
                raise DamagedError(store.url, numbered(LOG, number), "does not follow the entry before it")
            state.enter(number, entry.checksum, entry.records)
    except DamagedError as damage:
        return state, damage
    return state, None


def _entries(store: Store, run_id: str, wanted: range) -> Iterator[Sealed]:
    """The log's entries in order. Several are read at once, or a bucket's latency would add up to seconds."""
    read_entry = partial(read_sealed, store, run_id, LOG)
    with ThreadPoolExecutor(READERS) as readers:
        for first in range(0, len(wanted), READERS):
            yield from readers.map(read_entry, wanted[first : first + READERS])


def read_finished(store: Store, run_id: str, state: State) -> Iterator[Json]:
    """The finish records in input order."""
    compacted = (read_sealed(store, run_id, RESULTS, int(number)).records for number, _ in state.results)
    batches = chain(compacted, [state.finished])
    if state.is_reordered:
        return _sort_on_disk(batches, state)
    return _sort_in_memory(batches, state)


def _sort_on_disk(batches: Iterable[list[Json]], state: State) -> Iterator[Json]:
    """Sort records that may be in any order. A request's last record counts, unless the request is being redone."""
    # A database with no name is a temporary file.
    with closing(sqlite3.connect("", check_same_thread=False)) as scratch:
        scratch.execute("CREATE TABLE finished (request INTEGER PRIMARY KEY, record TEXT)")
        for records in batches:
            finished = (record for record in records if state.is_finished(record["request"]))
            rows = ((record["request"], json.dumps(record)) for record in finished)
            scratch.executemany("REPLACE INTO finished VALUES (?, ?)", rows)
        for (text,) in scratch.execute("SELECT record FROM finished ORDER BY request"):
            yield json.loads(text)


def _sort_in_memory(batches: Iterable[list[Json]], state: State) -> Iterator[Json]:
    """Sort records that are nearly in order. Only those that finished ahead of an earlier request are held."""
    ahead: dict[int, Json] = {}
    expected = 0
    for records in batches:
        ahead |= {record["request"]: record for record in records}
        while expected < state.cursor:
            if expected in ahead:
                yield ahead.pop(expected)
            elif state.is_finished(expected):
                break  # Its record is in a later batch, or has expired.
            expected += 1
    # Any records that are left come after a result that has expired.
    for index in sorted(ahead):
        yield ahead[index]

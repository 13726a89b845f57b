"""Making a run with damaged objects sound again, by forgetting only what they alone held."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.errors import OwnershipError
from rayresume.journal.format import LOG, RESULTS, SNAPSHOTS, DamagedError, numbered, numbers, seal
from rayresume.journal.reader import latest_snapshot, read_sealed, read_sound, require_run
from rayresume.journal.state import State
from rayresume.storage.store import Store


class Salvaged(NamedTuple):
    results: int
    live: int
    lost: int  # admitted requests that start again


def salvage(store: Store) -> Salvaged:
    """Write a snapshot of every sound result and of the live requests up to the damage. Deletes nothing."""
    fields = require_run(store)
    run_id = fields["id"]
    listed = {folder: numbers(store.list(folder)) for folder in (RESULTS, LOG, SNAPSHOTS)}
    sound, _ = read_sound(store, run_id, latest_snapshot(store))
    number = max(max(found, default=-1) for found in listed.values()) + 1

    claim = [{"type": "claim", "salvage": True}]
    data, checksum = seal({"run": run_id, "number": number, "writer": "salvage", "previous": ""}, claim)
    if not store.create(numbered(LOG, number), data):
        raise OwnershipError(f"A driver is writing {store.url}. Stop it first.")

    def records(folder: str, at: int) -> Iterator[Json]:
        with contextlib.suppress(DamagedError):
            yield from read_sealed(store, run_id, folder, at).records

    state = State(number, checksum, claims=[number], closed="interrupted", input=sound.input, is_reordered=True)
    finishes_of = (record for folder in (RESULTS, LOG) for at in listed[folder] for record in records(folder, at))
    answered = {record["request"] for record in finishes_of if record["type"] == "finish" and record["error"] is None}
    finished: set[int] = set()
    written = {int(at): when for at, when in sound.results}
    for folder in (RESULTS, LOG):
        for at in listed[folder]:
            found = list(records(folder, at))
            if folder == LOG and (not found or found[0]["type"] == "claim"):
                state.claims.append(at)
            finishes = [record for record in found if record["type"] == "finish"]
            # A failure may have been retried.
            fresh = [record for record in finishes if record["error"] is None or record["request"] not in answered]
            fresh = list({record["request"]: record for record in fresh if record["request"] not in finished}.values())
            finished.update(record["request"] for record in fresh)
            kept = len(state.finished)
            for record in fresh:
                state.count(record)
            if folder == RESULTS and fresh and fresh == finishes:  # usable where it is
                state.results.append([at, written.get(at, 0)])
                del state.finished[kept:]

    state.live = {index: live for index, live in sound.live.items() if index not in finished}
    state.cursor = max(sound.cursor, max(finished, default=-1) + 1)
    if fields["total"] is not None:  # a server has no input to read again, and most of its results have expired
        state.redo = set(range(state.cursor)) - finished - state.live.keys()
    header = {"run": run_id, "number": number}
    store.put(numbered(RESULTS, number), seal(header, state.finished)[0])
    state.results.append([number, 0])
    store.put(numbered(SNAPSHOTS, number), seal(state.summary() | header, state.live_records())[0])
    return Salvaged(state.done, len(state.live), len(state.redo))

"""Making a run with damaged objects sound again, by forgetting only what they alone held."""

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


class Place(NamedTuple):
    """Of a record."""

    number: int
    folder: str
    position: int


def _unsure(input: Json, taken: int) -> Json:
    """A change of the input may be lost. With no digest, the next command checks each row and records what it finds."""
    batch = {name: value for name, value in input["batch"].items() if name != "limit" or value >= taken}
    return {"digest": "", "total": max(input["total"], taken), "batch": batch}


def salvage(store: Store) -> Salvaged:
    """Write a snapshot of every sound result and of the live requests up to the damage. Deletes nothing."""
    fields = require_run(store)
    run_id = fields["id"]
    listed = {folder: numbers(store.list(folder)) for folder in (RESULTS, LOG, SNAPSHOTS)}
    sound, damage = read_sound(store, run_id, latest_snapshot(store))
    number = max(max(found, default=-1) for found in listed.values()) + 1

    claim = [{"type": "claim", "salvage": True}]
    data, checksum = seal({"run": run_id, "number": number, "writer": "salvage", "previous": ""}, claim)
    if not store.create(numbered(LOG, number), data):
        raise OwnershipError(f"A driver is writing {store.url}. Stop it first.")

    objects = sorted((at, folder == RESULTS, folder) for folder in (RESULTS, LOG) for at in listed[folder])
    # Where there is a gap. A missing object isn't listed, and a snapshot alone holds no results.
    gaps = [int(at) for at, _ in sound.results if at not in listed[RESULTS]]
    gaps += [sound.number + 1] if damage and sound.number >= 0 else []

    def records(folder: str, at: int) -> list[Json]:
        try:
            return read_sealed(store, run_id, folder, at).records
        except DamagedError:
            gaps.append(at)
            return []

    state = State(number, checksum, claims=[number], closed="interrupted", input=sound.input, is_reordered=True)
    answers: dict[int, Place] = {}
    failures: dict[int, Place] = {}
    for at, _, folder in objects:
        found = records(folder, at)
        if folder == LOG and (not found or found[0]["type"] == "claim"):
            state.claims.append(at)
        for position, record in enumerate(found):
            if record["type"] == "finish":
                (answers if record["error"] is None else failures)[record["request"]] = Place(at, folder, position)
            elif record["type"] == "input" and at > sound.number:
                state.input = {name: record[name] for name in ("digest", "total", "batch")}
                for index in record["redo"]:
                    failures.pop(index, None)

    # A file's failed row may have been corrected and retried in a gap. Forgetting its failure has it done again.
    last_gap = max(gaps, default=-1) if fields.get("batch") else -1
    finished = {
        index: place
        for index, place in failures.items()
        if place.number > last_gap and (place.number > sound.number or sound.is_finished(index))
    } | answers

    written = {int(at): when for at, when in sound.results}
    for at, _, folder in objects:
        finishes = [(position, each) for position, each in enumerate(records(folder, at)) if each["type"] == "finish"]
        fresh = [each for position, each in finishes if finished.get(each["request"]) == (at, folder, position)]
        kept = len(state.finished)
        for record in fresh:
            state.count(record)
        if folder == RESULTS and fresh and len(fresh) == len(finishes):  # usable where it is
            state.results.append([at, written.get(at, 0)])
            del state.finished[kept:]

    state.live = {index: live for index, live in sound.live.items() if index not in finished}
    state.cursor = max(sound.cursor, max(finished, default=-1) + 1)
    if fields["total"] is not None:  # a server has no input to read again, and most of its results have expired
        state.redo = set(range(state.cursor)) - finished.keys() - state.live.keys()
    if damage and fields.get("batch"):
        state.input = _unsure(state.input or fields, state.cursor)
    header = {"run": run_id, "number": number}
    store.put(numbered(RESULTS, number), seal(header, state.finished)[0])
    state.results.append([number, 0])
    store.put(numbered(SNAPSHOTS, number), seal(state.summary() | header, state.live_records())[0])
    return Salvaged(state.done, len(state.live), len(state.redo))

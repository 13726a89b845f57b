"""Making a run with damaged objects sound again, by forgetting only what they alone held."""

from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.errors import OwnershipError
from rayresume.journal.format import LOG, RESULTS, SNAPSHOTS, DamagedError, numbered, numbers, seal
from rayresume.journal.reader import latest_snapshot, read_sealed, read_sound, require_run
from rayresume.journal.state import State, input_of
from rayresume.storage.store import Store


class Salvaged(NamedTuple):
    """How many requests a salvage left in each state."""

    results: int
    live: int
    lost: int  # admitted requests that start again


class Place(NamedTuple):
    """Where a record is: the number and the folder of its object, and its position among that object's records."""

    number: int
    folder: str
    position: int


def salvage(store: Store) -> Salvaged:
    """Write a snapshot of every sound result and of the live requests up to the damage. Deletes nothing."""
    return _Salvage(store).run()


class _Salvage:
    """One salvage. It reads the objects twice, so that it needn't hold all their records in memory."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._fields = require_run(store)
        self._run_id = self._fields["id"]
        self._is_job = bool(self._fields.get("batch"))
        listed = {folder: numbers(store.list(folder)) for folder in (RESULTS, LOG, SNAPSHOTS)}
        self._sound, self._damage = read_sound(store, self._run_id, latest_snapshot(store))
        # The number of the claim, the results object and the snapshot that the salvage writes.
        self._number = max([-1, *listed[RESULTS], *listed[LOG], *listed[SNAPSHOTS]]) + 1

        # The objects that may hold results, in the order of their writing: a log entry comes before the results object
        # of the same number. A snapshot holds no results.
        objects = [(number, folder) for folder in (LOG, RESULTS) for number in listed[folder]]
        self._objects = sorted(objects, key=lambda item: item[0])

        # The numbers of the objects that are lost. A missing one isn't listed, so it is noted here.
        self._gaps = [int(number) for number, _ in self._sound.results if number not in listed[RESULTS]]
        if self._damage and self._sound.number >= 0:
            self._gaps.append(self._sound.number + 1)

    def run(self) -> Salvaged:
        state = self._claim()
        finished = self._find_finished(state)
        self._count_results(state, finished)

        state.live = {index: live for index, live in self._sound.live.items() if index not in finished}
        state.cursor = max(self._sound.cursor, max(finished, default=-1) + 1)
        # A server has no total. It has no input to read again, and most of its results have expired.
        if self._fields["total"] is not None:
            state.redo = set(range(state.cursor)) - finished.keys() - state.live.keys()
        if self._damage and self._is_job:
            state.input = _input_in_doubt(state.input or self._fields, state.cursor)

        self._write(state)
        return Salvaged(results=state.done, live=len(state.live), lost=len(state.redo))

    def _claim(self) -> State:
        """Fence out any driver. Returns a state with no requests yet, for the salvage to fill."""
        header = {"run": self._run_id, "number": self._number, "writer": "salvage", "previous": ""}
        data, checksum = seal(header, [{"type": "claim", "salvage": True}])
        if not self._store.create(numbered(LOG, self._number), data):
            raise OwnershipError(f"A driver is writing {self._store.url}. Stop it first.")
        return State(
            number=self._number,
            checksum=checksum,
            claims=[self._number],
            closed="interrupted",
            input=self._sound.input,
            is_reordered=True,
        )

    def _records(self, number: int, folder: str) -> list[Json]:
        """An object's records. A damaged object has none, and is noted as a gap."""
        try:
            return read_sealed(self._store, self._run_id, folder, number).records
        except DamagedError:
            self._gaps.append(number)
            return []

    def _find_finished(self, state: State) -> dict[int, Place]:
        """For each request, the place of the finish record that counts. Also gives `state` its claims and its input."""
        sound = self._sound
        answers: dict[int, Place] = {}
        failures: dict[int, Place] = {}
        for number, folder in self._objects:
            records = self._records(number, folder)
            may_be_claim = not records or records[0]["type"] == "claim"  # A damaged entry may have been one.
            if folder == LOG and may_be_claim:
                state.claims.append(number)
            for position, record in enumerate(records):
                if record["type"] == "finish":
                    places = answers if record["error"] is None else failures
                    places[record["request"]] = Place(number, folder, position)
                elif record["type"] == "input" and number > sound.number:
                    state.input = input_of(record)
                    for index in record["redo"]:
                        failures.pop(index, None)

        # A job's failed row may have been corrected and retried in a gap. So a failure before a gap is forgotten, and
        # the row is done again.
        last_gap = max(self._gaps, default=-1) if self._is_job else -1
        finished = {}
        for index, place in failures.items():
            is_being_redone = place.number <= sound.number and not sound.is_finished(index)
            if place.number > last_gap and not is_being_redone:
                finished[index] = place
        return finished | answers

    def _count_results(self, state: State, finished: dict[int, Place]) -> None:
        """Count the finish records at these places, and leave in `state.finished` those that must be written again."""
        written_at = {int(number): when for number, when in self._sound.results}
        for number, folder in self._objects:
            num_before = len(state.finished)
            has_outdated_record = False
            for position, record in enumerate(self._records(number, folder)):
                if record["type"] != "finish":
                    continue
                if finished.get(record["request"]) == Place(number, folder, position):
                    state.count(record)
                else:
                    has_outdated_record = True
            # A results object whose records all count can be used where it is.
            if folder == RESULTS and len(state.finished) > num_before and not has_outdated_record:
                state.results.append([number, written_at.get(number, 0)])
                del state.finished[num_before:]

    def _write(self, state: State) -> None:
        header = {"run": self._run_id, "number": self._number}
        results, _ = seal(header, state.finished)
        self._store.put(numbered(RESULTS, self._number), results)
        state.results.append([self._number, 0])
        snapshot, _ = seal(state.summary() | header, state.live_records())
        self._store.put(numbered(SNAPSHOTS, self._number), snapshot)


def _input_in_doubt(known: Json, num_admitted: int) -> Json:
    """A job's input, for when the damage may have lost a change of it.

    It has no digest, so the next command checks each row and records what it finds.
    """
    batch = dict(known["batch"])
    if "limit" in batch and batch["limit"] < num_admitted:
        del batch["limit"]
    return {"digest": "", "total": max(known["total"], num_admitted), "batch": batch}

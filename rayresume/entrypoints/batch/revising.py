"""What a run does with an input that has changed: new rows go on, failed ones may be redone, and the rest must stay."""

from collections.abc import Iterator
from heapq import merge
from operator import itemgetter

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.rows import Row, RowPlace
from rayresume.errors import UsageError
from rayresume.journal.reader import read_finished
from rayresume.journal.state import State
from rayresume.storage.store import Store


def recorded_input(fields: Json, state: State) -> Json:
    """The `digest`, `total` and `batch` description of the input that the run was last given."""
    return state.input or {
        "digest": fields["identity"]["inputs"],
        "total": fields["total"],
        "batch": fields.get("batch"),
    }


def failed_rows(store: Store, fields: Json, state: State) -> list[int]:
    if not state.failed:
        return []
    records = read_finished(store, fields["id"], state)
    return [record["request"] for record in records if record["error"] is not None]


def check_rows(store: Store, fields: Json, state: State, file: Input, retry_failed: bool = False) -> None:
    """Refuse an input in which a row that the run has taken is no longer the same."""
    if file.digest == recorded_input(fields, state)["digest"]:
        return
    refusal = f"{store.url} belongs to another call. Changed: inputs"
    rows = file.rows()
    has_same_start = False
    replacing: dict[str, RowPlace] = {}  # by fingerprint, the rows that now stand where failed rows stood
    for record in _taken(store, fields, state):
        source = record.get("source")
        if source is None:  # Release 0.1.0 kept no fingerprint for each row, but only a digest of all the rows.
            has_same_start = has_same_start or file.digest_of(fields["total"]) == fields["identity"]["inputs"]
            if not has_same_start:
                raise UsageError(f"{refusal}. Change that back to resume, or use another run_dir.")
            continue
        index = record["request"]
        row = next(row for row in rows if row.index == index) if index < file.count else None
        if row and row.fingerprint == source["fingerprint"]:
            continue
        if row and retry_failed and _has_failed(record):
            replacing[row.fingerprint] = row.place
            continue
        moved_to = replacing.get(source["fingerprint"])
        if row and not moved_to:
            moved_to = _place_among(rows, record)
        raise UsageError(f"{refusal}: {_difference(record, row, moved_to, state.cursor, file.count)}")


def _has_failed(record: Json) -> bool:
    return record["type"] != "admit" and record["error"] is not None


def _difference(record: Json, row: Row | None, moved_to: RowPlace | None, num_taken: int, num_rows: int) -> str:
    """Say what has become of the row that the run took as `record`. `row` is the one that has its index now."""
    id = f"{record['id']!r:.80}"
    if row and row.rival and row.rival.fingerprint == record["source"]["fingerprint"]:
        return (
            f"{row.rival.place} has the id {id}, which the run has given to the row on {row.place}. "
            f"Give {row.rival.place} another id, or use another run_dir."
        )
    if moved_to:
        return (
            f"the row with the id {id}, now on {moved_to}, has moved, as rows above it were added or "
            "removed. Keep as many rows above it as there were, or use another run_dir."
        )
    if row is None:
        return (
            f"the run has taken {num_taken:,} rows, and the input now has {num_rows:,}. "
            f"The first that is missing had the id {id}. Put it back, or use another run_dir."
        )
    which = f"the row with the id {id}, on {row.place},"
    if _has_failed(record):
        return f"{which} failed and has been changed. Pass --retry-failed to redo it."
    return f"{which} is not what it was. Change that back, or use another run_dir."


def _place_among(rows: Iterator[Row], record: Json) -> RowPlace | None:
    wanted = record["id"], record["source"]["fingerprint"]
    return next((row.place for row in rows if (row.id, row.fingerprint) == wanted), None)


def _taken(store: Store, fields: Json, state: State) -> Iterator[Json]:
    """The record of each row that the run has taken, finished or not, in input order."""
    live = (state.live[number].admit for number in sorted(state.live))
    return merge(read_finished(store, fields["id"], state), live, key=itemgetter("request"))

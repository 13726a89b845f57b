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
    records = read_finished(store, fields["id"], state) if state.failed else ()
    return [record["request"] for record in records if record["error"] is not None]


def check_rows(store: Store, fields: Json, state: State, file: Input, retry_failed: bool = False) -> None:
    """Refuse an input in which a row that the run has taken is no longer the same."""
    if file.digest == recorded_input(fields, state)["digest"]:
        return
    other = f"{store.url} belongs to another call. Changed: inputs"
    rows, has_same_start = file.rows(), False
    replacing: dict[str, RowPlace] = {}  # by fingerprint, the rows that stand where failed ones did
    for record in _taken(store, fields, state):
        source, index = record.get("source"), record["request"]
        if source is None:  # release 0.1.0 kept only a digest of them all
            if not (
                has_same_start := has_same_start or file.digest_of(fields["total"]) == fields["identity"]["inputs"]
            ):
                raise UsageError(f"{other}. Change that back to resume, or use another run_dir.")
            continue
        row = next(row for row in rows if row.index == index) if index < file.count else None
        if row and row.fingerprint == source["fingerprint"]:
            continue
        id, has_failed = f"{record['id']!r:.80}", record["type"] != "admit" and record["error"] is not None
        if row and has_failed and retry_failed:
            replacing[row.fingerprint] = row.place
        elif row and row.rival and row.rival.fingerprint == source["fingerprint"]:
            raise UsageError(
                f"{other}: {row.rival.place} has the id {id}, which the run has given to the row on {row.place}. "
                f"Give {row.rival.place} another id, or use another run_dir."
            )
        elif place := replacing.get(source["fingerprint"]) or (row and _place_among(rows, record)):
            raise UsageError(
                f"{other}: the row with the id {id}, now on {place}, has moved, as rows above it were added or "
                "removed. Keep as many rows above it as there were, or use another run_dir."
            )
        elif row is None:
            raise UsageError(
                f"{other}: the run has taken {state.cursor:,} rows, and the input now has {file.count:,}. "
                f"The first that is missing had the id {id}. Put it back, or use another run_dir."
            )
        else:
            which = f"the row with the id {id}, on {row.place},"
            if has_failed:
                raise UsageError(f"{other}: {which} failed and has been changed. Pass --retry-failed to redo it.")
            raise UsageError(f"{other}: {which} is not what it was. Change that back, or use another run_dir.")


def _place_among(rows: Iterator[Row], record: Json) -> RowPlace | None:
    wanted = record["id"], record["source"]["fingerprint"]
    return next((row.place for row in rows if (row.id, row.fingerprint) == wanted), None)


def _taken(store: Store, fields: Json, state: State) -> Iterator[Json]:
    live = (state.live[number].admit for number in sorted(state.live))
    return merge(read_finished(store, fields["id"], state), live, key=itemgetter("request"))

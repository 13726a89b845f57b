"""Maps idempotency keys to the journal's requests. The answers themselves stay in the journal."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from rayresume.core.request import Json, Result
from rayresume.journal.format import RESULTS, DamagedError, result_of
from rayresume.journal.log import Log
from rayresume.journal.reader import read_sealed
from rayresume.journal.state import State
from rayresume.storage.retry import attempt

ANSWERED = ("stop", "length")  # the finish reasons of an output that a client may have


@dataclass(slots=True)
class IdempotencyRecord:
    """One HTTP request, which is one request of the run for each of its prompts.

    The ids of those requests hold the fields of this record, so a restarted server can build it from the journal.
    """

    key: str  # a digest of the idempotency key, or else random
    body: str  # a digest of the body, if there is a key
    created: int
    num_prompts: int
    first: int = 0  # the number of its first request in the run
    entries: dict[int, int] = field(default_factory=dict)  # by request number, the log entry that has its answer
    expires: float = 0  # the time after which a retry starts over

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.num_prompts)

    def id(self, part: int) -> str:
        """The id in the run of the prompt with this index."""
        return f"{self.key}-{self.body}-{self.created}-{self.num_prompts}-{part}"

    @classmethod
    def of(cls, stored: Json) -> Self:
        """Read a record back from the id of one of its requests in the journal."""
        key, body, created, num_prompts, part = stored["id"].split("-")
        return cls(
            key=key,
            body=body,
            created=int(created),
            num_prompts=int(num_prompts),
            first=stored["request"] - int(part),
        )


def find_records(journal: Log, state: State) -> list[IdempotencyRecord]:
    """The HTTP requests that have a key, and whose prompts are all answered or still running. The oldest is first."""
    by_first: dict[int, IdempotencyRecord] = {}
    for entry, stored in _finished(journal, state):
        record = IdempotencyRecord.of(stored)
        if record.body and all(output["finish"] in ANSWERED for output in stored["outputs"]):
            record = by_first.setdefault(record.first, record)
            record.entries[stored["request"]] = entry
    for live in state.live.values():
        record = IdempotencyRecord.of(live.admit)
        if record.body:
            by_first.setdefault(record.first, record)

    def is_whole(record: IdempotencyRecord) -> bool:
        return all(number in record.entries or number in state.live for number in record.numbers)

    records = [by_first[first] for first in sorted(by_first)]
    return [record for record in records if is_whole(record)]


def _finished(journal: Log, state: State) -> Iterator[tuple[int, Json]]:
    """The record of each finished request, with the number of a log entry by which it had finished."""
    for number, written_at in state.results:
        for stored in _read_results(journal, int(number), written_at):
            yield int(number), stored
    for stored in state.finished:
        yield state.number, stored


def _read_results(journal: Log, number: int, written_at: float) -> list[Json]:
    """The records in one results object, or none if it has expired."""
    try:
        return read_sealed(journal.store, journal.run_id, RESULTS, number).records
    except DamagedError:
        has_expired = written_at + (journal.retain or 0) < time.time()
        if has_expired:  # A compaction has just dropped it.
            return []
        raise


async def load_results(journal: Log, record: IdempotencyRecord) -> dict[int, Result]:
    """The results by request number, without those that have expired. This runs on the driver's loop."""
    state = journal.state
    # An answer is in the first results object that was written at or after its entry, or else still in the log.
    objects: dict[int, float] = {}
    for entry in set(record.entries.values()):
        for number, written_at in state.results:
            if number >= entry:
                objects[int(number)] = written_at
                break
    finished = list(state.finished)
    for number, written_at in objects.items():
        finished += await attempt(_read_results, journal, number, written_at)
    return {stored["request"]: result_of(stored) for stored in finished if stored["request"] in record.entries}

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

ANSWERED = ("stop", "length")


@dataclass(slots=True)
class IdempotencyRecord:
    """One HTTP request: a request of the run for each prompt. Their ids hold these fields, for a restart."""

    key: str  # a digest of the idempotency key, or else random
    body: str  # a digest of the body, if there is a key
    created: int
    num_prompts: int
    first: int = 0  # the number of its first request in the run
    entries: dict[int, int] = field(default_factory=dict)  # of each answered request: the log entry that has it
    expires: float = 0

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.num_prompts)

    def id(self, part: int) -> str:
        return f"{self.key}-{self.body}-{self.created}-{self.num_prompts}-{part}"

    @classmethod
    def of(cls, stored: Json) -> Self:
        key, body, created, num_prompts, part = stored["id"].split("-")
        return cls(key, body, int(created), int(num_prompts), stored["request"] - int(part))


def find_records(journal: Log, state: State) -> list[IdempotencyRecord]:
    """The requests with a key whose every prompt is answered or still running, oldest first."""
    found: dict[int, IdempotencyRecord] = {}
    for entry, stored in _finished(journal, state):
        record = IdempotencyRecord.of(stored)
        if record.body and all(output["finish"] in ANSWERED for output in stored["outputs"]):
            found.setdefault(record.first, record).entries[stored["request"]] = entry
    for live in state.live.values():
        if (record := IdempotencyRecord.of(live.admit)).body:
            found.setdefault(record.first, record)
    records = (found[first] for first in sorted(found))
    return [one for one in records if all(n in one.entries or n in state.live for n in one.numbers)]


def _finished(journal: Log, state: State) -> Iterator[tuple[int, Json]]:
    for number, when in state.results:
        yield from ((int(number), stored) for stored in _results(journal, int(number), when))
    yield from ((state.number, stored) for stored in state.finished)


def _results(journal: Log, number: int, when: float) -> list[Json]:
    try:
        return read_sealed(journal.store, journal.run_id, RESULTS, number).records
    except DamagedError:
        if when + (journal.retain or 0) < time.time():  # a compaction has just dropped it
            return []
        raise


async def load_results(journal: Log, record: IdempotencyRecord) -> dict[int, Result]:
    """The results by request number, without those that have expired. This runs on the driver's loop."""
    state, entries = journal.state, set(record.entries.values())
    holders = {next(((int(n), when) for n, when in state.results if n >= entry), None) for entry in entries}
    finished = list(state.finished)
    for holder in filter(None, holders):
        finished += await attempt(_results, journal, *holder)
    return {stored["request"]: result_of(stored) for stored in finished if stored["request"] in record.entries}

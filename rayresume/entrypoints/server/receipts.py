"""Which of the journal's requests answer which idempotency key. The answers themselves stay in the journal."""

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
class Receipt:
    """One HTTP request, which is `parts` consecutive requests of the run. Their ids say all this, for a restart."""

    key: str  # a digest of the idempotency key, or else random
    body: str  # a digest of the body, if there is a key
    created: int
    parts: int
    first: int = 0
    entries: dict[int, int] = field(default_factory=dict)  # of each answered request: the log entry that has it
    expires: float = 0

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.parts)

    def id(self, part: int) -> str:
        return f"{self.key}-{self.body}-{self.created}-{self.parts}-{part}"

    @classmethod
    def of(cls, record: Json) -> Self:
        key, body, created, parts, part = record["id"].split("-")
        return cls(key, body, int(created), int(parts), record["request"] - int(part))


def survey(journal: Log, state: State) -> list[Receipt]:
    """The receipts, oldest first, of the keyed requests that `state` has whole: each part answered or live."""
    found: dict[int, Receipt] = {}
    for entry, record in _finished(journal, state):
        if (receipt := Receipt.of(record)).body and all(out["finish"] in ANSWERED for out in record["outputs"]):
            found.setdefault(receipt.first, receipt).entries[record["request"]] = entry
    for live in state.live.values():
        if (receipt := Receipt.of(live.admit)).body:
            found.setdefault(receipt.first, receipt)
    receipts = (found[first] for first in sorted(found))
    return [one for one in receipts if all(n in one.entries or n in state.live for n in one.numbers)]


def _finished(journal: Log, state: State) -> Iterator[tuple[int, Json]]:
    for number, when in state.results:
        yield from ((int(number), record) for record in _results(journal, int(number), when))
    yield from ((state.number, record) for record in state.finished)


def _results(journal: Log, number: int, when: float) -> list[Json]:
    try:
        return read_sealed(journal.store, journal.run_id, RESULTS, number).records
    except DamagedError:
        if when + (journal.retain or 0) < time.time():  # a compaction has just dropped it
            return []
        raise


async def recall(journal: Log, receipt: Receipt) -> dict[int, Result]:
    """The receipt's answers by number, but for any that has expired. This runs on the driver's loop."""
    state, entries = journal.state, set(receipt.entries.values())
    holders = {next(((int(n), when) for n, when in state.results if n >= entry), None) for entry in entries}
    records = list(state.finished)
    for holder in filter(None, holders):
        records += await attempt(_results, journal, *holder)
    return {record["request"]: result_of(record) for record in records if record["request"] in receipt.entries}

"""What a run's log adds up to. The writer and every reader fold records with the same `apply`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rayresume.core.request import Json
from rayresume.errors import JournalError
from rayresume.journal.failures import Failures


def input_of(record: Json) -> Json:
    """The fields of an `input` record that replace those in run.json."""
    return {name: record[name] for name in ("digest", "total", "batch")}


@dataclass
class Live:
    """The records of a request that is admitted and not finished. Each sequence's `tokens` records are joined."""

    admit: Json
    sequences: dict[int, Json] = field(default_factory=dict)
    beams: Json | None = None

    @property
    def tokens(self) -> int:
        return sum(len(record["ids"]) for record in self.sequences.values())

    def records(self) -> list[Json]:
        records = [self.admit, *self.sequences.values()]
        if self.beams:
            records.append(self.beams)
        return records


@dataclass
class State:
    """A run, as of one entry of its log."""

    number: int = -1  # the last entry's number
    checksum: str = ""  # the last entry's checksum
    snapshot: int = -1  # the latest snapshot's number
    claims: list[int] = field(default_factory=list)  # the numbers of the entries that are claims
    closed: str | None = None  # how the last driver left, if it said
    cursor: int = 0  # The inputs before this one are admitted, except for those in `redo`.
    redo: set[int] = field(default_factory=set)  # the inputs that a salvage lost, or that failed and are to be retried
    input: Json | None = None  # the input's `digest`, `total` and `batch`, if they are no longer those in run.json
    is_reordered: bool = False  # A result may lie far from its place in the input, or replace an earlier one.
    done: int = 0  # how many requests have finished, including those that failed
    failed: int = 0
    failures: Failures = field(default_factory=Failures)
    finished_tokens: int = 0
    results: list[list[float]] = field(default_factory=list)  # [number, time of writing] for each results object
    live: dict[int, Live] = field(default_factory=dict)
    finished: list[Json] = field(default_factory=list)  # the finish records since the latest snapshot

    def wants(self, index: int) -> bool:
        """Whether an input has yet to be admitted."""
        return index >= self.cursor or index in self.redo

    def is_finished(self, index: int) -> bool:
        return not self.wants(index) and index not in self.live

    @property
    def tokens(self) -> int:
        return self.finished_tokens + sum(live.tokens for live in self.live.values())

    def total(self, fields: Json) -> int | None:
        """The number of inputs, given the fields of run.json. It is None for a server, whose inputs have no end."""
        return (self.input or fields)["total"]

    def copy(self) -> "State":
        """A copy that keeps which requests are wanted, live and finished at this moment. It shares all else."""
        return replace(self, redo=set(self.redo), live=dict(self.live), finished=list(self.finished))

    def enter(self, number: int, checksum: str, records: list[Json]) -> None:
        """Apply the log's next entry."""
        self.number = number
        self.checksum = checksum
        for record in records:
            self.apply(record)

    def apply(self, record: Json) -> None:
        match record["type"]:
            case "claim":
                self.claims.append(self.number)
                self.closed = None
            case "admit":
                self.live[record["request"]] = Live(record)
                self.cursor = max(self.cursor, record["request"] + 1)
                self.redo.discard(record["request"])
            case "tokens":
                empty = {**record, "offset": 0, "ids": [], "scores": []}
                whole = self.live[record["request"]].sequences.setdefault(record["sequence"], empty)
                assert record["offset"] == len(whole["ids"]), "a sequence only grows"
                whole["ids"] += record["ids"]
                whole["scores"] += record["scores"]
                whole["finish"] = record["finish"]
            case "beams":
                self.live[record["request"]].beams = record
            case "finish":
                del self.live[record["request"]]
                self.count(record)
            case "input":
                self.input = input_of(record)
                redo = record["redo"]  # It is empty, or lists all the requests that have failed.
                if redo:
                    self.redo.update(redo)
                    self.done -= len(redo)
                    self.failed -= len(redo)
                    self.failures = Failures()
                    self.is_reordered = True
            case "close":
                self.closed = record["state"]
            case unknown:
                raise JournalError(f"The log has a record of type {unknown!r}, from a later release. Please upgrade.")

    def count(self, finish: Json) -> None:
        """Keep a finish record, and add it to the totals."""
        self.finished.append(finish)
        self.done += 1
        if finish["error"] is not None:
            self.failed += 1
            self.failures.add(finish["request"], finish["error"], finish.get("source"))
        self.finished_tokens += sum(len(output["ids"]) for output in finish["outputs"])

    # The fields that every snapshot's header has as they are.
    _SUMMARY = ("number", "checksum", "claims", "closed", "cursor", "done", "failed", "finished_tokens", "results")

    def summary(self) -> Json:
        """A snapshot's header. Its records are `live_records`."""
        return {
            **{name: getattr(self, name) for name in self._SUMMARY},
            "input": self.input,
            "reordered": self.is_reordered,
            "failures": self.failures.causes,
            "redo": sorted(self.redo),
        }

    def live_records(self) -> Iterator[Json]:
        return (record for live in self.live.values() for record in live.records())

    @classmethod
    def restore(cls, summary: Json, records: list[Json]) -> "State":
        """The state that a snapshot holds."""
        state = cls(**{name: summary[name] for name in cls._SUMMARY}, snapshot=summary["number"])
        for record in records:
            state.apply(record)
        state.redo = set(summary["redo"])
        state.failures = Failures(summary["failures"])
        state.input = summary["input"]
        state.is_reordered = summary["reordered"]
        return state

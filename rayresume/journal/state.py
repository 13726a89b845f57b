"""What a run's log adds up to. The writer and every reader fold records with the same `apply`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rayresume.core.request import Json
from rayresume.errors import JournalError
from rayresume.journal.failures import Failures


@dataclass
class Live:
    """A request that is admitted and not finished, as its records with those of each sequence joined."""

    admit: Json
    sequences: dict[int, Json] = field(default_factory=dict)
    beams: Json | None = None

    @property
    def tokens(self) -> int:
        return sum(len(record["ids"]) for record in self.sequences.values())

    def records(self) -> list[Json]:
        return [self.admit, *self.sequences.values(), *([self.beams] if self.beams else [])]


@dataclass
class State:
    number: int = -1  # of the last log entry
    checksum: str = ""  # of the same
    snapshot: int = -1
    claims: list[int] = field(default_factory=list)
    closed: str | None = None  # how the last driver left, if it said
    cursor: int = 0  # the inputs before this one are admitted,
    redo: set[int] = field(default_factory=set)  # but for these, which a salvage lost or which failed and are retried
    input: Json | None = None  # its `digest`, `total` and `batch`, if they are no longer those in run.json
    is_reordered: bool = False  # a result may lie far from its place in the input, or replace an earlier one
    done: int = 0  # requests finished, well or not
    failed: int = 0
    failures: Failures = field(default_factory=Failures)
    finished_tokens: int = 0
    results: list[list[float]] = field(default_factory=list)  # [number, time] of each results object
    live: dict[int, Live] = field(default_factory=dict)
    finished: list[Json] = field(default_factory=list)  # since the snapshot

    def wants(self, index: int) -> bool:
        """Whether an input has yet to be admitted."""
        return index >= self.cursor or index in self.redo

    def is_finished(self, index: int) -> bool:
        return not self.wants(index) and index not in self.live

    @property
    def tokens(self) -> int:
        return self.finished_tokens + sum(live.tokens for live in self.live.values())

    def total(self, fields: Json) -> int | None:
        """The count of inputs, given run.json. None if there is no end to them."""
        return (self.input or fields)["total"]

    def copy(self) -> "State":
        """A copy that says for good which requests were wanted, live and finished at this moment."""
        return replace(self, redo=set(self.redo), live=dict(self.live), finished=list(self.finished))

    def enter(self, number: int, checksum: str, records: list[Json]) -> None:
        self.number, self.checksum = number, checksum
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
                self.input = {name: record[name] for name in ("digest", "total", "batch")}
                if redo := record["redo"]:  # all that have failed
                    self.redo.update(redo)
                    self.done, self.failed, self.failures = self.done - len(redo), self.failed - len(redo), Failures()
                    self.is_reordered = True
            case "close":
                self.closed = record["state"]
            case unknown:
                raise JournalError(f"The log has a record of type {unknown!r}, from a later release. Please upgrade.")

    def count(self, finish: Json) -> None:
        self.finished.append(finish)
        self.done += 1
        if finish["error"] is not None:
            self.failed += 1
            self.failures.add(finish["request"], finish["error"], finish.get("source"))
        self.finished_tokens += sum(len(output["ids"]) for output in finish["outputs"])

    _SUMMARY = ("number", "checksum", "claims", "closed", "cursor", "done", "failed", "finished_tokens", "results")

    def summary(self) -> Json:
        """A snapshot's header. Its records are `live_records`."""
        later = {"input": self.input, "reordered": self.is_reordered, "failures": self.failures.causes}
        return {name: getattr(self, name) for name in self._SUMMARY} | later | {"redo": sorted(self.redo)}

    def live_records(self) -> Iterator[Json]:
        return (record for live in self.live.values() for record in live.records())

    @classmethod
    def restore(cls, summary: Json, records: list[Json]) -> "State":
        state = cls(**{name: summary[name] for name in cls._SUMMARY}, snapshot=summary["number"])
        for record in records:
            state.apply(record)
        state.redo, state.failures = set(summary["redo"]), Failures(summary.get("failures", {}))
        state.input, state.is_reordered = summary.get("input"), summary.get("reordered", False)
        return state

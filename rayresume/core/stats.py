"""What `Pipeline.stats()` returns, and the callbacks for metrics."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from rayresume.core.request import Json

ReplicaState = Literal["starting", "running", "recovering", "waiting"]  # the last is for room


@dataclass(slots=True)
class Totals:
    """What a scheduler has counted. Those of several engines add up."""

    finished: int = 0  # requests
    tokens_cached: int = 0  # of prompts, that no stage had to run
    tokens_drafted: int = 0
    drafts_accepted: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(frozen=True)
class Worker:
    pid: int
    node: str  # Ray's node id
    weight_bytes: int
    name: str  # the actor's, in the namespace "rayresume"
    host: str


@dataclass(frozen=True)
class StageStats:
    layers: range
    workers: list[Worker]  # none while the stage is being replaced
    tokens_computed: int  # positions run by the present actor
    tokens_replayed: int  # the part of those that it read from the journal

    def to_json(self) -> Json:
        return asdict(self) | {"layers": [self.layers.start, self.layers.stop]}


@dataclass(frozen=True)
class ReplicaStats:
    state: ReplicaState
    stages: list[StageStats]
    requests_done: int
    engine: Worker | None  # None unless it has a process of its own, and that is up

    def to_json(self) -> Json:
        return asdict(self) | {"stages": [stage.to_json() for stage in self.stages]}


@dataclass(frozen=True)
class Recovery:
    stage: int | None  # None: the replica's engine
    cause: str
    seconds: float  # from noticing the fault until every sequence has caught up, or has left the replica
    replayed: int  # positions run again from the journal, over all stages
    recomputed: int  # positions run again from tokens or from the stage before
    time: float  # when the fault was noticed, since the Unix epoch
    replica: int = 0
    moved: int = 0  # requests that went to other replicas


@dataclass(frozen=True)
class Stats:
    exact: bool
    spares_ready: int
    recoveries: list[Recovery]
    stages: list[StageStats]  # the first replica's
    waiting_for: str | None  # None when every stage of some replica is up
    kv_pages: int  # of 16 positions, on each of those stages
    kv_pages_free: int
    tokens_cached: int = 0  # of prompts, that the prefix cache supplied
    records_dropped: int = 0  # positions that a stage did not record, as the store was too slow or down
    replicas: list[ReplicaStats] = field(default_factory=list)
    tokens_drafted: int = 0  # by a speculator or prompt lookup, and then checked
    acceptance_rate: float | None = None  # the share of those that were right


class Metrics:
    """Metrics callbacks. By default they do nothing."""

    def replicas(self, counts: Mapping[ReplicaState, int]) -> None: ...

    def stepped(self, positions: int, seconds: float) -> None: ...

    def cached(self, tokens: int) -> None: ...

    def recovered(self, recovery: Recovery) -> None: ...

    def finished(self, reason: str, tokens: int) -> None: ...

"""The engine's counters and histograms, which Ray exports to Prometheus with the prefix `ray_`."""

from collections.abc import Mapping
from typing import get_args

from ray.util.metrics import Counter, Gauge, Histogram

from rayresume.core.stats import Metrics, Recovery, ReplicaState


class RayMetrics(Metrics):
    def __init__(self, replica: int = 0) -> None:
        self._positions = Counter("rayresume_positions", "Positions sent through the stages.", tag_keys=("replica",))
        self._tokens = Counter("rayresume_tokens", "Tokens of committed results.")
        self._cached = Counter("rayresume_tokens_cached", "Prompt tokens that the prefix cache supplied.")
        self._requests = Counter("rayresume_requests", "Committed results.", tag_keys=("finish_reason",))
        self._recoveries = Counter("rayresume_recoveries", "Stages and engines lost.", tag_keys=("stage", "replica"))
        self._moved = Counter("rayresume_requests_moved", "Requests that left a replica after a loss.")
        self._replicas = Gauge("rayresume_replicas", "Replicas in each state.", tag_keys=("state",))
        self._steps = Histogram(
            "rayresume_step_seconds",
            "A micro-batch's time through all stages.",
            [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10],
            tag_keys=("replica",),
        )
        self._pauses = Histogram(
            "rayresume_recovery_seconds",
            "From noticing a fault to having caught up.",
            [0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800],
        )
        for metric in (self._positions, self._steps):
            metric.set_default_tags({"replica": str(replica)})

    def replicas(self, counts: Mapping[ReplicaState, int]) -> None:
        for state in get_args(ReplicaState):
            self._replicas.set(counts.get(state, 0), tags={"state": state})

    def stepped(self, positions: int, seconds: float) -> None:
        if positions:
            self._positions.inc(positions)
            self._steps.observe(seconds)

    def cached(self, tokens: int) -> None:
        self._cached.inc(tokens)

    def recovered(self, recovery: Recovery) -> None:
        stage = "engine" if recovery.stage is None else str(recovery.stage)
        self._recoveries.inc(tags={"stage": stage, "replica": str(recovery.replica)})
        if recovery.moved:
            self._moved.inc(recovery.moved)
        self._pauses.observe(recovery.seconds)

    def finished(self, reason: str, tokens: int) -> None:
        self._requests.inc(tags={"finish_reason": reason})
        if tokens:
            self._tokens.inc(tokens)

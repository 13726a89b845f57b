"""The engine's counters and histograms, which Ray exports to Prometheus with the prefix `ray_`."""

from ray.util.metrics import Counter, Histogram

from rayresume.core.stats import Metrics, Recovery


class RayMetrics(Metrics):
    def __init__(self) -> None:
        self._positions = Counter("rayresume_positions", "Positions sent through the stages.")
        self._tokens = Counter("rayresume_tokens", "Tokens of committed results.")
        self._cached = Counter("rayresume_tokens_cached", "Prompt tokens that the prefix cache supplied.")
        self._requests = Counter("rayresume_requests", "Committed results.", tag_keys=("finish_reason",))
        self._recoveries = Counter("rayresume_recoveries", "Stages replaced.", tag_keys=("stage",))
        self._steps = Histogram(
            "rayresume_step_seconds",
            "A micro-batch's time through all stages.",
            [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10],
        )
        self._pauses = Histogram(
            "rayresume_recovery_seconds",
            "From noticing a fault to having caught up.",
            [0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800],
        )

    def stepped(self, positions: int, seconds: float) -> None:
        if positions:
            self._positions.inc(positions)
            self._steps.observe(seconds)

    def cached(self, tokens: int) -> None:
        self._cached.inc(tokens)

    def recovered(self, recovery: Recovery) -> None:
        self._recoveries.inc(tags={"stage": str(recovery.stage)})
        self._pauses.observe(recovery.seconds)

    def finished(self, reason: str, tokens: int) -> None:
        self._requests.inc(tags={"finish_reason": reason})
        if tokens:
            self._tokens.inc(tokens)

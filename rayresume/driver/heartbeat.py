"""status.json: the heartbeat, the progress, and the timeline that a report draws. All of it is advisory."""

import json
import time
from collections import deque
from dataclasses import asdict

from rayresume.core.request import Json
from rayresume.core.stats import Stats
from rayresume.journal.format import COUNTERS
from rayresume.journal.log import Log
from rayresume.journal.ownership import Run

MAX_SAMPLES = 400  # points on the timeline
MAX_EVENTS = 200  # recoveries that are kept, and likewise drivers
RATE_WINDOW = 30  # beats over which the speed is measured


class Heartbeat:
    def __init__(self, run: Run, log: Log, owner: Json, stats: Stats) -> None:
        self._run = run
        self._log = log
        self._owner = owner
        self._began = time.time()
        self._beats = 0
        self._most_replicas = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW)  # (time, tokens committed)
        # These three go on from what the run's earlier drivers wrote.
        self._earlier_recoveries: list[Json] = run.status.get("recoveries", [])
        self._earlier_drivers: list[Json] = run.status.get("drivers", [])[-MAX_EVENTS:]
        self._samples: list[list[float]] = run.status.get("samples", [])  # [time, tokens committed]
        # The pipeline's recoveries and counters include other runs, and leave out this run's earlier drivers.
        self._recoveries_before = len(stats.recoveries)
        self._offsets = {name: run.status.get(name, 0) - getattr(stats, name) for name in COUNTERS}

    def beat(self, stats: Stats, state: str, waiting_for: str | None, error: str | None = None) -> Json:
        """The next content of status.json."""
        now = time.time()
        committed = self._log.state
        tokens = committed.tokens
        total = committed.total(self._run.fields)
        if self._recent or not stats.waiting_for:  # The wait for the first start does not count against the speed.
            self._recent.append((now, tokens))
        speed = self._speed()
        self._sample(now, tokens)
        self._beats += 1
        self._most_replicas = max(self._most_replicas, len(stats.replicas))

        stages = [stage.to_json() for stage in stats.stages]
        driver = {
            **self._owner,
            "began": self._began,
            "ended": now,
            "layers": [stage["layers"] for stage in stages],
            "replicas": self._most_replicas,
        }
        own_recoveries = stats.recoveries[self._recoveries_before :][-MAX_EVENTS:]
        recoveries = self._earlier_recoveries + [asdict(recovery) for recovery in own_recoveries]
        return {
            "beat": f"{self._log.writer}-{self._beats}",
            "updated": now,
            "owner": self._owner,
            "state": state,
            "error": error,
            "waiting_for": waiting_for,
            "requests": {"total": total, "done": committed.done, "failed": committed.failed},
            "tokens_committed": tokens,
            "tokens_per_second": round(speed, 1),
            "eta_seconds": self._seconds_left(total, speed),
            **{name: offset + getattr(stats, name) for name, offset in self._offsets.items()},
            "exact": stats.exact,
            "stages": stages,
            "replicas": [replica.to_json() for replica in stats.replicas],
            "recoveries": recoveries[-MAX_EVENTS:],
            "drivers": [*self._earlier_drivers, driver],
            "samples": self._samples,
        }

    def _speed(self) -> float:
        """Tokens committed in a second, over the latest beats."""
        if not self._recent:
            return 0.0
        first_time, first_tokens = self._recent[0]
        last_time, last_tokens = self._recent[-1]
        if last_time <= first_time:
            return 0.0
        return (last_tokens - first_tokens) / (last_time - first_time)

    def _seconds_left(self, total: int | None, speed: float) -> int | None:
        """It assumes that the open requests will be as long as the finished ones."""
        committed = self._log.state
        if not (total and committed.done and speed):
            return None
        tokens_left = committed.finished_tokens / committed.done * total - committed.tokens
        return max(0, round(tokens_left / speed))

    def _sample(self, now: float, tokens: int) -> None:
        """Keep a bounded number of samples. The longer the run has been, the further apart they are."""
        samples = self._samples
        if len(samples) >= 2:
            last_gap = samples[-1][0] - samples[-2][0]
            wanted_gap = (now - samples[0][0]) / MAX_SAMPLES
            if last_gap < wanted_gap:
                samples.pop()
        samples.append([round(now, 1), tokens])
        if len(samples) > MAX_SAMPLES:
            del samples[1:-1:2]


def encode(status: Json) -> bytes:
    return json.dumps(status, separators=(",", ":")).encode()

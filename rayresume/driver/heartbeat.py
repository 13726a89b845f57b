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

MAX_SAMPLES, MAX_EVENTS, RATE_WINDOW = 400, 200, 30


class Heartbeat:
    def __init__(self, run: Run, log: Log, owner: Json, stats: Stats) -> None:
        self._run, self._log, self._owner = run, log, owner
        self._beats = self._most_replicas = 0
        self._recoveries_before = len(stats.recoveries)  # the pipeline's, in other runs
        self._recoveries: list[Json] = run.status.get("recoveries", [])
        self._drivers: list[Json] = run.status.get("drivers", [])[-MAX_EVENTS:]
        self._samples: list[list[float]] = run.status.get("samples", [])  # [time, tokens committed]
        # The pipeline's counters include other runs, and leave out this run's earlier drivers.
        self._offsets = {name: run.status.get(name, 0) - getattr(stats, name) for name in COUNTERS}
        self._began = time.time()
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=RATE_WINDOW)

    def beat(self, stats: Stats, state: str, waiting_for: str | None, error: str | None = None) -> Json:
        committed, now = self._log.state, time.time()
        tokens, total = committed.tokens, committed.total(self._run.fields)
        if stats.waiting_for and not self._recent:
            speed, eta = 0.0, None
        else:
            self._recent.append((now, tokens, committed.done))
            then, tokens_then, _ = self._recent[0]
            speed = (tokens - tokens_then) / (now - then) if now > then else 0.0
            # What is left, in tokens, if the rest are like those that have finished.
            left = committed.finished_tokens / committed.done * total - tokens if total and committed.done else None
            eta = max(0, round(left / speed)) if left is not None and speed else None
        self._sample(now, tokens)
        self._beats += 1
        stages = [stage.to_json() for stage in stats.stages]
        driver = {**self._owner, "began": self._began, "ended": now, "layers": [stage["layers"] for stage in stages]}
        driver["replicas"] = self._most_replicas = max(self._most_replicas, len(stats.replicas))
        recoveries = self._recoveries + [
            asdict(one) for one in stats.recoveries[self._recoveries_before :][-MAX_EVENTS:]
        ]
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
            "eta_seconds": eta,
            **{name: offset + getattr(stats, name) for name, offset in self._offsets.items()},
            "exact": stats.exact,
            "stages": stages,
            "replicas": [replica.to_json() for replica in stats.replicas],
            "recoveries": recoveries[-MAX_EVENTS:],
            "drivers": [*self._drivers, driver],
            "samples": self._samples,
        }

    def _sample(self, now: float, tokens: int) -> None:
        """Keep a bounded number of samples: the longer the run, the further apart."""
        samples = self._samples
        if len(samples) >= 2 and samples[-1][0] - samples[-2][0] < (now - samples[0][0]) / MAX_SAMPLES:
            samples.pop()
        samples.append([round(now, 1), tokens])
        if len(samples) > MAX_SAMPLES:
            del samples[1:-1:2]


def encode(status: Json) -> bytes:
    return json.dumps(status, separators=(",", ":")).encode()

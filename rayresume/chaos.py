"""Kill or freeze the stages of a running job, from any process that can read its run directory.

A stage on this machine is signalled directly. One elsewhere is reached through the Ray cluster at `RAY_ADDRESS`.
"""

import contextlib
import itertools
import os
import random
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import psutil

from rayresume.core.request import Json
from rayresume.errors import RayResumeError, UsageError
from rayresume.journal.reader import read_run
from rayresume.journal.view import RunView
from rayresume.storage.store import Store, open_store

__all__ = ["Strike", "freeze", "kill", "run"]

ACTIONS = ("kill", "freeze")
_POLL = 0.2


class Strike(NamedTuple):
    action: str
    stage: int
    pid: int
    host: str


def kill(run_dir: str | PathLike[str], stage: int | None = None, **how: Any) -> Strike:
    """kill -9 one stage, a random one by default, as soon as it is up. `how` is as for `run`."""
    return _once(run_dir, "kill", stage, how)


def freeze(run_dir: str | PathLike[str], stage: int | None = None, seconds: float = 30, **how: Any) -> Strike:
    """SIGSTOP one stage, and return once it has been continued after `seconds`, or has gone."""
    return _once(run_dir, "freeze", stage, how | {"freeze_seconds": seconds})


def _once(run_dir: str | PathLike[str], action: str, stage: int | None, how: Json) -> Strike:
    strikes = list(run(run_dir, every=0, count=1, actions=[action], stages=None if stage is None else [stage], **how))
    if not strikes:
        raise RayResumeError(f"The run ended before there was a stage to {action}.")
    return strikes[0]


def run(
    run_dir: str | PathLike[str],
    *,
    every: float = 20,
    count: int | None = None,
    actions: Sequence[str] = ("kill",),
    stages: Sequence[int] | None = None,
    seed: int | None = None,
    freeze_seconds: float = 30,
    patience: float = 600,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Strike]:
    """Strike about `every` seconds apart, until the run is over or there have been `count`, and yield each strike.

    The seed decides each pause, action and stage. It waits `patience` seconds for a run or a stage to come up.
    """
    if not actions or not set(actions) <= set(ACTIONS):
        raise UsageError(f"actions must be among {ACTIONS}, not {actions!r}.")
    if min(every, freeze_seconds, count or 0) < 0:
        raise UsageError("every, count and freeze_seconds can't be negative.")
    job, rng = _WatchedRun(open_store(run_dir, storage_options), patience), random.Random(seed)
    if (status := job.wait(lambda status: status["stages"], "the run to start")) is None:
        return
    stages = stages or range(len(status["stages"]))
    if not set(stages) <= set(range(len(status["stages"]))):
        raise UsageError(f"The run has stages 0 to {len(status['stages']) - 1}, not {list(stages)}.")

    for _ in itertools.count() if count is None else range(count):
        pause, action, stage, rank = (
            every * rng.uniform(0.5, 1.5),
            rng.choice(actions),
            rng.choice(stages),
            rng.random(),
        )
        hit = job.strike(stage, rank, signal.SIGKILL if action == "kill" else signal.SIGSTOP, pause)
        if hit is None:
            return
        try:
            yield Strike(action, stage, hit["pid"], hit["host"])
            thaw = time.monotonic() + (freeze_seconds if action == "freeze" else 0)
            while time.monotonic() < thaw and _send(hit, 0):
                time.sleep(_POLL)
        finally:
            if action == "freeze":
                _send(hit, signal.SIGCONT)


class _WatchedRun:
    def __init__(self, store: Store, patience: float) -> None:
        self._store, self._patience = store, patience

    def wait(self, ready: Callable[[Json], Any], what: str, pause: float = 0) -> Json | None:
        """The run's status once it is running and `ready`, or None once it is over."""
        earliest = time.monotonic() + pause
        while time.monotonic() < earliest + self._patience:
            if read_run(self._store):
                status = RunView(self._store).status()
                if status["state"] in ("done", "failed"):
                    return None
                if status["state"] == "running" and time.monotonic() >= earliest and ready(status):
                    return status
            time.sleep(_POLL)
        raise RayResumeError(f"Waited {self._patience:.0f} s in vain for {what} at {self._store.url}.")

    def strike(self, stage: int, rank: float, number: int, pause: float) -> Json | None:
        def chosen(status: Json) -> Json | None:
            workers = status["stages"][stage % len(status["stages"])]["workers"]  # a resume may have fewer
            return workers[int(rank * len(workers))] if workers else None

        status = self.wait(lambda status: (w := chosen(status)) and _send(w, number), f"stage {stage}", pause)
        return status and chosen(status)


def _send(worker: Json, number: int) -> bool:
    """Whether the worker was there to be signalled."""
    if worker["host"] == socket.gethostname():
        return _send_here(worker["pid"], number)
    from rayresume.executor.ray.cluster import is_reachable, run_on_node

    if not is_reachable():
        raise UsageError(f"The stage runs on {worker['host']}. Run this there, or set RAY_ADDRESS to its cluster.")
    return bool(run_on_node(worker["node"], _send_here, worker["pid"], number))


def _send_here(pid: int, number: int) -> bool:
    # The status may be stale, and the number by now another program's.
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        if "".join(psutil.Process(pid).cmdline()[:1]).startswith("ray::StageActor"):
            os.kill(pid, number)
            return True
    return False

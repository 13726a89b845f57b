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


class _Fields(NamedTuple):
    action: str
    stage: int
    pid: int
    host: str


class Strike(_Fields):
    replica = 0  # not a field, so that a strike still unpacks into four


def kill(run_dir: str | PathLike[str], stage: int | None = None, *, replica: int | None = None, **how: Any) -> Strike:
    """kill -9 one stage, a random one by default, as soon as it is up. `how` is as for `run`."""
    return _once(run_dir, "kill", stage, replica, how)


def freeze(
    run_dir: str | PathLike[str],
    stage: int | None = None,
    seconds: float = 30,
    *,
    replica: int | None = None,
    **how: Any,
) -> Strike:
    """SIGSTOP one stage, and return once it has been continued after `seconds`, or has gone."""
    return _once(run_dir, "freeze", stage, replica, how | {"freeze_seconds": seconds})


def _once(run_dir: str | PathLike[str], action: str, stage: int | None, replica: int | None, how: Json) -> Strike:
    how = how | {name: [one] for name, one in (("stages", stage), ("replicas", replica)) if one is not None}
    if not (strikes := list(run(run_dir, every=0, count=1, actions=[action], **how))):
        raise RayResumeError(f"The run ended before there was a stage to {action}.")
    return strikes[0]


def run(
    run_dir: str | PathLike[str],
    *,
    every: float = 20,
    count: int | None = None,
    actions: Sequence[str] = ("kill",),
    stages: Sequence[int] | None = None,
    replicas: Sequence[int] | None = None,
    seed: int | None = None,
    freeze_seconds: float = 30,
    patience: float = 600,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Strike]:
    """Strike about `every` seconds apart, until the run is over or there have been `count`, and yield each strike.

    The seed decides each pause, action, stage and replica. It waits `patience` seconds for a run or a stage to come up.
    """
    if not actions or not set(actions) <= set(ACTIONS):
        raise UsageError(f"actions must be among {ACTIONS}, not {actions!r}.")
    if min(every, freeze_seconds, count or 0) < 0:
        raise UsageError("every, count and freeze_seconds can't be negative.")
    job, rng = _WatchedRun(open_store(run_dir, storage_options), patience), random.Random(seed)
    if (status := job.wait(lambda status: status["stages"], "the run to start")) is None:
        return
    stages = stages or range(len(status["stages"]))
    for name, asked, present in (("stages", stages, status["stages"]), ("replicas", replicas, _replicas(status))):
        if not set(asked or ()) <= set(range(len(present))):
            raise UsageError(f"The run has {name} 0 to {len(present) - 1}, not {list(asked or ())}.")

    for _ in itertools.count() if count is None else range(count):
        pause, action, stage, luck = (
            every * rng.uniform(0.5, 1.5),
            rng.choice(actions),
            rng.choice(stages),
            rng.random(),
        )
        hit = job.strike(stage, replicas, luck, signal.SIGKILL if action == "kill" else signal.SIGSTOP, pause)
        if hit is None:
            return
        try:
            strike = Strike(action, stage, hit["pid"], hit["host"])
            strike.replica = hit["replica"]
            yield strike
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

    def strike(self, stage: int, replicas: Sequence[int] | None, luck: float, number: int, pause: float) -> Json | None:
        def chosen(status: Json) -> Json | None:
            workers = [
                worker | {"replica": index}
                for index, stages in enumerate(_replicas(status))
                if not replicas or index in replicas
                for worker in stages[stage % len(stages)]["workers"]  # a resume or a re-split may have fewer
            ]
            return workers[int(luck * len(workers))] if workers else None

        status = self.wait(lambda status: (w := chosen(status)) and _send(w, number), f"stage {stage}", pause)
        return status and chosen(status)


def _replicas(status: Json) -> list[list[Json]]:
    """Each one's stages. A driver of release 0.1.0 lists no replicas."""
    return [status["stages"], *(replica["stages"] for replica in status["replicas"][1:])]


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

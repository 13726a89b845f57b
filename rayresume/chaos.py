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
_POLL = 0.2  # seconds
_PROBE = 0  # This signal does nothing. It only shows whether a process exists.


class Strike(NamedTuple):
    """What was done, and to which process."""

    action: str
    stage: int
    pid: int
    host: str
    replica: int = 0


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
    if stage is not None:
        how = how | {"stages": [stage]}
    if replica is not None:
        how = how | {"replicas": [replica]}
    strikes = list(run(run_dir, every=0, count=1, actions=[action], **how))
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
    job = _WatchedRun(open_store(run_dir, storage_options), patience)
    status = job.wait(lambda status: bool(status["stages"]), "the run to start")
    if status is None:
        return
    stages = stages or range(len(status["stages"]))
    _check_indices("stages", stages, len(status["stages"]))
    _check_indices("replicas", replicas or (), len(status["replicas"]))

    rng = random.Random(seed)
    rounds = itertools.count() if count is None else range(count)
    for _ in rounds:
        pause = every * rng.uniform(0.5, 1.5)
        action = rng.choice(actions)
        target = _Target(stage=rng.choice(stages), replicas=replicas, draw=rng.random())
        worker = job.strike(target, signal.SIGKILL if action == "kill" else signal.SIGSTOP, pause)
        if worker is None:
            return
        try:
            yield Strike(action, target.stage, pid=worker["pid"], host=worker["host"], replica=worker["replica"])
            if action == "freeze":
                _wait_while_alive(worker, freeze_seconds)
        finally:
            if action == "freeze":
                _send(worker, signal.SIGCONT)


def _check_indices(name: str, asked: Sequence[int], count: int) -> None:
    if not set(asked) <= set(range(count)):
        raise UsageError(f"The run has {name} 0 to {count - 1}, not {list(asked)}.")


class _Target(NamedTuple):
    stage: int
    replicas: Sequence[int] | None  # None: any
    draw: float  # from 0 to 1. It picks one of the workers that run this stage.

    def worker_in(self, status: Json) -> Json | None:
        """The chosen worker, with the index of its replica. None if no worker runs the stage just now."""
        workers = []
        for index, replica in enumerate(status["replicas"]):
            if self.replicas and index not in self.replicas:
                continue
            stages = replica["stages"]
            stage = stages[self.stage % len(stages)]  # After a resume or a re-split, there may be fewer stages.
            workers += [worker | {"replica": index} for worker in stage["workers"]]
        if not workers:
            return None
        return workers[int(self.draw * len(workers))]


class _WatchedRun:
    def __init__(self, store: Store, patience: float) -> None:
        self._store = store
        self._patience = patience

    def wait(self, ready: Callable[[Json], bool], what: str, pause: float = 0) -> Json | None:
        """The run's status once `pause` has passed and the run is running and `ready`. None once the run is over."""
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

    def strike(self, target: _Target, signal_number: int, pause: float) -> Json | None:
        """After `pause`, signal the target as soon as it is up. Returns its worker, or None if the run ends first."""

        def try_to_signal(status: Json) -> bool:
            worker = target.worker_in(status)
            return worker is not None and _send(worker, signal_number)

        status = self.wait(try_to_signal, f"stage {target.stage}", pause)
        return None if status is None else target.worker_in(status)


def _wait_while_alive(worker: Json, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and _send(worker, _PROBE):
        time.sleep(_POLL)


def _send(worker: Json, signal_number: int) -> bool:
    """Signal a worker. Returns whether it was there."""
    if worker["host"] == socket.gethostname():
        return _send_here(worker["pid"], signal_number)
    from rayresume.executor.ray.cluster import is_reachable, run_on_node

    if not is_reachable():
        raise UsageError(f"The stage runs on {worker['host']}. Run this there, or set RAY_ADDRESS to its cluster.")
    return bool(run_on_node(worker["node"], _send_here, worker["pid"], signal_number))


def _send_here(pid: int, signal_number: int) -> bool:
    # The status may be stale, and the pid may by now be another program's.
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        command = psutil.Process(pid).cmdline()
        if command and command[0].startswith("ray::StageActor"):
            os.kill(pid, signal_number)
            return True
    return False

"""Making sure that a stage's earlier process is gone.

Ray reports an actor dead while its process may still hold a GPU's memory: a frozen one for several seconds, and a
killed one until the kernel has released it. A replacement that loaded meanwhile would find the card full.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from rayresume.errors import ResumableError

EXIT_WITHIN = 60.0  # seconds
CLOCK_SLACK = 1.0  # seconds by which two processes' readings of one start time may differ


class ProcessId(NamedTuple):
    """A pid alone is not enough, as the system gives it out again."""

    pid: int
    started: float


def own_process() -> ProcessId:
    process = psutil.Process()
    return ProcessId(process.pid, process.create_time())


def end_processes(processes: Sequence[ProcessId]) -> None:
    """Kill those that still run on this machine, and wait until they have released all that they held."""
    deadline = time.monotonic() + EXIT_WITHIN
    for pid, started in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(pid)
            if abs(process.create_time() - started) > CLOCK_SLACK:
                continue
            process.kill()
            while not _has_exited(process):
                if time.monotonic() > deadline:
                    raise ResumableError(f"The earlier process {pid} was killed, but has not exited.")
                time.sleep(0.005)


def _has_exited(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread has exited. Its devices are closed by its last."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1

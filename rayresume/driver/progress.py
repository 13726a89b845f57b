"""A call's progress: a bar on a terminal, and elsewhere a plain line now and then."""

import sys
import threading
import time
from datetime import timedelta
from typing import Any

from rayresume.core.request import Json

LINE_EVERY = 30.0  # seconds


def describe(status: Json) -> str:
    requests = status["requests"]
    parts = [f"{requests['done']:,}" + (f"/{requests['total']:,}" if requests["total"] else "") + " requests"]
    if requests["failed"]:
        parts.append(f"{requests['failed']:,} failed")
    parts.append(f"{status['tokens_committed']:,} tokens")
    if status["waiting_for"]:
        parts.append(f"waiting for {status['waiting_for']}")
    elif status["tokens_per_second"]:
        parts.append(f"{status['tokens_per_second']:,.0f} tokens/s")
        if status["eta_seconds"] is not None:
            parts.append(f"{timedelta(seconds=status['eta_seconds'])} left")
    return ", ".join(parts)


class Progress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._drawn = sys.stderr is not None and sys.stderr.isatty()
        if self._drawn and threading.current_thread() is not threading.main_thread():
            self._enabled = False  # one terminal has room for one bar
        self._bar: Any = None
        self._last = time.monotonic()
        self._lock = threading.Lock()

    def show(self, status: Json) -> None:
        with self._lock:
            if self._enabled and self._drawn:
                self._draw(status)
            elif self._enabled and time.monotonic() - self._last >= LINE_EVERY:
                self._last = time.monotonic()
                print(f"rayresume: {describe(status)}", file=sys.stderr, flush=True)

    def _draw(self, status: Json) -> None:
        if self._bar is None:
            from rich import console, progress

            columns = progress.BarColumn(24), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                *columns,
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                auto_refresh=False,
            )
            self._task = self._bar.add_task("", total=status["requests"]["total"])
            self._bar.start()
        self._bar.update(self._task, completed=status["requests"]["done"], description=describe(status), refresh=True)

    def close(self) -> None:
        with self._lock:
            self._enabled = False
            if self._bar is not None:
                self._bar.stop()

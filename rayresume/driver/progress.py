"""A call's progress: a bar on a terminal, and elsewhere a plain line now and then."""

import sys
import threading
import time
from datetime import timedelta
from typing import Any

from rayresume.core.request import Json

LINE_EVERY = 30.0  # seconds


def describe(status: Json) -> str:
    """A run's progress in one line."""
    requests = status["requests"]
    out_of = f"/{requests['total']:,}" if requests["total"] else ""
    parts = [f"{requests['done']:,}{out_of} requests"]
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
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if self._on_terminal and threading.current_thread() is not threading.main_thread():
            self._enabled = False  # A terminal has room for one bar, and the main thread gets it.
        self._bar: Any = None
        self._last_line_at = time.monotonic()
        self._lock = threading.Lock()

    def show(self, status: Json) -> None:
        with self._lock:
            if not self._enabled:
                return
            if self._on_terminal:
                self._draw(status)
            elif time.monotonic() - self._last_line_at >= LINE_EVERY:
                self._last_line_at = time.monotonic()
                print(f"rayresume: {describe(status)}", file=sys.stderr, flush=True)

    def _draw(self, status: Json) -> None:
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(24),
                progress.TextColumn("{task.description}", markup=False),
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

"""Reads a run's status and results from outside its driver. Needs neither torch nor Ray."""

import time
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from rayresume.core.request import Json, Result
from rayresume.journal.format import COUNTERS, result_of
from rayresume.journal.reader import read_finished, read_state, read_status, require_run
from rayresume.storage.names import redact
from rayresume.storage.store import Store, open_store

STALE = 10.0  # seconds by this machine's clock, after which a heartbeat looks stopped


class RunView:
    """A read-only view of a run. Each call reads the run directory again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._fields = require_run(store)

    def status(self) -> Json:
        """What `rayresume status --json` prints. The counts come from the log, and the rest from status.json."""
        reported = read_status(self._store)
        state = read_state(self._store, self._fields["id"])
        is_beating = reported.get("state") == "running" and time.time() - reported.get("updated", 0) < STALE
        is_running = state.closed is None and is_beating
        progress = reported if is_running else {}  # A stopped run has no speed, and waits for nothing.
        total = state.total(self._fields) or state.cursor
        return {
            "state": "running" if is_running else (state.closed or "interrupted"),
            "model": redact(self._fields["model"]),
            "requests": {"total": total, "done": state.done, "failed": state.failed},
            "failures": state.failures.by_count(state.failed),
            "tokens_committed": state.tokens,
            **{name: progress.get(name) for name in ("tokens_per_second", "eta_seconds", "waiting_for")},
            **{name: reported.get(name) for name in ("owner", "updated", "error", "exact")},
            **{name: reported.get(name, 0) for name in COUNTERS},
            **{name: reported.get(name, []) for name in ("stages", "replicas", "recoveries")},
        }

    def results(self) -> list[Result]:
        """The results committed so far, in input order."""
        return [result for _, result in self._numbered()]

    def _numbered(self) -> Iterator[tuple[int, Result]]:
        run_id = self._fields["id"]
        for record in read_finished(self._store, run_id, read_state(self._store, run_id)):
            yield record["request"], result_of(record)


def open_run(run_dir: str | PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> RunView:
    """Look at a run, finished or not, from any process."""
    return RunView(open_store(run_dir, storage_options))

"""Freeing the space of runs that no driver is at work on."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.errors import JournalError
from rayresume.journal import ownership
from rayresume.journal.format import ACTIVATIONS, JOURNAL_KEY, RUN
from rayresume.journal.reader import read_run, read_state, read_status
from rayresume.journal.view import STALE
from rayresume.storage.store import Store

# A key that rayresume wrote, and the folder of its run. Whatever else a user keeps there is not ours to remove.
OURS = re.compile(rf"(?P<run>(?:.*/)??)(?:{JOURNAL_KEY}|{ACTIVATIONS}/(?:en|de)coder-\d+/[^/]+\.safetensors)")
UNNAMED = re.compile(r"(?:.*/)?[0-9a-f]{32}/[0-9a-f]{16}/")
# An unnamed run that stopped less than so many seconds ago is probably about to be resumed.
ABANDONED_AFTER = 24 * 3600


class CleanResult(NamedTuple):
    url: str
    removed: str | None  # what of the run
    size: int = 0
    kept_because: str | None = None


def clean(
    root: Store, older_than: float | None = None, uncollected: bool = False, dry_run: bool = False
) -> Iterator[CleanResult]:
    """Remove, at any depth under `root`, abandoned unnamed runs and the activations of other idle runs.

    An unnamed run that holds results goes only if `uncollected`. A named run's results always stay.
    A run that was active in the last `older_than` seconds stays whole. By default, so does a recent unnamed run.
    """
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for key, size in root.list().items():
        if match := OURS.fullmatch(key):
            runs[match["run"]][key.removeprefix(match["run"])] = size
    runs = {name: keys for name, keys in runs.items() if RUN in keys or UNNAMED.fullmatch(name)}
    stores = {name: root.child(name) if name else root for name in runs}

    first = {name: read_status(store) for name, store in stores.items()}
    if any(status.get("state", "running") == "running" for status in first.values()):
        time.sleep(ownership.SILENCE)  # one wait serves them all
    for name, store in stores.items():
        try:
            verdict, doomed = _judge(store, runs[name], first[name], older_than, uncollected)
        except JournalError as error:
            verdict, doomed = CleanResult(store.url, None, kept_because=str(error).rstrip(".")), []
        if doomed and not dry_run:
            root.delete([name + key for key in doomed if key == RUN])  # so that no half is taken for a whole
            root.delete([name + key for key in doomed])
        if doomed or verdict.kept_because:
            yield verdict


def _judge(
    store: Store, keys: dict[str, int], first: Json, older_than: float | None, uncollected: bool
) -> tuple[CleanResult, list[str]]:
    fields = read_run(store)
    if fields is None:
        return CleanResult(store.url, "what was left of a removed run", sum(keys.values())), list(keys)
    state, status = read_state(store, fields["id"]), read_status(store)
    created: float = fields["created"]
    idle = time.time() - status.get("updated", created)
    # The clock may only add doubt: a heartbeat that has moved is alive whatever it says.
    if status.get("beat") != first.get("beat") or (state.closed is None and idle < STALE):
        return CleanResult(store.url, None, kept_because="it is running"), []
    if older_than is None:
        older_than = 0 if fields["named"] else ABANDONED_AFTER
    if older_than and idle < older_than:
        return CleanResult(store.url, None, kept_because="it is too recent. --older-than 0 overrides that"), []
    if not fields["named"] and (uncollected or not state.done):
        return CleanResult(store.url, "an abandoned unnamed run", sum(keys.values())), list(keys)
    reason = None
    if not fields["named"]:
        reason = f"it holds {state.done:,} results that nobody collected. Export them, or pass --uncollected"
    doomed = [key for key in keys if key.startswith(ACTIVATIONS)]
    return CleanResult(store.url, "activations" if doomed else None, sum(keys[key] for key in doomed), reason), doomed

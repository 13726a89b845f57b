"""Frees the space of runs that no driver is working on."""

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

# Matches a key that rayresume wrote. The group `run` is its run's folder. A user's other files are never removed.
OURS = re.compile(rf"(?P<run>(?:.*/)??)(?:{JOURNAL_KEY}|{ACTIVATIONS}/(?:en|de)coder-\d+/[^/]+\.safetensors)")
# Matches an unnamed run's folder: the digest of its identity, and then a random name.
UNNAMED = re.compile(r"(?:.*/)?[0-9a-f]{32}/[0-9a-f]{16}/")
# An unnamed run that stopped less than this many seconds ago is probably about to be resumed.
ABANDONED_AFTER = 24 * 3600


class CleanResult(NamedTuple):
    """What `clean` did to one run."""

    url: str
    removed: str | None  # the part of the run that was removed, in words
    size: int = 0
    kept_because: str | None = None


def clean(
    root: Store, older_than: float | None = None, uncollected: bool = False, dry_run: bool = False
) -> Iterator[CleanResult]:
    """Remove, at any depth under `root`, abandoned unnamed runs and the activations of other idle runs.

    An unnamed run that holds results is removed only if `uncollected`. A named run's results always stay.
    A run that was active in the last `older_than` seconds stays whole. By default, so does a recent unnamed run.
    """
    runs = _find_runs(root)
    stores = {folder: root.child(folder) if folder else root for folder in runs}

    # Each status is read twice, to see whether its heartbeat moves. One wait in between serves all the runs.
    earlier_statuses = {folder: read_status(store) for folder, store in stores.items()}
    if any(status.get("state", "running") == "running" for status in earlier_statuses.values()):
        time.sleep(ownership.SILENCE)

    for folder, store in stores.items():
        try:
            verdict, doomed = _judge(store, runs[folder], earlier_statuses[folder], older_than, uncollected)
        except JournalError as error:
            verdict = CleanResult(store.url, removed=None, kept_because=str(error).rstrip("."))
            doomed = []
        if doomed and not dry_run:
            if RUN in doomed:  # It goes first, so that a partly removed run is never taken for a whole one.
                root.delete([folder + RUN])
            root.delete([folder + key for key in doomed])
        if doomed or verdict.kept_because:
            yield verdict


def _find_runs(root: Store) -> dict[str, dict[str, int]]:
    """For each run's folder under `root`, the sizes of the run's objects by their keys within that folder."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for key, size in root.list().items():
        match = OURS.fullmatch(key)
        if match:
            folder = match["run"]
            folders[folder][key.removeprefix(folder)] = size
    return {folder: sizes for folder, sizes in folders.items() if RUN in sizes or UNNAMED.fullmatch(folder)}


def _judge(
    store: Store, sizes: dict[str, int], earlier_status: Json, older_than: float | None, uncollected: bool
) -> tuple[CleanResult, list[str]]:
    """Decide what happens to one run. Returns the report, and the keys to delete."""

    def remove_all(description: str) -> tuple[CleanResult, list[str]]:
        return CleanResult(store.url, removed=description, size=sum(sizes.values())), list(sizes)

    def keep_all(reason: str) -> tuple[CleanResult, list[str]]:
        return CleanResult(store.url, removed=None, kept_because=reason), []

    fields = read_run(store)
    if fields is None:
        return remove_all("what was left of a removed run")
    state = read_state(store, fields["id"])
    status = read_status(store)
    created: float = fields["created"]
    idle_seconds = time.time() - status.get("updated", created)

    # The clock can only be a reason to keep a run. A run whose heartbeat has moved is alive, whatever the clock says.
    has_beaten = status.get("beat") != earlier_status.get("beat")
    if has_beaten or (state.closed is None and idle_seconds < STALE):
        return keep_all("it is running")
    if older_than is None:
        older_than = 0 if fields["named"] else ABANDONED_AFTER
    if older_than and idle_seconds < older_than:
        return keep_all("it is too recent. --older-than 0 overrides that")

    reason = None
    if not fields["named"]:
        if uncollected or not state.done:
            return remove_all("an abandoned unnamed run")
        reason = f"it holds {state.done:,} results that nobody collected. Export them, or pass --uncollected"
    activations = [key for key in sizes if key.startswith(ACTIVATIONS)]
    verdict = CleanResult(
        store.url,
        removed="activations" if activations else None,
        size=sum(sizes[key] for key in activations),
        kept_because=reason,
    )
    return verdict, activations

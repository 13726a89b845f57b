"""A resumed run keeps what it began with: its Hub commits, whatever has been pushed since, and its dtype."""

import os
import re
from typing import Any

from rayresume.core.request import Json
from rayresume.journal.provenance import read_provenance
from rayresume.journal.reader import read_run
from rayresume.model.loader.source import is_hub_id
from rayresume.storage.retry import Retrier
from rayresume.storage.store import open_store

# Seconds for which the first read is tried. A store that is down before a run has begun is most likely a wrong URL.
FIRST_CONTACT = 5.0


def recorded_run(run_dir: str | os.PathLike[str] | None, storage_options: dict[str, Any] | None) -> Json:
    """The fields of run.json, or an empty dict if there is no run yet."""
    if run_dir is None:
        return {}
    store = open_store(run_dir, storage_options)
    return Retrier(FIRST_CONTACT, quiet=True).blocking(read_run, store) or {}


def recorded_dtype(run_dir: str | os.PathLike[str] | None, storage_options: dict[str, Any] | None) -> str | None:
    if run_dir is None:
        return None
    store = open_store(run_dir, storage_options)
    provenance = Retrier(FIRST_CONTACT, quiet=True).blocking(read_provenance, store)
    return provenance.dtype if provenance else None


def recorded_commit(location: object, digest: str | None) -> str | None:
    """The commit that a run used, if `location` is on the Hub.

    A Hub model's digest is its commit. The digest of a folder or a URL is shorter.
    """
    if is_hub_id(location) and digest and re.fullmatch("[0-9a-f]{40}", digest):
        return digest
    return None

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

FIRST_CONTACT = 5.0  # seconds: a store that is down before the run has begun is more likely a mistake


def recorded_run(run_dir: str | os.PathLike[str] | None, storage_options: dict[str, Any] | None) -> Json:
    """The fields of run.json, or none if there is no run yet."""
    if run_dir is None:
        return {}
    return Retrier(FIRST_CONTACT, quiet=True).blocking(read_run, open_store(run_dir, storage_options)) or {}


def recorded_dtype(run_dir: str | os.PathLike[str] | None, storage_options: dict[str, Any] | None) -> str | None:
    if run_dir is None:
        return None
    provenance = Retrier(FIRST_CONTACT, quiet=True).blocking(read_provenance, open_store(run_dir, storage_options))
    return provenance.dtype if provenance else None


def recorded_commit(location: object, digest: str | None) -> str | None:
    """A Hub model's digest is its commit. The digest of a folder or URL is shorter."""
    return digest if is_hub_id(location) and re.fullmatch("[0-9a-f]{40}", digest or "") else None

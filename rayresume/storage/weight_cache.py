"""A node's private cache of weights. The least recently used files go first, and any process may remove one."""

import contextlib
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rayresume.errors import UsageError

LIMIT = "RAYRESUME_CACHE_GIB"
FOLDER = re.compile("[0-9a-f]{32}")  # the name of a model's folder
PART = re.compile(r"\d+-\d+")  # the name of a cached range of bytes
# A whole file is opened by its name after it is fetched, so it is not evicted for this many seconds after a use.
# A part needs no such care, because a missing one is simply fetched again.
OPENED_WITHIN = 600
# Measuring the cache is slow. A process does it again only after it has written 1/STEPS of the limit.
STEPS = 64

_lock = threading.Lock()
# For each root and limit, the bytes that this process may still write before it measures the cache again.
_room: dict[tuple[Path, int], int] = {}


class _CachedFile(NamedTuple):
    last_used: float
    size: int
    path: Path


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rayresume" / "models"
    return Path(os.environ.get("RAYRESUME_CACHE") or default).expanduser()


def private_folder(name: str) -> Path:
    """Where a model's files go. It may not exist yet."""
    _close_to_others(root())
    return root() / name


def make_folder(folder: Path) -> None:
    """Weights may be private, so only their owner may enter the folder."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


@cache
def _close_to_others(cache_root: Path) -> None:
    """Earlier releases left their folders open to all. The root may hold other things, so it stays as it is."""
    with contextlib.suppress(OSError):
        for folder in cache_root.iterdir():
            if FOLDER.fullmatch(folder.name):
                with contextlib.suppress(OSError):  # It may be another user's.
                    folder.chmod(0o700)


def limit() -> int:
    """The cache's limit in bytes. By default it is half of the disk."""
    given = os.environ.get(LIMIT)
    if not given:
        candidates = (root(), *root().absolute().parents)
        nearest_existing = next(path for path in candidates if path.exists())
        return shutil.disk_usage(nearest_existing).total // 2
    with contextlib.suppress(ValueError):
        gib = float(given)
        if 0 <= gib < math.inf:
            return int(gib * 2**30)
    raise UsageError(f"{LIMIT} must be a number of GiB, not {given!r:.40}.")


def touch(path: Path) -> None:
    """Mark a file as used just now."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _files() -> list[_CachedFile]:
    """The cache's own files, the least recently used first. Whatever else the root holds is left out."""
    files = []
    for path in root().glob("*/**/*"):
        top_folder = path.relative_to(root()).parts[0]
        if FOLDER.fullmatch(top_folder) and path.suffix != ".lock" and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append(_CachedFile(status.st_mtime, status.st_size, path))
    return sorted(files)


def size() -> int:
    return sum(file.size for file in _files())


def evict(down_to: int, spared: Collection[Path] = (), dry_run: bool = False) -> int:
    """Remove old files until `down_to` bytes are left. Files in the `spared` folders stay. Returns the bytes freed."""
    files = _files()
    excess = sum(file.size for file in files) - down_to
    freed = 0
    for file in files:
        if freed >= excess:
            break
        is_whole_file = not PART.fullmatch(file.path.name)
        may_be_opened = is_whole_file and time.time() - file.last_used < OPENED_WITHIN
        if may_be_opened or file.path.parent in spared:
            continue
        freed += file.size
        if not dry_run:
            file.path.unlink(missing_ok=True)
    return freed


def make_room(needed: int, spared: Collection[Path]) -> bool:
    """Evict old files so that `needed` more bytes fit. Returns whether they do."""
    with _lock:
        most = limit()
        key = (root(), most)
        if _room.get(key, 0) < needed:
            step = max(needed, most // STEPS)
            down_to = most - step if needed <= most else most  # Don't empty the cache for what can never fit.
            evict(down_to, spared)
            _room[key] = min(step, most - size())
        if _room[key] < needed:
            return False
        _room[key] -= needed
        return True

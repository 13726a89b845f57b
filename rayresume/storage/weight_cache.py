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

from rayresume.errors import UsageError

LIMIT = "RAYRESUME_CACHE_GIB"
FOLDER, PART = re.compile("[0-9a-f]{32}"), re.compile(r"\d+-\d+")
OPENED_WITHIN = 600  # seconds. A whole file is opened by its name after it is fetched, and a part is never missed.
STEPS = 64  # a process looks at the cache again after writing one such step of the limit

_lock, _room = threading.Lock(), dict[tuple[Path, int], int]()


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
    """In bytes. By default, half of the disk."""
    if not (given := os.environ.get(LIMIT)):
        return (
            shutil.disk_usage(next(path for path in (root(), *root().absolute().parents) if path.exists())).total // 2
        )
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return int(float(given) * 2**30)
    raise UsageError(f"{LIMIT} must be a number of GiB, not {given!r:.40}.")


def touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _files() -> list[tuple[float, int, Path]]:
    """Ours alone, whatever else the folder holds, with when each was last used."""
    files = []
    for path in root().glob("*/**/*"):
        if FOLDER.fullmatch(path.relative_to(root()).parts[0]) and path.suffix != ".lock" and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                files.append(((status := path.stat()).st_mtime, status.st_size, path))
    return sorted(files)


def size() -> int:
    return sum(size for _, size, _ in _files())


def evict(down_to: int, spared: Collection[Path] = (), dry_run: bool = False) -> int:
    """Returns the bytes freed. Files in the `spared` folders stay."""
    files, freed = _files(), 0
    excess = sum(size for _, size, _ in files) - down_to
    for used, size, path in files:
        may_be_opened = not PART.fullmatch(path.name) and time.time() - used < OPENED_WITHIN
        if freed < excess and path.parent not in spared and not may_be_opened:
            freed += size
            if not dry_run:
                path.unlink(missing_ok=True)
    return freed


def make_room(needed: int, spared: Collection[Path]) -> bool:
    """Whether so many more bytes fit, once old files have gone."""
    with _lock:
        key = root(), (most := limit())
        if _room.get(key, 0) < needed:
            step = max(needed, most // STEPS)
            evict(most - step if needed <= most else most, spared)
            _room[key] = min(step, most - size())
        if fits := _room[key] >= needed:
            _room[key] -= needed
        return fits

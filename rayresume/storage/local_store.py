"""The store on a local or mounted disk. fsspec's local writes are neither atomic nor synced, so this is our own."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rayresume.errors import MissingObjectError, StoreError, StoreRefusedError
from rayresume.storage.atomic import atomic_write, remove_abandoned, sync_folder
from rayresume.storage.names import TEMPORARY, checked, folder, needs_single_writer, temporary_name

_REFUSALS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS}
_PRUNING_RACES = 100  # How often a write starts over because its folder was removed meanwhile.
_COPY_BYTES = 1 << 20


class LocalStore:
    """A `Store` in a folder. Its calls have no time limit, because a call to a hung mount can't be interrupted."""

    def __init__(self, root: Path, single_writer: bool = False) -> None:
        self.url = str(root)
        self._root = root
        self._single_writer = single_writer

    def __repr__(self) -> str:
        return f"LocalStore({self.url!r})"

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        path = self._root / checked(key)
        with _reporting("read", path):
            try:
                with path.open("rb") as file:
                    first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
                    file.seek(first)
                    return file.read(max(0, last - first))
            except (FileNotFoundError, IsADirectoryError):
                raise MissingObjectError(f"{path} does not exist.") from None

    def put(self, key: str, data: bytes, *, durable: bool = True) -> None:
        self._write(key, lambda target: target.write(data), durable=durable, publish=Path.replace)

    def put_file(self, key: str, file: IO[bytes]) -> None:
        def copy(target: IO[bytes]) -> None:
            file.seek(0)
            shutil.copyfileobj(file, target, _COPY_BYTES)

        self._write(key, copy, durable=True, publish=Path.replace)

    def create(self, key: str, data: bytes) -> bool:
        holds_data = True

        def link(temporary: Path, path: Path) -> None:
            """Publish the file with a hard link, which fails if the name is taken."""
            nonlocal holds_data
            try:
                path.hardlink_to(temporary)
            except FileExistsError:
                holds_data = path.read_bytes() == data
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                if not self._single_writer:
                    raise needs_single_writer(self.url) from None
                if not path.exists():
                    temporary.replace(path)
                holds_data = path.read_bytes() == data

        self._write(key, lambda target: target.write(data), durable=True, publish=link)
        return holds_data

    def list(self, prefix: str = "") -> dict[str, int]:
        prefix = folder(prefix)
        with _reporting("list", self._root / prefix):
            return dict(sorted(_objects(self._root / prefix, prefix)))

    def delete(self, keys: Iterable[str]) -> None:
        paths = [self._root / checked(key) for key in keys]
        for path in paths:
            with _reporting("delete", path), suppress(FileNotFoundError, IsADirectoryError):
                path.unlink()
        with suppress(OSError):  # Empty folders that stay do no harm.
            self._prune_after_deleting(paths)

    def _prune_after_deleting(self, paths: Sequence[Path]) -> None:
        """Remove the folders of these files if they are empty now. If no object is left at all, remove every folder."""
        if paths and not any(_objects(self._root, "")):
            folders = {Path(name) for name, _, _ in os.walk(self._root)}
        else:
            folders = {parent for path in paths for parent in path.parents if parent.is_relative_to(self._root)}
        for path in sorted(folders, reverse=True):  # A folder comes after those inside it.
            _prune(path)

    def probe(self) -> None:
        # The probe goes in the nearest folder that exists, because making a folder would cost a sync.
        nearest = self._root
        while not os.path.lexists(nearest):
            nearest = nearest.parent
        path = nearest / temporary_name()
        with _reporting("write in", self._root):
            with atomic_write(path, durable=False):
                pass
            path.unlink(missing_ok=True)
        if nearest == self._root:
            _prune(nearest)

    def child(self, name: str) -> LocalStore:
        return LocalStore(self._root / folder(name), self._single_writer)

    def _write(
        self, key: str, fill: Callable[[IO[bytes]], object], durable: bool, publish: Callable[[Path, Path], object]
    ) -> None:
        path = self._root / checked(key)
        with _reporting("write", path):
            for _ in range(_PRUNING_RACES):
                with suppress(FileNotFoundError):  # A `delete` pruned the folder between two of these steps.
                    _make_folder(path.parent)
                    with atomic_write(path, durable=durable, mode=0o600, publish=publish) as file:
                        fill(file)
                    return
        raise StoreRefusedError(f"Could not write {path}: its folder can't be made.")


@contextmanager
def _reporting(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `StoreError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        kind = StoreRefusedError if error.errno in _REFUSALS else StoreError
        raise kind(f"Could not {action} {path}: {error.strerror or error}.") from error


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir(0o700)
        sync_folder(path.parent)


def _objects(path: Path, prefix: str) -> Iterator[tuple[str, int]]:
    """The key and the size of each file under `path`. `prefix` is the start of each key."""
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir():
                    yield from _objects(Path(entry.path), f"{prefix}{entry.name}/")
                elif not entry.name.startswith(TEMPORARY):
                    yield prefix + entry.name, entry.stat().st_size


def _prune(path: Path) -> None:
    """Remove what killed writers left in a folder, then the folder if it is empty. A live writer then starts over."""
    remove_abandoned(path)
    with suppress(OSError):
        if not path.samefile("."):
            path.rmdir()

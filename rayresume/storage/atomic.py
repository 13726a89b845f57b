"""Writes that appear whole or not at all: write a temporary file beside the target, then rename it."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from rayresume.storage.names import TEMPORARY, temporary_name


@contextmanager
def atomic_write(
    path: Path, *, durable: bool = True, mode: int = 0o666, publish: Callable[[Path, Path], object] = Path.replace
) -> Iterator[IO[bytes]]:
    """Give an open file that becomes `path` when the block ends without an error. The folder must exist.

    Unless `durable`, a power cut may lose or damage the file. `publish` gets the temporary path and `path`.
    """
    temporary = path.parent / temporary_name()
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            with suppress(OSError):  # Some mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Tells `remove_abandoned` that the writer is alive.
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        publish(temporary, path)  # After closing, because mounted object stores upload on close.
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def atomic_upload(call: Callable[..., object], path: str, upload: Callable[[str], object]) -> None:
    """An atomic write on a remote filesystem with real folders, such as SFTP.

    `upload` writes the file at the path that it is given. `call(name, ...)` runs the fsspec method of that name.
    """
    folder = path.rpartition("/")[0]
    temporary = f"{folder}/{temporary_name()}"
    call("makedirs", folder, exist_ok=True)
    try:
        upload(temporary)
        call("mv", temporary, path)
    except Exception:
        with suppress(Exception):  # The first error is the one to report.
            call("rm_file", temporary)
        raise


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that killed writers left in a folder."""
    for temporary in folder.glob(TEMPORARY + "*"):
        with suppress(OSError), temporary.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            temporary.unlink()


def sync_folder(path: Path) -> None:
    """Make a folder's entries survive a power cut."""
    with suppress(PermissionError):  # A folder may be writable but not readable.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems can't sync a folder.
                raise
        finally:
            os.close(descriptor)

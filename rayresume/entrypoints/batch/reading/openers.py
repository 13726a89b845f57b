"""Makes a local file, a pipe or a URL into something that can be read from any place, as often as needed."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from rayresume.entrypoints.batch.reading.formats import PARQUET
from rayresume.errors import UsageError
from rayresume.storage.scratch import path_from_start
from rayresume.storage.urls import Url, local_path

CHANGED = "it was changed while the job was reading it"
HUB_RANGE = 2**25  # the bytes that one request takes of a file on the Hugging Face Hub
MAX_OPEN = 64  # This many local files stay open, and so can still be read if they are deleted or replaced.


class Ranges(io.RawIOBase):
    """A seekable file, made from a function that reads a range of bytes. Each instance has its own position."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        if stop <= self._position:
            return 0
        data = self._read(self._position, stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


Opener = Callable[[], Ranges]  # Each call opens the file at its start.


class Holder(ExitStack):
    """Keeps open what the files of one input need. All their copies share one file, as there may be thousands."""

    _num_files = 0

    @cached_property
    def _copies(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile())

    def copy(self, stream: IO[bytes]) -> Opener:
        """Copy a stream to the local disk."""
        offset = self._copies.tell()
        shutil.copyfileobj(stream, self._copies)
        self._copies.flush()
        size = self._copies.tell() - offset
        descriptor = self._copies.fileno()

        def read(start: int, stop: int) -> bytes:
            return os.pread(descriptor, stop - start, offset + start)

        return lambda: Ranges(read, size)

    def hold(self, path: Path) -> Opener:
        """Read a local file where it is. A read fails if the file has changed."""
        self._num_files += 1
        kept_open = None
        if self._num_files <= MAX_OPEN:
            kept_open = self.enter_context(path.open("rb"))
        version = path.stat()

        def read(start: int, stop: int) -> bytes:
            with ExitStack() as opened:
                file = kept_open or opened.enter_context(path.open("rb"))
                data = os.pread(file.fileno(), stop - start, start)
                now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (version.st_size, version.st_mtime_ns):
                raise UsageError(CHANGED)
            return data

        return lambda: Ranges(read, version.st_size)


def opener_of(url: Url, is_parquet: bool, holder: Holder) -> Opener:
    """Remote Parquet is read by byte range. Any other URL, or a pipe, is copied, as a job outlasts a connection."""
    path = local_path(url.text)
    if path is None:
        return _remote_opener(url, is_parquet, holder)
    if path.is_file():
        return holder.hold(path)
    with path.open("rb") as pipe:
        return holder.copy(pipe)


def _remote_opener(url: Url, is_parquet: bool, holder: Holder) -> Opener:
    version = url.status()
    size = version[0]

    def read(start: int, stop: int) -> bytes:
        data = url.read(start, stop)
        if len(data) != stop - start or url.status() != version:
            raise UsageError(CHANGED)
        return data

    # A server that ignores ranges answers this read with the whole file.
    if is_parquet and size and url.read(0, len(PARQUET)) == PARQUET:
        return lambda: Ranges(read, size)
    # The Hub's client hands a download's path to a library that may need a real path, which a nameless file lacks.
    if url.protocol == "hf" and size:
        return holder.copy(io.BufferedReader(Ranges(read, size), HUB_RANGE))
    with tempfile.TemporaryFile() as download:
        url.download(path_from_start(download), size)
        download.seek(0)
        return holder.copy(download)

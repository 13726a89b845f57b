"""One input file, to be read from its start as often as needed."""

import io
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

from rayresume.core.request import Json
from rayresume.entrypoints.batch.compression import decompressed, split_name
from rayresume.entrypoints.batch.reading import screening
from rayresume.entrypoints.batch.reading.formats import FORMATS, PARQUET, choose_reader, parquet_reader
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import RawRow
from rayresume.errors import MissingObjectError, UsageError
from rayresume.storage.scratch import path_from_start
from rayresume.storage.urls import Url, local_path

T = TypeVar("T")

DAMAGE = (OSError, EOFError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
CHANGED = "it was changed while the job was reading it"
HUB_RANGE = 2**25  # bytes that one request takes of a file on the Hugging Face Hub
MAX_OPEN = 64  # local files that stay open, and so can still be read if they are deleted or replaced


class Ranges(io.RawIOBase):
    """A seekable file, from a function that reads a range. Each has a position of its own."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._at + len(buffer))
        data = self._read(self._at, stop) if self._at < stop else b""
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)


class Holder(ExitStack):
    """What the files of one input keep open. Their copies share a file, as there may be thousands."""

    _num_open = 0

    @cached_property
    def _copies(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile())

    def copy(self, stream: IO[bytes]) -> Callable[[], Ranges]:
        start = self._copies.tell()
        shutil.copyfileobj(stream, self._copies)
        self._copies.flush()
        size, descriptor = self._copies.tell() - start, self._copies.fileno()
        return lambda: Ranges(lambda first, stop: os.pread(descriptor, stop - first, start + first), size)

    def hold(self, path: Path) -> Callable[[], Ranges]:
        self._num_open += 1
        held = self.enter_context(path.open("rb")) if self._num_open <= MAX_OPEN else None
        version = path.stat()

        def read(start: int, stop: int) -> bytes:
            with ExitStack() as opened:
                descriptor = (held or opened.enter_context(path.open("rb"))).fileno()
                data, now = os.pread(descriptor, stop - start, start), os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (version.st_size, version.st_mtime_ns):
                raise UsageError(CHANGED)
            return data

        return lambda: Ranges(read, version.st_size)


class InputFile:
    """Remote Parquet is read by byte range. Any other URL, or a pipe, is copied: a job outlasts a connection."""

    def __init__(
        self,
        url: Url,
        format: str | None,
        encoding: str | None,
        prompting: Prompting,
        holder: Holder,
        is_screened: bool,
    ) -> None:
        self.name, self.prompting, suffix = str(url), prompting, split_name(url.file_name)[0]
        with self.explain_errors():
            self._open = _opener(url, (format or FORMATS.get(suffix)) == "parquet", holder)
            self._is_parquet = format in (None, "parquet") and self._open().read(5) == PARQUET + b"\x15"
            # Parquet is read from its end, which a compressed stream can't reach cheaply.
            if not self._is_parquet and self._stream().read(4) == PARQUET and self._open().read(4) != PARQUET:
                self._open = holder.copy(self._stream())
            if self._is_parquet:
                self.reader = parquet_reader(self._stream(), prompting)
            else:
                self.reader = choose_reader(self._stream(), suffix, format, encoding, prompting, is_screened)
            if is_screened and not prompting.template:
                screening.check_columns(self.reader.columns or ())

    def raw_rows(self) -> Iterator[RawRow]:
        return self._read(self.reader.split)

    def cells(self) -> Iterator[Json]:
        """All the columns of each row."""
        return (self.prompting.partition | cells for cells in self._read(self.reader.cells))

    def screen(self, raw: RawRow, json_row: Json) -> None:
        """Refuse the file if this row shows that it would be misread. `json_row` is empty in a table."""
        try:
            screening.check_text(raw)
            if not self.prompting.template:
                screening.check_keys(json_row, raw.line, self.prompting.id_column)
        except UsageError:
            with self.explain_errors():  # too slow to enter for every row
                raise

    def _read(self, rows: Callable[[IO[bytes]], Iterator[T]]) -> Iterator[T]:
        with self.explain_errors():
            yield from rows(self._stream())

    def _stream(self) -> Any:
        # A buffer would read into the columns that aren't needed.
        return self._open() if self._is_parquet else decompressed(io.BufferedReader(self._open(), 2**18))

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, MissingObjectError):
            raise UsageError(f"The input {self.name} does not exist.") from None
        except DAMAGE as error:
            reason = str(error) if isinstance(error, UsageError) else getattr(error, "strerror", None)
            reason = reason or f"it is damaged or cut off ({str(error).rstrip('.')})"
            raise UsageError(f"Can't read {self.name}: {reason}{'.' * (not reason.endswith('?'))}") from None


def _opener(url: Url, is_parquet: bool, holder: Holder) -> Callable[[], Ranges]:
    path = local_path(url.text)
    if path is None:
        return _remote_opener(url, is_parquet, holder)
    if path.is_file():
        return holder.hold(path)
    with path.open("rb") as pipe:
        return holder.copy(pipe)


def _remote_opener(url: Url, is_parquet: bool, holder: Holder) -> Callable[[], Ranges]:
    version = url.status()
    size = version[0]

    def read(start: int, stop: int) -> bytes:
        data = url.read(start, stop)
        if len(data) != stop - start or url.status() != version:
            raise UsageError(CHANGED)
        return data

    if is_parquet and size and url.read(0, len(PARQUET)) == PARQUET:  # the server knows ranges
        return lambda: Ranges(read, size)
    if url.protocol == "hf" and size:  # the Hub's client hands a download's path to a library that may need a real one
        return holder.copy(io.BufferedReader(Ranges(read, size), HUB_RANGE))
    with tempfile.TemporaryFile() as download:
        url.download(path_from_start(download), size)
        download.seek(0)
        return holder.copy(download)

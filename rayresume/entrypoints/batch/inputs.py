"""A file of prompts at any URL, read as often as needed in bounded memory."""

import codecs
import io
import lzma
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash

from rayresume.core.request import Json
from rayresume.entrypoints.batch import json_files, tables
from rayresume.entrypoints.batch.compression import decompressed, split_name
from rayresume.entrypoints.batch.formats import FORMATS, PARQUET, choose_reader
from rayresume.entrypoints.batch.rows import Row, id_of, is_openai, located, openai_call, plain_request
from rayresume.entrypoints.batch.text import Record
from rayresume.errors import MissingObjectError, UsageError
from rayresume.storage.urls import Url, local_path

DAMAGE = (OSError, EOFError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
# Where a row's id comes from. Among rows with one id, the lowest keeps it.
GIVEN, INDEX, UNKNOWN = range(3)


class Input:
    """Opening reads the file once, for `count`, `digest` and repeated ids, and refuses one that can't be read through.

    `job_options` are the options of the whole job, which go before OpenAI's defaults.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        format: str | None = None,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        job_options: Mapping[str, Any] | None = None,
    ) -> None:
        if format not in (None, *FORMATS.values()):
            raise UsageError(f"Unknown format {format!r}. The formats are {', '.join(sorted({*FORMATS.values()}))}.")
        try:
            encoding = encoding and codecs.lookup(encoding).name
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UsageError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        url = Url(os.fspath(location), storage_options or {})
        self.name = str(url)
        self._job_options = job_options or {}
        with self._explained():
            self._file = _seekable_file(url)
            try:
                self._status = os.fstat(self._file.fileno())
                self._reader = choose_reader(self._stream(), split_name(url.file_name)[0], format, encoding)
                self._survey()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def rows(self, start: int = 0) -> Iterator[Row]:
        """The rows from index `start` on; the earlier ones are not parsed. Several iterators may be open at once."""
        with self._explained():
            for index, record in islice(enumerate(self._reader.records(self._stream())), start, None):
                yield self._row(index, record)

    def _row(self, index: int, record: Record) -> Row:
        id: str | int | None = None if self._has_ids else index
        openai = self._is_openai
        try:
            try:
                fields = self._fields(record)
            except UsageError:
                if self._has_ids and isinstance(record.content, str):
                    id = json_files.salvage_id(record.content)
                raise
            openai = is_openai(fields)
            given = id_of(fields)
            id = index if given is None else given
            if line := self._repeats[index]:
                problem = f"The id {id!r:.80}" if given is not None else f"The row has no id, and its index {index}"
                raise UsageError(f"{problem} is already the id of line {line}.")
            if self._reader.is_table:
                fields = {name: tables.typed(name, cell) for name, cell in fields.items()}
            if not openai:
                return Row(index, record.line, id, openai, plain_request(fields, id))
            call = openai_call(fields, self._job_options)
            return Row(index, record.line, id, openai, call.requests(id)[0], call=call)
        except UsageError as error:
            return Row(index, record.line, id, openai, error=located(record.line, str(error)))

    def _fields(self, record: Record) -> Json:
        if record.problem:
            raise UsageError(record.problem)
        return self._reader.fields(record.content)

    def _survey(self) -> None:
        """Holds 25 bytes a row, however long the ids are."""
        digest = xxhash.xxh3_128(self._reader.layout.encode(errors="surrogatepass"))
        hashes, origins, lines = bytearray(), bytearray(), array("q")
        kinds = [0, 0]  # how many rows are plain, and how many OpenAI's
        for index, record in enumerate(self._reader.records(self._stream())):
            try:
                fields = self._fields(record)
                kinds[is_openai(fields)] += 1
                id = id_of(fields)
                origin = INDEX if id is None else GIVEN
            except UsageError:
                id, origin = None, UNKNOWN
            digest.update(f"{record.content}\n".encode(errors="surrogatepass"))
            hashes += xxhash.xxh3_128_digest(str(index if id is None else id).encode())
            origins.append(origin)
            lines.append(record.line)
        if not lines:
            raise UsageError("it has no rows")
        self.count, self.digest = len(lines), digest.hexdigest()
        self._has_ids, self._is_openai = GIVEN in origins, kinds[True] > kinds[False]
        self._repeats = _repeats(hashes, origins, lines)

    def _stream(self) -> IO[bytes]:
        return decompressed(io.BufferedReader(_Cursor(self._file, self._status), 2**18))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, MissingObjectError):
            raise UsageError(f"The input {self.name} does not exist.") from None
        except DAMAGE as error:
            reason = str(error) if isinstance(error, UsageError) else getattr(error, "strerror", None)
            reason = reason or f"it is damaged or cut off ({str(error).rstrip('.')})"
            raise UsageError(f"Can't read {self.name}: {reason}.") from None


def _repeats(hashes: bytearray, origins: bytearray, lines: "array[int]") -> memoryview:
    """For each row, the line of the row that has its id, or 0 if the id is its own."""
    keys, origin = np.frombuffer(hashes, np.uint64).reshape(-1, 2), np.frombuffer(origins, np.uint8)
    order = np.lexsort((origin, keys[:, 0], keys[:, 1]))  # stable, so the earliest of equals comes first
    keys = keys[order]
    first = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
    owner = order[first][np.cumsum(first) - 1]
    repeats = np.zeros(len(order), np.int64)
    repeats[order[~first]] = np.frombuffer(lines, np.int64)[owner[~first]]
    return repeats.data


def _seekable_file(url: Url) -> IO[bytes]:
    """The file itself, or a nameless local copy: a job reads for longer than any connection lasts."""
    file: IO[bytes]
    if path := local_path(url.text):
        file = path.open("rb")
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file = _spooled(file, file)
    else:
        with tempfile.TemporaryDirectory(prefix="rayresume-") as folder:
            url.download(Path(folder, "input"), url.status()[0])
            file = Path(folder, "input").open("rb")  # noqa: SIM115 (it outlives its name)
    raw = io.BufferedReader(_Cursor(file, os.fstat(file.fileno())))
    try:
        stream = decompressed(raw)
        # Parquet is read from its end, which a compressed stream can't reach cheaply.
        return _spooled(stream, file) if stream is not raw and stream.peek(4).startswith(PARQUET) else file
    except BaseException:
        file.close()
        raise


def _spooled(stream: IO[bytes], original: IO[bytes]) -> IO[bytes]:
    with original:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return copy


class _Cursor(io.RawIOBase):
    """A position of its own in an open file, which must stay as it was."""

    def __init__(self, file: IO[bytes], status: os.stat_result) -> None:
        self._file, self._status, self._position = file, status, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._status.st_size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.fileno(), [buffer], self._position)
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise UsageError("it was changed while the job was reading it")
        self._position += count
        return count

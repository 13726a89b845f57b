"""A file of results at any URL. It appears whole or not at all."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.compression import compressing, split_name
from rayresume.entrypoints.batch.reading.formats import FORMATS
from rayresume.entrypoints.batch.writing.columns import OutputColumns
from rayresume.entrypoints.batch.writing.encoders import encode
from rayresume.errors import StoreError, UsageError
from rayresume.storage.atomic import atomic_write, remove_abandoned
from rayresume.storage.scratch import path_from_start
from rayresume.storage.urls import Url, local_path


class OutputFile:
    """The name's suffixes choose the format and the compression. "-" is standard output."""

    def __init__(self, location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self._url = Url(os.fspath(location), storage_options or {})
        self.name = str(self._url)
        # The path is None for a remote file.
        self._path = Path("/dev/stdout") if self._url.text == "-" else local_path(self._url.text)
        suffix, self._compression = split_name(self._url.file_name)
        self._format = FORMATS.get(suffix, "jsonl")
        if suffix in (".xlsx", ".xls", ".ods"):
            raise UsageError(f"Can't write {self.name}: spreadsheets are not supported. Use .csv.")

    def check(self, *inputs: str | os.PathLike[str]) -> None:
        """Refuse now what would otherwise fail, or destroy the input, after hours of work."""
        self.check_is_not(*inputs)
        try:
            if self._path is None:
                self._url.check_writable()
            elif self._path.is_dir() or self._url.text.endswith("/"):
                raise UsageError(f"The output {self.name} is a folder. Give a file's name, such as results.jsonl.")
            elif not self._is_stream():
                folder = self._path.resolve().parent
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"Can't write {self.name}: {error.strerror}.") from None

    def first_bytes(self, count: int) -> bytes:
        """The start of the local file that writing would replace. It is empty if there is no such file."""
        if self._path is None or self._is_stream() or not self._path.exists():
            return b""
        try:
            with self._path.open("rb") as file:
                return file.read(count)
        except OSError as error:
            raise UsageError(f"Can't replace {self.name}: {error.strerror}.") from None

    def write(self, rows: Iterable[Json], columns: OutputColumns | None = None) -> None:
        """Nothing is written if `rows` raises. A remote file is put together on the local disk first."""
        with self._writing() as file, compressing(file, self._compression, self._member()) as stream:
            encode(self._format, rows, columns or OutputColumns(), stream, self._folder())

    def write_bytes(self, data: bytes) -> None:
        """Write the bytes as they are, whatever the name's suffixes."""
        with self._writing() as file:
            file.write(data)

    @contextmanager
    def _writing(self) -> Iterator[IO[bytes]]:
        try:
            with self._publishing() as file:
                yield file
        except OSError as error:
            raise StoreError(f"Could not write {self.name}: {error.strerror or error}.") from error

    def check_is_not(self, *inputs: str | os.PathLike[str]) -> None:
        if any(self._is(os.fspath(location)) for location in inputs):
            raise UsageError(f"The output {self.name} is the input. Give it another name.")

    @contextmanager
    def _publishing(self) -> Iterator[IO[bytes]]:
        """A file to build the output in, which is published if the block ends without an error."""
        if self._path and not self._is_stream():
            path = self._path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned(path.parent)
            with atomic_write(path) as file:
                if path.exists():
                    shutil.copymode(path, file.name)
                yield file
            return
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            if self._path is None:
                self._url.upload(path_from_start(file))
            elif self._url.text in ("-", "/dev/stdout"):
                shutil.copyfileobj(file, sys.stdout.buffer)
                sys.stdout.buffer.flush()
            else:
                with self._path.open("wb") as device:
                    shutil.copyfileobj(file, device)

    def _folder(self) -> Path | None:
        """Where the output is put together. None is the temporary folder."""
        return self._path.resolve().parent if self._path and not self._is_stream() else None

    def _is_stream(self) -> bool:
        """Whether the output is a pipe or a device, which must be written to and not replaced."""
        assert self._path
        return self._path == Path("/dev/stdout") or (self._path.exists() and not self._path.is_file())

    def _is(self, location: str) -> bool:
        other = local_path(location)
        if self._path and other:
            return self._path.is_file() and other.is_file() and self._path.samefile(other)
        return str(Url(location)) == self.name

    def _member(self) -> str:
        """The name of the file within a zip archive."""
        return Path(self._url.file_name).stem

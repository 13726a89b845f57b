"""One input file on the local disk, to be read from its start as often as needed."""

import io
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from rayresume.entrypoints.batch.compression import decompressed, split_name
from rayresume.entrypoints.batch.formats import PARQUET, choose_reader
from rayresume.entrypoints.batch.text import RawRow
from rayresume.errors import MissingObjectError, UsageError
from rayresume.storage.urls import Url, local_path

DAMAGE = (OSError, EOFError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class InputFile:
    """`cleanup` closes it. A URL or a pipe is copied first: a job reads for longer than a connection lasts."""

    def __init__(self, url: Url, format: str | None, encoding: str | None, cleanup: ExitStack) -> None:
        self.name, self._cleanup = str(url), cleanup
        self._raw: IO[bytes] = io.BytesIO()
        with self.explain_errors():
            with tempfile.TemporaryDirectory(prefix="rayresume-") as folder:
                if not (path := local_path(url.text)):
                    url.download(path := Path(folder, "input"), url.status()[0])
                self._file: IO[bytes] = cleanup.enter_context(path.open("rb"))  # it stays readable when deleted
            if not self._file.seekable():
                self._use_copy(self._file)
            # Parquet is read from its end, which a compressed stream can't reach cheaply.
            if (stream := self._restart()) is not self._raw and stream.read(4) == PARQUET:
                self._use_copy(self._restart())
            self._first_version = self._version()
            self.reader = choose_reader(self._restart(), split_name(url.file_name)[0], format, encoding)

    def raw_rows(self) -> Iterator[RawRow]:
        """Starting an iterator ends the one before it."""
        with self.explain_errors():
            for row in self.reader.split(self._restart()):
                self._check_unchanged()
                yield row
            self._check_unchanged()

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, MissingObjectError):
            raise UsageError(f"The input {self.name} does not exist.") from None
        except DAMAGE as error:
            reason = str(error) if isinstance(error, UsageError) else getattr(error, "strerror", None)
            reason = reason or f"it is damaged or cut off ({str(error).rstrip('.')})"
            raise UsageError(f"Can't read {self.name}: {reason}.") from None

    def _restart(self) -> IO[bytes]:
        self._raw.close()  # all streams share the file's position, so an earlier one must not go on
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        self._raw = open(self._file.fileno(), "rb", 2**18, closefd=False)  # noqa: SIM115
        return decompressed(self._raw)

    def _use_copy(self, stream: IO[bytes]) -> None:
        self._file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, self._file)
        self._file.flush()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._version() != self._first_version:
            raise UsageError("it was changed while the job was reading it")

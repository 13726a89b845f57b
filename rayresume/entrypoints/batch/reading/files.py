"""One input file, to be read from its start as often as needed."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from rayresume.core.request import Json
from rayresume.entrypoints.batch.compression import decompressed, split_name
from rayresume.entrypoints.batch.reading import screening
from rayresume.entrypoints.batch.reading.formats import FORMATS, PARQUET, PARQUET_START, choose_reader, parquet_reader
from rayresume.entrypoints.batch.reading.openers import Holder, opener_of
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import RawRow
from rayresume.errors import MissingObjectError, UsageError
from rayresume.storage.urls import Url

T = TypeVar("T")

# The errors that a damaged file can cause. A UsageError is a ValueError, so it is among them.
DAMAGE = (OSError, EOFError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class InputFile:
    """A file with the reader for its format. If `is_screened`, a file that would be misread is refused."""

    def __init__(
        self,
        url: Url,
        format: str | None,
        encoding: str | None,
        prompting: Prompting,
        holder: Holder,
        is_screened: bool,
    ) -> None:
        self.name = str(url)
        self.prompting = prompting
        suffix, _ = split_name(url.file_name)
        named_format = format or FORMATS.get(suffix)
        with self.explain_errors():
            self._open = opener_of(url, named_format == "parquet", holder)
            self._is_parquet = format in (None, "parquet") and self._open().read(5) == PARQUET_START
            # Compressed Parquet is unpacked once, because Parquet is read from its end.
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
            with self.explain_errors():  # It is entered only here, as that is too slow to do for every row.
                raise

    def _read(self, rows: Callable[[IO[bytes]], Iterator[T]]) -> Iterator[T]:
        with self.explain_errors():
            yield from rows(self._stream())

    def _stream(self) -> Any:
        if self._is_parquet:  # A buffer would read into the columns that aren't needed.
            return self._open()
        return decompressed(io.BufferedReader(self._open(), 2**18))

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn an error from reading into a `UsageError` that names the file."""
        try:
            yield
        except (FileNotFoundError, MissingObjectError):
            raise UsageError(f"The input {self.name} does not exist.") from None
        except DAMAGE as error:
            reason = str(error) if isinstance(error, UsageError) else getattr(error, "strerror", None)
            reason = reason or f"it is damaged or cut off ({str(error).rstrip('.')})"
            if not reason.endswith("?"):
                reason += "."
            raise UsageError(f"Can't read {self.name}: {reason}") from None

"""A file of results at any URL. It appears whole or not at all, and the same rows give the same bytes."""

import csv
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.columns import SchemaColumns
from rayresume.entrypoints.batch.compression import compressing, split_name
from rayresume.entrypoints.batch.formats import FORMATS
from rayresume.errors import StoreError, UsageError
from rayresume.storage.atomic import atomic_write, remove_abandoned
from rayresume.storage.urls import Url, local_path

ROW_GROUP = 4096
FORMULA = re.compile(r"'*\s*[=+\-@]")  # also after apostrophes, so that ours can always be taken off again
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class OutputFile:
    """The name's suffixes choose the format and the compression. "-" is standard output."""

    def __init__(self, location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self._url = Url(os.fspath(location), storage_options or {})
        self.name = str(self._url)
        self._path = Path("/dev/stdout") if self._url.text == "-" else local_path(self._url.text)
        suffix, self._compression = split_name(self._url.file_name)
        self._format = FORMATS.get(suffix, "jsonl")
        if suffix in (".xlsx", ".xls", ".ods"):
            raise UsageError(f"Can't write {self.name}: spreadsheets are not supported. Use .csv.")

    def check(self, *inputs: str | os.PathLike[str]) -> None:
        """Refuse now what would otherwise fail, or destroy the input, after hours of work."""
        if any(self._is(os.fspath(location)) for location in inputs):
            raise UsageError(f"The output {self.name} is the input. Give it another name.")
        try:
            if self._path is None:
                self._url.check_writable()
            elif self._path.is_dir() or self._url.text.endswith("/"):
                raise UsageError(f"The output {self.name} is a folder. Give a file's name, such as results.jsonl.")
            elif not self._is_stream():
                (folder := self._path.resolve().parent).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"Can't write {self.name}: {error.strerror}.") from None

    def write(self, rows: Iterable[Json], schema: str | None = None) -> None:
        """Nothing is written if `rows` raises. A remote file is put together on the local disk first.

        `schema` is the job's `json_schema`, whose properties a table gets as columns.
        """
        try:
            with self._publishing() as file, compressing(file, self._compression, self._member()) as stream:
                self._encode(rows, SchemaColumns(schema), stream, Path(file.name).parent)
        except OSError as error:
            raise StoreError(f"Could not write {self.name}: {error.strerror or error}.") from error

    def _encode(self, rows: Iterable[Json], fields: SchemaColumns, stream: IO[bytes], folder: Path) -> None:
        if self._format in ("jsonl", "text"):
            for row in rows:
                stream.write(_json(row) + b"\n")
        elif self._format == "json":
            stream.write(b"[")
            for number, row in enumerate(rows):
                stream.write((b",\n" if number else b"\n") + _json(row))
            stream.write(b"\n]\n")
        else:
            # A table's columns and their types are known only after the last row.
            columns: dict[str, set[type]] = {}
            with tempfile.TemporaryFile(dir=folder) as spool:
                for row in rows:
                    row = row | (fields.cells(row.get("parsed")) if "text" in row else {})  # not OpenAI's rows
                    if isinstance(row.get("parsed"), str):  # the column is JSON, whatever a row's value is
                        row["parsed"] = _json(row["parsed"]).decode()
                    spool.write(_json(row) + b"\n")
                    for name, value in row.items():
                        columns.setdefault(name, fields.types.get(name, set())).update(_kind(value))
                spool.seek(0)
                if self._format == "parquet":
                    _write_parquet(map(json.loads, spool), columns, stream)
                else:
                    _write_csv(map(json.loads, spool), list(columns), stream, "," if self._format == "csv" else "\t")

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
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.seek(0)
            if self._path is None:
                self._url.upload(Path(file.name))
            elif self._url.text in ("-", "/dev/stdout"):
                shutil.copyfileobj(file, sys.stdout.buffer)
                sys.stdout.buffer.flush()
            else:
                with self._path.open("wb") as device:
                    shutil.copyfileobj(file, device)

    def _is_stream(self) -> bool:
        """A pipe or a device, which must be written to and not replaced."""
        assert self._path
        return self._path == Path("/dev/stdout") or (self._path.exists() and not self._path.is_file())

    def _is(self, location: str) -> bool:
        other = local_path(location)
        if self._path and other:
            return self._path.is_file() and other.is_file() and self._path.samefile(other)
        return str(Url(location)) == self.name

    def _member(self) -> str:
        return Path(self._url.file_name).stem


def _json(value: Any) -> bytes:
    text = _ENCODER.encode(value)
    if not text.isascii():
        for mark in "\x85\u2028\u2029":  # many readers take these for the end of a line
            text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="replace")


def _kind(value: Any) -> list[type]:
    return [] if value is None else [str if type(value) is int and abs(value) >= 2**63 else type(value)]


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _json(value).decode()


def _spreadsheet_cell(value: Any) -> str | None:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return "'" + value if isinstance(value, str) and FORMULA.match(value) else _cell(value)


def _write_csv(rows: Iterator[Json], names: list[str], stream: IO[bytes], delimiter: str) -> None:
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_spreadsheet_cell, names))
    writer.writerows([_spreadsheet_cell(row.get(name)) for name in names] for row in rows)
    text.detach()


def _write_parquet(rows: Iterator[Json], columns: dict[str, set[type]], stream: IO[bytes]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    scalars: list[tuple[set[type], Any]] = [
        ({int}, pyarrow.int64()),
        ({int, float}, pyarrow.float64()),
        ({bool}, pyarrow.bool_()),
    ]
    types = {name: arrow for name, kinds in columns.items() for fit, arrow in scalars[::-1] if kinds and kinds <= fit}
    types.pop("parsed", None)
    types |= dict.fromkeys(["logprobs", "prompt_logprobs"], pyarrow.list_(pyarrow.float64()))
    types["token_ids"] = pyarrow.list_(pyarrow.int64())
    schema = pyarrow.schema([(name, types.get(name, pyarrow.string())) for name in columns])
    with ParquetWriter(stream, schema) as writer:
        while group := list(islice(rows, ROW_GROUP)):
            cells = {name: [_typed(row.get(name), types.get(name)) for row in group] for name in columns}
            writer.write_table(pyarrow.table(cells, schema))


def _typed(value: Any, arrow_type: Any) -> Any:
    if arrow_type is None:
        return _cell(value)
    return float(value) if type(value) is int and arrow_type == "double" else value  # Arrow refuses to round

"""Which format an input has, and so how to split it into rows and parse one."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch import csv_files, json_files, tables
from rayresume.entrypoints.batch.text import RawRow, check_decoded, filled_lines, open_text
from rayresume.errors import UsageError

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": "text"},
}
HEAD = 2**18
PARQUET = b"PAR1"
# A NUL in or right after the first line, or the line break of UTF-16 read in the wrong byte order.
NOT_TEXT = re.compile(r"[^\n]{0,63}\0|[^\n]*(\n\0[^\0]|\u0a00)")


@dataclass(frozen=True)
class FormatReader:
    layout: str  # the format and the columns, for the digest
    split: Callable[[IO[bytes]], Iterator[RawRow]]
    fields: Callable[[Any], Json]  # parses a raw row's content
    columns: list[str] | None = None  # of a table


def choose_reader(stream: IO[bytes], suffix: str, format: str | None, encoding: str | None) -> FormatReader:
    start = stream.read(HEAD)
    named = format or FORMATS.get(suffix)
    if named == "parquet" or (start.startswith(PARQUET + b"\x15") and not format):
        tables.check_columns(names := tables.parquet_names(stream))
        return FormatReader("parquet", tables.parquet_rows, tables.without_nulls, names)

    def text(stream: IO[bytes], newline: str | None = None) -> IO[str]:
        return open_text(stream, start, encoding, newline)

    head = text(io.BytesIO(start)).read()
    if not head.strip() and len(start) < HEAD:
        raise UsageError("it is empty")
    if NOT_TEXT.match(head):
        raise UsageError("it is not text. If it is, give its encoding, such as utf-16-le")
    if not format and named in (None, "text"):
        apparent = _apparent_format(head, strictly=bool(named))
        if named and apparent != named:
            raise UsageError(f"it is named as text but reads like {apparent}. Give the format: {apparent} or text")
        named = apparent

    if named == "text":
        return FormatReader("text", lambda stream: filled_lines(text(stream)), _line)
    if named in ("json", "jsonl"):
        if json_files.is_lines(head):
            return FormatReader("json", lambda stream: json_files.line_rows(text(stream)), _object)
        return FormatReader("json", lambda stream: json_files.array_rows(text(stream)), _element)
    header = csv_files.find_header(head)
    if header is None:
        first = head.strip().partition("\n")[0]
        raise UsageError(f"it has no header with a column named prompt or messages. It starts with {first!r:.100}")
    tables.check_columns(header.names)
    is_tsv = header.delimiter == "\t" or (named == "tsv" and len(header.names) == 1)
    reader = csv_files.CsvReader(header, maybe_unquoted=is_tsv and format != "csv")
    return FormatReader(
        f"table of {header.columns}",
        lambda stream: reader.rows(text(stream, newline="")),
        lambda cells: csv_files.csv_fields(cells, header),
        header.names,
    )


def _apparent_format(head: str, strictly: bool) -> str:
    """The format that the content suggests. With `strictly`, only clear signs count, as the name says text."""
    first = head.lstrip().partition("\n")[0]
    with suppress(UsageError):
        if tables.PROMPT_COLUMNS & _object(first).keys():
            return "jsonl"
    if not strictly and first.startswith(("{", "[")):
        return "json"
    header = csv_files.find_header(first if strictly else head)
    if header and (len(header.columns) > 1 or (not strictly and header.names == [first])):
        return "tsv" if header.delimiter == "\t" else "csv"
    return "text"


def _line(text: str) -> Json:
    return {"prompt": check_decoded(text).rstrip()}


def _object(text: str) -> Json:
    value = json_files.parse(text)
    if not isinstance(value, dict):
        raise UsageError(f'A row must be a JSON object, like {{"prompt": "Hello"}}, not {text!r:.40}.')
    return value


def _element(text: str) -> Json:
    return {"prompt": json_files.parse(text)} if text.startswith('"') else _object(text)

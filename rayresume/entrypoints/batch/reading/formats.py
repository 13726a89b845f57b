"""Which format an input has, and so how to split it into rows and parse one."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading import csv_files, csv_headers, json_files, parquet_files, screening, tables
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import RawRow, check_decoded, filled_lines, open_text, text_encoding
from rayresume.errors import UsageError

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
HEAD = 2**18  # the bytes at a file's start that its format is judged by
PARQUET = b"PAR1"
PARQUET_START = PARQUET + b"\x15"  # With the first byte of a page's header, it can't be the start of a text.
# A NUL in or right after the first line, or the line break of UTF-16 read in the wrong byte order.
NOT_TEXT = re.compile(r"[^\n]{0,63}\0|[^\n]*(\n\0[^\0]|\u0a00)")


@dataclass(frozen=True)
class FormatReader:
    """The functions that read one file."""

    layout: str  # the format and the columns, for the digest
    split: Callable[[IO[bytes]], Iterator[RawRow]]
    fields: Callable[[Any], Json]  # It parses a raw row's content.
    cells: Callable[[IO[bytes]], Iterator[Json]]  # It gives all the columns of each row that `split` gives.
    columns: list[str] | None = None  # a table's columns, or None for JSON and text
    types: Json = field(default_factory=dict)  # the Arrow type of each column of a Parquet file


def parquet_reader(stream: IO[bytes], prompting: Prompting) -> FormatReader:
    schema = parquet_files.schema_of(stream)
    names = schema.names
    prompting.check_columns(names)
    field_of = {names[place]: name for place, name in prompting.columns(names).items()}
    types = dict(zip(tables.distinct(names), schema.types, strict=True))
    return FormatReader(
        layout="parquet",
        split=partial(parquet_files.rows, field_of),
        fields=parquet_files.fields,
        cells=partial(parquet_files.cells, list(types)),
        columns=names,
        types=types,
    )


def _object_reader(
    layout: str, encoding: str, split_text: Callable[[IO[str]], Iterator[RawRow]], parse: Callable[[str], Json]
) -> FormatReader:
    """A reader for JSON or plain text, where each row is parsed into an object of its own."""

    def split(stream: IO[bytes]) -> Iterator[RawRow]:
        return split_text(open_text(stream, encoding))

    def cells_of(raw: RawRow) -> Json:
        if raw.problem:
            return {}
        try:
            return parse(raw.content)
        except UsageError:
            return {}

    return FormatReader(layout=layout, split=split, fields=parse, cells=lambda stream: map(cells_of, split(stream)))


def choose_reader(
    stream: IO[bytes], suffix: str, format: str | None, encoding: str | None, prompting: Prompting, is_screened: bool
) -> FormatReader:
    """Choose by the `format` that was given, or else by the name's `suffix`, or else by the content."""
    start = stream.read(HEAD)
    chosen = format or FORMATS.get(suffix)
    if chosen == "parquet" or (start.startswith(PARQUET_START) and not format):
        return parquet_reader(stream, prompting)

    encoding = text_encoding(start, encoding)
    head = open_text(io.BytesIO(start), encoding).read()
    _check_is_text(start, head, is_screened)
    if chosen is None:
        chosen = _apparent_format(head, prompting, strictly=False)
    elif chosen == "text" and not format:
        apparent = _apparent_format(head, prompting, strictly=True)
        if apparent != "text":
            raise UsageError(f"it is named as text but reads like {apparent}. Give the format: {apparent} or text")

    if chosen == "text":
        return _object_reader("text", encoding, filled_lines, _line)
    if chosen in ("json", "jsonl"):
        if json_files.is_lines(head):
            return _object_reader("json", encoding, json_files.line_rows, _object)
        return _object_reader("json", encoding, json_files.array_rows, _element)
    header = _checked_header(head, prompting)
    is_tsv = header.delimiter == "\t" or (chosen == "tsv" and len(header.names) == 1)
    return _table_reader(header, encoding, maybe_unquoted=is_tsv and format != "csv")


def _check_is_text(start: bytes, head: str, is_screened: bool) -> None:
    """`start` is a file's first bytes, and `head` their text."""
    if not head.strip() and len(start) < HEAD:
        raise UsageError("it is empty")
    if is_screened:
        screening.check_not_binary(start, head)
    if NOT_TEXT.match(head):
        raise UsageError("it is not text. If it is, give its --encoding, such as utf-16-le")
    if is_screened:
        screening.check_head(head)


def _checked_header(head: str, prompting: Prompting) -> csv_headers.TableHeader:
    header = csv_headers.find_header(head, prompting)
    if header is None:
        first = head.strip().partition("\n")[0]
        problem = "it has no header with a column named prompt or messages"
        raise UsageError(f"{problem}. It starts with {first!r:.100}. {tables.OR_TEMPLATE}")
    prompting.check_columns(header.names)
    return header


def _table_reader(header: csv_headers.TableHeader, encoding: str, maybe_unquoted: bool) -> FormatReader:
    reader = csv_files.CsvReader(header, maybe_unquoted)
    names = tables.distinct(header.names)

    def split(stream: IO[bytes]) -> Iterator[RawRow]:
        return reader.rows(open_text(stream, encoding, newline=""))

    def cells_of(raw: RawRow) -> Json:
        if raw.problem:
            return {}
        # A spreadsheet pads its rows with empty cells after the last named column. Those are left out.
        named = enumerate(zip(names, raw.content, strict=False))
        return {name: cell for place, (name, cell) in named if place < header.width or cell}

    return FormatReader(
        layout=f"table of {header.columns}",
        split=split,
        fields=lambda cells: csv_files.csv_fields(cells, header),
        cells=lambda stream: map(cells_of, split(stream)),
        columns=header.names,
    )


def _apparent_format(head: str, prompting: Prompting, strictly: bool) -> str:
    """The format that the content suggests. With `strictly`, only clear signs count, as the name says text."""
    first = head.lstrip().partition("\n")[0]
    with suppress(UsageError):
        if tables.PROMPT_COLUMNS & _object(first).keys():
            return "jsonl"
    if not strictly and first.startswith(("{", "[")):
        return "json"
    header = csv_headers.find_header(first if strictly else head, prompting)
    if header is None:
        return "text"
    table = "tsv" if header.delimiter == "\t" else "csv"
    if len(header.columns) > 1:
        return table
    if strictly:
        return "text"
    # A line of text has only the column "prompt", so a template that names another needs a table.
    needs_table = prompting.template and prompting.missing(["prompt"])
    if needs_table or header.names == [first]:
        return table
    return "text"


def _line(text: str) -> Json:
    return {"prompt": check_decoded(text).rstrip()}


def _object(text: str) -> Json:
    value = json_files.parse(text)
    if not isinstance(value, dict):
        raise UsageError(f'A row must be a JSON object, like {{"prompt": "Hello"}}, not {text!r:.40}.')
    return value


def _element(text: str) -> Json:
    """An element of a JSON array is a row, or only its prompt."""
    return {"prompt": json_files.parse(text)} if text.startswith('"') else _object(text)

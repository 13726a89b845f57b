"""Which format an input has, and so how to split it into rows and parse one."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading import csv_files, json_files, parquet_files, screening, tables
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import RawRow, check_decoded, filled_lines, open_text, text_encoding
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
    cells: Callable[[IO[bytes]], Iterator[Json]]  # all the columns of each row that `split` gives
    columns: list[str] | None = None  # of a table
    types: Json = field(default_factory=dict)  # of Parquet's


def parquet_reader(stream: IO[bytes], prompting: Prompting) -> FormatReader:
    schema = parquet_files.schema_of(stream)
    prompting.check_columns(names := schema.names)
    read = {names[place]: name for place, name in prompting.columns(names).items()}
    types = dict(zip(tables.distinct(names), schema.types, strict=True))
    rows, cells = partial(parquet_files.rows, read), partial(parquet_files.cells, list(types))
    return FormatReader("parquet", rows, parquet_files.fields, cells, names, types)


def _object_reader(layout: str, split: Callable[[IO[bytes]], Iterator[RawRow]], parse: Any) -> FormatReader:
    def cells(raw: RawRow) -> Json:
        with suppress(UsageError):
            return {} if raw.problem else parse(raw.content)
        return {}

    return FormatReader(layout, split, parse, lambda stream: map(cells, split(stream)))


def choose_reader(
    stream: IO[bytes], suffix: str, format: str | None, encoding: str | None, prompting: Prompting, is_screened: bool
) -> FormatReader:
    start, named = stream.read(HEAD), format or FORMATS.get(suffix)
    if named == "parquet" or (start.startswith(PARQUET + b"\x15") and not format):
        return parquet_reader(stream, prompting)

    text = partial(open_text, encoding=text_encoding(start, encoding))
    head = text(io.BytesIO(start)).read()
    if not head.strip() and len(start) < HEAD:
        raise UsageError("it is empty")
    if is_screened:
        screening.check_not_binary(start, head)
    if NOT_TEXT.match(head):
        raise UsageError("it is not text. If it is, give its --encoding, such as utf-16-le")
    if is_screened:
        screening.check_head(head)
    if not format and named in (None, "text"):
        apparent = _apparent_format(head, prompting, strictly=bool(named))
        if named and apparent != named:
            raise UsageError(f"it is named as text but reads like {apparent}. Give the format: {apparent} or text")
        named = apparent

    if named == "text":
        return _object_reader("text", lambda stream: filled_lines(text(stream)), _line)
    if named in ("json", "jsonl"):
        if json_files.is_lines(head):
            return _object_reader("json", lambda stream: json_files.line_rows(text(stream)), _object)
        return _object_reader("json", lambda stream: json_files.array_rows(text(stream)), _element)
    header = csv_files.find_header(head, prompting)
    if header is None:
        first = head.strip().partition("\n")[0]
        problem = "it has no header with a column named prompt or messages"
        raise UsageError(f"{problem}. It starts with {first!r:.100}. {tables.OR_TEMPLATE}")
    prompting.check_columns(header.names)
    is_tsv = header.delimiter == "\t" or (named == "tsv" and len(header.names) == 1)
    reader = csv_files.CsvReader(header, maybe_unquoted=is_tsv and format != "csv")
    names = tables.distinct(header.names)

    def split(stream: IO[bytes]) -> Iterator[RawRow]:
        return reader.rows(text(stream, newline=""))

    def cells(raw: RawRow) -> Json:
        named = enumerate(zip(names, () if raw.problem else raw.content, strict=False))
        return {name: cell for place, (name, cell) in named if place < header.width or cell}  # not a sheet's padding

    return FormatReader(
        f"table of {header.columns}",
        split,
        lambda cells: csv_files.csv_fields(cells, header),
        lambda stream: map(cells, split(stream)),
        header.names,
    )


def _apparent_format(head: str, prompting: Prompting, strictly: bool) -> str:
    """The format that the content suggests. With `strictly`, only clear signs count, as the name says text."""
    first = head.lstrip().partition("\n")[0]
    with suppress(UsageError):
        if tables.PROMPT_COLUMNS & _object(first).keys():
            return "jsonl"
    if not strictly and first.startswith(("{", "[")):
        return "json"
    header = csv_files.find_header(first if strictly else head, prompting)
    is_wide = header and prompting.template and prompting.missing(["prompt"]) and not strictly
    if header and (is_wide or len(header.columns) > 1 or (not strictly and header.names == [first])):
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

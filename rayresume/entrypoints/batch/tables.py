"""Rows from CSV, TSV and Parquet."""

import csv
import logging
import math
import re
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from rayresume.core.fields import OPTION_NAMES, invalid, suggestion
from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.entrypoints.batch import json_files
from rayresume.entrypoints.batch.text import MAX_ROW, TOO_LONG, RawRow, check_decoded, lines
from rayresume.errors import UsageError

log = logging.getLogger("rayresume")

PROMPT_COLUMNS = {"prompt", "messages", "body"}
HEADER_LINES = 50
NO_DELIMITER = "\x1f"
REAL_OPTIONS = {name for name, field in Options.model_fields.items() if field.annotation is float}
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"}  # how tools write an empty cell
DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def _normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("#\"'").strip().lower())


def _columns(names: Sequence[str]) -> dict[int, str]:
    """The fields that we read, by position."""
    normal = [_normal(name) for name in names]
    wrapped = "body" in normal and not {"prompt", "messages"} & set(normal)
    known = (
        {"custom_id", "method", "url", "body"} if wrapped else {"id", "custom_id", "prompt", "messages", *OPTION_NAMES}
    )
    return {place: name for place, name in enumerate(normal) if name in known}


def check_columns(names: Sequence[str]) -> None:
    used = _columns(names)
    if not PROMPT_COLUMNS & set(used.values()):
        raise UsageError(f"it has no column named prompt or messages, only {list(names)!r:.200}")
    for name in used.values():
        if list(used.values()).count(name) > 1:
            raise UsageError(f"it has two columns named {name!r}")
    others = [name for place, name in enumerate(names) if place not in used and name.strip()]
    for name in others:
        if hint := suggestion(_normal(name), OPTION_NAMES, cutoff=0.82):
            raise UsageError(f"its column {name!r} is not an option.{hint} Rename or remove it")
    if others:
        log.warning("Ignoring the input's columns %.200s.", ", ".join(map(repr, others)))


@dataclass(frozen=True)
class TableHeader:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    columns: dict[int, str]


def find_header(head: str) -> TableHeader | None:
    """The line and the delimiter that name most of our columns. A title or notes may come first."""
    found = []
    for number, line in enumerate(head.split("\n")[:HEADER_LINES], 1):
        for delimiter in (NO_DELIMITER, *",;\t|"):
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if PROMPT_COLUMNS & set((columns := _columns(names)).values()):
                    spaced = delimiter != "\t" and line.count(delimiter + " ") == len(names) - 1 > 0
                    found.append(TableHeader(number, names, delimiter, spaced, columns))
    return max(found, key=lambda header: len(header.columns), default=None)


def csv_rows(text: IO[str], header: TableHeader) -> Iterator[RawRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    source = (record for record in lines(text) if record.line > header.line)
    taken: list[RawRow] = []  # the lines of the row being read
    returned: deque[RawRow] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while record := returned.popleft() if returned else next(source, None):
            size = len(record.content) + (size if taken else 0)
            taken.append(record)
            if len(taken) > 1 and (record.problem or size > MAX_ROW):
                raise UsageError(f"the quoted cell on line {taken[0].line} runs on for over {MAX_ROW:,} characters")
            yield "-" if record.problem else record.content

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
                if "".join(cells).strip().strip("\x1a") and cells != header.names:
                    yield RawRow(taken[0].line, cells, taken[0].problem)
                taken.clear()
            return
        except csv.Error:
            # A stray quote spoils one line, and must not swallow the rows after it.
            first, *rest = taken
            taken.clear()
            returned.extendleft(reversed(rest))
            if header.delimiter in ("\t", NO_DELIMITER):  # such files are often written with no quoting at all
                yield RawRow(first.line, first.content.removesuffix("\n").split(header.delimiter))
            else:
                yield RawRow(first.line, [], 'A quoted cell does not close. Write a quote within a cell as "".')


def csv_fields(cells: list[str], header: TableHeader) -> Json:
    width = max(place for place, name in enumerate(header.names) if name.strip()) + 1
    if "".join(cells[width:]).strip():
        raise UsageError(f"The row has more cells than the header. Put quotes around text with a {header.delimiter!r}.")
    fields = {name: check_decoded(cells[place]) for place, name in header.columns.items() if place < len(cells)}
    return {name: cell for name, cell in fields.items() if cell.strip() or (cell and name == "stop")}


def typed(name: str, cell: Any) -> Any:
    """What a table's cell stands for. Text in an option's column may be a number or JSON."""
    if not isinstance(cell, str) or name == "prompt":
        return cell
    text = cell.strip()
    if name in ("stop", "stop_strings"):
        return json_files.parse(text) if text.startswith(('["', "[]")) else cell
    if text.startswith(("[", "{")):
        return json_files.parse(text)
    if name not in OPTION_NAMES or name == "adapter":
        return text
    text = "".join(unicodedata.normalize("NFKC", text).split())
    if THOUSANDS.fullmatch(text) and ("," in text or name not in REAL_OPTIONS):
        raise invalid(name, text, "the separator could mark decimals or thousands. Write it like 1000 or 0.5")
    number = text.replace(",", ".")
    if DECIMAL.fullmatch(number) and not number.lstrip("+-").isdigit():
        if name == "seed" and abs(float(number)) >= 10**15:
            raise invalid(name, text, "a spreadsheet has rounded it. Store the column as text")
        return float(number)
    return None if text.lower() in MISSING else text


def parquet_names(stream: IO[bytes]) -> list[str]:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream).schema_arrow.names


def parquet_rows(stream: IO[bytes]) -> Iterator[RawRow]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)  # otherwise a whole row group is read at once
    names = file.schema_arrow.names
    columns = {names[place]: name for place, name in _columns(names).items()}
    number = 0
    for batch in file.iter_batches(batch_size=128, columns=list(columns), use_threads=False):
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            fields = {columns[name]: value for name, value in row.items()}
            too_long = batch.get_total_buffer_size() > MAX_ROW and len(repr(fields)) > MAX_ROW
            yield RawRow(number, {}, TOO_LONG) if too_long else RawRow(number, fields)


def without_nulls(value: Any) -> Any:
    """Drop nulls: Parquet fills in a null for each field that only other rows have."""
    if isinstance(value, dict):
        present = ((name, without_nulls(item)) for name, item in value.items())
        return {name: item for name, item in present if item is not None}
    if isinstance(value, list):
        return list(map(without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value

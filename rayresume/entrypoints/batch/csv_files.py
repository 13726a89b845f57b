"""Rows from CSV and TSV. A valid file reads as the `csv` module reads it, and a stray quote spoils only its own line."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from rayresume.core.request import Json
from rayresume.entrypoints.batch.tables import PROMPT_COLUMNS, known_columns
from rayresume.entrypoints.batch.text import MAX_ROW, RawRow, check_decoded, lines
from rayresume.errors import UsageError

HEADER_LINES = 50
NO_DELIMITER = "\x1f"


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
                if PROMPT_COLUMNS & set((columns := known_columns(names)).values()):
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
                yield RawRow(first.line, first.content.rstrip("\r\n").split(header.delimiter))
            else:
                yield RawRow(first.line, [], 'A quoted cell does not close. Write a quote within a cell as "".')


def csv_fields(cells: list[str], header: TableHeader) -> Json:
    width = max(place for place, name in enumerate(header.names) if name.strip()) + 1
    if "".join(cells[width:]).strip():
        raise UsageError(f"The row has more cells than the header. Put quotes around text with a {header.delimiter!r}.")
    fields = {name: check_decoded(cells[place]) for place, name in header.columns.items() if place < len(cells)}
    return {name: cell for name, cell in fields.items() if cell.strip() or (cell and name == "stop")}

"""Rows from CSV and TSV. A valid file reads as the `csv` module reads it, and a stray quote spoils only its own line."""

import csv
import tempfile
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Literal

from rayresume.core.request import Json
from rayresume.entrypoints.batch.tables import PROMPT_COLUMNS, known_columns
from rayresume.entrypoints.batch.text import BOM, MAX_ROW, RawRow, check_decoded, lines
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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 2))
    found = []
    for number, line in enumerate(head.split("\n")[:HEADER_LINES], 1):
        for delimiter in (NO_DELIMITER, *",;\t|"):
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if PROMPT_COLUMNS & set((columns := known_columns(names)).values()):
                    spaced = delimiter != "\t" and line.count(delimiter + " ") == len(names) - 1 > 0
                    found.append(TableHeader(number, names, delimiter, spaced, columns))
    return max(found, key=lambda header: len(header.columns), default=None)


class CsvReader:
    def __init__(self, header: TableHeader) -> None:
        self.header = header
        self._dialect = csv.reader([], delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True).dialect

    def rows(self, text: IO[str]) -> Iterator[RawRow]:
        for row in self._split(line for line in lines(text) if line.line > self.header.line):
            if row.problem or ("".join(row.content).strip().strip("\x1a") and row.content != self.header.names):
                yield row

    def _split(self, source: Iterator[RawRow]) -> Iterator[RawRow]:
        line = next(source, None)
        while line:
            if line.problem or self._ending(line.content.lstrip(BOM)) != "open":
                yield self._single(line)
                line = next(source, None)
            else:
                line = yield from self._open_cell(line, source)

    def _open_cell(self, first: RawRow, source: Iterator[RawRow]) -> Generator[RawRow, None, RawRow | None]:
        """`first` ends inside quotes. Yields the rows up to where they close or break, and returns the next line."""
        too_long = UsageError(f"the quoted cell on line {first.line} runs on for over {MAX_ROW:,} characters")
        # Only a later line can show that the quote is stray. The lines up to there wait on disk if they are many.
        with tempfile.SpooledTemporaryFile(2**20, "w+", encoding="utf-8", errors="surrogatepass", newline="") as held:
            size, ending = len(first.content), "open"
            while line := next(source, None):
                if line.problem:
                    raise too_long
                if '"' in line.content and (ending := self._ending('"' + line.content)) == "broken":
                    break
                size += held.write(line.content)
                if ending == "closed":
                    break
            held.seek(0)
            if ending != "closed":
                # A quote that opens on a held line would break at the same place, so each is a row of its own.
                yield self._single(first)
                yield from (self._single(RawRow(number, text)) for number, text in enumerate(held, first.line + 1))
                return line
            if size > MAX_ROW:
                raise too_long
            yield RawRow(first.line, next(csv.reader([first.content.lstrip(BOM), *held], self._dialect)))
        return next(source, None)

    def _ending(self, text: str) -> Literal["closed", "open", "broken"]:
        """Whether a line ends its row, ends inside quotes, or has text after a closing quote."""
        if '"' not in text:
            return "closed"
        reader = csv.reader([text, '"'], self._dialect)
        try:
            next(reader)
        except csv.Error:
            return "broken"
        return "closed" if reader.line_num == 1 else "open"

    def _single(self, line: RawRow) -> RawRow:
        """A line as a row of its own."""
        if line.problem:
            return line._replace(content=["-"])
        text = line.content.lstrip(BOM)
        try:
            return RawRow(line.line, next(csv.reader([text], self._dialect)))
        except csv.Error:
            if self.header.delimiter in ("\t", NO_DELIMITER):  # such files are often written with no quoting at all
                return RawRow(line.line, text.rstrip("\r\n").split(self.header.delimiter))
            return RawRow(line.line, [], 'A quoted cell does not close. Write a quote within a cell as "".')


def csv_fields(cells: list[str], header: TableHeader) -> Json:
    width = max(place for place, name in enumerate(header.names) if name.strip()) + 1
    if "".join(cells[width:]).strip():
        raise UsageError(f"The row has more cells than the header. Put quotes around text with a {header.delimiter!r}.")
    fields = {name: check_decoded(cells[place]) for place, name in header.columns.items() if place < len(cells)}
    return {name: cell for name, cell in fields.items() if cell.strip() or (cell and name == "stop")}

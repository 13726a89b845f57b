"""Rows from CSV and TSV. A valid file reads as the `csv` module reads it, and a stray quote spoils only its line."""

import csv
import io
import logging
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import IO, Literal

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import BOM, MAX_ROW, RawRow, check_decoded, lines
from rayresume.errors import UsageError

log = logging.getLogger("rayresume")

HEADER_LINES = 50
TITLE_NOTES = 2  # more lines than this below a title are likely to be rows
NO_DELIMITER = "\udcfe"  # of a table with one column; no decoded text holds it
DELIMITERS = (NO_DELIMITER, *",;\t|")


@dataclass(frozen=True)
class TableHeader:
    line: int  # its last line, from 1
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    columns: dict[int, str]
    has_title: bool

    @cached_property
    def width(self) -> int:
        return max(place for place, name in enumerate(self.names) if name.strip()) + 1


def find_header(head: str, prompting: Prompting) -> TableHeader | None:
    """The first row that names a prompt's column, unless that row is a title above the real header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 2))
    texts, header, start = io.StringIO(head).readlines(), None, 0
    while start < min(len(texts), HEADER_LINES):
        # Above the header, a quote that never closes is part of a title. Below it, the cell may close after `head`.
        readings = [_as_header(texts, start, delimiter, prompting, strict=not header) for delimiter in DELIMITERS]
        named = [reading for reading in readings if prompting.marks_header(reading.columns)]
        found = max(named, key=lambda reading: len(reading.columns), default=None)
        if found and (not header or _is_title(header, found, texts[header.line : start])):
            header = found
        # Step over the whole row, so as never to look inside a quoted cell.
        start = max(reading.line for reading in readings if not header or reading.delimiter == header.delimiter)
    return _header_for_template(texts, header, prompting) if prompting.template else header


def _header_for_template(texts: list[str], named: TableHeader | None, prompting: Prompting) -> TableHeader:
    """A template's name may be mistyped, and then be in no row or in a row of data. A full row above is the header."""
    if named and (len(named.columns) > 1 or _is_set_apart(texts[: named.line - 1], named.delimiter)):
        return named  # a row of data is unlikely to be either, so what is above is a title
    starts = range(min(len(texts), named.line - 1 if named else HEADER_LINES))
    delimiters = [named.delimiter] if named else DELIMITERS
    rows = [_as_header(texts, start, delimiter, prompting, strict=True) for start in starts for delimiter in delimiters]
    widest = max(rows, key=lambda row: sum(bool(name.strip()) for name in row.names), default=named)
    assert widest is not None
    return widest if not named or 1 < named.width <= sum(bool(name.strip()) for name in widest.names) else named


def _is_set_apart(above: list[str], delimiter: str) -> bool:
    """Whether the lines are one block and then a gap. A file with a blank line after each row has more gaps."""
    filled = [bool(text.replace(delimiter, "").strip()) for text in above]
    return filled[-1:] == [False] and sum(one and not other for one, other in pairwise(filled)) == 1


def _as_header(texts: list[str], start: int, delimiter: str, prompting: Prompting, strict: bool) -> TableHeader:
    reader = csv.reader(islice(texts, start, None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        names = next(reader)
    except csv.Error:
        names = next(reader := csv.reader([texts[start].rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
    spaced = delimiter != "\t" and texts[start].count(delimiter + " ") == len(names) - 1 > 0
    has_title = any(text.strip() and not text.startswith("sep=") for text in texts[:start])
    return TableHeader(start + reader.line_num, names, delimiter, spaced, prompting.columns(names), has_title)


def _is_title(first: TableHeader, later: TableHeader, between: list[str]) -> bool:
    """Whether `first` is a title, such as "Prompt", and `later` the header. Otherwise `later` is one of the rows."""
    if len(later.columns) <= len(first.columns):
        return False
    filled = [bool(text.replace(first.delimiter, "").strip()) for text in between]
    set_apart = filled[-1:] == [False]
    delimiter = "," if first.delimiter == NO_DELIMITER else first.delimiter
    if not set_apart and (later.delimiter != delimiter or later.width <= first.width):
        if first.delimiter == NO_DELIMITER and not between:
            log.warning("Reading line %d of the input as a prompt. If it is the header, remove the title.", later.line)
        return False  # it is a valid row under `first`
    if sum(filled) > (TITLE_NOTES if set_apart else 0):
        raise UsageError(
            f"both line {first.line} and line {later.line} could be its header. "
            f"Remove the lines above line {later.line}, or put quotes around it if it is a prompt"
        )
    return True


class CsvReader:
    """`maybe_unquoted` is for TSV, which many programs write with no quoting, so that a quote is only text."""

    def __init__(self, header: TableHeader, maybe_unquoted: bool) -> None:
        self.header, self._maybe_unquoted = header, maybe_unquoted
        self._warned: set[str] = set()
        self._dialect = csv.reader([], delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True).dialect
        if header.has_title:
            log.warning("Taking line %d for the input's header, and skipping the lines above it.", header.line)

    def rows(self, text: IO[str]) -> Iterator[RawRow]:
        for row in self._split(line for line in lines(text) if line.line > self.header.line):
            if row.content == self.header.names and len(row.content) > 1:  # files joined with `cat`
                self._warn_once("Skipping line %d of the input, and any later line that repeats its header.", row.line)
            elif row.problem or not _is_blank(row.content):
                yield row

    def _warn_once(self, message: str, line: int) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, line)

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
            yield self._parsed(first.line, [first.content.lstrip(BOM), *held])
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
            return line._replace(content=["-"])  # the digest has this in place of an overlong row
        text = line.content.lstrip(BOM)
        try:
            return self._parsed(line.line, [text])
        except csv.Error:
            if self.header.delimiter in ("\t", NO_DELIMITER):  # such files are often written with no quoting at all
                return RawRow(line.line, text.rstrip("\r\n").split(self.header.delimiter))
            return RawRow(line.line, [], 'A quoted cell does not close. Write a quote within a cell as "".')

    def _parsed(self, line: int, texts: list[str]) -> RawRow:
        cells = next(csv.reader(texts, self._dialect))
        if self._maybe_unquoted and '"' in texts[0] and (len(texts) > 1 or len(cells) != len(self.header.names)):
            self._check_quoting(line, texts)
        if len(self.header.names) == 1 and texts[0].startswith('"') and _is_blank(cells):
            return RawRow(line, cells, "The row's only cell is empty.")  # quoted to tell it from a blank line
        return RawRow(line, cells)

    def _check_quoting(self, line: int, texts: list[str]) -> None:
        """Tell the user if lines that read as one quoted row are also whole rows without quoting."""
        tabs = len(self.header.names) - 1
        # A line that starts with a tab is more likely indented code in a cell.
        if not all(text.count("\t") == tabs and text[0] != "\t" for text in texts if text.strip()):
            return
        if tabs:
            raise UsageError(
                f"the quote on line {line} may open a cell that holds tabs, or be text in a file with no quoting. "
                "If cells are quoted, give the format csv. If not, save the file with quoting, or as JSON Lines"
            )
        # With one column, every valid cell of several lines looks like this, so the file can't be refused.
        self._warn_once(
            "Reading the quoted text on line %d and the lines after it as one prompt. "
            "If each line is a prompt, remove the header and give the format text.",
            line,
        )


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip().strip("\x1a")


def csv_fields(cells: list[str], header: TableHeader) -> Json:
    # The last columns may have no names. But a space after the delimiter shows text that lacks its quotes.
    unnamed = "".join(cells[header.width :])
    if unnamed.strip() and (len(cells) != len(header.names) or cells[header.width].startswith(" ")):
        raise UsageError(f"The row has more cells than the header. Put quotes around text with a {header.delimiter!r}.")
    fields = {name: check_decoded(cells[place]) for place, name in header.columns.items() if place < len(cells)}
    data = {name: fields.get(name, "") for name in header.columns.values() if name.startswith("{")}
    return {name: cell for name, cell in fields.items() if cell.strip() or (cell and name == "stop")} | data

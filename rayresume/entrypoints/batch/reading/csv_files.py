"""Rows from CSV and TSV. A valid file reads as the `csv` module reads it, and a stray quote spoils only its line."""

import csv
import logging
import tempfile
from collections.abc import Generator, Iterator
from typing import IO, Literal

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.csv_headers import NO_DELIMITER, TableHeader
from rayresume.entrypoints.batch.reading.text import BOM, MAX_ROW, RawRow, check_decoded, lines
from rayresume.errors import UsageError

log = logging.getLogger("rayresume")


class CsvReader:
    """Splits a table into rows.

    `maybe_unquoted` is for TSV. Many programs write that with no quoting, so that a quote in it is only text.
    """

    def __init__(self, header: TableHeader, maybe_unquoted: bool) -> None:
        self.header = header
        self._maybe_unquoted = maybe_unquoted
        self._warned: set[str] = set()
        self._dialect = csv.reader([], delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True).dialect
        if header.has_title:
            log.warning("Taking line %d for the input's header, and skipping the lines above it.", header.line)

    def rows(self, text: IO[str]) -> Iterator[RawRow]:
        below_header = (line for line in lines(text) if line.line > self.header.line)
        for row in self._split(below_header):
            if row.content == self.header.names and len(row.content) > 1:  # The file was joined from several.
                self._warn_once("Skipping line %d of the input, and any later line that repeats its header.", row.line)
            elif row.problem or not _is_blank(row.content):
                yield row

    def _warn_once(self, message: str, line: int) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, line)

    def _split(self, source: Iterator[RawRow]) -> Iterator[RawRow]:
        """Turn lines into rows. A row has several lines if a quoted cell does."""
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
        with tempfile.SpooledTemporaryFile(2**20, "w+", encoding="utf-8", errors="surrogatepass", newline="") as spool:
            size = len(first.content)
            ending = "open"
            while line := next(source, None):
                if line.problem:
                    raise too_long
                if '"' in line.content:
                    ending = self._ending('"' + line.content)  # The added quote stands for the cell that is open.
                if ending == "broken":
                    break
                size += spool.write(line.content)
                if ending == "closed":
                    break
            spool.seek(0)
            if ending != "closed":
                # A quote that opens on a waiting line would break at the same place, so each is a row of its own.
                yield self._single(first)
                for number, text in enumerate(spool, first.line + 1):
                    yield self._single(RawRow(number, text))
                return line
            if size > MAX_ROW:
                raise too_long
            yield self._parsed(first.line, [first.content.lstrip(BOM), *spool])
        return next(source, None)

    def _ending(self, text: str) -> Literal["closed", "open", "broken"]:
        """Whether a line ends its row, ends inside quotes, or has text after a closing quote."""
        if '"' not in text:
            return "closed"
        # The reader takes the second line only if the first leaves a quote open.
        reader = csv.reader([text, '"'], self._dialect)
        try:
            next(reader)
        except csv.Error:
            return "broken"
        return "closed" if reader.line_num == 1 else "open"

    def _single(self, line: RawRow) -> RawRow:
        """A line as a row of its own."""
        if line.problem:
            return line._replace(content=["-"])  # The digest has this in place of a row that is too long.
        text = line.content.lstrip(BOM)
        try:
            return self._parsed(line.line, [text])
        except csv.Error:
            if self.header.delimiter in ("\t", NO_DELIMITER):  # Such files are often written with no quoting at all.
                return RawRow(line.line, text.rstrip("\r\n").split(self.header.delimiter))
            return RawRow(line.line, [], 'A quoted cell does not close. Write a quote within a cell as "".')

    def _parsed(self, line: int, texts: list[str]) -> RawRow:
        cells = next(csv.reader(texts, self._dialect))
        if self._maybe_unquoted and '"' in texts[0] and (len(texts) > 1 or len(cells) != len(self.header.names)):
            self._check_quoting(line, texts)
        if len(self.header.names) == 1 and texts[0].startswith('"') and _is_blank(cells):
            return RawRow(line, cells, "The row's only cell is empty.")  # It is quoted to tell it from a blank line.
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
    """The fields that are read from a row's cells. An empty cell is left out, unless it is read as data."""
    # The last columns may have no names. But a space after the delimiter shows text that lacks its quotes.
    unnamed = "".join(cells[header.width :])
    if unnamed.strip() and (len(cells) != len(header.names) or cells[header.width].startswith(" ")):
        raise UsageError(f"The row has more cells than the header. Put quotes around text with a {header.delimiter!r}.")
    fields = {name: check_decoded(cells[place]) for place, name in header.columns.items() if place < len(cells)}
    data = {name: fields.get(name, "") for name in header.columns.values() if name.startswith("{")}
    # A stop string may be nothing but white space.
    filled = {name: cell for name, cell in fields.items() if cell.strip() or (cell and name == "stop")}
    return filled | data

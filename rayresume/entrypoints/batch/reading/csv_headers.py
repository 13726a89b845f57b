"""Finds the header and the delimiter of a CSV or TSV file, which may have a title and notes above its header."""

import csv
import io
import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.text import MAX_ROW
from rayresume.errors import UsageError

log = logging.getLogger("rayresume")

HEADER_LINES = 50  # The header must be within this many lines.
TITLE_NOTES = 2  # More lines than this below a title are likely to be rows.
NO_DELIMITER = "\udcfe"  # the delimiter of a table with one column. No decoded text holds it.
DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")


@dataclass(frozen=True)
class TableHeader:
    """One row, read as a header with one delimiter."""

    line: int  # its last line, from 1
    names: list[str]
    delimiter: str
    spaced: bool  # A space follows each delimiter.
    columns: dict[int, str]  # the fields that are read, by position
    has_title: bool  # There is text above it.

    @cached_property
    def width(self) -> int:
        """The number of columns up to the last that has a name."""
        return max(place for place, name in enumerate(self.names) if name.strip()) + 1

    @property
    def num_named(self) -> int:
        return sum(1 for name in self.names if name.strip())


def find_header(head: str, prompting: Prompting) -> TableHeader | None:
    """The first row that names a prompt's column, unless that row is a title above the real header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 2))
    lines = io.StringIO(head).readlines()
    header = None
    start = 0
    while start < min(len(lines), HEADER_LINES):
        # Above the header, a quote that never closes is part of a title. Below it, the cell may close after `head`.
        readings = [_as_header(lines, start, delimiter, prompting, strict=not header) for delimiter in DELIMITERS]
        candidates = [reading for reading in readings if prompting.marks_header(reading.columns)]
        best = max(candidates, key=lambda reading: len(reading.columns), default=None)
        if best and (not header or _is_title(header, best, between=lines[header.line : start])):
            header = best
        # Step over the whole row, so as never to look inside a quoted cell.
        if header:
            readings = [reading for reading in readings if reading.delimiter == header.delimiter]
        start = max(reading.line for reading in readings)
    if prompting.template:
        return _header_for_template(lines, header, prompting)
    return header


def _header_for_template(lines: list[str], named: TableHeader | None, prompting: Prompting) -> TableHeader:
    """Choose between `named`, which is the row that has one of the template's names, and the rows above it.

    A name in the template may be mistyped. Then no row has it, or a row of data does, and the header is the fullest
    row above that.
    """
    if named is None:
        widest = _widest(lines, min(len(lines), HEADER_LINES), DELIMITERS, prompting)
        assert widest is not None
        return widest
    # A row of data is unlikely to have several of the names, or to follow a gap. So what is above it is a title.
    if len(named.columns) > 1 or _is_set_apart(lines[: named.line - 1], named.delimiter):
        return named
    widest = _widest(lines, min(len(lines), named.line - 1), (named.delimiter,), prompting)
    if widest and 1 < named.width <= widest.num_named:
        return widest
    return named


def _widest(lines: list[str], count: int, delimiters: tuple[str, ...], prompting: Prompting) -> TableHeader | None:
    """The row with the most names, among those that start in the first `count` lines."""
    readings = []
    for start in range(count):
        readings += [_as_header(lines, start, delimiter, prompting, strict=True) for delimiter in delimiters]
    return max(readings, key=lambda reading: reading.num_named, default=None)


def _are_filled(lines: list[str], delimiter: str) -> list[bool]:
    """For each line, whether it has anything but delimiters and white space."""
    return [bool(line.replace(delimiter, "").strip()) for line in lines]


def _ends_with_gap(filled: list[bool]) -> bool:
    return bool(filled) and not filled[-1]


def _is_set_apart(above: list[str], delimiter: str) -> bool:
    """Whether the lines are one block and then a gap. A file with a blank line after each row has more gaps."""
    filled = _are_filled(above, delimiter)
    num_gaps = sum(1 for this, following in pairwise(filled) if this and not following)
    return _ends_with_gap(filled) and num_gaps == 1


def _as_header(lines: list[str], start: int, delimiter: str, prompting: Prompting, strict: bool) -> TableHeader:
    """Read the row that starts at the index `start` as a header."""
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        names = next(reader)
    except csv.Error:  # Its quotes are broken, so its first line is read alone.
        reader = csv.reader([lines[start].rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
        names = next(reader)
    num_delimiters = len(names) - 1
    spaced = delimiter != "\t" and num_delimiters > 0 and lines[start].count(delimiter + " ") == num_delimiters
    # A line such as "sep=;" tells Excel the delimiter, and is no title.
    has_title = any(line.strip() and not line.startswith("sep=") for line in lines[:start])
    return TableHeader(
        line=start + reader.line_num,
        names=names,
        delimiter=delimiter,
        spaced=spaced,
        columns=prompting.columns(names),
        has_title=has_title,
    )


def _is_title(first: TableHeader, later: TableHeader, between: list[str]) -> bool:
    """Whether `first` is a title, such as "Prompt", and `later` the header. Otherwise `later` is one of the rows."""
    if len(later.columns) <= len(first.columns):
        return False
    filled = _are_filled(between, first.delimiter)
    is_set_apart = _ends_with_gap(filled)
    delimiter = "," if first.delimiter == NO_DELIMITER else first.delimiter
    fits_under_first = later.delimiter != delimiter or later.width <= first.width
    if fits_under_first and not is_set_apart:
        if first.delimiter == NO_DELIMITER and not between:
            log.warning("Reading line %d of the input as a prompt. If it is the header, remove the title.", later.line)
        return False
    max_notes = TITLE_NOTES if is_set_apart else 0
    if filled.count(True) > max_notes:
        raise UsageError(
            f"both line {first.line} and line {later.line} could be its header. "
            f"Remove the lines above line {later.line}, or put quotes around it if it is a prompt"
        )
    return True

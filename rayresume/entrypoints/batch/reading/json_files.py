"""Rows from JSON Lines, from a JSON array, or from indented objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.text import MAX_ROW, TOO_LONG, RawRow, check_decoded, filled_lines
from rayresume.errors import UsageError

MAX_DEPTH = 32
CHUNK = 2**16
# An escape, or a character that gives JSON its structure
TOKEN = re.compile(r'\\.|["\[\]{},]', re.DOTALL)
# What may stand between two rows
FILLER = re.compile(r"[\s,\ufeff\x1a]*")
FIRST_VALUE = re.compile(r"^[ \t]*[\[{]", re.MULTILINE)
ARRAY_OF_ROWS = re.compile(r'\s*\[[ \t]*[\n{"\]]')
INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
# An id that comes before any nested value in a row
ID = re.compile(r'\s*\{[^{\[]*?"(?:custom_)?id"\s*:\s*("[^"\\\udcff]*"|\d{1,18}(?=\s*[,}]))')


def _object(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise UsageError(f"The field {name!r:.80} is given twice.")
            seen.add(name)
    return fields


# Data frames write a missing value as NaN.
_DECODER = json.JSONDecoder(
    strict=False, object_pairs_hook=_object, parse_constant=lambda name: None if name == "NaN" else float(name)
)
# This one only finds where a value ends, so it has no hooks.
_SKIPPER = json.JSONDecoder(strict=False)


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(check_decoded(text))
        # Few rows have enough brackets to be too deep, and counting them is quick.
        deep = text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value)
    except RecursionError:
        deep = True
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        raise UsageError(f"Not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}.") from None
    except ValueError:
        raise UsageError("Not valid JSON: a number has too many digits.") from None
    if deep:
        raise UsageError(f"The row is nested deeper than the limit of {MAX_DEPTH} levels.")
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members: list[Any] = []
        for container in level:
            members += container.values() if isinstance(container, dict) else container
        level = [member for member in members if isinstance(member, dict | list)]
    return bool(level)


def salvage_id(text: str) -> str | int | None:
    """The id at the start of a row that can't be parsed."""
    match = ID.match(text[:1000])
    if match:
        with suppress(ValueError):
            return _SKIPPER.decode(match[1])
    return None


def is_lines(head: str) -> bool:
    """Whether a JSON file that starts with `head` has a row on each line. The suffix is often wrong."""
    start = FIRST_VALUE.search(head)
    if not start:
        return True
    head = head[start.start() :]
    first, _, rest = head.lstrip().partition("\n")
    if not ARRAY_OF_ROWS.match(head):
        return not INDENTED_OBJECT.match(head)
    # If the first line is a whole array and more follows, that array is only a row, and a bad one.
    return first.rstrip().endswith("]") and first.count("[") == first.count("]") and bool(rest.strip())


def line_rows(text: IO[str]) -> Iterator[RawRow]:
    for number, line, problem in filled_lines(text):
        yield RawRow(number, line.strip().removesuffix(","), problem)


def array_rows(text: IO[str]) -> Iterator[RawRow]:
    """The elements of one or more arrays, and any objects outside them."""
    scanner = _JsonScanner(text)
    opened_on = None  # the line on which the current array opened, or None outside an array
    while character := scanner.next_character():
        if character == "[" and not opened_on:
            opened_on = scanner.line
            scanner.skip_character()
        elif character == "]" and opened_on:
            opened_on = None
            scanner.skip_character()
        elif opened_on or character == "{":
            yield scanner.value()
        else:
            raise UsageError(f"line {scanner.line} has {character!r} outside the JSON array")
    if opened_on:
        raise UsageError(f"the JSON array that opens on line {opened_on} never closes, so the file may be cut off")


class _JsonScanner:
    """Finds where each JSON value ends, even a damaged one. It holds one value at a time."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._chunk = ""
        self._position = 0  # within the chunk

    def next_character(self) -> str:
        """Step over filler, and return the next character without taking it. It is empty at the end of the text."""
        while True:
            filler = FILLER.match(self._chunk, self._position)
            assert filler
            self._take(filler.end())
            if self._position < len(self._chunk):
                return self._chunk[self._position]
            if not self._refill():
                return ""

    def skip_character(self) -> None:
        self._take(self._position + 1)

    def value(self) -> RawRow:
        """Take the text of the value that starts here."""
        line = self.line
        if self._chunk[self._position] in '{["':
            with suppress(ValueError, RecursionError):  # The value is damaged, or goes on in the next chunk.
                _, stop = _SKIPPER.raw_decode(self._chunk, self._position)
                return RawRow(line, self._take(stop))
        parts = []
        size = 0
        for part in self._parts(line):
            size += len(part)
            if size <= MAX_ROW:
                parts.append(part)
        if size > MAX_ROW:
            return RawRow(line, parts[0], TOO_LONG)
        return RawRow(line, "".join(parts))

    def _parts(self, line: int) -> Iterator[str]:
        """Take a value by counting its brackets, and yield the part of it that is in each chunk."""
        depth = 0
        quoted = False
        while True:
            for match in TOKEN.finditer(self._chunk, self._position):
                token = match[0]
                if token == '"':
                    quoted = not quoted
                elif quoted or len(token) > 1:  # It is within a string, or it is an escape.
                    continue
                elif token in "[{":
                    depth += 1
                elif depth == 0 and token in ",]":  # This follows the value, and is no part of it.
                    yield self._take(match.start())
                    return
                elif token in "]}":
                    depth -= 1
                    if depth <= 0:
                        yield self._take(match.end())
                        return
            yield self._take(len(self._chunk))
            if not self._refill():
                raise UsageError(f"the row on line {line} never closes, so the rows after it can't be told apart")

    def _take(self, stop: int) -> str:
        taken = self._chunk[self._position : stop]
        self._position = stop
        self.line += taken.count("\n")
        return taken

    def _refill(self) -> bool:
        """Read the next chunk. Returns False at the end of the text."""
        self._chunk = self._text.read(CHUNK)
        self._position = 0
        final_backslashes = len(self._chunk) - len(self._chunk.rstrip("\\"))
        if final_backslashes % 2:
            self._chunk += self._text.read(1)  # This keeps an escape in one piece.
        return bool(self._chunk)

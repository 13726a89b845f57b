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
TOKEN = re.compile(r'\\.|["\[\]{},]', re.DOTALL)
FILLER = re.compile(r"[\s,\ufeff\x1a]*")
FIRST_VALUE = re.compile(r"^[ \t]*[\[{]", re.MULTILINE)
ARRAY_OF_ROWS = re.compile(r'\s*\[[ \t]*[\n{"\]]')
INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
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
_SKIPPER = json.JSONDecoder(strict=False)


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(check_decoded(text))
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
        members = (member for item in level for member in (item.values() if isinstance(item, dict) else item))
        level = [member for member in members if isinstance(member, dict | list)]
    return bool(level)


def salvage_id(text: str) -> str | int | None:
    """The id at the start of a row that can't be parsed."""
    with suppress(ValueError):
        if match := ID.match(text[:1000]):
            return _SKIPPER.decode(match[1])
    return None


def is_lines(head: str) -> bool:
    """Whether a JSON file that starts with `head` has a row on each line. The suffix is often wrong."""
    if not (start := FIRST_VALUE.search(head)):
        return True
    head = head[start.start() :]
    first, _, rest = head.lstrip().partition("\n")
    if not ARRAY_OF_ROWS.match(head):
        return not INDENTED_OBJECT.match(head)
    return first.rstrip().endswith("]") and first.count("[") == first.count("]") and bool(rest.strip())


def line_rows(text: IO[str]) -> Iterator[RawRow]:
    for number, line, problem in filled_lines(text):
        yield RawRow(number, line.strip().removesuffix(","), problem)


def array_rows(text: IO[str]) -> Iterator[RawRow]:
    scanner, opened = _JsonScanner(text), None
    while first := scanner.next_character():
        if first == ("]" if opened else "["):
            opened = None if opened else scanner.line
            scanner.take(scanner.at + 1)
        elif opened or first == "{":
            yield scanner.value()
        else:
            raise UsageError(f"line {scanner.line} has {first!r} outside the JSON array")
    if opened:
        raise UsageError(f"the JSON array that opens on line {opened} never closes, so the file may be cut off")


class _JsonScanner:
    """Finds where each JSON value ends, even a damaged one. Holds one value at a time."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.chunk, self.at, self.line = text, "", 0, 1

    def take(self, stop: int) -> str:
        taken, self.at = self.chunk[self.at : stop], stop
        self.line += taken.count("\n")
        return taken

    def refill(self) -> bool:
        self.chunk, self.at = self.text.read(CHUNK), 0
        if (len(self.chunk) - len(self.chunk.rstrip("\\"))) % 2:
            self.chunk += self.text.read(1)  # keep an escape in one piece
        return bool(self.chunk)

    def next_character(self) -> str:
        while True:
            filler = FILLER.match(self.chunk, self.at)
            assert filler
            self.take(filler.end())
            if self.at < len(self.chunk) or not self.refill():
                return self.chunk[self.at : self.at + 1]

    def value(self) -> RawRow:
        line = self.line
        if self.chunk[self.at] in '{["':
            with suppress(ValueError, RecursionError):  # it is damaged, or goes on in the next chunk
                return RawRow(line, self.take(_SKIPPER.raw_decode(self.chunk, self.at)[1]))
        parts, size = [], 0
        for part in self._parts(line):
            size += len(part)
            if size <= MAX_ROW:
                parts.append(part)
        return RawRow(line, "".join(parts)) if size <= MAX_ROW else RawRow(line, parts[0], TOO_LONG)

    def _parts(self, line: int) -> Iterator[str]:
        depth, quoted = 0, False
        while True:
            for match in TOKEN.finditer(self.chunk, self.at):
                token = match[0]
                if token == '"':
                    quoted = not quoted
                elif quoted or len(token) > 1:
                    continue
                elif token in "[{":
                    depth += 1
                elif depth == 0 and token in ",]":
                    yield self.take(match.start())
                    return
                elif token != "," and (depth := depth - 1) <= 0:
                    yield self.take(match.end())
                    return
            yield self.take(len(self.chunk))
            if not self.refill():
                raise UsageError(f"the row on line {line} never closes, so the rows after it can't be told apart")

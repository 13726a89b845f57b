"""Bytes to lines of text, however they were saved, in bounded memory."""

import codecs
import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from rayresume.errors import UsageError

MAX_ROW = 2**23  # characters
TOO_LONG = f"The row is longer than the limit of {MAX_ROW:,} characters."
BOM = "\ufeff"
# UTF-32's marks come first, as one begins with UTF-16's.
MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}

# Bytes that don't decode become a lone surrogate, so that they spoil only their own row.
UNDECODABLE = "\udcff"
codecs.register_error("rayresume-mark", lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009


class Record(NamedTuple):
    """A row as the file has it, not yet parsed."""

    line: int
    content: Any
    problem: str | None = None


def open_text(stream: IO[bytes], head: bytes, encoding: str | None) -> IO[str]:
    """LF, CRLF and CR end a line. U+2028 and its kin do not."""
    marked = next((name for mark, name in MARKS.items() if head.startswith(mark)), None)
    if not marked and encoding in (None, "utf-16"):
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if encoding or max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
            encoding = "utf-16-be" if even > odd else "utf-16-le"
    return io.TextIOWrapper(stream, marked or encoding or "utf-8", "rayresume-mark")


def lines(text: IO[str]) -> Iterator[Record]:
    """Every line, with its line break."""
    number = 0
    while line := text.readline(MAX_ROW + 1):
        number += 1
        if len(line) > MAX_ROW and line[-1] != "\n":
            while (rest := text.readline(2**20)) and rest[-1] != "\n":
                pass
            yield Record(number, line[:1000], TOO_LONG)
        else:
            yield Record(number, line.lstrip(BOM))  # files joined with `cat` keep their marks


def filled_lines(text: IO[str]) -> Iterator[Record]:
    for number, line, problem in lines(text):
        if problem or line.strip().strip("\0\x1a"):
            yield Record(number, line.removesuffix("\n"), problem)


def check_decoded(text: str) -> str:
    if UNDECODABLE in text or "\0" in text:
        raise UsageError("The row has bytes that are not text. Save the file as UTF-8, or give its encoding.")
    return text

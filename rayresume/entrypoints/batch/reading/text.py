"""Lines of text, read in bounded memory."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from rayresume.errors import UsageError

MAX_ROW = 2**23  # characters
TOO_LONG = f"The row is longer than the limit of {MAX_ROW:,} characters."
BOM = "\ufeff"  # A file that was joined from several may have one at the start of a later row.

# Bytes that don't decode become a lone surrogate, so that they spoil only their own row.
UNDECODABLE = "\udcff"
codecs.register_error("rayresume-mark", lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009


class RawRow(NamedTuple):
    """A row as the file has it, not yet parsed."""

    line: int
    content: Any
    problem: str | None = None


def open_text(stream: IO[bytes], encoding: str, newline: str | None = None) -> IO[str]:
    """LF, CRLF and CR end a line; U+2028 and similar characters do not."""
    return io.TextIOWrapper(stream, encoding, "rayresume-mark", newline)


def text_encoding(head: bytes, encoding: str | None) -> str:
    """The encoding to read with. `head` is the stream's first bytes, and `encoding` is what the user gave."""
    detected = json.detect_encoding(head)
    if detected == "utf-8" and head.count(0) > len(head) // 8 and bytes(3) not in head:
        # UTF-16 with no BOM shows only at an ASCII character, so look again from the first of those.
        first_ascii = head.index(0) // 2 * 2
        detected = json.detect_encoding(head[first_ascii:])
    if not encoding or detected in ("utf-8-sig", "utf-16", "utf-32"):  # A BOM overrules the given encoding.
        encoding = detected
    elif encoding == "utf-16":  # Python refuses this one without a BOM.
        encoding = detected if detected == "utf-16-be" else "utf-16-le"
    return encoding


def lines(text: IO[str]) -> Iterator[RawRow]:
    """Every line, with its line break."""
    number = 0
    while line := text.readline(MAX_ROW + 2):
        number += 1
        if len(line.rstrip("\r\n")) > MAX_ROW:
            rest = line
            while rest and rest[-1] not in "\r\n":
                rest = text.readline(2**20)
            yield RawRow(number, line[:1000], TOO_LONG)
        else:
            yield RawRow(number, line)


def filled_lines(text: IO[str]) -> Iterator[RawRow]:
    """The lines that are not blank, without their line breaks."""
    for number, line, problem in lines(text):
        line = line.lstrip(BOM)
        if problem or line.strip().strip("\0\x1a"):
            yield RawRow(number, line.removesuffix("\n"), problem)


def check_decoded(text: str) -> str:
    if UNDECODABLE in text or "\0" in text:
        raise UsageError("The row has bytes that are not text. Save the file as UTF-8, or give its encoding.")
    return text

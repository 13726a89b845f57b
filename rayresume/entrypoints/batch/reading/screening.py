"""Inputs that would be misread, and so are refused before any work.

A run that began under the first rules has taken such an input already, and goes on with it. See core/rules.py.
"""

import re
from collections.abc import Sequence

import filetype

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading import tables
from rayresume.entrypoints.batch.reading.rows import is_openai, used_fields
from rayresume.entrypoints.batch.reading.text import UNDECODABLE, RawRow
from rayresume.errors import UsageError

# Options whose names are everyday words, so that a column of that name may just as well hold data
EVERYDAY = {"temperature", "seed", "stop", "adapter", "max_length", "min_length"}
# A table's column with one of these further names is always data. In JSON it is an option.
EVERYDAY_IN_JSON = {*EVERYDAY, "choice", "grammar", "regex"}
MAX_TEMPERATURE = 2  # the most that OpenAI's API takes

CONTROL = re.compile(r"[\x01-\x06\x0e-\x19]")  # Text has no use for these characters.
MANY_CONTROLS = 3  # A file with a NUL and this many different ones is binary. Fewer may be damage to one row.


def check_not_binary(start: bytes, head: str) -> None:
    """`start` is a file's first bytes, and `head` their text."""
    kind = filetype.guess_extension(start)
    # Text can begin like a binary format, as "BMW" begins like a bitmap. But it has no NUL, which only a PDF may lack.
    if start.startswith(b"%PDF-") or (kind and b"\0" in start):
        raise UsageError(f"it is not text, but a binary file ({kind})")
    if "\0" in head and len(set(CONTROL.findall(head))) >= MANY_CONTROLS:
        raise UsageError("it is not text, but a binary file")


def check_head(head: str) -> None:
    """Refuse a start that does not decode. This comes before the header, whose names a wrong encoding would hide."""
    before, mark, _ = head[:-1].partition(UNDECODABLE)  # The head may end inside its last character.
    if mark:
        raise _wrong_encoding(before.count("\n") + 1)


def check_text(raw: RawRow) -> None:
    """Refuse the whole file for a row that does not decode. Under a wrong encoding, the others may be misread too."""
    text = "".join(raw.content) if isinstance(raw.content, list) else raw.content
    if isinstance(text, str) and UNDECODABLE in text:
        raise _wrong_encoding(raw.line)


def _wrong_encoding(line: int) -> UsageError:
    return UsageError(
        f"line {line} has bytes that are not text in the encoding that it is read with. Give its --encoding, "
        "such as cp1252 for a CSV file from Excel, or save it as UTF-8"
    )


def check_columns(names: Sequence[str]) -> None:
    """Refuse a column that may be an option or data. This is for a table that is read with no template."""
    for name in names:
        if tables.normal(name) in EVERYDAY:
            raise _option_or_data(f"its column {name!r}", tables.normal(name))


def check_keys(row: Json, line: int, id_column: str | None) -> None:
    """Refuse a key that may be an option or data. This is for a JSON row that is read with no template.

    A row that has only our keys is a request, whose options need no prefix. One with data of its own is a table's row.
    """
    names = sorted(name for name in EVERYDAY_IN_JSON & row.keys() if row[name] is not None)
    if not names or is_openai(row):
        return
    data = sorted(row.keys() - used_fields(row).keys() - {id_column})
    if data:
        raise _option_or_data(f"line {line} has data such as {data[0]!r:.80}, so its key {names[0]!r}", names[0])
    try:
        temperature = float(row.get("temperature") or 0)
    except (TypeError, ValueError, OverflowError):  # The row will fail alone.
        return
    if not 0 <= temperature <= MAX_TEMPERATURE:
        raise _option_or_data(f"on line {line}, the temperature {temperature:g}", "temperature")


def _option_or_data(what: str, option: str) -> UsageError:
    return UsageError(
        f"{what} may be an option or data. To use it as the option, name it {tables.PREFIX}{option}. "
        f"To leave it as data, name it input_{option}, or give --template '{{prompt}}' --no-chat, "
        f"under which only a name that starts with {tables.PREFIX} is an option"
    )

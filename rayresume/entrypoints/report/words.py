"""Amounts as people read them."""

from collections.abc import Mapping, Sequence
from typing import Any


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if 0 < seconds < 9.95 and seconds % 1 else f"{max(0, seconds):.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes, "min"), (rest, "s")] if minutes < 60 else [(minutes // 60, "h"), (minutes % 60, "min")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def span(layers: Sequence[int]) -> str:
    """The layers of a `[start, stop]`, both ends included."""
    start, stop = layers
    return f"{start}-{stop - 1}" if stop - start > 1 else str(start)


def one_line(text: object) -> str:
    """The first line of a text from elsewhere, with nothing in it that a terminal would obey."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text).partition("\n")[0])


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def place(row: Mapping[str, Any]) -> str:
    if row["line"] is None:
        return f"request {row['request']}"
    return f"line {row['line']:,}" + (f" of {row['file']}" if row["file"] else "")


def failure_lines(failures: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [
        (f"{each['count']:,}", place(each), each["error"]) if each["error"] else (f"{each['count']:,}", "", "Others.")
        for each in failures
    ]
    return list(map(one_line, table([("failed", "first at", "cause"), *rows]))) if rows else []

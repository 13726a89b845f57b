"""Checksums of the weights that the stages have read.

A model's digest samples only the ends of each tensor, so that opening a model is quick. A stage reads every byte
anyway, and these checksums are what notices an edit in the middle.
"""

from collections.abc import Iterable

Checksums = dict[str, dict[str, str]]  # by `file_key`, then by `range_key`


def file_key(model_digest: str, file: str) -> str:
    return f"{model_digest}/{file}"


def file_of(key: str) -> str:
    return key.partition("/")[2]


def range_key(start: int, stop: int) -> str:
    return f"{start}-{stop}"


def range_of(key: str) -> tuple[int, int]:
    start, _, stop = key.partition("-")
    return int(start), int(stop)


def merged(parts: Iterable[Checksums]) -> Checksums:
    whole: Checksums = {}
    for part in parts:
        for key, ranges in part.items():
            whole.setdefault(key, {}).update(ranges)
    return whole


def differing_file(first: Checksums, second: Checksums) -> str | None:
    """The name of a file in which they disagree on a range that both have."""
    for key in first.keys() & second.keys():
        if any(first[key].get(place, checksum) != checksum for place, checksum in second[key].items()):
            return file_of(key)
    return None

"""Checksums of the weights that the stages have read.

A model's digest samples only the ends of each tensor, so that opening a model is quick. A stage reads every byte
anyway, so it checksums them. That is how an edit in the middle of a tensor is noticed.
"""

from collections.abc import Iterable

Checksums = dict[str, dict[str, str]]  # by `file_key`, then by `range_key`


def file_key(model_digest: str, file: str) -> str:
    return f"{model_digest}/{file}"


def file_of(key: str) -> str:
    """The file's name in a `file_key`."""
    return key.partition("/")[2]


def range_key(start: int, stop: int) -> str:
    return f"{start}-{stop}"


def range_of(key: str) -> tuple[int, int]:
    """The start and the stop in a `range_key`."""
    start, _, stop = key.partition("-")
    return int(start), int(stop)


def merged(parts: Iterable[Checksums]) -> Checksums:
    """The checksums of several workers as one."""
    whole: Checksums = {}
    for part in parts:
        for key, ranges in part.items():
            whole.setdefault(key, {}).update(ranges)
    return whole


def differing_file(first: Checksums, second: Checksums) -> str | None:
    """The name of a file in which the two disagree about a range that both have read, or None."""
    for key in first.keys() & second.keys():
        common_ranges = first[key].keys() & second[key].keys()
        if any(first[key][byte_range] != second[key][byte_range] for byte_range in common_ranges):
            return file_of(key)
    return None

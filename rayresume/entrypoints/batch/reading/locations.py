"""The files that an `-i` stands for: one file, a glob or a folder."""

import glob
import logging
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from rayresume.core.request import Json
from rayresume.entrypoints.batch.compression import split_name
from rayresume.entrypoints.batch.reading.formats import FORMATS
from rayresume.entrypoints.batch.reading.tables import as_integer
from rayresume.errors import MissingObjectError, UsageError
from rayresume.storage.names import public_url
from rayresume.storage.urls import Url, local_path

log = logging.getLogger("rayresume")

WILDCARD = re.compile(r"[*?\[]")
WHOLE_FOLDER = "**"  # the pattern for an input that is a folder
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Location(NamedTuple):
    """One file of an input."""

    url: Url
    name: str | None = None  # its name within its folder or glob, or None if it was given by itself
    # The cells that folders such as `lang=en` give all of its rows
    partition: Json = {}  # noqa: RUF012


def expand(given: str, format: str | None, storage_options: Mapping[str, Any]) -> list[Location]:
    """The files that `given` stands for.

    They are in the order of their names. Numbers are compared by value, so part-10 follows part-9.
    """
    folder_and_pattern = _folder_and_pattern(given, storage_options)
    if folder_and_pattern is None:
        return [Location(Url(given, storage_options))]
    folder, pattern = folder_and_pattern

    sizes = _list(folder, pattern)
    names = [name for name, size in sizes.items() if size and not _is_hidden(name, pattern)]
    names.sort(key=_natural)
    if pattern == WHOLE_FOLDER:
        names = _data_files(folder, names, format)
    if not names:
        raise UsageError(f"The input {Url(given)} does not exist, or has no file to read.")
    return [Location(folder / name, name, cells) for name, cells in zip(names, _partitions(names), strict=True)]


def _folder_and_pattern(given: str, storage_options: Mapping[str, Any]) -> tuple[Url, str] | None:
    """The folder to list and the pattern within it, or None if `given` is one file."""
    url = Url(given, storage_options)
    path = local_path(given)
    if not path and (url.is_web or "::" in given):
        return None
    parts = _split_glob(given)
    if parts:
        if not path and _is_file(url):  # It only has a bracket in its name.
            return None
        base, pattern = parts
        return Url(base, storage_options), pattern
    is_folder = path.is_dir() if path else not _is_file(url)
    return (url, WHOLE_FOLDER) if is_folder else None


def would_include(given: str, format: str | None, file: str) -> bool:
    """Whether a `file`, once it is written, would change what a folder or glob stands for."""
    if Url(given).is_web or "::" in given:
        return False
    base, pattern = _split_glob(given) or (given, WHOLE_FOLDER)
    base_path = local_path(base)
    folder = str(base_path.resolve()) if base_path else public_url(base)
    folder = folder.rstrip("/") + "/"
    file_path = local_path(file)
    whole = str(file_path.parent.resolve() / file_path.name) if file_path else public_url(file)
    if not whole.startswith(folder):
        return False
    name = whole.removeprefix(folder)
    if _is_hidden(name, pattern):
        return False
    if pattern == WHOLE_FOLDER:
        return format is None or _format_of(name) in (format, None)
    return _matches(name.split("/"), pattern.split("/"))


def _format_of(name: str) -> str | None:
    suffix, _ = split_name(name)
    return FORMATS.get(suffix)


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """Whether a path matches a glob. Both are split at their slashes."""
    if not parts or not patterns:
        return not parts and not patterns
    if patterns[0] == "**":
        return any(_matches(parts[skipped:], patterns[1:]) for skipped in range(len(parts) + 1))
    return fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _split_glob(given: str) -> tuple[str, str] | None:
    """The folder above the first wildcard and the pattern within it, or None if `given` is no glob."""
    path = local_path(given)
    if path and path.exists():
        return None
    text = str(path) if path else given.partition("?")[0]  # In a URL, a question mark starts the query.
    wildcard = WILDCARD.search(text)
    if not wildcard:
        return None
    base = text[: text.rindex("/", 0, wildcard.start()) + 1]
    return base, text.removeprefix(base)


def _is_hidden(name: str, pattern: str) -> bool:
    """Spark and Hive leave their own files, such as _SUCCESS, beside the data."""
    return bool(re.search(r"(^|/)[._][^/=]*(/|$)", name)) and not pattern.startswith((".", "_"))


def _is_file(url: Url) -> bool:
    try:
        return not url.is_folder()
    except MissingObjectError:
        return False


def _list(folder: Url, pattern: str) -> dict[str, int]:
    """The size of each file that matches, by its name within the folder."""
    root = local_path(folder.text)
    if root is None:
        return folder.glob(pattern)
    paths = (Path(root, name) for name in glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return {path.relative_to(root).as_posix(): path.stat().st_size for path in paths if path.is_file()}


def _natural(name: str) -> tuple[list[Any], str]:
    """A sort key that compares the numbers in a name by value."""
    parts: list[Any] = re.split("([0-9]+)", name)  # Every second part is a number.
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _data_files(folder: Url, names: list[str], format: str | None) -> list[str]:
    """The files of a folder that have its one format, or the given `format` if it has several."""
    formats = {name: _format_of(name) for name in names}
    present = {format for format in formats.values() if format}
    if format not in present:
        if len(present) > 1:
            raise UsageError(f"{folder} holds {' and '.join(sorted(present))} files. Give a glob, or the format.")
        format = next(iter(present), None)
    others = [name for name in names if formats[name] != format]
    if others:
        log.warning("Reading only the %s files in %s, and not %.200s.", format, folder, ", ".join(others))
    return [name for name in names if formats[name] == format]


def _partitions(names: list[str]) -> list[Json]:
    """Folders such as `lang=en` give their files a column. It holds integers if all its values are integers."""
    rows = [_folder_cells(name) for name in names]
    text_columns = set()
    for row in rows:
        text_columns |= {key for key, cell in row.items() if cell and isinstance(as_integer(cell), str)}
    for row in rows:
        for key in row.keys() - text_columns:
            row[key] = as_integer(row[key])
    return rows


def _folder_cells(name: str) -> Json:
    cells = {}
    *folders, _ = name.split("/")
    for folder in folders:
        key, equals, value = folder.partition("=")
        if equals:
            cells[unquote(key)] = None if value == HIVE_NULL else unquote(value)
    return cells

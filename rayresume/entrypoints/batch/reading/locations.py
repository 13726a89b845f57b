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
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Location(NamedTuple):
    url: Url
    name: str | None = None  # within its folder or glob
    partition: Json = {}  # noqa: RUF012


def expand(given: str, format: str | None, storage_options: Mapping[str, Any]) -> list[Location]:
    """In the order of their names, with numbers compared by value, so that part-10 follows part-9."""
    url, path = Url(given, storage_options), local_path(given)
    if not path and (url.is_web or "::" in given):
        return [Location(url)]
    if parts := _split_glob(given):
        base, pattern = parts
        if not path and _is_file(url):  # its name has a bracket
            return [Location(url)]
        url = Url(base, storage_options)
    elif path.is_dir() if path else not _is_file(url):
        pattern = "**"
    else:
        return [Location(url)]

    names = sorted((name for name, size in _list(url, pattern).items() if size), key=_natural)
    names = [name for name in names if not _is_hidden(name, pattern)]
    if pattern == "**":
        names = _data_files(url, names, format)
    if not names:
        raise UsageError(f"The input {Url(given)} does not exist, or has no file to read.")
    return [Location(url / name, name, cells) for name, cells in zip(names, _partitions(names), strict=True)]


def would_include(given: str, format: str | None, file: str) -> bool:
    """Whether a `file`, once it is written, would change what a folder or glob stands for."""

    def plain(location: str) -> str:
        path = local_path(location)
        return str(path.parent.resolve() / path.name) if path else public_url(location)

    if Url(given).is_web or "::" in given:
        return False
    base, pattern = _split_glob(given) or (given, "**")
    folder = str(path.resolve() if (path := local_path(base)) else public_url(base)).rstrip("/") + "/"
    if not (whole := plain(file)).startswith(folder) or _is_hidden(name := whole.removeprefix(folder), pattern):
        return False
    if pattern == "**":
        return format is None or FORMATS.get(split_name(name)[0]) in (format, None)
    return _matches(name.split("/"), pattern.split("/"))


def _matches(parts: list[str], patterns: list[str]) -> bool:
    if not (parts and patterns):
        return not (parts or patterns)
    if patterns[0] == "**":
        return any(_matches(parts[at:], patterns[1:]) for at in range(len(parts) + 1))
    return fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _split_glob(given: str) -> tuple[str, str] | None:
    """The folder above the first wildcard, and the pattern within it."""
    path = local_path(given)
    if (path and path.exists()) or not (wildcard := WILDCARD.search(text := str(path or given.partition("?")[0]))):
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
    if (root := local_path(folder.text)) is None:
        return folder.glob(pattern)
    found = (Path(root, name) for name in glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return {path.relative_to(root).as_posix(): path.stat().st_size for path in found if path.is_file()}


def _natural(name: str) -> tuple[list[Any], str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))], name


def _data_files(folder: Url, names: list[str], format: str | None) -> list[str]:
    formats = {name: FORMATS.get(split_name(name)[0]) for name in names}
    if len(found := {*formats.values()} - {None}) > 1 and format not in found:
        raise UsageError(f"{folder} holds {' and '.join(sorted(map(str, found)))} files. Give a glob, or the format.")
    kind = format if format in found else next(iter(found), None)
    if others := [name for name in names if formats[name] != kind]:
        log.warning("Reading only the %s files in %s, and not %.200s.", kind, folder, ", ".join(others))
    return [name for name in names if formats[name] == kind]


def _partitions(names: list[str]) -> list[Json]:
    """Folders such as `lang=en` give their files a column. It holds integers if all its values are."""
    pairs = [[part.split("=", 1) for part in name.split("/")[:-1] if "=" in part] for name in names]
    rows: list[Json] = [{unquote(k): None if v == HIVE_NULL else unquote(v) for k, v in each} for each in pairs]
    texts = {key for row in rows for key, cell in row.items() if cell and isinstance(as_integer(cell), str)}
    return [{key: cell if key in texts else as_integer(cell) for key, cell in row.items()} for row in rows]

"""The files that an `-i` stands for: one file, a glob or a folder."""

import glob
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from rayresume.core.request import Json
from rayresume.entrypoints.batch.compression import split_name
from rayresume.entrypoints.batch.formats import FORMATS
from rayresume.errors import MissingObjectError, UsageError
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
    wildcard = None if path and path.exists() else WILDCARD.search(text := str(path or given.partition("?")[0]))
    if not path and (url.is_web or "::" in given):
        return [Location(url)]
    if wildcard:
        base = text[: text.rindex("/", 0, wildcard.start()) + 1]
        pattern = text.removeprefix(base)
        if not path and _is_file(url):  # its name has a bracket
            return [Location(url)]
        url = Url(base, storage_options)
    elif path.is_dir() if path else not _is_file(url):
        pattern = "**"
    else:
        return [Location(url)]

    names = sorted((name for name, size in _list(url, pattern).items() if size), key=_natural)
    # Spark and Hive leave their own files, such as _SUCCESS, beside the data.
    names = [name for name in names if not re.search(r"(^|/)[._][^/=]*(/|$)", name) or pattern.startswith((".", "_"))]
    if pattern == "**":
        names = _data_files(url, names, format)
    if not names:
        raise UsageError(f"The input {Url(given)} does not exist, or has no file to read.")
    return [Location(url / name, name, cells) for name, cells in zip(names, _partitions(names), strict=True)]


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
    texts = {key for row in rows for key, cell in row.items() if not re.fullmatch("0|-?[1-9][0-9]{0,17}", cell or "0")}
    return [{key: cell if key in texts or not cell else int(cell) for key, cell in row.items()} for row in rows]

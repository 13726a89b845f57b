"""A job's input: the rows of one or more files, in order, read as often as needed in bounded memory."""

import codecs
import os
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, Self

import numpy as np
import xxhash

from rayresume.core.request import Json
from rayresume.entrypoints.batch import json_files, tables
from rayresume.entrypoints.batch.files import InputFile
from rayresume.entrypoints.batch.formats import FORMATS, FormatReader
from rayresume.entrypoints.batch.rows import Row, RowPlace, id_of, is_openai, openai_call, plain_request
from rayresume.entrypoints.batch.text import RawRow
from rayresume.errors import UsageError
from rayresume.storage.urls import Url

# Where a row's id comes from. If rows share an id, one that gives it goes before one that has it as its index.
GIVEN, INDEX, UNKNOWN = range(3)


class Input:
    """Opening reads each file, for `count`, `digest` and repeated ids, and refuses one that can't be read through.

    `job_options` are the options of the whole job, which override OpenAI's defaults.
    """

    def __init__(
        self,
        *locations: str | os.PathLike[str],
        format: str | None = None,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        job_options: Mapping[str, Any] | None = None,
    ) -> None:
        if format not in (None, *FORMATS.values()):
            raise UsageError(f"Unknown format {format!r}. The formats are {', '.join(sorted({*FORMATS.values()}))}.")
        try:
            encoding = encoding and codecs.lookup(encoding).name
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UsageError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        self._job_options = job_options or {}
        with ExitStack() as cleanup:
            urls = [Url(os.fspath(location), storage_options or {}) for location in locations]
            self._files = [InputFile(url, format, encoding, cleanup) for url in urls]
            self.name = " + ".join(file.name for file in self._files)
            self._scan()
            self.close = cleanup.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rows(self, start: int = 0) -> Iterator[Row]:
        """The rows from index `start` on; the earlier ones are not parsed. Use one iterator at a time."""
        rows = ((file.reader, raw) for file in self._files for raw in file.raw_rows())
        for index, (reader, raw) in islice(enumerate(rows), start, None):
            yield self._row(index, reader, raw)

    def _place(self, index: int) -> RowPlace:
        return RowPlace(self._lines[index], bisect_right(self._starts, index) if len(self._files) > 1 else None)

    def _row(self, index: int, reader: FormatReader, raw: RawRow) -> Row:
        place = self._place(index)
        id: str | int | None = None if self._has_ids else index
        openai = self._is_openai
        try:
            try:
                fields = _fields(reader, raw)
            except UsageError:
                if self._has_ids and isinstance(raw.content, str):
                    id = json_files.salvage_id(raw.content)
                raise
            openai = is_openai(fields)
            given = id_of(fields)
            id = index if given is None else given
            if (owner := self._owners[index]) != index:
                problem = f"The id {id!r:.80}" if given is not None else f"The row has no id, and its index {index}"
                raise UsageError(f"{problem} is already the id of {self._place(owner)}.")
            if reader.columns:
                fields = {name: tables.typed(name, cell) for name, cell in fields.items()}
            if not openai:
                return Row(index, place, id, openai, plain_request(fields, id))
            call = openai_call(fields, self._job_options)
            return Row(index, place, id, openai, call.requests(id)[0], call=call)
        except UsageError as error:
            return Row(index, place, id, openai, error=f"{place}: {error}")

    def _scan(self) -> None:
        """Count the rows, take their digest and find repeated ids. Holds 25 bytes a row, however long the ids are."""
        digest = xxhash.xxh3_128()
        hashes, origins = bytearray(), bytearray()
        self._lines, self._starts = array("q"), array("q")  # each row's line, and each file's first index
        kinds = [0, 0]  # how many rows are plain, and how many OpenAI's
        for file in self._files:
            _check_has_prompts(file)
            start = len(self._lines)
            self._starts.append(start)
            if start:
                digest.update(b"\xff")  # no text encodes to this, so no row can be taken for a file's start
            digest.update(file.reader.layout.encode(errors="surrogatepass"))
            for index, raw in enumerate(file.raw_rows(), start):
                try:
                    fields = _fields(file.reader, raw)
                    kinds[is_openai(fields)] += 1
                    id = id_of(fields)
                    origin = INDEX if id is None else GIVEN
                except UsageError:
                    id, origin = None, UNKNOWN
                digest.update(f"{raw.content}\n".encode(errors="surrogatepass"))
                hashes += xxhash.xxh3_128_digest(str(index if id is None else id).encode())
                origins.append(origin)
                self._lines.append(raw.line)
        self.count, self.digest = len(self._lines), digest.hexdigest()
        self._has_ids, self._is_openai = GIVEN in origins, kinds[True] > kinds[False]
        self._owners = _id_owners(hashes, origins)


def _fields(reader: FormatReader, raw: RawRow) -> Json:
    if raw.problem:
        raise UsageError(raw.problem)
    return reader.fields(raw.content)


def _check_has_prompts(file: InputFile) -> None:
    """Refuse a file whose prompts are under another name, as every row would fail. Reads up to the first prompt."""
    names, is_empty = file.reader.columns, True
    for raw in file.raw_rows():
        is_empty = False
        with suppress(UsageError):
            fields = _fields(file.reader, raw)
            # A column named "body" is as likely to hold an email's text as a request.
            if "prompt" in fields or "messages" in fields or str(fields.get("body")).lstrip().startswith("{"):
                return
            names = names or list(fields)
    if is_empty:
        raise UsageError(f"Can't read {file.name}: it has no rows.")
    has_column = {"prompt", "messages"} & set(tables.known_columns(file.reader.columns or []).values())
    if names and not has_column:
        raise UsageError(
            f"Can't read {file.name}: no row has a prompt, messages or the JSON body of a request. "
            f"It has {names!r:.200}. Rename the one with the text to prompt."
        )


def _id_owners(hashes: bytearray, origins: bytearray) -> memoryview:
    """For each row, the index of the row that keeps its id: its own index, unless the id is repeated."""
    keys, origin = np.frombuffer(hashes, np.uint64).reshape(-1, 2), np.frombuffer(origins, np.uint8)
    order = np.lexsort((origin, keys[:, 0], keys[:, 1]))  # stable, so the earliest of equals comes first
    keys = keys[order]
    first = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
    owners = np.empty_like(order)
    owners[order] = order[first][np.cumsum(first) - 1]
    return owners.data

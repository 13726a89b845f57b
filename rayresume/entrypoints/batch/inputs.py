"""A file of prompts at any URL, read as often as needed in bounded memory."""

import codecs
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any, Self

import numpy as np
import xxhash

from rayresume.core.request import Json
from rayresume.entrypoints.batch import json_files, tables
from rayresume.entrypoints.batch.files import InputFile
from rayresume.entrypoints.batch.formats import FORMATS
from rayresume.entrypoints.batch.rows import Row, id_of, is_openai, located, openai_call, plain_request
from rayresume.entrypoints.batch.text import RawRow
from rayresume.errors import UsageError
from rayresume.storage.urls import Url

# Where a row's id comes from. If rows share an id, one that gives it goes before one that has it as its index.
GIVEN, INDEX, UNKNOWN = range(3)


class Input:
    """Opening reads the file once, for `count`, `digest` and repeated ids, and refuses one that can't be read through.

    `job_options` are the options of the whole job, which override OpenAI's defaults.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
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
            self._file = InputFile(Url(os.fspath(location), storage_options or {}), format, encoding, cleanup)
            self.name, self._reader = self._file.name, self._file.reader
            self._scan()
            self.close = cleanup.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rows(self, start: int = 0) -> Iterator[Row]:
        """The rows from index `start` on; the earlier ones are not parsed. Use one iterator at a time."""
        for index, raw in islice(enumerate(self._file.raw_rows()), start, None):
            yield self._row(index, raw)

    def _row(self, index: int, raw: RawRow) -> Row:
        id: str | int | None = None if self._has_ids else index
        openai = self._is_openai
        try:
            try:
                fields = self._fields(raw)
            except UsageError:
                if self._has_ids and isinstance(raw.content, str):
                    id = json_files.salvage_id(raw.content)
                raise
            openai = is_openai(fields)
            given = id_of(fields)
            id = index if given is None else given
            if line := self._repeats[index]:
                problem = f"The id {id!r:.80}" if given is not None else f"The row has no id, and its index {index}"
                raise UsageError(f"{problem} is already the id of line {line}.")
            if self._reader.is_table:
                fields = {name: tables.typed(name, cell) for name, cell in fields.items()}
            if not openai:
                return Row(index, raw.line, id, openai, plain_request(fields, id))
            call = openai_call(fields, self._job_options)
            return Row(index, raw.line, id, openai, call.requests(id)[0], call=call)
        except UsageError as error:
            return Row(index, raw.line, id, openai, error=located(raw.line, str(error)))

    def _fields(self, raw: RawRow) -> Json:
        if raw.problem:
            raise UsageError(raw.problem)
        return self._reader.fields(raw.content)

    def _scan(self) -> None:
        """Count the rows, take their digest and find repeated ids. Holds 25 bytes a row, however long the ids are."""
        digest = xxhash.xxh3_128(self._reader.layout.encode(errors="surrogatepass"))
        hashes, origins, lines = bytearray(), bytearray(), array("q")
        kinds = [0, 0]  # how many rows are plain, and how many OpenAI's
        for index, raw in enumerate(self._file.raw_rows()):
            try:
                fields = self._fields(raw)
                kinds[is_openai(fields)] += 1
                id = id_of(fields)
                origin = INDEX if id is None else GIVEN
            except UsageError:
                id, origin = None, UNKNOWN
            digest.update(f"{raw.content}\n".encode(errors="surrogatepass"))
            hashes += xxhash.xxh3_128_digest(str(index if id is None else id).encode())
            origins.append(origin)
            lines.append(raw.line)
        if not lines:
            raise UsageError(f"Can't read {self.name}: it has no rows.")
        self.count, self.digest = len(lines), digest.hexdigest()
        self._has_ids, self._is_openai = GIVEN in origins, kinds[True] > kinds[False]
        self._repeats = _repeats(hashes, origins, lines)


def _repeats(hashes: bytearray, origins: bytearray, lines: "array[int]") -> memoryview:
    """For each row, the line of the row that has its id, or 0 if the id is its own."""
    keys, origin = np.frombuffer(hashes, np.uint64).reshape(-1, 2), np.frombuffer(origins, np.uint8)
    order = np.lexsort((origin, keys[:, 0], keys[:, 1]))  # stable, so the earliest of equals comes first
    keys = keys[order]
    first = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
    owner = order[first][np.cumsum(first) - 1]
    repeats = np.zeros(len(order), np.int64)
    repeats[order[~first]] = np.frombuffer(lines, np.int64)[owner[~first]]
    return repeats.data

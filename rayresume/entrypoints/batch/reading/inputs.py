"""A job's input: the rows of one or more files, in order, read as often as needed in bounded memory."""

import codecs
import json
import logging
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
import xxhash

from rayresume.core.request import Json
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES
from rayresume.entrypoints.batch.reading import json_files, tables
from rayresume.entrypoints.batch.reading.files import Holder, InputFile
from rayresume.entrypoints.batch.reading.formats import FORMATS
from rayresume.entrypoints.batch.reading.locations import Location, expand
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.reading.rows import (
    Rival,
    Row,
    RowPlace,
    id_of,
    is_openai,
    openai_call,
    plain_request,
    used_fields,
)
from rayresume.entrypoints.batch.reading.text import UNDECODABLE, RawRow
from rayresume.errors import UsageError
from rayresume.storage.names import public_url

log = logging.getLogger("rayresume")

# Where a row's id comes from. If rows share an id, one that gives it goes before one that has it as its index.
GIVEN, INDEX, UNKNOWN = range(3)
MAX_COLUMNS = 4096  # that are kept, over all files


class Input:
    """Opening reads each file, for `count`, `digest` and repeated ids, and refuses one that can't be read through.

    `job_options` are the options of the whole job, which override OpenAI's defaults. It ends after `limit` rows.
    `rules` is the edition that its run follows.
    """

    def __init__(
        self,
        *locations: str | os.PathLike[str],
        format: str | None = None,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        job_options: Mapping[str, Any] | None = None,
        prompting: Prompting | None = None,
        limit: int | None = None,
        keep_columns: bool = False,
        only_openai: bool = False,
        rules: int = CURRENT_RULES,
    ) -> None:
        if format not in (None, *FORMATS.values()):
            raise UsageError(f"Unknown format {format!r}. The formats are {', '.join(sorted({*FORMATS.values()}))}.")
        try:
            encoding = encoding and codecs.lookup(encoding).name
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UsageError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        self._job_options, self._prompting, self.keep_columns = (
            job_options or {},
            prompting or Prompting(),
            keep_columns,
        )
        self._only_openai = only_openai
        self.rules = rules  # a job corrects this once it has found its run
        # A server's batch has no flags that could settle a refusal, so there a bad row fails alone.
        self._is_screened = rules > FIRST_RULES and not only_openai
        self.name = " + ".join(public_url(os.fspath(given)) for given in locations)
        self.locations = [one for given in locations for one in expand(os.fspath(given), format, storage_options or {})]
        self.columns: dict[str, set[Any]] = {}  # with each file's Parquet type for it, or None
        self._files: list[InputFile] = []
        self._ignored: dict[str, None] = {}
        with Holder() as holder:

            def open_file(location: Location) -> InputFile:
                own = replace(self._prompting, partition=location.partition)
                return InputFile(location.url, format, encoding, own, holder, self._is_screened)

            self._scan(map(open_file, self.locations), limit)
            self.id_columns = self._scan_cells() if keep_columns else set()
            self.close = holder.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rows(self, start: int = 0) -> Iterator[Row]:
        """The rows from index `start` on. The files before it are not read."""
        first = max(0, bisect_right(self._starts, start) - 1)
        rows = ((file, raw) for file in self._files[first:] for raw in file.raw_rows())
        for index, (file, raw) in zip(range(self._starts[first], self.count), rows, strict=False):
            if index >= start:
                yield self._row(index, file, raw)

    def cells(self) -> Iterator[Json]:
        """All the columns of each row."""
        return (cells for file in self._files for cells in file.cells())

    def digest_of(self, count: int) -> str:
        """What `digest` would be if the input ended after so many rows."""
        digest = xxhash.xxh3_128()
        for file, start in zip(self._files, self._starts, strict=True):
            if start < count:
                for _ in _digested(file, start, count, digest):
                    pass
        return digest.hexdigest()

    def _place(self, index: int) -> RowPlace:
        number = bisect_right(self._starts, index)
        name = self.locations[number - 1].name or (f"input {number}" if len(self.locations) > 1 else None)
        return RowPlace(self._lines[index], name)

    def _row(self, index: int, file: InputFile, raw: RawRow) -> Row:
        place, content, rival = self._place(index), raw.content, None
        id: str | int | None = None if self._has_ids else index
        openai = self._is_openai or self._only_openai
        try:
            try:
                content = fields = _fields(file, raw)
            except UsageError:
                if self._has_ids and isinstance(raw.content, str) and not self._prompting.id_column:
                    id = json_files.salvage_id(raw.content)
                raise
            openai = is_openai(fields) or self._only_openai
            given = id_of(fields)
            id = index if given is None else given
            if (owner := self._owners[index]) != index:
                problem = f"The id {id!r:.80}" if given is not None else f"The row has no id, and its index {index}"
                content, rival = [fields, "repeated"], Rival(self._place(owner), _fingerprint(fields))
                raise UsageError(f"{problem} is already the id of {self._place(owner)}.")
            if self.rules > FIRST_RULES and self._prompting.is_unfilled(fields.get("prompt")):
                raise UsageError("Every cell that the template names is empty.")  # as in a row of totals or units
            if file.reader.columns:
                fields = {name: tables.typed(name, cell) for name, cell in fields.items()}
            if not openai:
                request, call = plain_request(self._prompting.as_chat(fields), id), None
            else:
                body = fields.get("body")
                body = replace(self._prompting, chat=False).as_chat(body) if isinstance(body, dict) else body
                call = openai_call(fields | {"body": body}, self._job_options)
                request = call.requests(id)[0]
            return Row(index, place, id, openai, request, call=call, fingerprint=_fingerprint(content))
        except UsageError as error:
            return Row(
                index, place, id, openai, error=f"{place}: {error}", fingerprint=_fingerprint(content), rival=rival
            )

    def _scan(self, files: Iterator[InputFile], limit: int | None) -> None:
        """Count the rows, take their digest and find repeated ids. Holds 25 bytes a row, however long the ids are."""
        digest = xxhash.xxh3_128()
        hashes, origins = bytearray(), bytearray()
        self._lines, self._starts = array("q"), array("q")  # each row's line, and each file's first index
        kinds = [0, 0]  # how many rows are plain, and how many OpenAI's
        for file, location in zip(files, self.locations, strict=True):
            _check_has_prompts(file, may_be_empty=location.name is not None)
            self._files.append(file)
            self._starts.append(start := len(self._lines))
            self._note_columns(file)
            for index, raw in enumerate(_digested(file, start, limit, digest), start):
                json_row: Json = {}
                try:
                    fields = _fields(file, raw, json_row.update)
                    kinds[is_openai(fields)] += 1
                    id = id_of(fields)
                    origin = INDEX if id is None else GIVEN
                except UsageError:
                    id, origin = None, UNKNOWN
                self._note_keys(json_row)
                if self._is_screened:
                    file.screen(raw, json_row)
                if self.keep_columns:
                    self._check_keepable(file, raw)
                hashes += xxhash.xxh3_128_digest(str(index if id is None else id).encode())
                origins.append(origin)
                self._lines.append(raw.line)
            if len(self._lines) == limit:
                break
        if not self._lines:
            raise UsageError(f"Can't read {self.name}: it has no rows.")
        self.count, self.digest = len(self._lines), digest.hexdigest()
        self._has_ids, self._is_openai = GIVEN in origins, kinds[True] > kinds[False]
        self._owners, self.has_openai_rows = _id_owners(hashes, origins), bool(kinds[True])
        if not self._prompting.template:
            tables.warn_of_ignored(list(self._ignored), self.keep_columns)
        elif stray := self._prompting.stray_options(list(self._ignored)):
            log.warning("The input's columns %.200s are not options.", ", ".join(map(repr, stray)))

    def _scan_cells(self) -> set[str]:
        """Refuse now a cell that can't be read. Returns the columns that the ids come from, and that say no more."""
        source = self._prompting.id_column
        ids = {name for name in self.columns.keys() & {"id", "custom_id"} if tables.normal(source or name) == name}
        if ids or any(file.reader.types for file in self._files):
            rows = self.rows()
            for cells in islice(self.cells(), self.count):
                if ids:
                    row = next(rows)
                    ours = {"custom_id" if row.is_openai else "id": row.id}
                    ids = {name for name in ids if name not in cells or (name in ours and _same(cells[name], row.id))}
        return ids

    def _note_columns(self, file: InputFile) -> None:
        names, types = file.reader.columns or [], file.reader.types
        for name in (*file.prompting.partition, *(types or tables.distinct(names))):
            self.columns.setdefault(name, set()).add(types.get(name))
        used = file.prompting.columns(names)
        self._ignored |= dict.fromkeys(name for at, name in enumerate(names) if at not in used and name.strip())

    def _note_keys(self, row: Json) -> None:
        """A JSON row's keys are its columns."""
        if len(self.columns) <= MAX_COLUMNS and any(None not in self.columns.get(key, ()) for key in row):
            for key in row:
                self.columns.setdefault(key, set()).add(None)
            used = {*used_fields(row), self._prompting.id_column}
            self._ignored |= dict.fromkeys(key for key in row if key not in used)

    def _check_keepable(self, file: InputFile, raw: RawRow) -> None:
        with file.explain_errors():
            if len(self.columns) > MAX_COLUMNS:
                raise UsageError(f"it has more than the limit of {MAX_COLUMNS:,} columns to keep")
            if isinstance(raw.content, list) and UNDECODABLE in "".join(raw.content):
                raise UsageError(f"line {raw.line} has bytes that are not text, so can't be kept. Give its encoding")


def _digested(file: InputFile, start: int, limit: int | None, digest: Any) -> Iterator[RawRow]:
    if start:
        digest.update(b"\xff")  # no text encodes to this, so no row can be taken for a file's start
    digest.update(f"{file.reader.layout}{file.prompting.partition or ''}".encode(errors="surrogatepass"))
    for raw in islice(file.raw_rows(), limit and limit - start):
        digest.update(f"{raw.content}\n".encode(errors="surrogatepass"))
        yield raw


def _same(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one == other


def _fingerprint(content: Any) -> str:
    """Of what a row asks for. Its other columns, and how the file is laid out, may change."""
    content = sorted(content.items()) if isinstance(content, dict) else content
    return xxhash.xxh3_64_hexdigest(json.dumps(content, default=str, skipkeys=True).encode())


def _fields(file: InputFile, raw: RawRow, on_object: Callable[[Json], None] = lambda _: None) -> Json:
    if raw.problem:
        raise UsageError(raw.problem)
    fields = file.reader.fields(raw.content)
    if file.reader.columns is None:
        on_object(fields)
        fields = file.prompting.of_object(fields)
    return file.prompting.request_fields(fields)


def _check_has_prompts(file: InputFile, may_be_empty: bool) -> None:
    """Refuse a file that lacks a column, as every row would fail. Reads only as far as it takes to see them all."""
    prompting, is_empty, has_prompt = file.prompting, True, bool(file.prompting.template)
    names = dict.fromkeys(file.reader.columns or ())
    for raw in file.raw_rows():
        is_empty = False
        with suppress(UsageError):
            fields = {} if raw.problem else file.reader.fields(raw.content)
            names |= dict.fromkeys(fields if file.reader.columns is None and len(names) < MAX_COLUMNS else ())
            # A column named "body" is as likely to hold an email's text as a request.
            has_prompt |= "prompt" in fields or "messages" in fields or str(fields.get("body")).lstrip().startswith("{")
            if has_prompt and not prompting.missing(list(names)):
                return
    with file.explain_errors():
        if is_empty and not may_be_empty:
            raise UsageError("it has no rows")
        if names and not is_empty and prompting.missing(list(names)):
            prompting.check_columns(list(names))
        has_column = {"prompt", "messages"} & set(tables.known_columns(file.reader.columns or []).values())
        if names and not (is_empty or has_prompt or has_column):
            raise UsageError(
                f"no row has a prompt, messages or the JSON body of a request. It has {list(names)!r:.200}. "
                "Rename the one with the text to prompt, or give a --template"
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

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

from rayresume.core.request import Json, Request
from rayresume.core.rules import CURRENT_RULES, edition
from rayresume.entrypoints.batch.reading import json_files, tables
from rayresume.entrypoints.batch.reading.files import InputFile
from rayresume.entrypoints.batch.reading.formats import FORMATS
from rayresume.entrypoints.batch.reading.locations import Location, expand
from rayresume.entrypoints.batch.reading.openers import Holder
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
from rayresume.entrypoints.openai.protocol import ParsedBody
from rayresume.errors import UsageError
from rayresume.storage.names import public_url

log = logging.getLogger("rayresume")

# Where a row's id comes from. If rows share an id, the row with the lowest of these keeps it.
GIVEN = 0  # The row has an id.
INDEX = 1  # The row has no id, so its index is its id.
UNKNOWN = 2  # The row can't be read.

MAX_COLUMNS = 4096  # the most columns that are kept, over all files


class Input:
    """The rows of a job's files.

    Opening reads each file through, to find `count`, `digest` and repeated ids. It refuses a file that can't be read.

    `job_options` are the options of the whole job, which override OpenAI's defaults. The input ends after `limit`
    rows. `rules` is the edition of the rules that its run follows.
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
        if encoding:
            encoding = _checked_encoding(encoding)
        self._job_options = job_options or {}
        self._prompting = prompting or Prompting()
        self.keep_columns = keep_columns
        self._only_openai = only_openai
        self.rules = rules  # A job corrects this once it has found its run.
        # A server's batch has no flags that could settle a refusal, so there a bad row fails alone.
        self._is_screened = edition(rules).screens_inputs and not only_openai
        self.name = " + ".join(public_url(os.fspath(given)) for given in locations)
        self.locations: list[Location] = []
        for given in locations:
            self.locations += expand(os.fspath(given), format, storage_options or {})
        self.columns: dict[str, set[Any]] = {}  # each with the Parquet types that its files give it, or None
        self._files: list[InputFile] = []
        self._lines = array("q")  # the line of each row
        self._starts = array("q")  # the index of each file's first row
        self._ignored: dict[str, None] = {}  # the columns that are not read, as an ordered set
        with Holder() as holder:

            def open_file(location: Location) -> InputFile:
                return InputFile(
                    url=location.url,
                    format=format,
                    encoding=encoding,
                    prompting=replace(self._prompting, partition=location.partition),
                    holder=holder,
                    is_screened=self._is_screened,
                )

            self._scan(map(open_file, self.locations), limit)
            self._warn_of_ignored()
            self.id_columns = self._scan_cells() if keep_columns else set()
            self.close = holder.pop_all().close  # The files stay open only if all of this has gone well.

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
        file_number = bisect_right(self._starts, index)  # from 1
        name = self.locations[file_number - 1].name
        if not name and len(self.locations) > 1:
            name = f"input {file_number}"
        return RowPlace(self._lines[index], name)

    def _row(self, index: int, file: InputFile, raw: RawRow) -> Row:
        place = self._place(index)
        # These are improved as the row is read. A row that fails has what was known by then.
        id: str | int | None = None if self._has_ids else index
        openai = self._is_mostly_openai or self._only_openai
        content = raw.content  # what the fingerprint is taken of
        rival = None
        try:
            try:
                fields = _fields(file, raw)
            except UsageError:
                if self._has_ids and isinstance(raw.content, str) and not self._prompting.id_column:
                    id = json_files.salvage_id(raw.content)
                raise
            content = fields
            openai = is_openai(fields) or self._only_openai
            given = id_of(fields)
            id = index if given is None else given
            owner = self._owners[index]
            if owner != index:
                content = [fields, "repeated"]
                rival = Rival(self._place(owner), _fingerprint(fields))
                problem = f"The id {id!r:.80}" if given is not None else f"The row has no id, and its index {index}"
                raise UsageError(f"{problem} is already the id of {rival.place}.")
            request, call = self._request(file, fields, id, openai)
            return Row(index, place, id, openai, request=request, call=call, fingerprint=_fingerprint(content))
        except UsageError as error:
            message = f"{place}: {error}"
            return Row(index, place, id, openai, error=message, fingerprint=_fingerprint(content), rival=rival)

    def _request(self, file: InputFile, fields: Json, id: str | int, openai: bool) -> tuple[Request, ParsedBody | None]:
        """The request that a row's fields ask for, and its body if the row has OpenAI's shape."""
        if edition(self.rules).screens_inputs and self._prompting.is_unfilled(fields.get("prompt")):
            raise UsageError("Every cell that the template names is empty.")  # as in a row of totals or units
        if file.reader.columns:
            fields = {name: tables.typed(name, cell) for name, cell in fields.items()}
        if not openai:
            return plain_request(self._prompting.as_chat(fields), id), None
        body = fields.get("body")
        if isinstance(body, dict):  # A body gets the system message, but its prompt is never made into a chat.
            body = replace(self._prompting, chat=False).as_chat(body)
        call = openai_call(fields | {"body": body}, self._job_options)
        return call.requests(id)[0], call

    def _scan(self, files: Iterator[InputFile], limit: int | None) -> None:
        """Count the rows, take their digest and find repeated ids. Holds 25 bytes a row, however long the ids are."""
        digest = xxhash.xxh3_128()
        id_hashes = bytearray()
        id_origins = bytearray()
        num_plain = 0
        num_openai = 0
        for file, location in zip(files, self.locations, strict=True):
            _check_has_prompts(file, may_be_empty=location.name is not None)
            start = len(self._lines)
            self._files.append(file)
            self._starts.append(start)
            self._note_columns(file)
            for index, raw in enumerate(_digested(file, start, limit, digest), start):
                json_row: Json = {}
                try:
                    fields = _fields(file, raw, on_object=json_row.update)
                    if is_openai(fields):
                        num_openai += 1
                    else:
                        num_plain += 1
                    id = id_of(fields)
                    origin = INDEX if id is None else GIVEN
                except UsageError:
                    id = None
                    origin = UNKNOWN
                self._note_keys(json_row)
                if self._is_screened:
                    file.screen(raw, json_row)
                if self.keep_columns:
                    self._check_keepable(file, raw)
                id_hashes += xxhash.xxh3_128_digest(str(index if id is None else id).encode())
                id_origins.append(origin)
                self._lines.append(raw.line)
            if len(self._lines) == limit:
                break
        if not self._lines:
            raise UsageError(f"Can't read {self.name}: it has no rows.")
        self.count = len(self._lines)
        self.digest = digest.hexdigest()
        self.has_openai_rows = num_openai > 0
        self._is_mostly_openai = num_openai > num_plain  # This gives its shape to a row that can't be read.
        self._has_ids = GIVEN in id_origins
        self._owners = _id_owners(id_hashes, id_origins)

    def _warn_of_ignored(self) -> None:
        ignored = list(self._ignored)
        if not self._prompting.template:
            tables.warn_of_ignored(ignored, self.keep_columns)
            return
        stray = self._prompting.stray_options(ignored)
        if stray:
            log.warning("The input's columns %.200s are not options.", ", ".join(map(repr, stray)))

    def _scan_cells(self) -> set[str]:
        """Read the cells to keep, so that a bad one is refused now. Returns the columns that only repeat the ids."""
        source = self._prompting.id_column
        id_columns: set[str] = {name for name in ("id", "custom_id") if name in self.columns}
        if source:
            id_columns &= {tables.normal(source)}
        has_parquet = any(file.reader.types for file in self._files)
        if not id_columns and not has_parquet:
            return id_columns
        rows = self.rows()
        for cells in islice(self.cells(), self.count):
            if id_columns:
                row = next(rows)
                id_columns = {name for name in id_columns if name not in cells or _is_id_of(row, name, cells[name])}
        return id_columns

    def _note_columns(self, file: InputFile) -> None:
        names = file.reader.columns or []
        types = file.reader.types
        distinct_names = list(types) or tables.distinct(names)
        for name in (*file.prompting.partition, *distinct_names):
            self.columns.setdefault(name, set()).add(types.get(name))
        used = file.prompting.columns(names)
        for place, name in enumerate(names):
            if place not in used and name.strip():
                self._ignored[name] = None

    def _note_keys(self, row: Json) -> None:
        """A JSON row's keys are its columns."""
        if len(self.columns) > MAX_COLUMNS:
            return
        has_new_key = any(None not in self.columns.get(key, ()) for key in row)
        if not has_new_key:
            return
        used = {*used_fields(row), self._prompting.id_column}
        for key in row:
            self.columns.setdefault(key, set()).add(None)
            if key not in used:
                self._ignored[key] = None

    def _check_keepable(self, file: InputFile, raw: RawRow) -> None:
        with file.explain_errors():
            if len(self.columns) > MAX_COLUMNS:
                raise UsageError(f"it has more than the limit of {MAX_COLUMNS:,} columns to keep")
            if isinstance(raw.content, list) and UNDECODABLE in "".join(raw.content):
                raise UsageError(f"line {raw.line} has bytes that are not text, so can't be kept. Give its encoding")


def _checked_encoding(encoding: str) -> str:
    """Python's own name for an encoding."""
    try:
        encoding = codecs.lookup(encoding).name
        "".encode(encoding)  # It raises for a codec that is no text encoding, such as base64.
    except LookupError:
        raise UsageError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    return encoding


def _digested(file: InputFile, start: int, limit: int | None, digest: Any) -> Iterator[RawRow]:
    """Yield a file's rows, and add each to `digest`. The first has the index `start`, and none reaches `limit`."""
    if start:
        digest.update(b"\xff")  # No text encodes to this, so no row can be taken for a file's start.
    digest.update(f"{file.reader.layout}{file.prompting.partition or ''}".encode(errors="surrogatepass"))
    most = limit - start if limit else limit
    for raw in islice(file.raw_rows(), most):
        digest.update(f"{raw.content}\n".encode(errors="surrogatepass"))
        yield raw


def _is_id_of(row: Row, column: str, cell: Any) -> bool:
    """Whether the output row has this very cell as its id, under the same name."""
    id_column = "custom_id" if row.is_openai else "id"
    return column == id_column and type(cell) is type(row.id) and cell == row.id


def _fingerprint(content: Any) -> str:
    """A digest of what a row asks for. The row's other columns, and how the file is laid out, don't change it."""
    content = sorted(content.items()) if isinstance(content, dict) else content
    return xxhash.xxh3_64_hexdigest(json.dumps(content, default=str, skipkeys=True).encode())


def _fields(file: InputFile, raw: RawRow, on_object: Callable[[Json], None] = lambda _: None) -> Json:
    """The fields of a row's request. For a JSON row, `on_object` is first called with all of its keys."""
    if raw.problem:
        raise UsageError(raw.problem)
    fields = file.reader.fields(raw.content)
    if file.reader.columns is None:
        on_object(fields)
        fields = file.prompting.of_object(fields)
    return file.prompting.request_fields(fields)


def _check_has_prompts(file: InputFile, may_be_empty: bool) -> None:
    """Refuse a file that lacks a column, as every row would fail. Reads only as far as it takes to see them all."""
    prompting = file.prompting
    is_empty = True
    has_prompt = bool(prompting.template)
    names = dict.fromkeys(file.reader.columns or ())
    for raw in file.raw_rows():
        is_empty = False
        with suppress(UsageError):
            fields = {} if raw.problem else file.reader.fields(raw.content)
            if file.reader.columns is None and len(names) < MAX_COLUMNS:
                names |= dict.fromkeys(fields)
            has_prompt = has_prompt or _has_prompt(fields)
            if has_prompt and not prompting.missing(list(names)):
                return
    with file.explain_errors():
        if is_empty and not may_be_empty:
            raise UsageError("it has no rows")
        if is_empty or not names:
            return
        if prompting.missing(list(names)):
            prompting.check_columns(list(names))
        known = tables.known_columns(file.reader.columns or []).values()
        has_column = "prompt" in known or "messages" in known
        if not has_prompt and not has_column:
            raise UsageError(
                f"no row has a prompt, messages or the JSON body of a request. It has {list(names)!r:.200}. "
                "Rename the one with the text to prompt, or give a --template"
            )


def _has_prompt(fields: Json) -> bool:
    if "prompt" in fields or "messages" in fields:
        return True
    # A column named "body" is as likely to hold an email's text as a request.
    return str(fields.get("body")).lstrip().startswith("{")


def _id_owners(hashes: bytearray, origins: bytearray) -> memoryview:
    """For each row, the index of the row that keeps its id: its own index, unless the id is repeated."""
    keys = np.frombuffer(hashes, np.uint64).reshape(-1, 2)
    origin = np.frombuffer(origins, np.uint8)
    # Sort the rows by id, and then by origin. The sort is stable, so the first row of each id is the one that keeps it.
    order = np.lexsort((origin, keys[:, 0], keys[:, 1]))
    keys = keys[order]
    starts_group = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
    owners = np.empty_like(order)
    owner_of_group = order[starts_group]
    owners[order] = owner_of_group[np.cumsum(starts_group) - 1]
    return owners.data

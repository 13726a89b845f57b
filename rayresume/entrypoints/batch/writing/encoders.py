"""Output rows as the bytes of each format. The same rows give the same bytes."""

import csv
import io
import json
import logging
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch import arrow_cells
from rayresume.entrypoints.batch.arrow_cells import ArrowCell
from rayresume.entrypoints.batch.values import as_json
from rayresume.entrypoints.batch.writing.columns import OutputColumns

log = logging.getLogger("rayresume")

GROUP_ROWS, GROUP_BYTES = 4096, 32 << 20
FORMULA = re.compile(r"'*\s*[=+\-@]")  # also after apostrophes, so that ours can always be taken off again
SIGNED_NUMBER = re.compile(r"\s*[+-](\d+([.,]\d+)*\.?|[.,]\d+)([eE][+-]?\d+)?%?\s*", re.ASCII)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def encode(format: str, rows: Iterable[Json], columns: OutputColumns, stream: IO[bytes], folder: Path | None) -> None:
    if format in ("jsonl", "text"):
        for row in rows:
            stream.write(json_bytes(row) + b"\n")
    elif format == "json":
        stream.write(b"[")
        for number, row in enumerate(rows):
            stream.write((b",\n" if number else b"\n") + json_bytes(row))
        stream.write(b"\n]\n")
    else:
        # A table's columns and their types are known only after the last row.
        kinds: dict[str, set[type]] = {}
        with tempfile.TemporaryFile(dir=folder) as spool:
            for row in map(columns.with_properties, rows):
                if isinstance(row.get("parsed"), str):  # the column is JSON, whatever a row's value is
                    row["parsed"] = json_bytes(row["parsed"]).decode()
                pickle.dump(row, spool)
                for name, value in row.items():
                    kinds.setdefault(name, columns.python_types.get(name, set())).update(_kind(value))
            if format == "parquet":
                _write_parquet(_groups(spool), _parquet_types(kinds, columns, spool), stream)
            else:
                _write_csv(_groups(spool), list(kinds), stream, "," if format == "csv" else "\t")


def _groups(spool: IO[bytes]) -> Iterator[list[Json]]:
    end = spool.seek(0, io.SEEK_END)
    spool.seek(0)
    while (start := spool.tell()) < end:
        group: list[Json] = []
        while spool.tell() < min(end, start + GROUP_BYTES) and len(group) < GROUP_ROWS:
            group.append(pickle.load(spool))
        yield group


def json_bytes(value: Any) -> bytes:
    try:
        text = _ENCODER.encode(value)
    except (TypeError, ValueError):  # a kept column
        text = _ENCODER.encode(as_json(value))
    if not text.isascii():
        for mark in "\x85\u2028\u2029":  # many readers take these for the end of a line
            text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="replace")


def _kind(value: Any) -> list[type]:
    if isinstance(value, ArrowCell) and isinstance(value.stored, float):
        return [float]
    return [] if value is None else [str if type(value) is int and abs(value) >= 2**63 else type(value)]


def _text(value: Any) -> str | None:
    if not isinstance(value, list | dict):
        value = as_json(value)
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return None if value is None else json_bytes(value).decode()


def _spreadsheet_cell(value: Any) -> str | None:
    """An apostrophe keeps a spreadsheet from running text as a formula. A plain number is no formula."""
    text = _text(value)
    is_number = isinstance(value, int | float) or SIGNED_NUMBER.fullmatch(text or "")
    return f"'{text}" if text and FORMULA.match(text) and not is_number else text


def _write_csv(groups: Iterator[list[Json]], names: list[str], stream: IO[bytes], delimiter: str) -> None:
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_spreadsheet_cell, names))
    for group in groups:
        writer.writerows([_spreadsheet_cell(row.get(name)) for name in names] for row in group)
    text.detach()


def _parquet_types(kinds: dict[str, set[type]], columns: OutputColumns, spool: IO[bytes]) -> Json:
    """Each column's type, or None for one that is written as text."""
    import pyarrow

    kept, floats = dict(columns.parquet_types), pyarrow.list_(pyarrow.float64())
    fixed = {"token_ids": pyarrow.list_(pyarrow.int64()), "logprobs": floats, "prompt_logprobs": floats, "parsed": None}
    scalars: list[tuple[set[type], Any]] = [({int}, "int64"), ({int, float}, "double"), ({bool}, "bool")]
    if columns.kept_id and len(kinds["id"]) == len(kept[columns.kept_id]) == 1:
        kept["id"] = kept[columns.kept_id]

    def type_of(name: str) -> Any:
        if None not in (found := kept.get(name, {None})):
            schemas = [pyarrow.schema([(name, arrow_cells.widened(type))]) for type in sorted(found, key=str)]
            try:
                return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowTypeError, pyarrow.ArrowInvalid):  # the files disagree
                return None
        return next((pyarrow.type_for_alias(type) for fit, type in scalars if set() < kinds[name] <= fit), None)

    types = {name: fixed[name] if name in fixed else type_of(name) for name in kinds}
    # Only the values show whether a type that several share holds them all, as int64 may not hold a uint64.
    doubtful = [name for name in kept if types.get(name) is not None and (len(kept[name]) > 1 or len(kinds[name]) > 1)]
    for group in _groups(spool) if doubtful else ():
        for name in doubtful:
            try:
                if types[name] is not None:
                    arrow_cells.array([row.get(name) for row in group], types[name])
            except (pyarrow.ArrowException, OverflowError):
                log.warning("Writing the column %r as text, as %s can't hold all its values.", name, types[name])
                types[name] = None
    return types


def _write_parquet(groups: Iterator[list[Json]], types: Json, stream: IO[bytes]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def column(values: list[Any], type: Any) -> Any:
        if type is None:
            return pyarrow.array(map(_text, values), pyarrow.string())
        if type == "double":  # Arrow refuses to round an integer, which a schema's number may need
            values = [float(value) if isinstance(value, int) else value for value in values]
        return arrow_cells.array(values, type)

    schema = pyarrow.schema([(name, pyarrow.string() if type is None else type) for name, type in types.items()])
    with ParquetWriter(stream, schema) as writer:
        for group in groups:
            arrays = [column([row.get(name) for row in group], type) for name, type in types.items()]
            writer.write_table(pyarrow.table(arrays, schema=schema))

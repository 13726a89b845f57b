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

# A table is written in groups of rows, each within both of these limits.
GROUP_ROWS = 4096
GROUP_BYTES = 32 << 20
# Text that a spreadsheet would run. It matches after apostrophes too, so a reader can always take ours off again.
FORMULA = re.compile(r"'*\s*[=+\-@]")
SIGNED_NUMBER = re.compile(r"\s*[+-](\d+([.,]\d+)*\.?|[.,]\d+)([eE][+-]?\d+)?%?\s*", re.ASCII)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def encode(format: str, rows: Iterable[Json], columns: OutputColumns, stream: IO[bytes], folder: Path | None) -> None:
    """Write rows to `stream`. A table needs a temporary file, which is made in `folder`."""
    if format in ("jsonl", "text"):
        for row in rows:
            stream.write(json_bytes(row) + b"\n")
    elif format == "json":
        _write_json_array(rows, stream)
    else:
        # A table's columns and their types are known only after the last row, so the rows wait on disk.
        with tempfile.TemporaryFile(dir=folder) as spool:
            kinds = _spool(rows, columns, spool)
            if format == "parquet":
                types = _parquet_types(kinds, columns, spool)
                _write_parquet(_groups(spool), types, stream)
            else:
                delimiter = "," if format == "csv" else "\t"
                _write_csv(_groups(spool), list(kinds), stream, delimiter)


def _write_json_array(rows: Iterable[Json], stream: IO[bytes]) -> None:
    stream.write(b"[")
    separator = b"\n"
    for row in rows:
        stream.write(separator + json_bytes(row))
        separator = b",\n"
    stream.write(b"\n]\n")


def _spool(rows: Iterable[Json], columns: OutputColumns, spool: IO[bytes]) -> dict[str, set[type]]:
    """Pickle the rows into `spool`. Returns the Python types that each column has."""
    kinds: dict[str, set[type]] = {}
    for row in map(columns.with_properties, rows):
        if isinstance(row.get("parsed"), str):  # This column is JSON, whatever a row's value is.
            row["parsed"] = json_bytes(row["parsed"]).decode()
        pickle.dump(row, spool)
        for name, value in row.items():
            if name not in kinds:
                kinds[name] = set(columns.python_types.get(name, ()))
            if value is not None:
                kinds[name].add(_kind(value))
    return kinds


def _groups(spool: IO[bytes]) -> Iterator[list[Json]]:
    end = spool.seek(0, io.SEEK_END)
    spool.seek(0)
    while spool.tell() < end:
        stop = min(end, spool.tell() + GROUP_BYTES)
        group: list[Json] = []
        while spool.tell() < stop and len(group) < GROUP_ROWS:
            group.append(pickle.load(spool))
        yield group


def json_bytes(value: Any) -> bytes:
    try:
        text = _ENCODER.encode(value)
    except (TypeError, ValueError):  # A kept column may have a value that JSON lacks.
        text = _ENCODER.encode(as_json(value))
    if not text.isascii():
        for mark in "\x85\u2028\u2029":  # Many readers take these for the end of a line.
            text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="replace")


def _kind(value: Any) -> type:
    if isinstance(value, ArrowCell) and isinstance(value.stored, float):
        return float
    if type(value) is int and abs(value) >= 2**63:  # It is too large for int64, so it is written as text.
        return str
    return type(value)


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

    kept = dict(columns.parquet_types)
    if columns.kept_id and len(kinds["id"]) == 1 and len(kept[columns.kept_id]) == 1:
        kept["id"] = kept[columns.kept_id]  # The ids keep the type that they had in the input.
    fixed = {
        "token_ids": pyarrow.list_(pyarrow.int64()),
        "logprobs": pyarrow.list_(pyarrow.float64()),
        "prompt_logprobs": pyarrow.list_(pyarrow.float64()),
        "parsed": None,
    }
    types = {}
    for name in kinds:
        if name in fixed:
            types[name] = fixed[name]
        elif name in kept and None not in kept[name]:  # Every file that has the column is Parquet.
            types[name] = _shared_type(name, kept[name])
        else:
            types[name] = _scalar_type(kinds[name])

    # Only the values show whether a type that several share holds them all, as int64 may not hold a uint64.
    doubtful = [name for name in kept if types.get(name) is not None and (len(kept[name]) > 1 or len(kinds[name]) > 1)]
    if not doubtful:
        return types
    for group in _groups(spool):
        for name in doubtful:
            if types[name] is not None and not _fits([row.get(name) for row in group], types[name]):
                log.warning("Writing the column %r as text, as %s can't hold all its values.", name, types[name])
                types[name] = None
    return types


def _shared_type(name: str, types: set[Any]) -> Any:
    """The type that a column's types in several files can all be cast to, or None if there is none."""
    import pyarrow

    schemas = [pyarrow.schema([(name, arrow_cells.widened(type))]) for type in sorted(types, key=str)]
    try:
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowTypeError, pyarrow.ArrowInvalid):
        return None


def _scalar_type(kinds: set[type]) -> Any:
    import pyarrow

    if kinds == {int}:
        return pyarrow.int64()
    if kinds in ({float}, {int, float}):
        return pyarrow.float64()
    if kinds == {bool}:
        return pyarrow.bool_()
    return None


def _fits(values: list[Any], type: Any) -> bool:
    import pyarrow

    try:
        arrow_cells.array(values, type)
    except (pyarrow.ArrowException, OverflowError):
        return False
    return True


def _write_parquet(groups: Iterator[list[Json]], types: Json, stream: IO[bytes]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def column(values: list[Any], type: Any) -> Any:
        if type is None:
            return pyarrow.array(map(_text, values), pyarrow.string())
        if type == "double":  # A schema's number may be a large integer, and Arrow refuses to round one.
            values = [float(value) if isinstance(value, int) else value for value in values]
        return arrow_cells.array(values, type)

    fields = [(name, pyarrow.string() if type is None else type) for name, type in types.items()]
    schema = pyarrow.schema(fields)
    with ParquetWriter(stream, schema) as writer:
        for group in groups:
            arrays = [column([row.get(name) for row in group], type) for name, type in types.items()]
            writer.write_table(pyarrow.table(arrays, schema=schema))

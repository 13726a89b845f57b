"""Rows from Parquet. Only the columns that are asked for are read."""

import json
import math
from collections.abc import Iterator
from typing import IO, Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch import arrow_cells
from rayresume.entrypoints.batch.arrow_cells import ArrowCell, JsonText
from rayresume.entrypoints.batch.reading.text import MAX_ROW, TOO_LONG, RawRow
from rayresume.errors import UsageError


def schema_of(stream: IO[bytes]) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream).schema_arrow


def _batches(stream: IO[bytes], columns: list[str] | None) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # With Arrow's defaults, a whole row group is read at once.
    file = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    return file.iter_batches(batch_size=128, columns=columns, use_threads=False)


def rows(field_of: dict[str, str], stream: IO[bytes]) -> Iterator[RawRow]:
    """`field_of` has the columns to read, each with the field that it is read as."""
    number = 0
    for batch in _batches(stream, list(field_of)):
        names = [field_of[name] for name in batch.schema.names]
        columns = [arrow_cells.read(column, maps_as_pydicts="lossy") for column in batch.columns]
        may_be_too_long = batch.get_total_buffer_size() > MAX_ROW
        # The rows are counted, as there may be no column to read. The folder's name may have all that is needed.
        for index in range(batch.num_rows):
            number += 1
            row = {}
            for name, column in zip(names, columns, strict=True):
                cell = column[index]
                if isinstance(cell, ArrowCell):
                    # An option's float32 keeps all its digits, which are in the digests of existing runs.
                    is_data = name.startswith("{")
                    cell = cell.shown(short_floats=is_data)
                row[name] = cell
            if may_be_too_long and len(repr(row)) > MAX_ROW:
                yield RawRow(number, {}, TOO_LONG)
            else:
                yield RawRow(number, row)


def cells(names: list[str], stream: IO[bytes]) -> Iterator[Json]:
    for batch in _batches(stream, None):
        for values in zip(*map(arrow_cells.read, batch.columns), strict=True):
            yield dict(zip(names, values, strict=True))


def fields(row: Json) -> Json:
    """The fields of a row that `rows` gave. The cells that are read as data stay as they are."""
    data = {name: cell for name, cell in row.items() if name.startswith("{")}
    asked = _without_nulls({name: cell for name, cell in row.items() if name not in data})
    # A whole cell of JSON is left as text, which is read like that of any other table.
    asked = {name: cell if isinstance(cell, str) else _with_json_read(cell) for name, cell in asked.items()}
    return asked | data


def _with_json_read(value: Any) -> Any:
    """`datasets` stores messages whose keys differ as a list of JSON texts. Their nulls are meant, so they stay."""
    if isinstance(value, dict):
        return {name: _with_json_read(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_json_read, value))
    if not isinstance(value, JsonText):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UsageError(f"The row has a value of Arrow's JSON type that is not JSON: {value!r:.40}.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet fills in a null for each field that only other rows have."""
    if isinstance(value, dict):
        present = ((name, _without_nulls(item)) for name, item in value.items())
        return {name: item for name, item in present if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value

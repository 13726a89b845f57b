"""Converts Arrow's values to Python's, and back.

Python has no nanoseconds, no year 10000 and no float32. So a value of such a type is kept as Arrow stores it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

FLOATS = {"float": np.float32, "halffloat": np.float16}


class JsonText(str):
    """A value of Arrow's JSON type."""


@dataclass(frozen=True, slots=True)
class ArrowCell:
    """A value as Arrow stores it, such as a time as a count, so that it can be written again unchanged."""

    stored: Any
    type: Any

    def shown(self, short_floats: bool = True) -> Any:
        """The value for a person to read. With `short_floats`, a float32 has the fewest digits that identify it."""
        return _shown(self.stored, self.type, short_floats)


def read(column: Any, **how: Any) -> list[Any]:
    """A column's cells: Python's values where those lose nothing, and otherwise `ArrowCell`s."""
    type = column.type
    stored_type = _stored(type)
    if stored_type != type:
        column = column.view(stored_type)
    elif not _has_short_floats(type):
        return column.to_pylist(**how)
    return [None if value is None else ArrowCell(value, type) for value in column.to_pylist(**how)]


def array(cells: list[Any], type: Any) -> Any:
    """Make one column of cells that `read` gave, from any number of files. It raises if a value doesn't fit `type`."""
    import pyarrow

    chunks = []
    for source_type, run in _runs_of_one_type(cells):
        source_type = widened(source_type) if source_type else type
        values = [cell.stored if isinstance(cell, ArrowCell) else cell for cell in run]
        chunk = pyarrow.array(values, _stored(source_type))
        if chunk.type != source_type:
            chunk = chunk.view(source_type)
        chunks.append(chunk.cast(type))
    return pyarrow.chunked_array(chunks, type)


def _runs_of_one_type(cells: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Split cells into consecutive runs, each with its Arrow type. A run of Python's values has the type None."""
    runs: list[tuple[Any, list[Any]]] = []
    source_type = None
    for cell in cells:
        if cell is not None:  # A null fits any run.
            source_type = cell.type if isinstance(cell, ArrowCell) else None
        if not runs or runs[-1][0] != source_type:
            runs.append((source_type, []))
        runs[-1][1].append(cell)
    return runs


def widened(type: Any) -> Any:
    """The type with unordered dictionaries that have 32-bit indices.

    Each file or row group has its own dictionary. Together they may outgrow its indices, and break its order.
    """
    import pyarrow

    def leaf(type: Any) -> Any:
        return pyarrow.dictionary(pyarrow.int32(), type.value_type) if pyarrow.types.is_dictionary(type) else type

    return _with_leaves(type, leaf)


def _stored(type: Any) -> Any:
    """The type as Arrow stores it: an extension type as its storage, and a time as an integer."""
    import pyarrow

    def leaf(type: Any) -> Any:
        if isinstance(type, pyarrow.BaseExtensionType):
            return _stored(type.storage_type)
        return pyarrow.type_for_alias(f"int{type.bit_width}") if pyarrow.types.is_temporal(type) else type

    return _with_leaves(type, leaf)


def _has_short_floats(type: Any) -> bool:
    import pyarrow

    def leaf(type: Any) -> Any:
        return pyarrow.float64() if str(type) in FLOATS else type

    return _with_leaves(type, leaf) != type


def _with_leaves(type: Any, leaf: Callable[[Any], Any]) -> Any:
    """A nested type, with `leaf` applied to each of its innermost types."""
    import pyarrow
    from pyarrow import types

    def changed(field: Any) -> Any:
        return field.with_type(_with_leaves(field.type, leaf))

    if types.is_struct(type):
        return pyarrow.struct(list(map(changed, type)))
    if types.is_map(type):
        return pyarrow.map_(changed(type.key_field), changed(type.item_field), type.keys_sorted)
    if types.is_fixed_size_list(type):
        return pyarrow.list_(changed(type.value_field), type.list_size)
    lists = {
        pyarrow.ListType: pyarrow.list_,
        pyarrow.LargeListType: pyarrow.large_list,
        pyarrow.ListViewType: pyarrow.list_view,
        pyarrow.LargeListViewType: pyarrow.large_list_view,
    }
    make_list = lists.get(type.__class__)
    if make_list:
        return make_list(changed(type.value_field))
    return leaf(type)


def _shown(value: Any, type: Any, short_floats: bool) -> Any:
    import pyarrow
    from pyarrow import types

    if value is None:
        return None
    if isinstance(type, pyarrow.JsonType):
        return JsonText(value)
    if isinstance(type, pyarrow.BaseExtensionType):
        if _stored(type) == type.storage_type and not type.storage_type.num_fields:  # such as a UUID
            return pyarrow.ExtensionScalar.from_storage(type, value).as_py()
        return _shown(value, type.storage_type, short_floats)
    if types.is_struct(type):
        return {field.name: _shown(value[field.name], field.type, short_floats) for field in type}
    if types.is_map(type):
        items = value.items() if isinstance(value, dict) else value
        pairs = [
            (_shown(key, type.key_type, short_floats), _shown(item, type.item_type, short_floats))
            for key, item in items
        ]
        return dict(pairs) if isinstance(value, dict) else pairs
    if isinstance(value, list):
        return [_shown(item, type.value_type, short_floats) for item in value]
    if isinstance(value, float) and short_floats and str(type) in FLOATS and not value.is_integer():
        return float(str(FLOATS[str(type)](value)))  # the fewest digits that give it back
    return _time(value, type) if types.is_temporal(type) else value


def _time(count: int, type: Any) -> Any:
    """A time as Python's own value if there is one, or else as text.

    It is never a value of pandas, so that installing pandas changes no output.
    """
    import pyarrow
    from pyarrow import types

    scalar = pyarrow.scalar(count, type)
    unit: Any = getattr(type, "unit", "D" if types.is_date32(type) else "ms")
    with suppress(OverflowError, ValueError):
        if unit != "ns":
            return scalar.as_py()
        if count % 1000 == 0 and not types.is_timestamp(type):
            in_microseconds = pyarrow.duration("us") if types.is_duration(type) else pyarrow.time64("us")
            return scalar.cast(in_microseconds).as_py()
        if not types.is_duration(type):
            return scalar.cast(pyarrow.string()).as_py()
    if types.is_duration(type) or types.is_time(type):
        return f"{count} {unit}"
    zone = "Z" if getattr(type, "tz", None) else ""
    return f"{np.datetime64(count, unit)}{zone}"

"""Arrow's values as Python's, and back. Python has no nanoseconds, no year 10000 and no float32."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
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
        return _shown(self.stored, self.type, short_floats)


def read(column: Any, **how: Any) -> list[Any]:
    """Python's values where they lose nothing, and otherwise `ArrowCell`s."""
    type = column.type
    if (stored := _stored(type)) != type:
        column = column.view(stored)
    elif _with_leaves(type, _without_short_floats) == type:
        return column.to_pylist(**how)
    return [None if value is None else ArrowCell(value, type) for value in column.to_pylist(**how)]


def array(cells: list[Any], type: Any) -> Any:
    """The cells that `read` gave, from any number of files, as one column. Raises if a value doesn't fit."""
    import pyarrow

    def chunk(source: Any, values: list[Any]) -> Any:
        source = widened(source) if source else type
        stored = [value.stored if isinstance(value, ArrowCell) else value for value in values]
        made = pyarrow.array(stored, _stored(source))
        return (made if made.type == source else made.view(source)).cast(type)

    source = None

    def source_of(cell: Any) -> Any:
        nonlocal source
        if cell is not None:  # a null fits any chunk
            source = cell.type if isinstance(cell, ArrowCell) else None
        return source

    return pyarrow.chunked_array([chunk(key, list(values)) for key, values in groupby(cells, source_of)], type)


def widened(type: Any) -> Any:
    """Each file or row group has its own dictionary, and together they may outgrow its indices and its order."""
    import pyarrow

    def leaf(type: Any) -> Any:
        return pyarrow.dictionary(pyarrow.int32(), type.value_type) if pyarrow.types.is_dictionary(type) else type

    return _with_leaves(type, leaf)


def _stored(type: Any) -> Any:
    import pyarrow

    def leaf(type: Any) -> Any:
        if isinstance(type, pyarrow.BaseExtensionType):
            return _stored(type.storage_type)
        return pyarrow.type_for_alias(f"int{type.bit_width}") if pyarrow.types.is_temporal(type) else type

    return _with_leaves(type, leaf)


def _without_short_floats(type: Any) -> Any:
    import pyarrow

    return pyarrow.float64() if str(type) in FLOATS else type


def _with_leaves(type: Any, leaf: Callable[[Any], Any]) -> Any:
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
    return make(changed(type.value_field)) if (make := lists.get(type.__class__)) else leaf(type)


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
        pairs = [
            (_shown(key, type.key_type, short_floats), _shown(item, type.item_type, short_floats))
            for key, item in (value.items() if isinstance(value, dict) else value)
        ]
        return dict(pairs) if isinstance(value, dict) else pairs
    if isinstance(value, list):
        return [_shown(item, type.value_type, short_floats) for item in value]
    if isinstance(value, float) and short_floats and str(type) in FLOATS and not value.is_integer():
        return float(str(FLOATS[str(type)](value)))  # the fewest digits that give it back
    return _time(value, type) if types.is_temporal(type) else value


def _time(count: int, type: Any) -> Any:
    """Python's own value if it has one, or else text. Never pandas's, so that installing it changes nothing."""
    import pyarrow
    from pyarrow import types

    scalar = pyarrow.scalar(count, type)
    unit: Any = getattr(type, "unit", "D" if types.is_date32(type) else "ms")
    with suppress(OverflowError, ValueError):
        if unit != "ns":
            return scalar.as_py()
        if count % 1000 == 0 and not types.is_timestamp(type):
            return scalar.cast((pyarrow.duration if types.is_duration(type) else pyarrow.time64)("us")).as_py()
        if not types.is_duration(type):
            return scalar.cast(pyarrow.string()).as_py()
    if types.is_duration(type) or types.is_time(type):
        return f"{count} {unit}"
    return f"{np.datetime64(count, unit)}{'Z' if getattr(type, 'tz', None) else ''}"

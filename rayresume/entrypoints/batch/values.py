"""Converts any value of a Parquet file to one that JSON can hold."""

import base64
import math
from typing import Any

from rayresume.entrypoints.batch.arrow_cells import ArrowCell


def as_json(value: Any) -> Any:
    if isinstance(value, ArrowCell):
        value = value.shown()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

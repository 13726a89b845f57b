"""What a table's columns and cells mean, and rows from Parquet."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import IO, Any

from rayresume.core.fields import OPTION_NAMES, invalid, suggestion
from rayresume.core.options import CONSTRAINTS, TEMPLATE_OPTIONS, Options
from rayresume.entrypoints.batch import json_files
from rayresume.entrypoints.batch.text import MAX_ROW, TOO_LONG, RawRow
from rayresume.errors import UsageError

log = logging.getLogger("rayresume")

PROMPT_COLUMNS = {"prompt", "messages", "body"}
# Tables often have data under these names, so as options they need the prefix.
PREFIX = "option."
PREFIXED = {*CONSTRAINTS, *TEMPLATE_OPTIONS, "tool_choice", "parallel_tool_calls", "parse_response"}
OPTION_COLUMNS = {name: name for name in OPTION_NAMES - PREFIXED} | {PREFIX + name: name for name in OPTION_NAMES}
TEXT_OPTIONS = ("regex", "grammar", "json_schema")
REAL_OPTIONS = {name for name, field in Options.model_fields.items() if field.annotation is float}
# How tools write an empty cell. The second kind could be meant as text, such as a stop string.
NOT_AVAILABLE = {"nan", "n/a", "#n/a"}
NO_NUMBER = {"na", "null", "none", "\\n", "-"}
LIST_OF_TEXTS = re.compile(r"""\[\s*["'\]]""")
DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def _normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("#\"'").strip().lower())


def known_columns(names: Sequence[str]) -> dict[int, str]:
    """The fields that we read, by position."""
    normal = [_normal(name) for name in names]
    wrapped = "body" in normal and not {"prompt", "messages"} & set(normal)
    fields = ("custom_id", "method", "url", "body") if wrapped else ("id", "custom_id", "prompt", "messages")
    known = {name: name for name in fields} | ({} if wrapped else OPTION_COLUMNS)
    return {place: known[name] for place, name in enumerate(normal) if name in known}


def check_columns(names: Sequence[str]) -> None:
    used = known_columns(names)
    if not PROMPT_COLUMNS & set(used.values()):
        raise UsageError(f"it has no column named prompt or messages, only {list(names)!r:.200}")
    for name in used.values():
        if list(used.values()).count(name) > 1:
            raise UsageError(f"it has two columns named {name!r}")
    others = [name for place, name in enumerate(names) if place not in used and name.strip()]
    for name in others:
        if hint := _misspelling(_normal(name)):
            raise UsageError(f"its column {name!r} is not an option.{hint} Rename or remove it")
    if others:
        log.warning("Ignoring the input's columns %.200s.", ", ".join(map(repr, others)))
    for name in PREFIXED.intersection(map(_normal, others)):
        log.warning("If the column %r is meant as the option, name it %s.", name, PREFIX + name)


def _misspelling(name: str) -> str:
    return suggestion(name, OPTION_COLUMNS if name.startswith(PREFIX) else OPTION_NAMES - PREFIXED, cutoff=0.82)


def typed(name: str, cell: Any) -> Any:
    """What a table's cell stands for. Text in an option's column may be a number or JSON."""
    if not isinstance(cell, str) or name in ("prompt", "id", "custom_id"):
        return cell
    text = cell.strip()
    if text.lower() in NOT_AVAILABLE:
        return None
    if name in ("stop", "stop_strings"):
        return json_files.parse(text) if LIST_OF_TEXTS.match(text) else cell
    if name in TEXT_OPTIONS:
        return cell
    if name in ("adapter", "reasoning_effort") or (name == "tool_choice" and not text.startswith("{")):
        return text
    if text.startswith(("[", "{")):
        return json_files.parse(text)
    if name not in OPTION_NAMES:
        return text
    text = "".join(unicodedata.normalize("NFKC", text).split())
    if THOUSANDS.fullmatch(text) and ("," in text or name not in REAL_OPTIONS):
        raise invalid(name, text, "the separator could mark decimals or thousands. Write it like 1000 or 0.5")
    number = text.replace(",", ".")
    if DECIMAL.fullmatch(number) and not number.lstrip("+-").isdigit():
        if name == "seed" and abs(float(number)) >= 10**15:
            raise invalid(name, text, "a spreadsheet has rounded it. Store the column as text")
        return float(number)
    return None if text.lower() in NO_NUMBER else text


def parquet_names(stream: IO[bytes]) -> list[str]:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream).schema_arrow.names


def parquet_rows(stream: IO[bytes]) -> Iterator[RawRow]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)  # otherwise a whole row group is read at once
    names = file.schema_arrow.names
    columns = {names[place]: name for place, name in known_columns(names).items()}
    number = 0
    for batch in file.iter_batches(batch_size=128, columns=list(columns), use_threads=False):
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            fields = {columns[name]: value for name, value in row.items()}
            too_long = batch.get_total_buffer_size() > MAX_ROW and len(repr(fields)) > MAX_ROW
            yield RawRow(number, {}, TOO_LONG) if too_long else RawRow(number, fields)


def without_nulls(value: Any) -> Any:
    """Drop nulls: Parquet fills in a null for each field that only other rows have."""
    if isinstance(value, dict):
        present = ((name, without_nulls(item)) for name, item in value.items())
        return {name: item for name, item in present if item is not None}
    if isinstance(value, list):
        return list(map(without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value

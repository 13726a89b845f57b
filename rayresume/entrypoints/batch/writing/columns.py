"""The columns that an output gets beside ours: a schema's properties, each label's probability, and the input's own."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

from rayresume.core.request import Json
from rayresume.core.search.labels import MAX_SCORED_WHOLE

OURS = (
    *("id", "text", "token_ids", "finish_reason", "error", "parsed", "reasoning", "tool_calls"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "outputs", "probs"),
)
OPENAI = ("custom_id", "response")
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}


class OutputColumns:
    """`options` are the job's. `kept` has the input's columns, each with its files' Parquet types.

    Those in `ids` are the rows' ids already, and are not repeated.
    """

    def __init__(
        self,
        options: Json | None = None,
        kept: Mapping[str, set[Any]] | None = None,
        openai: bool = False,
        ids: Collection[str] = (),
    ) -> None:
        options = options or {}
        kept = kept or {}
        properties = json.loads(options.get("json_schema") or "{}").get("properties", {})
        self._labels = _label_columns(options.get("choice") or ())
        self._properties = _renamed(list(properties), {*OURS}, "parsed_")
        self._kept = _renamed(
            list(kept), {*OURS, *OPENAI * openai, *self._properties.values(), *self._labels.values()}, "input_"
        )
        # What a column holds, whatever its values turn out to be
        self.python_types = {self._properties[name]: _types(about) for name, about in properties.items()}
        self.python_types |= {name: {float} for name in self._labels.values()}
        self.parquet_types = {self._kept[name]: types for name, types in kept.items()}
        self._ids, self.kept_id = ids, self._kept.get("id") if "id" in ids else None

    def with_cells(self, row: Json, cells: Json) -> Json:
        """An output row with its input row's cells."""
        return {"id": row["id"]} | {self._kept[name]: cells[name] for name in cells if name not in self._ids} | row

    def with_properties(self, row: Json) -> Json:
        if "text" not in row:  # it is one of OpenAI's
            return row
        parsed = row["parsed"] if isinstance(row.get("parsed"), dict) else {}
        row = row | {name: parsed.get(property) for property, name in self._properties.items()}
        if "probs" in row and row["probs"].keys() == self._labels.keys():  # a row's own labels stay in one cell
            probs = row.pop("probs")
            row |= {name: probs[label] for label, name in self._labels.items()}
        return row


def _label_columns(labels: Sequence[str]) -> dict[str, str]:
    """By label. Labels that differ only in letter case, or in the space around them, are numbered."""
    columns: dict[str, str] = {}
    used = set()
    for label in dict.fromkeys(labels):
        name = stem = f"prob_{label.strip()}"
        for number in count(2):
            if name.lower() not in used:
                break
            name = f"{stem}_{number}"
        used.add(name.lower())
        columns[label] = name
    return columns if len(columns) <= MAX_SCORED_WHOLE else {}


def _renamed(names: list[str], taken: set[str], prefix: str) -> dict[str, str]:
    """Spreadsheets and SQL engines ignore letter case, so that alone doesn't set two names apart."""
    renamed, taken = {}, {name.lower() for name in taken}
    used = taken | {name.lower() for name in names}
    for name in names:
        renamed[name] = name
        while name.lower() in taken and renamed[name].lower() in used:
            renamed[name] = prefix + renamed[name]
        used.add(renamed[name].lower())
    return renamed


def _types(schema: Any) -> set[type]:
    if not isinstance(schema, dict):
        return set()
    names = names if isinstance(names := schema.get("type"), list) else [names]
    return {TYPES[name] for name in names if name in TYPES}.union(*map(_types, schema.get("anyOf", ())))

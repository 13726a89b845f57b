"""The columns that an output gets beside ours: a schema's properties, each label's probability, and the input's own."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rayresume.core.request import Json
from rayresume.core.search.labels import MAX_SCORED_WHOLE

OURS = (
    "id",
    "text",
    "token_ids",
    "finish_reason",
    "error",
    "parsed",
    "reasoning",
    "tool_calls",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "outputs",
    "probs",
)
OPENAI = ("custom_id", "response")
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}


class OutputColumns:
    """Names the further columns of an output, so that none clashes with another.

    `options` are the job's. `kept` has the input's columns, each with the Parquet types that its files give it.
    `openai` says whether any row has OpenAI's shape. The columns in `ids` hold the rows' ids, and are not repeated.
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
        # Each of these three maps a label, a property or an input column to its column in the output.
        self._labels = _label_columns(options.get("choice") or ())
        self._properties = _renamed(list(properties), {*OURS}, "parsed_")
        taken = {*OURS, *self._properties.values(), *self._labels.values()}
        if openai:
            taken.update(OPENAI)
        self._kept = _renamed(list(kept), taken, "input_")
        self._ids = ids

        # These say what a column holds, whatever its values turn out to be.
        self.python_types = {self._properties[name]: _types(schema) for name, schema in properties.items()}
        self.python_types |= {name: {float} for name in self._labels.values()}
        self.parquet_types = {self._kept[name]: types for name, types in kept.items()}
        self.kept_id = self._kept.get("id") if "id" in ids else None  # the key of the ids' types in `parquet_types`

    def with_cells(self, row: Json, cells: Json) -> Json:
        """An output row with its input row's cells, which come right after the id."""
        kept = {self._kept[name]: cell for name, cell in cells.items() if name not in self._ids}
        return {"id": row["id"]} | kept | row

    def with_properties(self, row: Json) -> Json:
        """An output row with a cell for each property of the schema, and for each label's probability."""
        if "text" not in row:  # It has OpenAI's shape.
            return row
        parsed = row["parsed"] if isinstance(row.get("parsed"), dict) else {}
        row = row | {name: parsed.get(property) for property, name in self._properties.items()}
        if "probs" in row and row["probs"].keys() == self._labels.keys():  # A row's own labels stay in one cell.
            probs = row.pop("probs")
            row |= {name: probs[label] for label, name in self._labels.items()}
        return row


def _label_columns(labels: Sequence[str]) -> dict[str, str]:
    """A column's name for each label. Labels that differ only in letter case or in outer space are numbered."""
    columns: dict[str, str] = {}
    used = set()
    for label in dict.fromkeys(labels):
        stem = f"prob_{label.strip()}"
        name = stem
        number = 1
        while name.lower() in used:
            number += 1
            name = f"{stem}_{number}"
        used.add(name.lower())
        columns[label] = name
    return columns if len(columns) <= MAX_SCORED_WHOLE else {}


def _renamed(names: list[str], taken: set[str], prefix: str) -> dict[str, str]:
    """A column's name for each of `names`. One that is `taken` gets the prefix, as often as it needs.

    Spreadsheets and SQL engines ignore letter case, so that alone doesn't set two names apart.
    """
    taken = {name.lower() for name in taken}
    used = taken | {name.lower() for name in names}
    renamed = {}
    for name in names:
        new_name = name
        if name.lower() in taken:
            while new_name.lower() in used:
                new_name = prefix + new_name
        renamed[name] = new_name
        used.add(new_name.lower())
    return renamed


def _types(schema: Any) -> set[type]:
    """The Python types of the scalars that a JSON schema allows."""
    if not isinstance(schema, dict):
        return set()
    names = schema.get("type")
    if not isinstance(names, list):
        names = [names]
    types: set[type] = {TYPES[name] for name in names if name in TYPES}
    for alternative in schema.get("anyOf", ()):
        types |= _types(alternative)
    return types

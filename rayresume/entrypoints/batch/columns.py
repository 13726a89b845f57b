"""The columns that an output table gets beside ours."""

import json
from collections.abc import Collection
from typing import Any

from rayresume.core.request import Json

OURS = (
    *("id", "text", "token_ids", "finish_reason", "error", "parsed", "reasoning", "tool_calls"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "outputs"),
)
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}


def free_name(name: str, taken: Collection[str], prefix: str) -> str:
    """Spreadsheets and SQL engines ignore letter case, so that alone doesn't set two names apart."""
    while name.lower() in {other.lower() for other in taken}:
        name = prefix + name
    return name


class SchemaColumns:
    """A column for each property of the job's `json_schema`."""

    def __init__(self, schema: str | None) -> None:
        properties = json.loads(schema or "{}").get("properties", {})
        self._names: dict[str, str] = {}  # by property
        self.types: dict[str, set[type]] = {}  # that each column has, whatever its values turn out to be
        for property, about in properties.items():
            name = self._names[property] = free_name(property, [*OURS, *self.types], "parsed_")
            self.types[name] = _types(about)

    def cells(self, parsed: Any) -> Json:
        fields = parsed if isinstance(parsed, dict) else {}
        return {name: fields.get(property) for property, name in self._names.items()}


def _types(schema: Any) -> set[type]:
    if not isinstance(schema, dict):
        return set()
    names = names if isinstance(names := schema.get("type"), list) else [names]
    return {TYPES[name] for name in names if name in TYPES}.union(*map(_types, schema.get("anyOf", ())))

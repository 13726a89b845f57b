"""Some formats write an argument as bare text. Only the tool's schema tells the number 5 from the string "5"."""

import json
from collections.abc import Iterator
from typing import Any

from rayresume.core.request import Json
from rayresume.inputs.grammar.json_schema import reference_steps
from rayresume.outputs.parser.json_values import PYTHON_WORDS

TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}


class ArgumentTypes:
    def __init__(self, parameters: Json) -> None:
        self._root = parameters

    def of(self, key: str) -> set[str]:
        """The JSON types that the schema names for an argument. Empty if it names none."""
        objects = list(self._parts([self._root]))
        properties = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
        schemas = [each[key] for each in properties if key in each]
        schemas = schemas or [each.get("additionalProperties") for each in objects]
        return {name for part in self._parts(schemas) for name in _own_types(part)}

    def _parts(self, schemas: list[Any]) -> Iterator[Json]:
        """The schemas, and all that they refer to or combine. Each comes once, as a `$ref` may lead in a circle."""
        waiting = list(schemas)
        seen = set()
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            waiting.append(self._target(schema.get("$ref")))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(schema.get(keyword))

    def _target(self, ref: Any) -> Any:
        if not (isinstance(ref, str) and ref.startswith("#")):
            return None
        target: Any = self._root
        for step in reference_steps(ref)[1:]:
            if isinstance(target, list):
                target = {str(place): item for place, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step)
        return target


def _own_types(schema: Json) -> Iterator[str]:
    declared = schema.get("type")
    yield from (name for name in [declared, *_as_list(declared)] if isinstance(name, str))
    yield from map(_type_of, _as_list(schema.get("enum")))
    if "const" in schema:
        yield _type_of(schema["const"])
    if schema.get("nullable"):
        yield "null"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def typed_json(text: str, types: set[str]) -> str:
    """The JSON that an argument's text stands for. Where it could be a string or another type, it is the other."""
    as_string = json.dumps(text, ensure_ascii=False)
    try:
        value = json.loads(PYTHON_WORDS.get(text.strip(), text))
        as_value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        as_value.encode()  # an escape may have been half of a character
    except (ValueError, RecursionError):
        return as_string
    kind = _type_of(value)
    if kind == "string":
        return as_string
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return as_value if is_allowed or "string" not in types else as_string

"""Some formats write an argument as bare text. Only the tool's schema tells the number 5 from the string "5"."""

import json
from collections.abc import Iterator
from typing import Any

from rayresume.core.request import Json
from rayresume.inputs.grammar.json_schema import reference_steps
from rayresume.outputs.parser.cursor import Sink
from rayresume.outputs.parser.json_values import PYTHON_WORDS, escaped, strict_json

TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}


class ArgumentTypes:
    """Looks up the types of arguments in one tool's schema."""

    def __init__(self, parameters: Json) -> None:
        self._root = parameters

    def of(self, key: str) -> set[str]:
        """The JSON types that the schema names for an argument. Empty if it names none."""
        objects = list(self._parts([self._root]))
        schemas = []
        for part in objects:
            properties = part.get("properties")
            if isinstance(properties, dict) and key in properties:
                schemas.append(properties[key])
        if not schemas:
            schemas = [part.get("additionalProperties") for part in objects]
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
        if not isinstance(ref, str) or not ref.startswith("#"):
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
    """The types that a schema names itself, without those of the schemas that it refers to or combines."""
    declared = schema.get("type")
    if isinstance(declared, str):
        yield declared
    yield from (name for name in _as_list(declared) if isinstance(name, str))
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
        as_value = strict_json(value)
    except (ValueError, RecursionError):
        return as_string
    kind = _type_of(value)
    if kind == "string":
        return as_string
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and not is_allowed:
        return as_string
    return as_value


class BareValue:
    """Writes an argument's bare text as JSON: as it comes if it can only be a string, and otherwise at its end."""

    def __init__(self, types: set[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._unsent: list[str] = []
        self._length = 0
        self._is_string = False

    def write(self, text: str) -> None:
        self._unsent.append(text)
        self._length += len(text)
        if not self._is_string and self._must_be_string():
            self._is_string = True
            self._sink('"')
        if self._is_string:
            self._sink(escaped("".join(self._unsent)))
            self._unsent.clear()

    def _must_be_string(self) -> bool:
        """The schema allows only a string or null, and the text is already too long to be null."""
        return self._length > len("null") and self._types - {"null"} == {"string"}

    def end(self) -> None:
        if self._is_string:
            self._sink('"')
        else:
            self._sink(typed_json("".join(self._unsent), self._types))

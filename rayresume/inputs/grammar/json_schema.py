"""Prepares a user's JSON schema for llguidance: checks our limits, and narrows it to the values worth writing.

Every change here only removes values, so what the model writes is valid under the user's own schema.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from rayresume.core.request import Json

MAX_DEPTH = 32  # of schemas within schemas
MAX_PROPERTIES = 256  # of one object. The time to compile grows with the square of their number.
MAX_PATTERN = 1 << 13  # characters. The time to compile grows with their square too.
MAX_INTEGER = 2**53  # llguidance holds numbers as floats
# Each has an inclusive keyword, its exclusive one, and the sign of the direction in which the allowed numbers lie.
BOUND_SIDES = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))

# The only whitespace is one space after a comma or colon. A model that may write whitespace can do so for ever.
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
NO_UNICODE_ESCAPES = "x-rayresume-no-unicode-escapes"  # a keyword of ours, which asks for `SHORT_ESCAPES`
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")  # their values map names to schemas
FREE_FORMATS = ("path", "binary", "password")  # pydantic writes these, and any string has them
UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def prepared(schema: Any) -> Json:
    """The schema to give llguidance. This changes `schema` in place.

    Raises `ValueError`, or `RecursionError` past `MAX_DEPTH`.
    """
    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    schemas = list(subschemas(schema))
    for subschema in schemas:
        _check_limits(subschema)
        _clamp_integers(subschema)
        _simplify(subschema)
        _untangle_tagged_union(subschema, root=schema)
    for subschema in objects_to_close(schemas):
        subschema["additionalProperties"] = False
    style = STYLE
    if schema.pop(NO_UNICODE_ESCAPES, False):
        style = STYLE | SHORT_ESCAPES
    return schema | {"x-guidance": style}  # this replaces a user's own `x-guidance`, which could turn checks off


def objects_to_close(schemas: list[Json]) -> list[Json]:
    """The schemas of the objects that are to allow only the properties that they list.

    JSON Schema allows any other property by default, and a model that may invent properties often never stops.
    """
    if any(map(_is_combined, schemas)):
        return []
    return list(filter(_lists_its_properties, schemas))


def add_condition(schema: Json, condition: Json) -> None:
    """Have the schema's values also meet `condition`."""
    if "anyOf" in schema:
        schema["allOf"] = [*members(schema, "allOf"), condition]
    else:
        schema["anyOf"] = [condition]  # one `allOf` would keep all objects in the schema from being closed


def check_size(what: str, text: str, most: int) -> None:
    if len(text) > most:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {most:,}")


def subschemas(schema: Any, depth: int = 0) -> Iterator[Json]:
    """The schema, and then all schemas within it. Raises `RecursionError` past `MAX_DEPTH`."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        for child in _children(keyword, value):
            yield from subschemas(child, depth + 1)


def _children(keyword: str, value: Any) -> Iterable[Any]:
    """Whatever in a keyword's value may be a schema."""
    if keyword in ("const", "enum"):  # these hold data
        return ()
    if keyword in NAMED_SCHEMAS and isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return [value]


def reference_steps(reference: str) -> list[str]:
    """The parts of a `$ref` between its slashes, unescaped. The first is "#" if it leads into its own schema."""
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")]


def members(schema: Json, keyword: str) -> Any:
    """The keyword's list or object. It is empty if the keyword is missing, or has a value of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, dict | list) else ()


def _check_limits(schema: Json) -> None:
    for keyword in ("properties", "required"):
        if len(members(schema, keyword)) > MAX_PROPERTIES:
            raise ValueError(f"an object has more than the limit of {MAX_PROPERTIES} properties")
    for pattern in (schema.get("pattern", ""), *members(schema, "patternProperties")):
        check_size("a pattern", str(pattern), MAX_PATTERN)
    if schema.get("minProperties") not in (None, 0, 1) and schema.get("additionalProperties") is not False:
        raise ValueError("minProperties can't be enforced with additionalProperties, which may repeat a name")


def _clamp_integers(schema: Json) -> None:
    """Clamp integer bounds to ±2**53 where that only removes values. Refuse any other integer beyond that."""
    for inclusive, exclusive, inwards in BOUND_SIDES:
        for keyword in (inclusive, exclusive):
            bound = schema.get(keyword)
            if isinstance(bound, int) and bound * inwards < -MAX_INTEGER:
                schema[keyword] = -inwards * MAX_INTEGER
            _refuse_huge_integers(schema, keyword)
    _refuse_huge_integers(schema, "const")
    _refuse_huge_integers(schema, "enum")


def _refuse_huge_integers(schema: Json, keyword: str) -> None:
    if _has_huge_integer(schema.get(keyword)):
        raise ValueError(f"{keyword} has an integer beyond 2**53, which can't be enforced. Make it a string")


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_huge_integer, value.values()))
    if isinstance(value, list):
        return any(map(_has_huge_integer, value))
    return isinstance(value, int) and abs(value) > MAX_INTEGER


def _simplify(schema: Json) -> None:
    for annotation in ("default", "examples"):  # they may hold an infinity
        schema.pop(annotation, None)
    if schema.get("format") == "uuid4" and "pattern" not in schema:
        schema |= {"format": "uuid", "pattern": UUID4}
    if schema.get("format") in FREE_FORMATS:
        del schema["format"]


def _untangle_tagged_union(schema: Json, root: Json) -> None:
    """Turn a tagged union's `oneOf`, which llguidance may refuse, into `anyOf`.

    The two mean the same if the tag is required and differs in each choice. pydantic's tags are often optional, so
    this makes them required.
    """
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # then the schema is not a tagged union
        tag_name = schema["discriminator"]["propertyName"]
        choices = [_resolved(choice, root) for choice in schema["oneOf"]]
        if "anyOf" in schema or not _have_distinct_tags(choices, tag_name):
            return
        for choice in choices:
            required = [tag_name, *choice.get("required", ())]
            choice["required"] = list(dict.fromkeys(required))
        schema["anyOf"] = schema.pop("oneOf")


def _resolved(choice: Json, root: Json) -> Json:
    if "$ref" not in choice:
        return choice
    return root["$defs"][choice["$ref"].removeprefix("#/$defs/")]


def _have_distinct_tags(choices: list[Json], tag_name: str) -> bool:
    tags: list[Any] = []
    for choice in choices:
        if choice["type"] != "object":
            return False
        tag_schema = choice["properties"][tag_name]
        tags += tag_schema.get("enum") or [tag_schema["const"]]
    return len(set(tags)) == len(tags)


def _is_combined(schema: Json) -> bool:
    """Whether an object's properties may be listed in several places."""
    keywords = schema.keys()
    if keywords & {"allOf", "oneOf"}:
        return True
    has_other_schemas = bool(keywords & {"anyOf", "$ref"})
    has_own_members = bool(keywords & {"properties", "required", "items"})
    return has_other_schemas and has_own_members


def _lists_its_properties(schema: Json) -> bool:
    """Whether the schema lists some properties, requires no others, and has no keyword that speaks of others."""
    listed = members(schema, "properties")
    if not listed or schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        return False
    return all(isinstance(name, str) and name in listed for name in members(schema, "required"))

"""A user's JSON schema as llguidance is given it: within our limits, and narrowed to what is worth writing.

Every change here only removes values, so what is written is valid under the user's own schema.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from rayresume.core.request import Json

MAX_DEPTH = 32  # of schemas within schemas
MAX_PROPERTIES = 256  # of one object. Compiling takes their square.
MAX_PATTERN = 1 << 13  # characters, likewise
MAX_INTEGER = 2**53  # llguidance holds numbers as floats

# One space after a comma or colon, and no other: a model that may write whitespace can do so for ever.
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
NO_UNICODE_ESCAPES = "x-rayresume-no-unicode-escapes"  # a keyword of ours, which asks for `SHORT_ESCAPES`
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
FREE_FORMATS = ("path", "binary", "password")  # pydantic's, which any string has
UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def prepared(schema: Any) -> Json:
    """Changes `schema` in place. Raises `ValueError`, or `RecursionError` past `MAX_DEPTH`."""
    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    schemas = list(subschemas(schema))
    for each in schemas:
        _check(each)
        _simplify(each)
        _untangle_tagged_union(each, schema)
    for each in objects_to_close(schemas):
        each["additionalProperties"] = False
    style = STYLE | SHORT_ESCAPES if schema.pop(NO_UNICODE_ESCAPES, False) else STYLE
    return schema | {"x-guidance": style}  # a schema's own could turn checks off


def objects_to_close(schemas: list[Json]) -> list[Json]:
    """JSON Schema allows any other property by default, and a model that may invent them often never stops."""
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
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            is_named = keyword in NAMED_SCHEMAS and isinstance(value, dict)
            for member in value.values() if is_named else value if isinstance(value, list) else [value]:
                yield from () if keyword in ("const", "enum") else subschemas(member, depth + 1)


def reference_steps(reference: str) -> list[str]:
    """The parts of a `$ref` between its slashes, unescaped. The first is "#" if it leads into its own schema."""
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")]


def members(schema: Json, keyword: str) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, dict | list) else ()


def _is_huge(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_huge, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_INTEGER


def _check(schema: Json) -> None:
    if any(len(members(schema, keyword)) > MAX_PROPERTIES for keyword in ("properties", "required")):
        raise ValueError(f"an object has more than the limit of {MAX_PROPERTIES} properties")
    for pattern in (schema.get("pattern", ""), *members(schema, "patternProperties")):
        check_size("a pattern", str(pattern), MAX_PATTERN)
    if schema.get("minProperties") not in (None, 0, 1) and schema.get("additionalProperties") is not False:
        raise ValueError("minProperties can't be enforced with additionalProperties, which may repeat a name")
    outward = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1, "const": 0, "enum": 0}
    for keyword in (keyword for keyword in outward if _is_huge(schema.get(keyword))):
        if not (isinstance(schema[keyword], int) and schema[keyword] * outward[keyword] > 0):
            raise ValueError(f"{keyword} has an integer beyond 2**53, which can't be enforced. Make it a string")
        schema[keyword] = outward[keyword] * MAX_INTEGER


def _simplify(schema: Json) -> None:
    for annotation in ("default", "examples"):  # they may hold an infinity
        schema.pop(annotation, None)
    if schema.get("format") == "uuid4" and "pattern" not in schema:
        schema |= {"format": "uuid", "pattern": UUID4}
    if schema.get("format") in FREE_FORMATS:
        del schema["format"]


def _untangle_tagged_union(schema: Json, root: Json) -> None:
    """With a required tag that differs in each choice, `oneOf` is `anyOf`. pydantic's tags are often optional."""
    try:
        name, choices = schema["discriminator"]["propertyName"], schema["oneOf"]
        choices = [root["$defs"][each["$ref"].removeprefix("#/$defs/")] if "$ref" in each else each for each in choices]
        fields = [each["properties"][name] for each in choices if each["type"] == "object"]
        tags = [tag for field in fields for tag in field.get("enum") or [field["const"]]]
        if len(fields) == len(choices) and len(set(tags)) == len(tags) and "anyOf" not in schema:
            for each in choices:
                each["required"] = list(dict.fromkeys([name, *each.get("required", ())]))
            schema["anyOf"] = schema.pop("oneOf")
    except (KeyError, TypeError, AttributeError):
        pass  # it is no such union


def _is_combined(schema: Json) -> bool:
    """Whether an object's properties may be listed in several places."""
    is_extended = schema.keys() & {"anyOf", "$ref"} and schema.keys() & {"properties", "required", "items"}
    return bool(is_extended or schema.keys() & {"allOf", "oneOf"})


def _lists_its_properties(schema: Json) -> bool:
    listed, allows_more = members(schema, "properties"), {"additionalProperties", "patternProperties", "minProperties"}
    is_complete = all(isinstance(name, str) and name in listed for name in members(schema, "required"))
    return bool(listed) and is_complete and not schema.keys() & allows_more

"""Rewrites the schemas that people's tools write into ones that llguidance takes and enforces correctly.

No change here allows a value that the user's own schema forbids. A request under the first rules is not rewritten,
because its committed tokens may begin an output that the rewritten schema forbids.
"""

import json
import re
from typing import Any

from rayresume.core.request import Json
from rayresume.inputs.grammar.bounds import rewrite_bounds
from rayresume.inputs.grammar.formats import rewrite_format
from rayresume.inputs.grammar.json_schema import NO_UNICODE_ESCAPES, check_size, objects_to_close, subschemas
from rayresume.inputs.grammar.names import rewrite_property_names
from rayresume.inputs.grammar.patterns import rewrite_patterns

MAX_WITH_ANNOTATIONS = 1 << 20  # characters of a schema as it is given
TEXT_ANNOTATIONS = ("title", "description", "$comment")
VALUE_ANNOTATIONS = ("default", "examples")
KNOWN_DRAFT = re.compile(
    r"(http://json-schema.org/draft-0[467]|https://json-schema.org/draft/(2019-09|2020-12))/schema#?"
)
CONTROL_CHARACTER = re.compile(r"\\u00[01]|\\u007[fF]|\\x")  # as JSON text or a pattern escapes it


def rewritten(option: str, text: str, most: int) -> str:
    """The rewritten text of the option `json_schema` or `tools`.

    The text may have `most` characters besides its annotations. Raises `ValueError` or `RecursionError`.
    """
    check_size("it", text, MAX_WITH_ANNOTATIONS)
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        return text  # the error is reported when the text is compiled
    schemas = [value]
    if option == "tools":
        for tool in value:
            tool["function"].pop("description", None)
        schemas = [tool["function"].get("parameters") for tool in value]
    for schema in schemas:
        _remove_annotations(schema)
    check_size("without its annotations, it", _compact(value), most)
    for schema in schemas:
        if isinstance(schema, dict):
            _rewrite(schema)
    return _compact(value)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _remove_annotations(schema: Any) -> None:
    for subschema in subschemas(schema):
        for keyword in TEXT_ANNOTATIONS:
            if isinstance(subschema.get(keyword), str):  # otherwise it is a definition with that name
                del subschema[keyword]
        for keyword in VALUE_ANNOTATIONS:
            subschema.pop(keyword, None)


def _rewrite(root: Json) -> None:
    needs_unicode_escapes = CONTROL_CHARACTER.search(_compact(root))
    rewrite_property_names(root)  # first, as it reads other schemas through their references
    for subschema in list(subschemas(root)):
        rewrite_format(subschema)
        rewrite_patterns(subschema)
        rewrite_bounds(subschema)
        _rewrite_synonyms(subschema, root)
    # Where "a" is listed and other names are allowed, llguidance takes "\u0061" for another name, with any value.
    if _has_listed_and_other_names(root) and not needs_unicode_escapes:
        root[NO_UNICODE_ESCAPES] = True


def _rewrite_synonyms(schema: Json, root: Json) -> None:
    """Say the same thing in words that llguidance knows."""
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("not") == {} and schema is not root:  # zod's `never`. At the root, it stays and is refused.
        del schema["not"]
        schema["enum"] = []
    if schema.get("additionalProperties") == {}:  # if all its keywords were empty, a tool would get no arguments
        schema["additionalProperties"] = True
    draft = schema.get("$schema")
    if isinstance(draft, str) and not KNOWN_DRAFT.fullmatch(draft):  # without it, the latest draft applies
        del schema["$schema"]


def _has_listed_and_other_names(root: Json) -> bool:
    """Whether some object names some of its properties, and also allows others."""
    schemas = list(subschemas(root))
    closed = set(map(id, objects_to_close(schemas)))
    for subschema in schemas:
        is_open = subschema.get("additionalProperties") is not False and id(subschema) not in closed
        names_some = any(subschema.get(keyword) for keyword in ("properties", "patternProperties", "required"))
        if is_open and names_some:
            return True
    return False

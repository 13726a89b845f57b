"""`propertyNames`, which llguidance lacks, as the `properties` and `patternProperties` that it has."""

import re
from collections import deque
from typing import Any

from rayresume.core.request import Json
from rayresume.inputs.grammar.formats import adds_nothing, format_pattern
from rayresume.inputs.grammar.json_schema import (
    MAX_PATTERN,
    add_condition,
    check_size,
    members,
    reference_steps,
    subschemas,
)
from rayresume.inputs.grammar.patterns import matches

MAX_READ = 1 << 18  # characters
UNSUPPORTED = {"allOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef"}
CONDITIONS = {"$ref", "anyOf", "const", "enum", "format", "pattern", "minLength", "maxLength"}
REPEATED_CLASS = re.compile(r"\^(\[(?:[^][\\]|\\.)+\]|\\[dw])([*+])\$")  # such as ^[a-z]+$


def rewrite_property_names(root: Json) -> None:
    """Raises `ValueError` if no grammar can enforce them."""
    reader = _Reader(root)
    for schema in list(subschemas(root)):
        if "propertyNames" in schema:
            _allow_only(schema, reader.choices(schema.pop("propertyNames")))


class _Reader:
    """References may go round in a circle, or lead many objects to one large list. So all reading shares a limit."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._characters = 0

    def choices(self, names: Any) -> list[Json]:
        """The alternatives that allow strings, with every `$ref` and `anyOf` followed."""
        choices = []
        waiting = deque([names])
        while waiting:
            choice = waiting.popleft()
            self._characters += len(str(choice))
            if self._characters > MAX_READ:
                raise _refusal(f"it refers to itself, or has over {MAX_READ:,} characters with each $ref written out")
            if choice is True:
                choice = {}
            if not (isinstance(choice, dict) and _allows_strings(choice)):
                continue
            _check_keywords(choice)
            if "$ref" in choice:
                waiting.append(_target(choice["$ref"], self._root))
            elif "anyOf" in choice:
                waiting += members(choice, "anyOf")
            else:
                choices.append(choice)
        return choices


def _allow_only(schema: Json, choices: list[Json]) -> None:
    listed: list[str] = []
    patterns: list[str] = []
    for choice in choices:
        pattern = _pattern(choice)
        if choice.keys() & {"const", "enum"}:
            listed += _listed_names(choice, pattern)
        else:
            patterns.append(pattern)
    if "" in patterns:  # any name will do
        return
    if not (listed or patterns):
        raise _refusal("it allows no string, and every name is one")
    # llguidance intersects this with the rest of the schema, which says what the values are.
    allowed: Json = {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
    if patterns:
        allowed["patternProperties"] = {"|".join(f"(?:{pattern})" for pattern in patterns): True}
    add_condition(schema, allowed)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"propertyNames can't be enforced: {reason}")


def _allows_strings(choice: Json) -> bool:
    return choice.get("type", "string") == "string" or "string" in members(choice, "type")


def _check_keywords(choice: Json) -> None:
    if unsupported := choice.keys() & UNSUPPORTED:
        raise _refusal(f"it has {min(unsupported)}")
    if choice.keys() & {"$ref", "anyOf"} and len(choice.keys() & CONDITIONS) > 1:
        raise _refusal("it has other keywords beside $ref or anyOf")
    expected = {"$ref": str, "format": str, "pattern": str, "minLength": int, "maxLength": int, "enum": list}
    for keyword, kind in expected.items():
        if keyword in choice and type(choice[keyword]) is not kind:
            raise _refusal(f"its {keyword} is not valid")
    check_size("a pattern", choice.get("pattern", ""), MAX_PATTERN)


def _target(reference: str, root: Json) -> Any:
    start, *path = reference_steps(reference)
    target: Any = root if start == "#" else None
    for step in path:
        target = target.get(step) if isinstance(target, dict) else None
    if target is None:
        raise _refusal(f"the $ref {reference!r:.80} is not a path within the schema")
    return target


def _listed_names(choice: Json, pattern: str) -> list[str]:
    values = choice["enum"] if "enum" in choice else [choice["const"]]
    names = [value for value in values if isinstance(value, str) and value == choice.get("const", value)]
    return [name for name in names if matches(pattern, name)]


def _pattern(choice: Json) -> str:
    """One pattern for the choice's pattern, format and lengths. It is empty if they allow every name."""
    pattern = choice.get("pattern", "")
    if "format" in choice and not adds_nothing(choice):
        of_format = format_pattern(choice["format"])
        if of_format is None:
            raise _refusal(f"it has the format {choice['format']!r:.80}")
        # zod writes both. Its pattern is the stricter, and the check of the finished output holds a name to both.
        pattern = pattern or of_format
    return _with_lengths(pattern, choice.get("minLength", 0), choice.get("maxLength"))


def _with_lengths(pattern: str, least: int, most: int | None) -> str:
    if least == 0 and most is None:
        return pattern
    if not pattern:
        character = "(?s:.)"
    elif repeated := REPEATED_CLASS.fullmatch(pattern):
        character = repeated[1]
        if repeated[2] == "+":
            least = max(least, 1)
    else:
        raise _refusal("it has a length beside a pattern or format. Write the length into the pattern")
    return f"^{character}{{{least},{'' if most is None else most}}}$"

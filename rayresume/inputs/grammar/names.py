"""Rewrites `propertyNames`, which llguidance lacks, as `properties` and `patternProperties`, which it has."""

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

MAX_READ = 1 << 18  # characters of all `propertyNames` together, with each `$ref` written out
UNSUPPORTED = {"allOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef"}
CONDITIONS = {"$ref", "anyOf", "const", "enum", "format", "pattern", "minLength", "maxLength"}
KEYWORD_TYPES = {"$ref": str, "format": str, "pattern": str, "minLength": int, "maxLength": int, "enum": list}
REPEATED_CLASS = re.compile(r"\^(\[(?:[^][\\]|\\.)+\]|\\[dw])([*+])\$")  # such as ^[a-z]+$


def rewrite_property_names(root: Json) -> None:
    """Raises `ValueError` if no grammar can enforce them."""
    reader = _Reader(root)
    for schema in list(subschemas(root)):
        if "propertyNames" in schema:
            choices = reader.choices(schema.pop("propertyNames"))
            _allow_only(schema, choices)


class _Reader:
    """Reads all the `propertyNames` of one schema, under one limit on their size.

    The limit is needed because references may go round in a circle, or lead many objects to one large list.
    """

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
            if not isinstance(choice, dict) or not _allows_strings(choice):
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
    """Add the condition that each property's name meets one of the choices."""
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
    if not listed and not patterns:
        raise _refusal("it allows no string, and every name is one")
    # llguidance intersects this with the rest of the schema, which says what the values are.
    allowed: Json = {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
    if patterns:
        any_pattern = "|".join(f"(?:{pattern})" for pattern in patterns)
        allowed["patternProperties"] = {any_pattern: True}
    add_condition(schema, allowed)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"propertyNames can't be enforced: {reason}")


def _allows_strings(choice: Json) -> bool:
    return choice.get("type", "string") == "string" or "string" in members(choice, "type")


def _check_keywords(choice: Json) -> None:
    unsupported = choice.keys() & UNSUPPORTED
    if unsupported:
        raise _refusal(f"it has {min(unsupported)}")
    if choice.keys() & {"$ref", "anyOf"} and len(choice.keys() & CONDITIONS) > 1:
        raise _refusal("it has other keywords beside $ref or anyOf")
    for keyword, kind in KEYWORD_TYPES.items():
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
    """The strings of the choice's `enum` or `const` that also meet its other conditions."""
    values = choice["enum"] if "enum" in choice else [choice["const"]]
    if "const" in choice:
        values = [value for value in values if value == choice["const"]]
    return [value for value in values if isinstance(value, str) and matches(pattern, value)]


def _pattern(choice: Json) -> str:
    """One pattern for the choice's pattern, format and lengths. It is empty if they allow every name."""
    pattern = choice.get("pattern", "")
    if "format" in choice and not adds_nothing(choice):
        of_format = format_pattern(choice["format"])
        if of_format is None:
            raise _refusal(f"it has the format {choice['format']!r:.80}")
        # zod writes both a pattern and a format, and its pattern is the stricter. The finished output is still
        # checked against both.
        pattern = pattern or of_format
    return _with_lengths(pattern, choice.get("minLength", 0), choice.get("maxLength"))


def _with_lengths(pattern: str, least: int, most: int | None) -> str:
    if least == 0 and most is None:
        return pattern
    character = "(?s:.)"
    if pattern:
        repeated = REPEATED_CLASS.fullmatch(pattern)
        if not repeated:
            raise _refusal("it has a length beside a pattern or format. Write the length into the pattern")
        character, quantifier = repeated.groups()
        if quantifier == "+":
            least = max(least, 1)
    upper = "" if most is None else most
    return f"^{character}{{{least},{upper}}}$"

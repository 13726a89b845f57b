"""A schema's patterns, read as llguidance reads them."""

import re
from functools import lru_cache

from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

from rayresume.core.request import Json

ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^][\\])*\]", re.DOTALL)


def rewrite_patterns(schema: Json) -> None:
    """Where a class has every control character, llguidance allows every JSON escape: `[^"]` would match a quote.

    So each negated class loses the character 0.
    """
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _without_zero(schema["pattern"])
    by_pattern = schema.get("patternProperties")
    if isinstance(by_pattern, dict):
        schema["patternProperties"] = {_without_zero(pattern): value for pattern, value in by_pattern.items()}


def _without_zero(pattern: str) -> str:
    def narrowed(found: re.Match[str]) -> str:
        return rf"[{found[0]}--\x00]" if found[0].startswith("[^") else found[0]

    return ESCAPE_OR_CLASS.sub(narrowed, pattern)


def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found in the text. None if it has look-around, or is too large to compile."""
    compiled = _compiled(pattern)
    if compiled is None:
        return None
    return compiled.isinstance_python(text)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> SchemaValidator | None:
    """pydantic has Rust's engine. Python's `re` has another syntax, and can backtrack for hours."""
    ascii_pattern = regex_to_lark(pattern, "dw")  # in a schema, \d and \w match only ASCII
    try:
        return SchemaValidator(core_schema.str_schema(pattern=ascii_pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None

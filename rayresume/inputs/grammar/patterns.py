"""Rewrites a schema's patterns for llguidance, and matches them as llguidance reads them."""

import re
from functools import lru_cache

from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

from rayresume.core.request import Json

ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^][\\])*\]", re.DOTALL)


def rewrite_patterns(schema: Json) -> None:
    """Take the character U+0000 out of each negated class.

    Where a class has every control character, llguidance allows every JSON escape, so `[^"]` would match a quote.
    """
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _without_zero(schema["pattern"])
    by_pattern = schema.get("patternProperties")
    if isinstance(by_pattern, dict):
        schema["patternProperties"] = {_without_zero(pattern): value for pattern, value in by_pattern.items()}


def _without_zero(pattern: str) -> str:
    def narrowed(match: re.Match[str]) -> str:
        text = match[0]
        return rf"[{text}--\x00]" if text.startswith("[^") else text

    return ESCAPE_OR_CLASS.sub(narrowed, pattern)


def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found in the text. None if it has look-around, or is too large to compile."""
    compiled = _compiled(pattern)
    if compiled is None:
        return None
    return compiled.isinstance_python(text)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> SchemaValidator | None:
    """This uses Rust's engine, through pydantic. Python's `re` has another syntax, and can backtrack for hours."""
    ascii_pattern = regex_to_lark(pattern, "dw")  # in a schema, \d and \w match only ASCII
    try:
        return SchemaValidator(core_schema.str_schema(pattern=ascii_pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None

"""What a request's options allow it to write, as a grammar for llguidance.

A grammar is a frame of ours around the parts that the user gave. Each part is a grammar of its own, so its rules and
`$ref`s mean what they would alone.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.core.validation import FieldError

# A pattern can cost the square of its length, and Lark text can be all one pattern.
MAX_CHARACTERS = {"regex": 1 << 13, "grammar": 1 << 15, "json_schema": 1 << 17, "choice": 1 << 17, "tools": 1 << 17}
MAX_DEPTH = 32  # of schemas within schemas
MAX_PROPERTIES = 256  # of one object. Compiling takes their square.

# One space after a comma or colon, and no other: a model that may write whitespace can do so for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The model chooses its tokens even where the text is forced, so a mask never depends on a tokenizer's merges.
HEADER = '%llguidance {"no_forcing": true}'


class Reasoning(NamedTuple):
    """How a model sets its reasoning apart from the answer that follows."""

    open: str
    close: str
    is_required: bool = False
    tokens: tuple[tuple[str, int], ...] = ()  # the parts of `open` and `close` that are tokens of their own

    def after(self, prompt_end: str) -> "Reasoning | None":
        """What is left of it for the output. A chat template may open it, or write an empty one to turn it off."""
        if prompt_end.rstrip().endswith(self.close.rstrip()):
            return None
        return self._replace(open="", is_required=True) if prompt_end.rstrip().endswith(self.open.rstrip()) else self


def grammar_of(options: Options, reasoning: Reasoning | None = None, drops_space: bool = False) -> str | None:
    """`drops_space`: the output's text leaves out a space that its first token starts with. Raises `FieldError`."""
    if (name := options.constraint) is None:
        return None
    calls = (options.tool_choice, options.parallel_tool_calls) if name == "tools" else None
    return _grammar(name, getattr(options, name), calls, reasoning, drops_space)


@lru_cache(maxsize=64)
def _grammar(name: str, value: Any, calls: tuple[str, bool] | None, reasoning: Reasoning | None, space: bool) -> str:
    try:
        _check_size("it", "|".join(value) if name == "choice" else value, MAX_CHARACTERS[name])
        answer, parts = _calls(value, *calls) if calls else ("@part0", [PARTS[name](value)])
    except RecursionError:
        raise invalid_grammar(name, f"it is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise invalid_grammar(name, str(error)) from None
    start = "start: " + '" "? ' * space + (f"reasoning{'?' * (not reasoning.is_required)} " if reasoning else "")
    frame = "\n".join([HEADER, start + answer, *(_reasoning_rules(reasoning) if reasoning else ())])
    named = [{"name": f"part{number}", **part} for number, part in enumerate(parts)]
    return json.dumps({"grammars": [{"lark_grammar": frame}, *named]})


def invalid_grammar(name: str, reason: str) -> FieldError:
    return FieldError(f"Invalid {name}: {reason.rstrip('.')}.", name)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check_size(what: str, text: str, most: int) -> None:
    if len(text) > most:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {most:,}")


def _schema(schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    subschemas = list(_subschemas(schema))
    for each in subschemas:
        if any(len(_members(each, keyword)) > MAX_PROPERTIES for keyword in ("properties", "required")):
            raise ValueError(f"an object has more than the limit of {MAX_PROPERTIES} properties")
        for pattern in (each.get("pattern", ""), *_members(each, "patternProperties")):
            _check_size("a pattern", str(pattern), MAX_CHARACTERS["regex"])
    # JSON Schema allows any other property by default, and a model that may invent them often never stops.
    if not any(map(_is_combined, subschemas)):
        for each in filter(_lists_its_properties, subschemas):
            each["additionalProperties"] = False
    return {"json_schema": schema | {"x-guidance": JSON_STYLE}}  # a schema's own could turn checks off


def _members(schema: Json, keyword: str) -> Any:
    return members if isinstance(members := schema.get(keyword), dict | list) else ()


def _subschemas(schema: Any, depth: int = 0) -> Iterator[Json]:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            is_named = keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(
                value, dict
            )
            for member in value.values() if is_named else value if isinstance(value, list) else [value]:
                yield from () if keyword in ("const", "enum") else _subschemas(member, depth + 1)


def _is_combined(schema: Json) -> bool:
    """Whether an object's properties may be listed in several places."""
    is_extended = schema.keys() & {"anyOf", "$ref"} and schema.keys() & {"properties", "required", "items"}
    return bool(is_extended or schema.keys() & {"allOf", "oneOf"})


def _lists_its_properties(schema: Json) -> bool:
    listed, allows_more = _members(schema, "properties"), {"additionalProperties", "patternProperties", "minProperties"}
    is_complete = all(isinstance(name, str) and name in listed for name in _members(schema, "required"))
    return bool(listed) and is_complete and not schema.keys() & allows_more


def _schema_of_text(text: str) -> Json:
    try:
        return _schema(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


PARTS: dict[str, Any] = {
    "json_schema": _schema_of_text,
    "regex": lambda pattern: {"lark_grammar": f"start: /{regex_to_lark(pattern, 'd')}/"},
    "choice": lambda choices: {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_string, choices))},
    "grammar": lambda lark: {"lark_grammar": lark},
}


def _calls(tools: str, choice: str, parallel: bool) -> tuple[str, list[Json]]:
    """A JSON list of calls, which any model can write and which needs no parser of the model's own."""
    functions = [tool["function"] for tool in json.loads(tools) if choice in ("required", tool["function"]["name"])]
    heads = [_string(f'{{"name": {_string(function["name"])}, "arguments": ') for function in functions]
    call = "(" + " | ".join(f'{head} @part{number} "}}"' for number, head in enumerate(heads)) + ")"
    more = f' (", " {call})*' if parallel and choice == "required" else ""
    return f'"[" {call}{more} "]"', list(map(_arguments, functions))


def _arguments(function: Json) -> Json:
    parameters = {"type": "object"} | (function.get("parameters") or {})
    takes_none = not parameters.get("properties") and parameters.keys() <= {"type", "properties", "title"}
    return _schema({"const": {}} if takes_none else parameters)


def _reasoning_rules(reasoning: Reasoning) -> Iterator[str]:
    ids = dict(reasoning.tokens)

    def split(marker: str) -> list[str]:
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, ids))})", marker) if ids else [marker]))

    def items(parts: list[str]) -> str:
        return " ".join(f"<[{ids[part]}]>" if part in ids else _string(part) for part in parts)

    end, *rest = split(reasoning.close)
    yield f"reasoning: {items(split(reasoning.open))} thought {items(rest)} /\\n{{1,2}}/?"
    if end in ids:  # spelled out in other tokens, it would end the reasoning for the parser and not for the grammar
        yield f"thought: THOUGHT {items([end])}"
        yield f"THOUGHT: /(?s:.*)/ & ~(/(?s:.*)/ {_string(end)} /(?s:.*)/)"
    else:
        yield f"thought[lazy]: /(?s:.*)/ {_string(end)}"

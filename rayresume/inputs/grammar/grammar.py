"""What a request's options allow it to write, as a grammar for llguidance.

A grammar is a frame of ours around the parts that the user gave. Each part is a grammar of its own, so its rules and
`$ref`s mean what they would alone.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.core.rules import FIRST_RULES
from rayresume.core.validation import FieldError
from rayresume.inputs.grammar.json_schema import MAX_DEPTH, MAX_PATTERN, check_size, prepared
from rayresume.inputs.grammar.rewrite import rewritten

# A pattern can cost the square of its length, and Lark text can be all one pattern.
MAX_CHARACTERS = {"regex": MAX_PATTERN, "grammar": 1 << 15, "json_schema": 1 << 17, "choice": 1 << 17, "tools": 1 << 17}
# Under the first rules, the model chose how to spell even the text that a grammar fixes.
NO_FORCING = '%llguidance {"no_forcing": true}'


class Reasoning(NamedTuple):
    """How a model sets its reasoning apart from the answer that follows."""

    open: str
    close: str
    is_required: bool = False
    gap: str = ""  # before the answer. A grammar fixes it, or an answer's own first line break would be taken for it.
    tokens: tuple[tuple[str, int], ...] = ()  # the parts of `open` and `close` that are tokens of their own

    def after(self, prompt_end: str) -> "Reasoning | None":
        """What is left of it for the output. A chat template may open it, or write an empty one to turn it off."""
        if prompt_end.rstrip().endswith(self.close.rstrip()):
            return None
        return self.opened() if prompt_end.rstrip().endswith(self.open.rstrip()) else self

    def opened(self) -> "Reasoning":
        return self._replace(open="", is_required=True)

    def is_open_in(self, message: Mapping[str, Any]) -> bool:
        """Whether a message's content begins the reasoning and doesn't end it."""
        content = message["content"]
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        return text.lstrip().startswith(self.open.rstrip()) and self.close not in text


class CallOpening(NamedTuple):
    """How a model begins the tool calls that it chooses to make."""

    marks: tuple[str, ...]
    is_bare: bool = False  # a call may also be a JSON object with no mark
    answer: str = ""  # the end of the reasoning's `close`, if only an answer has it and a call doesn't
    tokens: tuple[tuple[str, int], ...] = ()  # the parts of its calls that are tokens of their own


def grammar_of(
    options: Options, reasoning: Reasoning | None = None, drops_space: bool = False, opening: CallOpening | None = None
) -> str | None:
    """`drops_space`: the output's text leaves out a space that its first token starts with. Raises `FieldError`."""
    if (name := options.constraint) is None:
        return None
    calls = (options.tool_choice, options.parallel_tool_calls) if name == "tools" else None
    own_calls = (opening, options.tools) if opening and options.may_call else None
    return _grammar(name, getattr(options, name), calls, reasoning, drops_space, options.rules, own_calls)


def reasoning_grammar(reasoning: Reasoning) -> str:
    """The reasoning alone, up to where the answer begins."""
    lark = "\n".join(["start: reasoning", *_reasoning_rules(reasoning)])
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


@lru_cache(maxsize=64)
def _grammar(
    name: str,
    value: Any,
    calls: tuple[str, bool] | None,
    reasoning: Reasoning | None,
    space: bool,
    rules: int,
    own_calls: tuple[CallOpening, str] | None,
) -> str:
    try:
        if name in ("json_schema", "tools") and rules != FIRST_RULES:  # the first rules took schemas as they were
            value = rewritten(name, value, MAX_CHARACTERS[name])
        else:
            check_size("it", "|".join(value) if name == "choice" else value, MAX_CHARACTERS[name])
        answer, parts = _calls(value, *calls) if calls else ("@part0", [PARTS[name](value)])
    except RecursionError:
        raise invalid_grammar(name, f"it is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise invalid_grammar(name, str(error)) from None
    if own_calls:
        answer, parts, reasoning = _or_own_calls(answer, parts, reasoning, *own_calls)
    start = "start: " + '" "? ' * space + (f"reasoning{'?' * (not reasoning.is_required)} " if reasoning else "")
    header = NO_FORCING if rules == FIRST_RULES else ""
    frame = "\n".join([header, start + answer, *(_reasoning_rules(reasoning) if reasoning else ())])
    named = [{"name": f"part{number}", **part} for number, part in enumerate(parts)]
    return json.dumps({"grammars": [{"lark_grammar": frame}, *named]})


def invalid_grammar(name: str, reason: str) -> FieldError:
    return FieldError(f"Invalid {name}: {reason.rstrip('.')}.", name)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _schema_of_text(text: str) -> Json:
    try:
        return {"json_schema": prepared(json.loads(text))}
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _lark(text: str) -> Json:
    if re.search(r"^[\w-]+ *::=", text, re.MULTILINE):
        raise ValueError("it is GBNF, and Lark is expected. llguidance.gbnf_to_lark converts it")
    return {"lark_grammar": text}


PARTS: dict[str, Any] = {
    "json_schema": _schema_of_text,
    "regex": lambda pattern: {"lark_grammar": f"start: /{regex_to_lark(pattern, 'd')}/"},
    "choice": lambda choices: {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_string, choices))},
    "grammar": _lark,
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
    takes_some = any(parameters[keyword] for keyword in parameters.keys() - {"type", "title", "description", "$schema"})
    return {"json_schema": prepared(parameters if takes_some else {"const": {}})}


def _or_own_calls(
    answer: str, parts: list[Json], reasoning: Reasoning | None, opening: CallOpening, tools: str
) -> tuple[str, list[Json], Reasoning | None]:
    """The answer, or else calls in the model's own format. After their opening mark it writes them freely."""
    ids = dict(opening.tokens)
    if reasoning and opening.answer:
        reasoning = reasoning._replace(close=reasoning.close.removesuffix(opening.answer))
        answer = f"{_items(_split(opening.answer, ids), ids)} {answer}"
    marks = " | ".join(_items(_split(mark, ids), ids) for mark in opening.marks)
    anything = " | ".join(["/(?s:.+)/", *(_items([text], ids) for text in ids)])
    choices = [answer, f"({marks}) ({anything})*"]
    if opening.is_bare:
        call = f"@part{len(parts)}"
        choices.append(f'{call} ("; " {call})*')
        names = [tool["function"]["name"] for tool in json.loads(tools)]
        properties = {"name": {"enum": names}, "parameters": {"type": "object"}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        parts = [*parts, {"json_schema": prepared(schema)}]
    return f"({' | '.join(choices)})", parts, reasoning


def _split(mark: str, ids: dict[str, int]) -> list[str]:
    """A mark as its tokens among `ids`, and the text between them."""
    return list(filter(None, re.split(f"({'|'.join(map(re.escape, ids))})", mark) if ids else [mark]))


def _items(parts: list[str], ids: dict[str, int]) -> str:
    return " ".join(f"<[{ids[part]}]>" if part in ids else _string(part) for part in parts)


def _reasoning_rules(reasoning: Reasoning) -> Iterator[str]:
    ids = dict(reasoning.tokens)
    end, *rest = _split(reasoning.close, ids)
    after = _items([*rest, *filter(None, [reasoning.gap])], ids)
    yield f"reasoning: {_items(_split(reasoning.open, ids), ids)} thought {after}"
    if end in ids:  # spelled out in other tokens, it would end the reasoning for the parser and not for the grammar
        yield f"thought: THOUGHT {_items([end], ids)}"
        yield f"THOUGHT: /(?s:.*)/ & ~(/(?s:.*)/ {_string(end)} /(?s:.*)/)"
    else:
        yield f"thought[lazy]: /(?s:.*)/ {_string(end)}"

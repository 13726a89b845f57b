"""What a request's options allow it to write, as a grammar for llguidance.

A grammar is a frame of ours around the parts that the user gave. Each part is a grammar of its own, so its rules and
`$ref`s mean what they would alone.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.core.rules import edition
from rayresume.core.validation import FieldError
from rayresume.inputs.grammar.json_schema import MAX_DEPTH, MAX_PATTERN, check_size, prepared
from rayresume.inputs.grammar.rewrite import rewritten
from rayresume.inputs.literals import any_of

# The cost of a pattern can grow with the square of its length, and a grammar in Lark can be all one pattern.
MAX_CHARACTERS = {"regex": MAX_PATTERN, "grammar": 1 << 15, "json_schema": 1 << 17, "choice": 1 << 17, "tools": 1 << 17}
# Under the first rules, the model chose how to spell even the text that a grammar fixes.
NO_FORCING = '%llguidance {"no_forcing": true}'
GBNF_RULE = re.compile(r"^[\w-]+ *::=", re.MULTILINE)


class Reasoning(NamedTuple):
    """How a model sets its reasoning apart from the answer that follows."""

    open: str
    close: str
    is_required: bool = False
    # The text between `close` and the answer. A grammar fixes it, or else a line break with which the answer begins
    # would be taken for it.
    gap: str = ""
    tokens: tuple[tuple[str, int], ...] = ()  # the parts of `open` and `close` that are tokens of their own

    def after(self, prompt_end: str) -> "Reasoning | None":
        """What is left of the reasoning for the output, after a prompt that ends with this text.

        A chat template may open the reasoning, or write an empty one to turn it off.
        """
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(self.close.rstrip()):
            return None
        if prompt_end.endswith(self.open.rstrip()):
            return self.opened()
        return self

    def opened(self) -> "Reasoning":
        """The same reasoning, for an output that begins inside it."""
        return self._replace(open="", is_required=True)

    def closed_before(self, opening: "CallOpening") -> "Reasoning":
        """The same reasoning where a call may follow: its `close` then lacks the part that only an answer has."""
        return self._replace(close=self.close.removesuffix(opening.answer))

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


class _Spec(NamedTuple):
    """All that a grammar depends on. Requests whose other options differ still share a cached grammar."""

    option: str  # the name of the constraint
    value: Any  # that option's value
    rules: int
    reasoning: Reasoning | None
    drops_space: bool
    # Where a call is forced
    tool_choice: str = "auto"
    parallel_calls: bool = True
    # Where the model may call tools in its own format, instead of answering
    own_opening: CallOpening | None = None
    own_tools: str = ""


class _Answer(NamedTuple):
    """What may follow the reasoning."""

    lark: str  # an expression, in which `@part0` stands for the first of the parts
    parts: list[Json]


def grammar_of(
    options: Options, reasoning: Reasoning | None = None, drops_space: bool = False, opening: CallOpening | None = None
) -> str | None:
    """The grammar as JSON text, or None if the options have no constraint. Raises `FieldError`.

    With `drops_space`, the output's text leaves out a space that its first token starts with.
    """
    option = options.constraint
    if option is None:
        return None
    spec = _Spec(option, getattr(options, option), options.rules, reasoning, drops_space)
    if option == "tools":
        spec = spec._replace(tool_choice=options.tool_choice, parallel_calls=options.parallel_tool_calls)
    if opening and options.tools and options.may_call:
        spec = spec._replace(own_opening=opening, own_tools=options.tools)
    return _grammar(spec)


def reasoning_grammar(reasoning: Reasoning) -> str:
    """A grammar of the reasoning alone, up to where the answer begins."""
    lark = "\n".join(["start: reasoning", *_reasoning_rules(reasoning)])
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


def invalid_grammar(name: str, reason: str) -> FieldError:
    return FieldError(f"Invalid {name}: {reason.rstrip('.')}.", name)


@lru_cache(maxsize=64)
def _grammar(spec: _Spec) -> str:
    try:
        answer = _answer(spec)
    except RecursionError:
        raise invalid_grammar(spec.option, f"it is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise invalid_grammar(spec.option, str(error)) from None
    reasoning = spec.reasoning
    opening = spec.own_opening
    if opening:
        if reasoning and opening.answer:
            # The end of the reasoning's closing mark belongs to the answer alone.
            reasoning = reasoning.closed_before(opening)
            answer_mark = _mark_as_lark(opening.answer, dict(opening.tokens))
            answer = answer._replace(lark=f"{answer_mark} {answer.lark}")
        answer = _or_own_calls(answer, opening, spec.own_tools)

    start = "start: "
    if spec.drops_space:
        start += '" "? '
    if reasoning:
        start += "reasoning " if reasoning.is_required else "reasoning? "
    header = "" if edition(spec.rules).forces_tokens else NO_FORCING
    lines = [header, start + answer.lark]
    if reasoning:
        lines += _reasoning_rules(reasoning)

    grammars = [{"lark_grammar": "\n".join(lines)}]
    for number, part in enumerate(answer.parts):
        grammars.append({"name": f"part{number}", **part})
    return json.dumps({"grammars": grammars})


def _answer(spec: _Spec) -> _Answer:
    """Raises `ValueError` or `RecursionError`."""
    option = spec.option
    value = spec.value
    limit = MAX_CHARACTERS[option]
    if option in ("json_schema", "tools") and edition(spec.rules).rewrites_schemas:
        value = rewritten(option, value, limit)
    elif option == "choice":
        check_size("it", "|".join(value), limit)
    else:
        check_size("it", value, limit)
    if option == "tools":
        return _forced_calls(value, spec.tool_choice, spec.parallel_calls)
    return _Answer("@part0", [PARTS[option](value)])


# The parts that a user gives


def _schema_part(text: str) -> Json:
    try:
        return {"json_schema": prepared(json.loads(text))}
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _regex_part(pattern: str) -> Json:
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'd')}/"}


def _choice_part(labels: Sequence[str]) -> Json:
    return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, labels))}


def _lark_part(text: str) -> Json:
    if GBNF_RULE.search(text):
        raise ValueError("it is GBNF, and Lark is expected. llguidance.gbnf_to_lark converts it")
    return {"lark_grammar": text}


PARTS: dict[str, Callable[[Any], Json]] = {
    "json_schema": _schema_part,
    "regex": _regex_part,
    "choice": _choice_part,
    "grammar": _lark_part,
}


# Tool calls


def _forced_calls(tools: str, tool_choice: str, is_parallel: bool) -> _Answer:
    """A JSON list of calls. Any model can write one, and reading it needs no parser of the model's own."""
    alternatives = []
    parts: list[Json] = []
    for tool in json.loads(tools):
        function = tool["function"]
        if tool_choice not in ("required", function["name"]):
            continue
        head = _quoted(f'{{"name": {_quoted(function["name"])}, "arguments": ')
        alternatives.append(f'{head} @part{len(parts)} "}}"')
        parts.append(_arguments_part(function))
    call = _one_of(alternatives)
    further_calls = f' (", " {call})*' if is_parallel and tool_choice == "required" else ""
    return _Answer(f'"[" {call}{further_calls} "]"', parts)


def _arguments_part(function: Json) -> Json:
    """A function whose schema says nothing about its arguments takes none."""
    parameters = {"type": "object"} | (function.get("parameters") or {})
    keywords = parameters.keys() - {"type", "title", "description", "$schema"}
    takes_arguments = any(parameters[keyword] for keyword in keywords)
    schema = parameters if takes_arguments else {"const": {}}
    return {"json_schema": prepared(schema)}


def _or_own_calls(answer: _Answer, opening: CallOpening, tools: str) -> _Answer:
    """The answer, or else calls in the model's own format. After their opening mark, it writes them freely."""
    ids = dict(opening.tokens)
    any_mark = _one_of(_mark_as_lark(mark, ids) for mark in opening.marks)
    call_tokens = [_piece_as_lark(text, ids) for text in ids]
    anything = _one_of(["/(?s:.+)/", *call_tokens])
    alternatives = [answer.lark, f"{any_mark} {anything}*"]
    parts = list(answer.parts)
    if opening.is_bare:
        call = f"@part{len(parts)}"
        alternatives.append(f'{call} ("; " {call})*')
        parts.append(_bare_call_part(tools))
    return _Answer(_one_of(alternatives), parts)


def _bare_call_part(tools: str) -> Json:
    """A call with no mark before it is a JSON object that names one of the tools."""
    names = [tool["function"]["name"] for tool in json.loads(tools)]
    properties = {"name": {"enum": names}, "parameters": {"type": "object"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"json_schema": prepared(schema)}


# Reasoning


def _reasoning_rules(reasoning: Reasoning) -> list[str]:
    """Lark's rules for `reasoning`: the opening mark, any thought up to the closing mark, and the gap."""
    ids = dict(reasoning.tokens)
    # The thought ends with the first piece of the closing mark.
    end, *after_end = _pieces(reasoning.close, ids)
    if reasoning.gap:
        after_end.append(reasoning.gap)
    rest = " ".join(_piece_as_lark(piece, ids) for piece in after_end)
    rules = [f"reasoning: {_mark_as_lark(reasoning.open, ids)} thought {rest}"]
    if end in ids:
        # The thought must not spell that token out in other tokens. The parser would take that for the end of the
        # reasoning, and the grammar would not.
        rules.append(f"thought: THOUGHT {_piece_as_lark(end, ids)}")
        rules.append(f"THOUGHT: /(?s:.*)/ & ~(/(?s:.*)/ {_quoted(end)} /(?s:.*)/)")
    else:
        rules.append(f"thought[lazy]: /(?s:.*)/ {_quoted(end)}")
    return rules


# Writing Lark. `ids` has the id of each piece of a mark that is a token of its own.


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _one_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _pieces(mark: str, ids: Mapping[str, int]) -> list[str]:
    """A mark, split into the tokens that are among `ids` and the text between them."""
    pieces = re.split(f"({any_of(ids)})", mark)
    return [piece for piece in pieces if piece]


def _piece_as_lark(piece: str, ids: Mapping[str, int]) -> str:
    return f"<[{ids[piece]}]>" if piece in ids else _quoted(piece)


def _mark_as_lark(mark: str, ids: Mapping[str, int]) -> str:
    return " ".join(_piece_as_lark(piece, ids) for piece in _pieces(mark, ids))

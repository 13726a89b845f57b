"""How a chat model marks its reasoning and tool calls. The marks in its chat template tell which format it has.

A tokenizer's own response template is used for a format that we have no reader for.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rayresume.core.request import Json
from rayresume.core.rules import edition
from rayresume.inputs.grammar.grammar import CallOpening, Reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TAG = re.compile("<[^<>]+>")  # an added token of this form is a marker, even if it is not special

THINK = Reasoning("<think>", "</think>", gap="\n\n")
HARMONY_ANSWER = "<|channel|>final<|message|>"
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant" + HARMONY_ANSWER, is_required=True)
# The key is a sign that the chat template has, and the first that applies is taken. The first rules knew only two.
FIRST_REASONINGS = {"<|channel|>": HARMONY, "</think>": THINK}
REASONINGS = FIRST_REASONINGS | {
    "[/THINK]": Reasoning("[THINK]", "[/THINK]"),  # Mistral
    "<|channel>thought": Reasoning("<|channel>thought\n", "<channel|>"),  # Gemma 4
}

DSML = "\uff5cDSML\uff5c"


def deepseek_mark(words: str) -> str:
    """DeepSeek writes its marks with full-width bars, and with U+2581 for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class CallFormat(NamedTuple):
    """One way in which models write tool calls."""

    name: str  # of the `CallReader` method that reads it
    signs: tuple[str, ...]  # the chat template has all of these if the model writes this format
    opening: CallOpening
    inner: tuple[str, ...] = ()  # its other marks, any of which may be a special token


DSML_OPENINGS = (
    f"\n\n<{DSML}function_calls>",
    f"\n\n<{DSML}tool_calls>",
    f"<{DSML}function_calls>",
    f"<{DSML}tool_calls>",
)
# The first that applies is taken.
CALL_FORMATS = (
    CallFormat(
        name="harmony",
        signs=("<|channel|>",),
        opening=CallOpening(("<|channel|>commentary to=", " to="), answer=HARMONY_ANSWER),
        inner=("<|start|>", "<|end|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"),
    ),
    CallFormat(
        name="qwen_xml",
        signs=("<tool_call>", "<function="),
        opening=CallOpening(("<tool_call>", "<function=")),
        inner=("<parameter=", "</parameter>", "</function>", "</tool_call>"),
    ),
    CallFormat(
        name="glm",
        signs=("<tool_call>", "<arg_key>"),
        opening=CallOpening(("<tool_call>",)),
        inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
    ),
    CallFormat(
        name="hermes",
        signs=("<tool_call>", "arguments"),
        opening=CallOpening(("<tool_call>",)),
        inner=("</tool_call>",),
    ),
    CallFormat(
        name="llama",
        signs=("<|start_header_id|>", '"parameters": '),
        opening=CallOpening(("<|python_tag|>",), is_bare=True),
    ),
    CallFormat(
        name="mistral",
        signs=("[TOOL_CALLS]",),
        opening=CallOpening(("[TOOL_CALLS]",)),
        inner=("[CALL_ID]", "[ARGS]"),
    ),
    CallFormat(
        name="gemma",
        signs=("<|tool_call>",),
        opening=CallOpening(("<|tool_call>",)),
        inner=('<|"|>', "<tool_call|>"),
    ),
    CallFormat(
        name="dsml",
        signs=(DSML,),
        opening=CallOpening(DSML_OPENINGS),
    ),
    CallFormat(
        name="deepseek",
        signs=(deepseek_mark("tool calls begin"),),
        opening=CallOpening((deepseek_mark("tool calls begin"),)),
        inner=tuple(map(deepseek_mark, ("tool call begin", "tool sep", "tool call end", "tool calls end"))),
    ),
)
FIRST_CALL_FORMATS = [format for format in CALL_FORMATS if format.name in ("harmony", "qwen_xml", "hermes", "llama")]


@dataclass(frozen=True, eq=False)
class ResponseFormat:
    """All that is known of how one model marks the parts of its responses."""

    reasoning: Reasoning | None
    calls: CallFormat | None
    markers: frozenset[int]  # the added tokens among its marks, which must survive detokenizing
    own: Json | None = None  # the tokenizer's response template, if that is what reads the outputs

    @property
    def own_fields(self) -> Json:
        return self.own["fields"] if self.own else {}

    @property
    def has_calls(self) -> bool:
        return self.calls is not None or "tool_calls" in self.own_fields


def response_format(tokenizer: "PreTrainedTokenizerBase", rules: int) -> ResponseFormat | None:
    """None if the model is not known to mark anything. The first rules knew fewer formats."""
    chat_template = str(tokenizer.chat_template or "")
    reasoning = _reasoning_in(chat_template, rules)
    calls = _call_format_in(chat_template, rules)

    own = tokenizer.response_template
    if own:
        reasoning = reasoning or _own_reasoning(own["fields"])
        # Calls are read either by our reader or by the tokenizer's own template.
        if edition(rules).reads_all_formats and calls and _is_covered(own["fields"], reasoning, calls):
            own = None
        else:
            calls = None
    if not own and not reasoning and not calls:
        return None

    marks = [_own_marks(own["fields"])] if own else []
    if reasoning:
        reasoning_marks = [reasoning.open, reasoning.close]
        reasoning = reasoning._replace(tokens=_lone_tokens(tokenizer, reasoning_marks))
        marks += reasoning_marks
    if calls:
        call_marks = [*calls.opening.marks, calls.opening.answer, *calls.inner]
        opening = calls.opening._replace(tokens=_lone_tokens(tokenizer, call_marks))
        calls = calls._replace(opening=opening)
        marks += call_marks
    markers = frozenset(_added_tokens(tokenizer, marks).values())
    return ResponseFormat(reasoning=reasoning, calls=calls, markers=markers, own=own)


def _reasoning_in(chat_template: str, rules: int) -> Reasoning | None:
    known = REASONINGS if edition(rules).reads_all_formats else FIRST_REASONINGS
    for sign, reasoning in known.items():
        if sign in chat_template:
            return reasoning
    return None


def _call_format_in(chat_template: str, rules: int) -> CallFormat | None:
    known = CALL_FORMATS if edition(rules).reads_all_formats else FIRST_CALL_FORMATS
    for format in known:
        if all(sign in chat_template for sign in format.signs):
            return format
    return None


def _own_marks(fields: Json) -> str:
    """A text in which all the marks of a response template's fields occur. Its patterns lose their escapes."""
    return json.dumps(fields, ensure_ascii=False).replace("\\", "")


def _own_reasoning(fields: Json) -> Reasoning | None:
    """The reasoning of a response template, if its marks are plain text and not patterns."""
    field: Json = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    open = _first_mark(field.get("open"))
    close = _first_mark(field.get("close"))
    return Reasoning(open, close) if open and close else None


def _first_mark(marks: str | list[str] | None) -> str | None:
    return marks[0] if isinstance(marks, list) else marks


def _is_covered(fields: Json, reasoning: Reasoning | None, calls: CallFormat) -> bool:
    """Whether a response template is for a format that we read ourselves, and has no part that we would miss."""
    has_other_reasoning = reasoning is None and any(name in fields for name in REASONING_FIELDS)
    other_fields = fields.keys() - {"content", "tool_calls", *REASONING_FIELDS}
    own_marks = _own_marks(fields)
    opens_alike = any(mark.strip() in own_marks for mark in calls.opening.marks)
    return opens_alike and not has_other_reasoning and not other_fields


def _added_tokens(tokenizer: "PreTrainedTokenizerBase", marks: Iterable[str]) -> dict[str, int]:
    """The id of each added token that occurs in one of the marks, by its text."""
    written = "\0".join(marks)
    return {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.content in written}


def _lone_tokens(tokenizer: "PreTrainedTokenizerBase", marks: Iterable[str]) -> tuple[tuple[str, int], ...]:
    """The parts of the marks that a grammar must name by their ids, as no text matches them."""
    added = tokenizer.added_tokens_decoder
    ids = _added_tokens(tokenizer, marks)
    return tuple((text, id) for text, id in ids.items() if added[id].special or TAG.fullmatch(text))

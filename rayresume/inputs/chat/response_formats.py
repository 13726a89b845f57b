"""How a chat model marks its reasoning and tool calls, as the marks in its chat template show.

A tokenizer's own response template is used for a format that we have no reader for.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rayresume.core.request import Json
from rayresume.core.rules import FIRST_RULES
from rayresume.inputs.grammar.grammar import CallOpening, Reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

THINK = Reasoning("<think>", "</think>", gap="\n\n")
HARMONY_ANSWER = "<|channel|>final<|message|>"
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant" + HARMONY_ANSWER, True)
# By a mark that the chat template has. The first that applies is taken.
FIRST_REASONINGS = {"<|channel|>": HARMONY, "</think>": THINK}
REASONINGS = FIRST_REASONINGS | {
    "[/THINK]": Reasoning("[THINK]", "[/THINK]"),  # Mistral
    "<|channel>thought": Reasoning("<|channel>thought\n", "<channel|>"),  # Gemma 4
}

DSML = "\uff5cDSML\uff5c"


def deepseek_mark(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class CallFormat(NamedTuple):
    name: str  # of its reader
    signs: tuple[str, ...]  # what the chat template has, if the model writes this format
    opening: CallOpening
    inner: tuple[str, ...] = ()  # its other marks, any of which may be a special token


DSML_OPENINGS = tuple(f"{gap}<{DSML}{name}>" for gap in ("\n\n", "") for name in ("function_calls", "tool_calls"))
# The first that applies is taken.
CALL_FORMATS = (
    CallFormat(
        "harmony",
        ("<|channel|>",),
        CallOpening(("<|channel|>commentary to=", " to="), answer=HARMONY_ANSWER),
        ("<|start|>", "<|end|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"),
    ),
    CallFormat(
        "qwen_xml",
        ("<tool_call>", "<function="),
        CallOpening(("<tool_call>", "<function=")),
        ("<parameter=", "</parameter>", "</function>", "</tool_call>"),
    ),
    CallFormat(
        "glm",
        ("<tool_call>", "<arg_key>"),
        CallOpening(("<tool_call>",)),
        ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
    ),
    CallFormat("hermes", ("<tool_call>", "arguments"), CallOpening(("<tool_call>",)), ("</tool_call>",)),
    CallFormat("llama", ("<|start_header_id|>", '"parameters": '), CallOpening(("<|python_tag|>",), is_bare=True)),
    CallFormat("mistral", ("[TOOL_CALLS]",), CallOpening(("[TOOL_CALLS]",)), ("[CALL_ID]", "[ARGS]")),
    CallFormat("gemma", ("<|tool_call>",), CallOpening(("<|tool_call>",)), ('<|"|>', "<tool_call|>")),
    CallFormat("dsml", (DSML,), CallOpening(DSML_OPENINGS)),
    CallFormat(
        "deepseek",
        (deepseek_mark("tool calls begin"),),
        CallOpening((deepseek_mark("tool calls begin"),)),
        tuple(map(deepseek_mark, ("tool call begin", "tool sep", "tool call end", "tool calls end"))),
    ),
)
FIRST_CALL_FORMATS = [each for each in CALL_FORMATS if each.name in ("harmony", "qwen_xml", "hermes", "llama")]


@dataclass(frozen=True, eq=False)
class ResponseFormat:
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
    chat = str(tokenizer.chat_template or "")
    reasonings = FIRST_REASONINGS if rules == FIRST_RULES else REASONINGS
    reasoning = next((each for sign, each in reasonings.items() if sign in chat), None)
    formats = FIRST_CALL_FORMATS if rules == FIRST_RULES else CALL_FORMATS
    calls = next((each for each in formats if all(sign in chat for sign in each.signs)), None)

    own = tokenizer.response_template
    own_marks = json.dumps(own["fields"], ensure_ascii=False).replace("\\", "") if own else ""
    if own:
        reasoning = reasoning or _literal_reasoning(own["fields"])
        if rules > FIRST_RULES and calls and _describes(own_marks, own["fields"], reasoning, calls):
            own = None
        else:
            calls = None
    if not (own or reasoning or calls):
        return None

    marks = [own_marks] if own else []
    if reasoning:
        reasoning = reasoning._replace(tokens=_lone_tokens(tokenizer, [reasoning.open, reasoning.close]))
        marks += [reasoning.open, reasoning.close]
    if calls:
        call_marks = [*calls.opening.marks, calls.opening.answer, *calls.inner]
        calls = calls._replace(opening=calls.opening._replace(tokens=_lone_tokens(tokenizer, call_marks)))
        marks += call_marks
    return ResponseFormat(reasoning, calls, frozenset(_added_tokens(tokenizer, marks).values()), own)


def _describes(own_marks: str, fields: Json, reasoning: Reasoning | None, calls: CallFormat) -> bool:
    """Whether a response template is for a format that we read ourselves, and has no part that we would miss."""
    has_other_reasoning = reasoning is None and any(name in fields for name in REASONING_FIELDS)
    has_other_fields = fields.keys() - {"content", "tool_calls", *REASONING_FIELDS}
    opens_alike = any(mark.strip() in own_marks for mark in calls.opening.marks)
    return opens_alike and not (has_other_reasoning or has_other_fields)


def _added_tokens(tokenizer: "PreTrainedTokenizerBase", marks: Iterable[str]) -> dict[str, int]:
    written = "\0".join(marks)
    return {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.content in written}


def _lone_tokens(tokenizer: "PreTrainedTokenizerBase", marks: Iterable[str]) -> tuple[tuple[str, int], ...]:
    """The parts of the marks that a grammar must name by their ids, as no text matches them."""
    added = tokenizer.added_tokens_decoder
    found = _added_tokens(tokenizer, marks).items()
    return tuple((text, id) for text, id in found if added[id].special or re.fullmatch("<[^<>]+>", text))


def _literal_reasoning(fields: Json) -> Reasoning | None:
    field: Json = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    open, close = (mark[0] if isinstance(mark := field.get(key), list) else mark for key in ("open", "close"))
    return Reasoning(open, close) if open and close else None

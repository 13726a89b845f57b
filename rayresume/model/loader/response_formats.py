"""How a chat model marks its reasoning and tool calls, as one of transformers' response templates.

A tokenizer's own template is used if it has one. Otherwise one is put together from the marks in its chat template.
"""

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rayresume.core.grammar import Reasoning
from rayresume.core.request import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def _calls(open: str, close: str | None, function: Any, content: str = "json", **content_args: Any) -> Json:
    field = {"open_pattern": open, "repeats": True, "content": content, "content_args": content_args}
    return (
        field
        | {"transform": {"function": function}}
        | ({"close_pattern" if "\\" in close else "close": close} if close else {})
    )


NAMED = {"name": "{name}", "arguments": "{content}"}
# By the marks that a chat template has. The first that applies is taken.
TOOL_CALLS = {
    ("<tool_call>", "<function="): _calls(  # Qwen3-Coder and Qwen3.5
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</function>\s*</tool_call>",
        NAMED,
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    ("<tool_call>", "arguments"): _calls("<tool_call>", "</tool_call>", "{content}"),  # Hermes, Qwen, SmolLM3
    ("<|start_header_id|>", '"parameters": '): _calls(  # Llama 3
        r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
        None,
        {"name": "{content.name}", "arguments": "{content.parameters}"},
    ),
}
THINK = Reasoning("<think>", "</think>", gap="\n\n")

# gpt-oss writes several messages, each on a channel. A call names its function before or after the channel.
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", True)
_MESSAGE = r"(?:[^<]|<\|constrain\|>)*<\|message\|>"
HARMONY_FIELDS = {
    "reasoning_content": {"open": HARMONY.open, "close": "<|end|>"},
    "tool_calls": _calls(
        rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?(?P<name>[\w.-]+) ?(?:<\|channel\|>)?{_MESSAGE}",
        r"<\|(?:call|end)\|>",
        NAMED,
    ),
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
        "close_pattern": r"<\|(?:return|end)\|>",
    },
}


@dataclass(frozen=True, eq=False)
class ResponseFormat:
    fields: Json  # of the response template
    reasoning: Reasoning | None  # for a grammar's frame
    markers: frozenset[int]  # the special tokens that the fields match, which must survive detokenizing
    anchor: Json | None = None  # of a tokenizer's own template, which also reads what the prompt wrote of the answer


def response_format(tokenizer: "PreTrainedTokenizerBase") -> ResponseFormat | None:
    """None if the model is not known to mark anything."""
    chat, own = str(tokenizer.chat_template or ""), tokenizer.response_template
    reasoning = HARMONY if "<|channel|>" in chat else THINK if THINK.close in chat else None
    if own:
        fields = own["fields"]
        reasoning = reasoning or _literal_reasoning(fields)
    elif reasoning is HARMONY:
        fields = HARMONY_FIELDS
    else:
        calls = [field for marks, field in TOOL_CALLS.items() if all(mark in chat for mark in marks)]
        if not (calls or reasoning):
            return None
        fields = {"content": {}} | ({"tool_calls": calls[0]} if calls else {})
        fields |= {"reasoning_content": reasoning_field(reasoning)} if reasoning else {}

    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
    if reasoning:
        marks = re.findall(r"<[^<>]+>", reasoning.open + reasoning.close)
        reasoning = reasoning._replace(tokens=tuple((mark, added[mark]) for mark in marks if mark in added))
    written = json.dumps([fields, reasoning], ensure_ascii=False).replace("\\", "")
    anchor = {name: value for name, value in own.items() if name.startswith("start_anchor")} if own else None
    return ResponseFormat(fields, reasoning, frozenset(id for text, id in added.items() if text in written), anchor)


def reasoning_field(reasoning: Reasoning) -> Json:
    """Only at the start: later in an answer, the same characters are its text."""
    return {
        "open_pattern": r"\A\s*" + re.escape(reasoning.open),
        "close_pattern": re.escape(reasoning.close) + "".join(f"{re.escape(letter)}?" for letter in reasoning.gap),
    }


def _literal_reasoning(fields: Json) -> Reasoning | None:
    field: Json = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    open, close = (mark[0] if isinstance(mark := field.get(key), list) else mark for key in ("open", "close"))
    return Reasoning(open, close) if open and close else None

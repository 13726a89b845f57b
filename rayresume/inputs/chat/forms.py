"""The forms in which one chat can be given to a template.

Templates accept less than OpenAI's API does. So a chat is tried in several forms that all mean the same.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from rayresume.core.request import Json
from rayresume.inputs.chat.response_formats import REASONING_FIELDS


class ChatForm(NamedTuple):
    messages: list[Json]
    tools: list[Json] | None


def plain_message(message: Mapping[str, Any]) -> Json:
    """The message with lists in place of arrays, and without its empty fields.

    Many templates only ask whether a field such as `tool_calls` is there, and not whether it is empty.
    """
    fields = {name: value for name, value in _plain(message).items() if not _is_missing(value)}
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)
    return fields


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value


def _is_missing(value: Any) -> bool:
    """Tables write a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def with_calls_as_content(message: Json, template: str) -> Json:
    """The message with its calls written into its content, for a template that takes no `tool_calls`."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        return message
    try:
        lines = _call_lines(calls, template)
    except (TypeError, ValueError, RecursionError):
        return message
    if message["content"]:
        lines.insert(0, message["content"])
    other_fields = {name: value for name, value in message.items() if name != "tool_calls"}
    return other_fields | {"content": "\n".join(lines)}


def _call_lines(calls: list[Json], template: str) -> list[str]:
    """The calls as the template's model would have written them."""
    written = []
    for call in calls:
        function = _with_argument_object(call["function"])
        written.append({"name": function["name"], "arguments": function.get("arguments", {})})
    if "<tool_call>" in template:
        return [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in written]
    return [json.dumps(written, ensure_ascii=False)]  # forced calls are written as one JSON list


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]


def forms(messages: list[Json], tools: list[Json] | None) -> Iterator[ChatForm]:
    """The chat as it was given, and then with more and more changes that keep its meaning."""
    given = ChatForm(messages, tools)
    yield from _with_each_kind_of_arguments(given)
    all_changes = (_with_whole_tools, _with_single_calls, _without_reasoning)
    changes = [change for change in all_changes if change(given) != given]
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            form = given
            for change in chosen:
                form = change(form)
            yield from _with_each_kind_of_arguments(form)


def with_functions(message: Json, change: Callable[[Json], Json]) -> Json:
    """A message with the function of each of its calls changed. What is not in OpenAI's form stays as it is."""

    def changed(call: Any) -> Any:
        if not _is_call(call):
            return call
        return call | {"function": change(call["function"])}

    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    return message | {"tool_calls": list(map(changed, calls))}


def _with_each_kind_of_arguments(form: ChatForm) -> Iterator[ChatForm]:
    """OpenAI's clients send a call's arguments as JSON text. Most templates want an object, and a few want text."""
    with_objects = [with_functions(message, _with_argument_object) for message in form.messages]
    yield ChatForm(with_objects, form.tools)
    with_texts = [with_functions(message, _with_argument_text) for message in form.messages]
    if with_texts != with_objects:
        yield ChatForm(with_texts, form.tools)


def _with_argument_object(function: Json) -> Json:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # then it stays as it is
        arguments = json.loads(function["arguments"] or "{}")
        if isinstance(arguments, dict):
            return function | {"arguments": arguments}
    return function


def _with_argument_text(function: Json) -> Json:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(function.get("arguments"), dict):
            return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return function


def _with_whole_tools(form: ChatForm) -> ChatForm:
    """A tool needs no description and no parameters, but some templates fail without them."""

    def whole(tool: Json) -> Json:
        function = tool["function"]
        parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        filled = {"description": function.get("description") or "", "parameters": parameters}
        return tool | {"function": function | filled}

    if not form.tools:
        return form
    return ChatForm(form.messages, list(map(whole, form.tools)))


def _with_single_calls(form: ChatForm) -> ChatForm:
    """Puts each call in a message of its own, followed by its result. Llama and gpt-oss need that."""
    turns: list[list[Json]] = []  # each is a message, and the tools' results that follow it
    for message in form.messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    messages = []
    for message, *results in turns:
        messages += _split_turn(message, results)
    return ChatForm(messages, form.tools)


def _split_turn(message: Json, results: list[Json]) -> list[Json]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or len(calls) <= 1 or not all(isinstance(call, dict) for call in calls):
        return [message, *results]
    paired = _in_order_of(calls, results)
    if paired is None:
        return [message, *results]
    split = []
    for call, result in zip(calls, paired, strict=True):
        split += [message | {"tool_calls": [call]}, result]
        message = {"role": message["role"], "content": ""}  # only the first keeps the content and other fields
    return split


def _in_order_of(calls: list[Json], results: list[Json]) -> list[Json] | None:
    """Each call's result: by its id, or by its place if the results have none. None if they don't pair up."""
    if len(results) != len(calls):
        return None
    if not any("tool_call_id" in result for result in results):
        return results
    by_id = {str(result.get("tool_call_id")): result for result in results}
    ids = [str(call.get("id")) for call in calls]
    if sorted(ids) != sorted(by_id):
        return None
    return [by_id[id] for id in ids]


def _without_reasoning(form: ChatForm) -> ChatForm:
    """gpt-oss writes reasoning, a remark and a call in one answer, but its template takes only two of them."""

    def lean(message: Json) -> Json:
        if not message["content"] or "tool_calls" not in message:
            return message
        return {name: value for name, value in message.items() if name not in REASONING_FIELDS}

    return ChatForm(list(map(lean, form.messages)), form.tools)

"""The forms in which one chat can be given to a template. Templates take less than OpenAI's API does."""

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
    """With lists for arrays, and without empty fields: many templates only ask whether `tool_calls` is there."""
    fields = {name: value for name, value in _plain(message).items() if not _is_missing(value)}
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)
    return fields


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def with_calls_as_content(message: Json, template: str) -> Json:
    """For a template that takes no `tool_calls`. They are written as its model wrote them."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        return message
    functions = [_with_argument_object(call["function"]) for call in calls]
    written = [{"name": each["name"], "arguments": each.get("arguments", {})} for each in functions]
    try:
        if "<tool_call>" in template:
            lines = [f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in written]
        else:
            lines = [json.dumps(written, ensure_ascii=False)]  # as a forced call is
    except (TypeError, ValueError, RecursionError):
        return message
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]


def forms(messages: list[Json], tools: list[Json] | None) -> Iterator[ChatForm]:
    """First as it was given, and then with more and more changes that keep its meaning."""
    given = ChatForm(messages, tools)
    yield from _with_each_kind_of_arguments(given)
    changes = [
        change for change in (_with_whole_tools, _with_single_calls, _without_reasoning) if change(given) != given
    ]
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            form = given
            for change in chosen:
                form = change(form)
            yield from _with_each_kind_of_arguments(form)


def with_functions(message: Json, change: Callable[[Json], Json]) -> Json:
    """A message with the function of each of its calls changed. What is not in OpenAI's form stays as it is."""

    def changed(call: Any) -> Any:
        return call | {"function": change(call["function"])} if _is_call(call) else call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(changed, calls))} if isinstance(calls, list) else message


def _with_each_kind_of_arguments(form: ChatForm) -> Iterator[ChatForm]:
    """OpenAI's clients send a call's arguments as JSON text. Templates take an object, but for a few."""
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

    return ChatForm(form.messages, form.tools and list(map(whole, form.tools)))


def _with_single_calls(form: ChatForm) -> ChatForm:
    """Each call in a message of its own, followed by its result. Llama and gpt-oss take one call to a message."""
    turns: list[list[Json]] = []  # a message, and the tools' results that follow it
    for message in form.messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return ChatForm([each for message, *results in turns for each in _split_turn(message, results)], form.tools)


def _split_turn(message: Json, results: list[Json]) -> list[Json]:
    calls = message.get("tool_calls")
    if not (isinstance(calls, list) and len(calls) > 1 and all(isinstance(call, dict) for call in calls)):
        return [message, *results]
    paired = _in_order_of(calls, results)
    if paired is None:
        return [message, *results]
    split = []
    for call, result in zip(calls, paired, strict=True):
        split += [message | {"tool_calls": [call]}, result]
        message = {"role": message["role"], "content": ""}
    return split


def _in_order_of(calls: list[Json], results: list[Json]) -> list[Json] | None:
    """Each call's result: by its id, or by its place if the results have none. None if they don't pair up."""
    if len(results) != len(calls):
        return None
    if not any("tool_call_id" in result for result in results):
        return results
    by_id = {str(result.get("tool_call_id")): result for result in results}
    ids = [str(call.get("id")) for call in calls]
    return [by_id[id] for id in ids] if sorted(ids) == sorted(by_id) else None


def _without_reasoning(form: ChatForm) -> ChatForm:
    """gpt-oss writes reasoning, a remark and a call in one answer, but its template takes only two of them."""

    def lean(message: Json) -> Json:
        if not (message["content"] and "tool_calls" in message):
            return message
        return {name: value for name, value in message.items() if name not in REASONING_FIELDS}

    return ChatForm(list(map(lean, form.messages)), form.tools)

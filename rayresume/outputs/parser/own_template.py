"""Reads an output by its tokenizer's own response template, with transformers' parser.

That parser gives a call only once it has closed. So the calls, and whatever follows the first, wait for the end.
"""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from rayresume.core.request import Json
from rayresume.inputs.chat.response_formats import REASONING_FIELDS, ResponseFormat
from rayresume.outputs.parser.cursor import MalformedError
from rayresume.outputs.parser.json_values import object_text
from rayresume.outputs.parser.parts import OutputParts

DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
CALLS = "tool_calls"
FAILURES = (MalformedError, ValueError, KeyError, TypeError, AttributeError, RecursionError, re.error)


@dataclass
class CallRegion:
    """A stretch of the output that the template takes for tool calls."""

    opening: str = ""  # the mark that opened it
    body: list[str] = field(default_factory=list)
    following: list[Json] = field(default_factory=list)  # the other fields' events, up to the next region


class OwnTemplateReader:
    """Reads one output into `parts`. `prompt` is the prompt's text, and `tools` is None if no calls are to be read."""

    def __init__(self, parts: OutputParts, format: ResponseFormat, prompt: str, tools: str | None) -> None:
        self._parts = parts
        self._format = format
        self._tools = tools
        self._parser = ResponseParser(_layout(format), prompt)
        self._written: list[str] = []
        self._regions: list[CallRegion] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._written.append(text)
        events = self._parser.feed(text)
        if is_last:
            _, last_events = self._parser.finalize()
            events += last_events
        for event in events:
            if event["field"] == CALLS:
                self._take_call_event(event)
            elif self._regions:
                self._regions[-1].following.append(event)
            else:
                self._write(event)
        if is_last:
            self._read_calls("".join(self._written))

    def _take_call_event(self, event: Json) -> None:
        if event["type"] == "region_open" or not self._regions:  # the prompt may have opened the first region
            self._regions.append(CallRegion())
        if event["type"] == "region_chunk":
            self._regions[-1].body.append(event["text"])
        elif event["type"] == "region_close":
            self._regions[-1].opening = event["value"]

    def _write(self, event: Json) -> None:
        part = self._parts.reasoning if event["field"] in REASONING_FIELDS else self._parts.text
        if event["type"] == "region_chunk":
            part.write(event["text"])
        elif event["type"] == "region_close" and _has_opening(self._format.own_fields[event["field"]]):
            part.separate()

    def _read_calls(self, written: str) -> None:
        """Each region is parsed alone, so that a bad one does not spoil those before it."""
        edges = [*self._region_starts(written), len(written)]
        for region, (start, stop) in zip(self._regions, pairwise(edges), strict=True):
            try:
                self._read_region(written[start:stop], "".join(region.body))
            except FAILURES:
                self._parts.has_broken_call = True
                self._parts.text.write(written[start:])
                return
            self._parts.text.separate()
            for event in region.following:
                self._write(event)

    def _region_starts(self, written: str) -> list[int]:
        """Where each region begins in the output's text. The parser's events don't say."""
        starts = []
        end = 0
        for region in self._regions:
            text = region.opening + "".join(region.body)
            start = max(written.find(text, end), end)
            starts.append(start)
            end = start + len(text)
        return starts

    def _read_region(self, text: str, body: str) -> None:
        if self._tools is None:
            raise MalformedError
        # transformers skips whatever its pattern for an argument doesn't match. Here that makes the call malformed.
        argument_pattern = self._format.own_fields[CALLS].get("content_args", {}).get("tag_pattern")
        if argument_pattern:
            skipped = re.sub(argument_pattern, "", body, flags=re.DOTALL)
            if re.search(r"\w", skipped):
                raise MalformedError
        parsed = parse_response(text, _calls_template(self._format), prefix="", tools=json.loads(self._tools))
        # All calls are checked before any is written.
        functions = [_name_and_arguments(call) for call in _flattened(parsed[CALLS])]
        for name, arguments in functions:
            self._parts.calls.begin(name)
            self._parts.calls.write(arguments)
            self._parts.calls.end()


def _flattened(calls: Any) -> list[Any]:
    """A template may give one call, a list of calls, or lists of those."""
    if not isinstance(calls, list):
        return [calls]
    return [call for item in calls for call in _flattened(item)]


def _name_and_arguments(call: Json) -> tuple[str, str]:
    function = call.get("function", call)
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and function.keys() - {"name", "arguments", "type", "id"}:
        raise MalformedError  # the arguments may be under a name that we don't know
    return function["name"], object_text(arguments or {})


def _has_opening(field: Json) -> bool:
    return "open" in field or "open_pattern" in field


def _delimiters(field: Json) -> Json:
    """The field with only its delimiters. It is then found but not parsed, so nothing that a model writes fails it."""
    delimiters = {key: field[key] for key in DELIMITERS if key in field}
    return delimiters | {"transform": ""}


@lru_cache(maxsize=8)
def _layout(format: ResponseFormat) -> Any:
    """A template that only finds where each part is. The value of a region of calls is the mark that opened it."""
    fields = {name: _delimiters(field) for name, field in format.own_fields.items()}
    calls = fields.get(CALLS, {})
    if _has_opening(calls):
        marks = calls.pop("open", [])
        if isinstance(marks, str):
            marks = [marks]
        longest_first = sorted(marks, key=len, reverse=True)
        pattern = calls.get("open_pattern") or "|".join(map(re.escape, longest_first))
        calls |= {"open_pattern": f"(?P<opening_mark>{pattern})", "transform": "{opening_mark}"}
    return _template_with(format, fields)


@lru_cache(maxsize=8)
def _calls_template(format: ResponseFormat) -> Any:
    """A template that parses the calls, and only finds the other parts."""
    fields = {name: field if name == CALLS else _delimiters(field) for name, field in format.own_fields.items()}
    return _template_with(format, fields)


def _template_with(format: ResponseFormat, fields: Json) -> Any:
    own = format.own or {}
    return load_response_template({**own, "defaults": {}, "fields": fields})

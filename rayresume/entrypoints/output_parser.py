"""An output's text as its answer, its reasoning and its tool calls. The stages know nothing of this.

A whole output is split exactly as a stream is, so the pieces of a stream add up to it.
"""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

import xxhash
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from rayresume.core.grammar import Reasoning, grammar_of
from rayresume.core.options import Options
from rayresume.core.request import Json, Output
from rayresume.core.text import Detokenizer
from rayresume.model.loader.response_formats import REASONING_FIELDS, ResponseFormat, reasoning_field
from rayresume.model.loader.tokenizer import Tokenizer
from rayresume.sample.grammars import Grammars

log = logging.getLogger("rayresume")

NO_ANCHOR = {"start_anchor": "\0"}
DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class StructureParser:
    """For one request's outputs."""

    def __init__(
        self, tokenizer: Tokenizer, grammars: Grammars, prompt: list[int], options: Options, reasoning: Reasoning | None
    ) -> None:
        """`reasoning` is what the prompt leaves of the model's."""
        self._tokenizer, self._grammars, self._prompt, self._options = tokenizer, grammars, prompt, options
        self._format = format = tokenizer.response_format if options.parse_response else None
        self._has_tools = bool(options.tools) and options.tool_choice != "none"
        if self._has_tools and not options.forces_call and not (format and "tool_calls" in format.fields):
            _warn_of_unread_calls()
        self._prefix, markers = "", frozenset[int]()
        if format and format.reasoning and not (reasoning and reasoning.open):  # the prompt has opened it, or both
            self._prefix = format.reasoning.open + ("" if reasoning else format.reasoning.close + format.reasoning.gap)
        if format and format.anchor and not options.constraint:
            self._prefix = tokenizer.decode(prompt, keep=format.markers.union(tokenizer.special_tokens))
        if format:
            markers = format.markers - set(options.eos_token_id)
        hidden = {id: text for id, text in tokenizer.special_tokens.items() if id not in markers}
        self._detokenizer = Detokenizer(partial(tokenizer.decode, keep=markers), options.stop, (), hidden)

    def stream(self) -> "TemplateSplitter | None":
        """None if the output's text is its answer."""
        constraint = self._options.constraint
        if not self._format and constraint != "tools":
            return None
        parser = ResponseParser(_layout(self._format, bool(constraint), self._has_tools), self._prefix)
        return TemplateSplitter(parser, self._detokenizer, strips=not constraint, hides_text=constraint == "tools")

    def finish(self, output: Output, shown: list[int]) -> Output:
        options, splitter = self._options, self.stream()
        if splitter:
            splitter.finish(shown)
            output = replace(output, text=splitter.text, reasoning=splitter.reasoning or None)
        if output.finish_reason == "stop" and not self._is_valid(output.text):
            output = replace(output, finish_reason="length")
        if splitter and options.constraint == "tools" and output.finish_reason == "stop":
            calls, _ = self._tool_calls(map(json.loads, [output.text]))
            return replace(output, text="", tool_calls=calls) if calls else replace(output, finish_reason="length")
        if splitter and splitter.calls:
            calls, count = self._tool_calls(self._native_calls(splitter.written, output.finish_reason == "stop"))
            # What isn't a whole call stays in the text, where the caller can see it.
            text = "\n".join(filter(None, [output.text, *map(str.strip, splitter.calls[count:])]))
            return replace(output, text=text, tool_calls=calls or None)
        return replace(output, _is_json=options.constraint == "json_schema")

    def _is_valid(self, text: str) -> bool:
        """The grammar sees to that, unless something else ended the output."""
        options = self._options
        if not (options.stop or options.stop_token_sequences or options.stopping_criteria):
            return True
        return (grammar := grammar_of(options)) is None or self._grammars.accepts(grammar, text)

    def _native_calls(self, written: str, is_whole: bool) -> Iterator[Any]:
        """What each region of calls holds. It is fed a marker at a time, so a bad one spares those before it."""
        if self._format and self._options.tools and self._has_tools:
            parser = ResponseParser(_template(self._format), self._prefix, tools=json.loads(self._options.tools))
            pieces = map(parser.feed, re.split("(?<=>)", written))
            for events in chain(pieces, (parser.finalize()[1] for _ in range(is_whole))):
                yield from (each["value"] for each in events if each["field"] == "tool_calls" and "value" in each)

    def _tool_calls(self, regions: Iterator[Any]) -> tuple[list[Json], int]:
        """The calls in OpenAI's form, up to the first region that can't be read, and the count of those that could."""
        calls, count = list[Json](), 0
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            for region in regions:
                found = enumerate(region if isinstance(region, list) else [region], len(calls))
                calls += [self._tool_call(number, call.get("function", call)) for number, call in found]
                count += 1
        return calls[: None if self._options.parallel_tool_calls else 1], count

    def _tool_call(self, number: int, function: Json) -> Json:
        name, arguments = function["name"], function.get("arguments", function.get("parameters"))
        if arguments is None and function.keys() - {"name", "arguments", "type", "id"}:
            raise KeyError("arguments")
        arguments = arguments or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise TypeError(name)
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        # The same on every attempt. Mistral's templates take only nine letters or digits.
        id = xxhash.xxh3_64_hexdigest(json.dumps([self._prompt, number, function]).encode())[:9]
        return {"id": id, "type": "function", "function": function}


@cache
def _warn_of_unread_calls() -> None:
    log.warning('Tool calls that this model chooses to make stay in its text. tool_choice="required" works on any.')


class TemplateSplitter:
    """One output's text and reasoning so far, which only grow."""

    def __init__(self, parser: ResponseParser, detokenizer: Detokenizer, strips: bool, hides_text: bool) -> None:
        self._parser, self._detokenizer, self._strips, self._hides_text = parser, detokenizer, strips, hides_text
        self._text = self._reasoning = self.written = ""
        self.calls: list[str] = []  # the text of each

    @property
    def text(self) -> str:
        return "" if self._hides_text else self._text.strip() if self._strips else self._text

    @property
    def reasoning(self) -> str:
        return self._reasoning.strip()

    def push(self, tokens: list[int]) -> None:
        self._detokenizer = self._detokenizer.after(tokens)
        self._write(self._detokenizer.safe)

    def finish(self, tokens: list[int]) -> None:
        """Take a whole output at once."""
        self._write(self._detokenizer.final_after(tokens))
        self._hides_text = False
        self._take(self._parser.finalize()[1])

    def _write(self, written: str) -> None:
        self._take(self._parser.feed(written[len(self.written) :]))
        self.written = written

    def _take(self, events: list[Json]) -> None:
        for event in events:
            text = event["text"] if event["type"] == "region_chunk" else ""
            if event["field"] in REASONING_FIELDS:
                self._reasoning += text
            elif event["field"] != "tool_calls":
                self._text += text
            elif event["type"] == "region_open" or not self.calls:
                self.calls.append(text)
            else:
                self.calls[-1] += text


@lru_cache(maxsize=8)
def _template(format: ResponseFormat) -> Any:
    return load_response_template({"fields": format.fields, **(format.anchor or NO_ANCHOR)})


@lru_cache(maxsize=32)
def _layout(format: ResponseFormat | None, is_constrained: bool, has_tools: bool) -> Any:
    """A template that finds where each part is and reads none of them, so that nothing a model writes can fail it."""
    if format is None or is_constrained:  # all that follows the reasoning is the answer, whatever it looks like
        reasoning = {"reasoning": reasoning_field(format.reasoning)} if format and format.reasoning else {}
        return load_response_template({"fields": {"content": {}, **reasoning}, **NO_ANCHOR})
    fields: Json = {
        name: {key: field[key] for key in DELIMITERS if key in field} | {"transform": {}}
        for name, field in format.fields.items()
    }
    if not has_tools and any(not field.keys() & {"open", "open_pattern"} for field in fields.values()):
        fields.pop("tool_calls", None)  # its marks are then part of the text
    return load_response_template({"fields": fields, **(format.anchor or NO_ANCHOR)})

"""A reader for each way in which models write tool calls.

Each starts before the mark that opens its calls, and raises `MalformedError` at whatever it doesn't expect. What it
has read since the last whole call then goes back into the text.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.inputs.chat.response_formats import DSML, deepseek_mark
from rayresume.outputs.parser.argument_types import ArgumentTypes, typed_json
from rayresume.outputs.parser.cursor import Cursor, MalformedError, Reading, Sink
from rayresume.outputs.parser.json_values import GemmaCopier, JsonCopier, escaped, read_string
from rayresume.outputs.parser.parts import GrowingCalls

NAME_LETTERS = re.compile(r'[^\s<>\[\]{}()"]*')
KEY_LETTERS = re.compile(r'[^<>"\n]*')


class Tags(NamedTuple):
    """The marks of a format that writes each argument as bare text."""

    key: str  # before an argument's name
    values: tuple[str, ...]  # the ends of a value
    end: str  # of the call


QWEN_TAGS = Tags("<parameter=", ("\n</parameter>", "</parameter>"), "</function>")
GLM_TAGS = Tags("<arg_key>", ("</arg_value>",), "</tool_call>")
DSML_TAGS = Tags(f'<{DSML}parameter name="', (f"</{DSML}parameter>",), f"</{DSML}invoke>")


class CallReader:
    """`parameters` has each tool's schema, by its name."""

    def __init__(self, cursor: Cursor, calls: GrowingCalls, parameters: dict[str, Json]) -> None:
        self._cursor = cursor
        self._calls = calls
        self._parameters = parameters

    # Formats

    def hermes(self) -> Reading[None]:
        """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`"""
        yield from self._cursor.expect("<tool_call>")
        yield from self._cursor.space()
        if (yield from self._cursor.peek("[")):
            yield from self.json_list()
            yield from self._close("</tool_call>")
            return
        yield from self._json_call()
        yield from self._close("</tool_call>")
        self._end()

    def llama(self) -> Reading[None]:
        """`{"name": "f", "parameters": {}}; {...}`, which must be the whole answer."""
        cursor = self._cursor
        is_marked = bool((yield from cursor.take("<|python_tag|>")))
        while True:
            yield from self._json_call(is_marked)
            yield from cursor.space()
            has_separator = yield from cursor.take(";")
            is_last = yield from cursor.at_end()
            if not (has_separator or is_last or (yield from cursor.peek("{"))):
                raise MalformedError
            self._end()
            yield from cursor.space()
            if (yield from cursor.at_end()):
                return

    def mistral(self) -> Reading[None]:
        """`[TOOL_CALLS]f[ARGS]{}`, or in the older models `[TOOL_CALLS]` and a JSON list."""
        cursor = self._cursor
        yield from cursor.expect("[TOOL_CALLS]")
        yield from cursor.space()
        if (yield from cursor.peek("[")):
            yield from self.json_list()
            return
        yield from self._name()
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.word(NAME_LETTERS)
        yield from cursor.take("[ARGS]")
        yield from self._json_arguments()
        self._end()

    def gemma(self) -> Reading[None]:
        """`<|tool_call>call:f{key:<|"|>text<|"|>}<tool_call|>`"""
        yield from self._cursor.expect("<|tool_call>")
        yield from self._cursor.expect("call:")
        yield from self._name()
        yield from GemmaCopier(self._cursor, self._calls.write).object()
        yield from self._close("<tool_call|>")
        self._end()

    def deepseek(self) -> Reading[None]:
        """V3.1 writes a name, a separator and JSON. V3 and R1 write `function`, the separator, a name and a fence."""
        cursor = self._cursor
        yield from cursor.expect(deepseek_mark("tool calls begin"))
        while True:
            yield from cursor.expect(deepseek_mark("tool call begin"))
            name = yield from cursor.word(NAME_LETTERS)
            yield from cursor.expect(deepseek_mark("tool sep"))
            is_fenced = name == "function" and not (yield from cursor.peek("{"))
            if is_fenced:
                yield from self._name()
                yield from cursor.expect("```json")
            else:
                self._calls.begin(name)
            yield from self._json_arguments()
            if is_fenced:
                yield from cursor.expect("```")
            yield from self._close(deepseek_mark("tool call end"))
            self._end()
            if (yield from self._is_closed(deepseek_mark("tool calls end"))):
                return

    def dsml(self) -> Reading[None]:
        """DeepSeek's later models: `invoke` elements that hold `parameter` elements."""
        cursor = self._cursor
        opening = yield from cursor.expect(f"<{DSML}function_calls>", f"<{DSML}tool_calls>")
        while True:
            yield from cursor.expect(f'<{DSML}invoke name="')
            yield from self._name()
            yield from cursor.expect('">')
            yield from self._tagged_arguments(DSML_TAGS, self._dsml_value_start)
            self._end()
            if (yield from self._is_closed("</" + opening[1:])):
                return

    def _dsml_value_start(self, key: str) -> Reading[set[str]]:
        says = yield from self._cursor.expect('" string="true">', '" string="false">')
        return {"string"} if "true" in says else set()

    def qwen_xml(self) -> Reading[None]:
        """`<tool_call><function=f><parameter=key>text</parameter></function></tool_call>`, with line breaks."""
        cursor = self._cursor
        is_marked = yield from cursor.take("<tool_call>")
        yield from cursor.expect("<function=")
        name = yield from self._name(is_marked=bool(is_marked))
        yield from cursor.expect(">")
        types = self._types(name)

        def value_start(key: str) -> Reading[set[str]]:
            yield from cursor.expect(">")
            yield from cursor.take("\n")
            return types.of(key)

        yield from self._tagged_arguments(QWEN_TAGS, value_start)
        self._end()
        yield from self._is_closed("</tool_call>")  # a model that leaves out the opening mark often writes this one

    def glm(self) -> Reading[None]:
        """`<tool_call>f<arg_key>key</arg_key><arg_value>text</arg_value></tool_call>`"""
        cursor = self._cursor
        yield from cursor.expect("<tool_call>")
        yield from cursor.space()
        types = self._types((yield from self._name()))

        def value_start(key: str) -> Reading[set[str]]:
            yield from cursor.expect("</arg_key>")
            yield from cursor.expect("<arg_value>")
            return types.of(key)

        yield from self._tagged_arguments(GLM_TAGS, value_start)
        self._end()

    def harmony_body(self, name: str) -> Reading[None]:
        """What follows the header of a gpt-oss message to a function."""
        self._calls.begin(name)
        yield from self._json_arguments()
        yield from self._close("<|call|>", "<|end|>")
        self._end()

    def json_list(self) -> Reading[None]:
        """`[{"name": "f", "arguments": {}}, ...]`, which is also how a forced call is written."""
        mark = yield from self._cursor.expect("[")
        while mark != "]":
            yield from self._json_call()
            mark = yield from self._cursor.expect(",", "]")
            self._end()

    # What formats share

    def _name(self, is_marked: bool = True) -> Reading[str]:
        name = yield from self._cursor.word(NAME_LETTERS)
        self._begin(name, is_marked)
        return name

    def _begin(self, name: str, is_marked: bool) -> None:
        """Text with no mark before it may only look like a call, so it must name one of the tools."""
        if not is_marked and name not in self._parameters:
            raise MalformedError
        self._calls.begin(name)

    def _end(self) -> None:
        self._calls.end()
        self._cursor.taken()

    def _is_closed(self, *marks: str) -> Reading[bool]:
        """A closing mark may be missing at the very end, where it was a stop string or the EOS token."""
        yield from self._cursor.space()
        return bool((yield from self._cursor.take(*marks))) or (yield from self._cursor.at_end())

    def _close(self, *marks: str) -> Reading[None]:
        if not (yield from self._is_closed(*marks)):
            raise MalformedError

    def _types(self, name: str) -> ArgumentTypes:
        return ArgumentTypes(self._parameters.get(name, {}))

    # Arguments as JSON

    def _json_arguments(self) -> Reading[None]:
        yield from JsonCopier(self._cursor, self._calls.write).object()

    def _json_call(self, is_marked: bool = True, is_inner: bool = False) -> Reading[None]:
        """An object with a name and arguments, in either order. It may be wrapped as OpenAI's calls are."""
        cursor = self._cursor
        seen: set[str] = set()
        early: list[str] = []  # arguments that came before the name
        mark = yield from cursor.expect("{")
        while mark != "}":
            key = yield from read_string(cursor)
            key = "arguments" if key == "parameters" else key
            yield from cursor.expect(":")
            if key in seen:
                raise MalformedError
            if key == "name":
                self._begin((yield from read_string(cursor)), is_marked)
                self._calls.write("".join(early))
            elif key == "arguments":
                yield from self._any_arguments(self._calls.write if "name" in seen else early.append)
            elif key == "function" and not (is_inner or seen & {"name", "arguments"}):
                yield from self._json_call(is_marked, is_inner=True)
                seen |= {"name", "arguments"}
            elif key in ("type", "id"):
                yield from JsonCopier(cursor, lambda _: None).value()
            else:
                raise MalformedError
            seen.add(key)
            mark = yield from cursor.expect(",", "}")
        if "name" not in seen or not (is_marked or "arguments" in seen):
            raise MalformedError
        if "arguments" not in seen:
            self._calls.write("{}")

    def _any_arguments(self, sink: Sink) -> Reading[None]:
        """An object, null, or a string that holds an object."""
        cursor = self._cursor
        yield from cursor.space()
        if (yield from cursor.take("null")):
            sink("{}")
        elif (yield from cursor.peek('"')):
            sink(object_text((yield from read_string(cursor))))
        else:
            yield from JsonCopier(cursor, sink).object()

    # Arguments as bare text

    def _tagged_arguments(self, tags: Tags, value_start: Callable[[str], Reading[set[str]]]) -> Reading[None]:
        """`value_start` reads from a key to its value, and gives the types that the value may have."""
        write = self._calls.write
        keys: set[str] = set()
        mark = yield from self._cursor.expect(tags.key, tags.end)
        write("{")
        while mark != tags.end:
            key = yield from self._cursor.word(KEY_LETTERS)
            if key in keys:
                raise MalformedError
            types = yield from value_start(key)
            write(f'{", " if keys else ""}"{escaped(key)}": ')
            keys.add(key)
            value = BareValue(types, write)
            mark = yield from self._bare_value(tags, value.write)
            value.end()
        write("}")

    def _bare_value(self, tags: Tags, sink: Sink) -> Reading[str]:
        """Nothing is escaped, so a closing mark counts only if a key or the call's end follows. Returns that."""
        cursor = self._cursor
        while True:
            found = yield from cursor.copy_until((*tags.values, tags.key), sink)
            if found is None or found == tags.key:  # the value may have swallowed the next argument
                raise MalformedError
            yield from cursor.take(found)
            space = yield from self._space_before(tags.values)
            mark = yield from cursor.take(tags.key, tags.end)
            if mark:
                return mark
            sink(found + space)

    def _space_before(self, marks: tuple[str, ...]) -> Reading[str]:
        """Whitespace, but not the line break with which one of the marks begins."""
        blanks = []
        while not (yield from self._cursor.peek(*marks)):
            blank = yield from self._cursor.take(" ", "\t", "\r", "\n")
            if blank is None:
                break
            blanks.append(blank)
        return "".join(blanks)


class BareValue:
    """Writes an argument's bare text as JSON: as it comes if it can only be a string, and otherwise at its end."""

    def __init__(self, types: set[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._length = 0
        self._is_string = False

    def write(self, text: str) -> None:
        self._held.append(text)
        self._length += len(text)
        if not self._is_string and self._length > len("null") and self._types - {"null"} == {"string"}:
            self._is_string = True
            self._sink('"')
        if self._is_string:
            self._sink(escaped("".join(self._held)))
            self._held.clear()

    def end(self) -> None:
        self._sink('"' if self._is_string else typed_json("".join(self._held), self._types))


def object_text(arguments: object) -> str:
    """A call's arguments, which are an object or JSON text that holds one, as JSON text."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    if not isinstance(value, dict):
        raise MalformedError
    return text

"""A reader for each way in which models write tool calls.

Each reader starts before the mark that opens its calls, and raises `MalformedError` at whatever it doesn't expect.
What it has read since the last whole call then goes back into the answer's text.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.inputs.chat.response_formats import DSML, deepseek_mark
from rayresume.outputs.parser.argument_types import ArgumentTypes, BareValue
from rayresume.outputs.parser.cursor import Cursor, MalformedError, Reading, Sink
from rayresume.outputs.parser.json_values import GemmaCopier, JsonCopier, escaped, object_text, read_string
from rayresume.outputs.parser.parts import GrowingCalls

NAME_LETTERS = re.compile(r'[^\s<>\[\]{}()"]*')
KEY_LETTERS = re.compile(r'[^<>"\n]*')


class Tags(NamedTuple):
    """The marks of a format that writes each argument as bare text."""

    key: str  # comes before an argument's name
    value_ends: tuple[str, ...]
    call_end: str


QWEN_TAGS = Tags(key="<parameter=", value_ends=("\n</parameter>", "</parameter>"), call_end="</function>")
GLM_TAGS = Tags(key="<arg_key>", value_ends=("</arg_value>",), call_end="</tool_call>")
DSML_TAGS = Tags(key=f'<{DSML}parameter name="', value_ends=(f"</{DSML}parameter>",), call_end=f"</{DSML}invoke>")


class CallReader:
    """Reads calls from `cursor` into `calls`. `parameters` has each tool's schema, by the tool's name."""

    def __init__(self, cursor: Cursor, calls: GrowingCalls, parameters: dict[str, Json]) -> None:
        self._cursor = cursor
        self._calls = calls
        self._parameters = parameters

    # Formats. A `CallFormat` names its method here.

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
        mark = yield from cursor.take("<|python_tag|>")
        while True:
            yield from self._json_call(is_marked=mark is not None)
            yield from cursor.space()
            has_separator = yield from cursor.take(";")
            is_last = yield from cursor.at_end()
            if not has_separator and not is_last:
                has_next_call = yield from cursor.peek("{")
                if not has_next_call:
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
        closing = "</" + opening.removeprefix("<")
        while True:
            yield from cursor.expect(f'<{DSML}invoke name="')
            yield from self._name()
            yield from cursor.expect('">')
            yield from self._tagged_arguments(DSML_TAGS, self._dsml_value_start)
            self._end()
            if (yield from self._is_closed(closing)):
                return

    def _dsml_value_start(self, key: str) -> Reading[set[str]]:
        attribute = yield from self._cursor.expect('" string="true">', '" string="false">')
        return {"string"} if "true" in attribute else set()

    def qwen_xml(self) -> Reading[None]:
        """`<tool_call><function=f><parameter=key>text</parameter></function></tool_call>`, with line breaks."""
        cursor = self._cursor
        mark = yield from cursor.take("<tool_call>")
        yield from cursor.expect("<function=")
        name = yield from self._name(is_marked=mark is not None)
        yield from cursor.expect(">")
        types = self._types(name)

        def value_start(key: str) -> Reading[set[str]]:
            yield from cursor.expect(">")
            yield from cursor.take("\n")
            return types.of(key)

        yield from self._tagged_arguments(QWEN_TAGS, value_start)
        self._end()
        # This mark is optional. A model that leaves out the opening mark often writes it all the same.
        yield from self._is_closed("</tool_call>")

    def glm(self) -> Reading[None]:
        """`<tool_call>f<arg_key>key</arg_key><arg_value>text</arg_value></tool_call>`"""
        cursor = self._cursor
        yield from cursor.expect("<tool_call>")
        yield from cursor.space()
        name = yield from self._name()
        types = self._types(name)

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
        """Read a function's name, and begin its call."""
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
        self._cursor.taken()  # a later error must not put this call back into the text

    def _is_closed(self, *marks: str) -> Reading[bool]:
        """Move past a closing mark. It may be missing at the very end, where it was a stop string or the EOS token."""
        yield from self._cursor.space()
        if (yield from self._cursor.take(*marks)):
            return True
        return (yield from self._cursor.at_end())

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
        early_arguments: list[str] = []  # those that came before the name
        mark = yield from cursor.expect("{")
        while mark != "}":
            key = yield from read_string(cursor)
            if key == "parameters":
                key = "arguments"
            yield from cursor.expect(":")
            if key in seen:
                raise MalformedError
            if key == "name":
                name = yield from read_string(cursor)
                self._begin(name, is_marked)
                self._calls.write("".join(early_arguments))
            elif key == "arguments":
                sink = self._calls.write if "name" in seen else early_arguments.append
                yield from self._any_arguments(sink)
            elif key == "function" and not is_inner and seen.isdisjoint({"name", "arguments"}):
                yield from self._json_call(is_marked, is_inner=True)
                seen |= {"name", "arguments"}
            elif key in ("type", "id"):
                yield from JsonCopier(cursor, lambda _: None).value()  # skip it
            else:
                raise MalformedError
            seen.add(key)
            mark = yield from cursor.expect(",", "}")
        if "name" not in seen:
            raise MalformedError
        if "arguments" not in seen:
            if not is_marked:  # an object with only a name is too likely to be an ordinary answer
                raise MalformedError
            self._calls.write("{}")

    def _any_arguments(self, sink: Sink) -> Reading[None]:
        """Copy arguments that are an object, null, or a string that holds an object."""
        cursor = self._cursor
        yield from cursor.space()
        if (yield from cursor.take("null")):
            sink("{}")
        elif (yield from cursor.peek('"')):
            text = yield from read_string(cursor)
            sink(object_text(text))
        else:
            yield from JsonCopier(cursor, sink).object()

    # Arguments as bare text

    def _tagged_arguments(self, tags: Tags, value_start: Callable[[str], Reading[set[str]]]) -> Reading[None]:
        """Write a call's tagged arguments as one JSON object.

        `value_start` reads from the end of a key to the start of its value, and returns the types that it may have.
        """
        write = self._calls.write
        keys: set[str] = set()
        mark = yield from self._cursor.expect(tags.key, tags.call_end)
        write("{")
        while mark != tags.call_end:
            key = yield from self._cursor.word(KEY_LETTERS)
            if key in keys:
                raise MalformedError
            types = yield from value_start(key)
            separator = ", " if keys else ""
            write(f'{separator}"{escaped(key)}": ')
            keys.add(key)
            value = BareValue(types, write)
            mark = yield from self._bare_value(tags, value.write)
            value.end()
        write("}")

    def _bare_value(self, tags: Tags, sink: Sink) -> Reading[str]:
        """Copy a value, and return the mark that follows it: that of the next key, or the end of the call.

        Nothing in a value is escaped, so its closing mark counts only if one of those two follows.
        """
        cursor = self._cursor
        while True:
            closing = yield from cursor.copy_until((*tags.value_ends, tags.key), sink)
            if closing is None or closing == tags.key:  # the value may have swallowed the next argument
                raise MalformedError
            yield from cursor.take(closing)
            space = yield from self._space_before(tags.value_ends)
            following = yield from cursor.take(tags.key, tags.call_end)
            if following:
                return following
            sink(closing + space)

    def _space_before(self, marks: tuple[str, ...]) -> Reading[str]:
        """Move past whitespace, but not past a line break with which one of the marks begins."""
        blanks = []
        while not (yield from self._cursor.peek(*marks)):
            blank = yield from self._cursor.take(" ", "\t", "\r", "\n")
            if blank is None:
                break
            blanks.append(blank)
        return "".join(blanks)

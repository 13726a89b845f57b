"""A call is read correctly, or stays in the text untouched."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core.request import Output
from rayresume.core.rules import FIRST_RULES
from tests.structured.formats import FORMATS, rendered
from tests.structured.models import TOOLS, arguments, calls_in, marked_tokenizer, parser_of, split

ROME = {"city": "Rome", "days": 2}
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
PROPERTIES = {
    "place": {"$ref": "#/$defs/Place"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    "wrapped": {"allOf": [{"$ref": "#/$defs/Loop"}]},
    "level": {"enum": [1, 2]},
    "code": {"enum": ["1", "2"]},
    "note": {"type": ["string", "null"]},
    "zip": {"$ref": "#/properties/code"},
}
DEFS = {"Place": PLACE, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "array"}]}}
SAVE = [{"name": "save", "parameters": {"$ref": "#/$defs/Save", "properties": PROPERTIES, "$defs": DEFS}}]


@pytest.fixture(scope="module")
def tokenizers(llama, tmp_path_factory):
    return {name: marked_tokenizer(llama, tmp_path_factory.mktemp(name), **how) for name, how in FORMATS.items()}


def calls_of(output):
    names = [call["function"]["name"] for call in calls_in(output)]
    return list(zip(names, arguments(output), strict=True))


# Strings hold every mark but those that would make a format with no escapes ambiguous.
PIECES = ["</tool_call>", "<tool_call>", "</function>", "[TOOL_CALLS]", "<tool_call|>", "<|end|>", "<think>", "```"]
PIECES += ["</parameter>!", "\n", " ", '"', "\\", "}", "; ", "5", "true", "null", "é🦙", "\t"]
STRINGS = st.lists(st.sampled_from(PIECES) | st.text("ab{[<,:", max_size=3), max_size=5).map("".join)
KEYS = st.text("abé_-1", min_size=1, max_size=3)
SCALARS = STRINGS | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)
CALLS = st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3)
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def tool_for(name, values):
    """Each argument's schema is behind a `$ref`, as pydantic writes it."""
    definitions = {key: {"type": TYPES.get(type(value), "null")} for key, value in values.items()}
    properties = {key: {"$ref": f"#/$defs/{key}"} for key in values}
    return {"name": name, "parameters": {"type": "object", "properties": properties, "$defs": definitions}}


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(made=CALLS, share=st.floats(0, 1))
def test_a_call_that_a_template_renders_is_parsed_back_to_itself(tokenizers, format, made, share):
    tokenizer = tokenizers[format]
    calls = [(f"get_{number}.x-y", values) for number, values in enumerate(made)]
    tools = [tool_for(*call) for call in calls]
    written = rendered(tokenizer.transformers, *calls)
    output = split(tokenizer, written, tools=tools)
    assert (json.dumps(calls_of(output)), output.text) == (json.dumps(calls), "")

    written = written[: int(share * len(written))]
    cut = split(tokenizer, written, "length", tools=tools)
    assert calls_of(cut) == calls[: len(calls_of(cut))]
    assert written.strip().endswith(cut.text)
    if not cut.tool_calls and format != "harmony":  # it leaves out a header that is cut before it names anything
        assert cut.text == written.strip()


def xml(*values, name="save", open="<tool_call>\n", close="\n</tool_call>"):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    return f"{open}<function={name}>\n{parameters}</function>{close}"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("place", '{"city": "Rome"}', {"city": "Rome"}),
        ("maybe", '{"city": "Rome"}', {"city": "Rome"}),
        ("maybe", "None", None),
        ("wrapped", "[1]", [1]),
        ("level", "1", 1),
        ("level", "high", "high"),
        ("level", "NaN", "NaN"),
        ("code", "1", "1"),
        ("zip", "2", "2"),
        ("note", "null", None),
        ("note", "12345678", "12345678"),
        ("note", ' "a"\n', ' "a"\n'),
        ("note", "a</parameter>\n</parameter>b</parameter>", "a</parameter>\n</parameter>b</parameter>"),
        ("unlisted", "[1]", [1]),
    ],
)
def test_the_schema_gives_a_bare_argument_its_type(tokenizers, key, text, value):
    assert arguments(split(tokenizers["qwen_xml"], xml((key, text)), tools=SAVE)) == [{key: value}]


LLAMA = json.dumps({"name": "weather", "parameters": ROME})
CALL = json.dumps({"name": "weather", "arguments": ROME})
HERMES = f"<tool_call>{CALL}</tool_call>"
REMARK = "<|channel|>commentary<|message|>4<|end|><|start|>assistant"
BARE_XML = xml(*ROME.items(), name="weather", open="", close="")


@pytest.mark.parametrize(
    ("format", "written", "text", "count"),
    [
        ("llama", f"{LLAMA}; {LLAMA}", "", 2),
        ("llama", f"<|python_tag|>{LLAMA}\n{LLAMA};", "", 2),
        ("llama", '{"type": "function", ' + LLAMA[1:], "", 1),
        ("llama", f'{LLAMA}; {{"name": "wea', '{"name": "wea', 1),
        ("qwen_xml", f"Let me see.\n{BARE_XML}", "Let me see.", 1),
        ("qwen_xml", f"{BARE_XML}\n</tool_call>\n{BARE_XML}", "", 2),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</arg_value>"
         "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>", "", 1),
        ("hermes", f"One{HERMES}two", "One\ntwo", 1),
        ("hermes", f"<tool_call>{CALL}", "", 1),
        ("hermes", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        ("hermes", f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>', "", 1),
        ("hermes", f"<tool_call>{json.dumps({'arguments': json.dumps(ROME), 'name': 'weather'})}</tool_call>", "", 1),
        ("mistral", f"So.[TOOL_CALLS]weather[ARGS]{json.dumps(ROME)}", "So.", 1),
    ],
)  # fmt: skip
def test_what_models_write_beyond_their_templates(tokenizers, format, written, text, count):
    output = split(tokenizers[format], written, tools=TOOLS)
    assert (calls_of(output), output.text) == ([("weather", ROME)] * count, text)


@pytest.mark.parametrize(
    ("format", "written"),
    [
        ("qwen_xml", "<tool_call>\n<function=save>\n<parameter=note>\nabc\n</function>\n</tool_call>"),
        ("qwen_xml", xml(("note", "abc\n<parameter=code>\n1"))),
        ("qwen_xml", xml(("note", "a"), ("note", "b"))),
        ("qwen_xml", "<tool_call>\n<function=save>\nabc\n</function>\n</tool_call>"),
        ("qwen_xml", "Write <function=f></function> to call f."),
        ("glm", "<tool_call>save<arg_key>note</arg_key></tool_call>"),
        ("hermes", "<tool_call>save<arg_key>note</arg_key><arg_value>a</arg_value></tool_call>"),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"a": 1 2}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {}, "note": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {}} and so on</tool_call>'),
        ("hermes", f"Before <tool_call>{{'name': 'save', 'note': '{HERMES}'}}</tool_call> after"),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}</tool_call>"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "save", "parameters": {}} is how to call it.'),
        ("llama", '<|python_tag|>search.call(query="a")'),
        ("gemma", '<|tool_call>call:save{note:abc}<tool_call|>'),
        ("mistral", "[TOOL_CALLS]save[ARGS]abc"),
        ("harmony", "<|channel|>commentary to=python<|message|>print(1)<|call|>"),
        ("harmony", "Plain, with no channel."),
    ],
    ids=lambda value: value[:40],
)  # fmt: skip
def test_what_is_not_a_call_stays_in_the_text_untouched(tokenizers, format, written):
    output = split(tokenizers[format], written, tools=SAVE)
    assert (output.text, output.tool_calls) == (written, None)


@pytest.mark.parametrize("format", FORMATS)
def test_calls_that_were_not_wanted_stay_in_the_text(tokenizers, format):
    written = rendered(tokenizers[format].transformers, ("weather", ROME))
    output = split(tokenizers[format], written, tools=TOOLS, tool_choice="none")
    assert (output.text, output.tool_calls) == (written.strip(), None)


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_are_streamed_as_they_come(tokenizers, format):
    tokenizer = tokenizers[format]
    written = rendered(tokenizer.transformers, ("weather", {"city": "Rio de Janeiro"}))
    tokens = tokenizer.transformers.encode(written.partition("eiro")[0], add_special_tokens=False)
    pieces = parser_of(tokenizer, tools=TOOLS).stream().push(tokens).calls
    assert "".join(piece.arguments for piece in pieces) == '{"city": "Rio de Jan'


@pytest.mark.parametrize(
    ("format", "written", "text", "reasoning"),
    [
        ("mistral", "[THINK]5, no 4[/THINK]4", "4", "5, no 4"),
        ("gemma", "<|channel>thought\n5, no 4<channel|>4", "4", "5, no 4"),
        ("mistral", "[IMG]5, no 4[IMG][IMG]4[IMG]", "5, no 4[IMG][IMG]4", None),
        ("harmony", f"{REMARK}<|channel|>final<|message|>4", "4\n4", None),
    ],
)  # fmt: skip
def test_no_mark_is_dropped_from_between_two_texts(tokenizers, format, written, text, reasoning):
    output = split(tokenizers[format], written)
    assert (output.text, output.reasoning) == (text, reasoning)


def test_a_stop_string_may_end_in_a_mark(tokenizers):
    assert split(tokenizers["mistral"], "a b[IMG]", stop="b[IMG]").text == "a"


def test_a_response_template_for_a_known_format_gives_way_to_our_reader(llama, tmp_path):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    own = {"start_anchor": "assistant:", "fields": {"tool_calls": calls, "content": {}}}
    tokenizer = marked_tokenizer(llama, tmp_path, response_template=own, **FORMATS["hermes"])
    call = ("save", {"note": "</tool_call>"})
    assert calls_of(split(tokenizer, rendered(tokenizer.transformers, call), tools=SAVE)) == [call]
    output = split(tokenizer, f"So {HERMES} a <tool_call>{{</tool_call> b", tools=TOOLS, rules=FIRST_RULES)
    assert (arguments(output), output.text) == ([ROME], "So  a <tool_call>{</tool_call> b")


def steps(function):
    """The calls that a function makes, which unlike its time are the same on every run."""
    count = 0

    def counted(*_):
        nonlocal count
        count += 1

    sys.setprofile(counted)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("format", "start", "repeated"),
    [
        ("hermes", "", HERMES),
        ("hermes", "", "<tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "', "</tool_call>"),
        ("qwen_xml", "<tool_call><function=f><parameter=a>", "</parameter>  "),
        ("harmony", "", " to=a"),
        ("mistral", "a", " \n"),
    ],
)
def test_a_stream_takes_steps_in_proportion_to_its_length(tokenizers, format, start, repeated):
    def stream(count):
        tokens = tokenizers[format].transformers.encode(start + repeated * count, add_special_tokens=False)
        parser = parser_of(tokenizers[format], tools=TOOLS)
        splitter = parser.stream()
        pushed = steps(lambda: [splitter.push([token]) for token in tokens])
        return pushed + steps(lambda: parser.finish(Output("", tokens, "length"), tokens))

    assert stream(160) < 8.5 * stream(20)

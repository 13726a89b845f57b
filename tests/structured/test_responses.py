"""Chat templates' options, and reasoning and tool calls split from the text."""

import contextlib
import json

import jsonschema
import pytest

from rayresume import Request
from rayresume.core.options import Options
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.journal.format import encode_run
from rayresume.model.loader.source import open_source
from tests import in_process
from tests.structured.models import (
    ASK,
    HARMONY,
    HARMONY_MARKS,
    THINK_MARKS,
    THINKING,
    TOOLS,
    TURNS,
    WEATHER,
    arguments,
    calls_in,
    chat_model,
    marked_tokenizer,
    split,
    streamed,
    writing,
)

ROME = {"city": "Rome", "days": 2}
CALL = json.dumps({"name": "weather", "arguments": ROME})
OWN = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<|call|>", "content": "python-call-list", "transform_each": True}
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
        "content": {"close": "<|stop|>"},
    },
}
FORMATS = {
    "hermes": {"template": THINKING, "marks": THINK_MARKS},
    "xml": {"template": THINKING + "{# <function= #}"},
    "llama": {"template": '{# <|start_header_id|> "parameters": #}' + TURNS.replace("tool_call>", "")}
    | {"special": ["<|python_tag|>"]},
    "harmony": {"template": HARMONY, "special": HARMONY_MARKS},
    "own": {"template": THINKING, "special": ["<think>", "</think>", "<|call|>"], "response_template": OWN},
}
ANALYSIS = "<|channel|>analysis<|message|>Hm é.<|end|><|start|>assistant"
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
MISPLACED = '<tool_call>{"name": "f", "days": 2}</tool_call>'
# The format, what the model wrote, and its text, reasoning and calls
CASES = [
    ("hermes", "<think>\nHm é.\n</think>\n\nYes 🦙.", "Yes 🦙.", "Hm é.", []),
    ("hermes", "Write <think>a</think> b", "Write <think>a</think> b", None, []),
    ("hermes", "<think>Hm <tool_call>", "", "Hm <tool_call>", []),
    ("hermes", f"<think>Hm</think>One.\n{HERMES}\n{HERMES}", "One.", "Hm", [ROME, ROME]),
    ("hermes", "So <tool_call>{'name'</tool_call>", "So <tool_call>{'name'</tool_call>", None, []),
    ("hermes", "<tool_call>[1]</tool_call>", "<tool_call>[1]</tool_call>", None, []),
    ("hermes", f"{HERMES}<tool_call>{{wea", "<tool_call>{wea", None, [ROME]),
    ("hermes", HERMES.replace("arguments", "parameters"), "", None, [ROME]),
    ("hermes", MISPLACED, MISPLACED, None, []),
    ("xml", f"<think>Hm</think>\n{XML}", "", "Hm", [{"city": "Rome"}]),
    ("llama", '<|python_tag|>{"name": "weather", "parameters": {"days": "2"}}', "", None, [{"days": "2"}]),
    ("llama", '{"name": "Ada"}', '{"name": "Ada"}', None, []),
    ("llama", 'Use {"name": 1}', 'Use {"name": 1}', None, []),
    ("harmony", ANALYSIS + "<|channel|>final<|message|>Go to=a b.", "Go to=a b.", "Hm é.", []),
    (
        "harmony",
        ANALYSIS + f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json.dumps(ROME)}",
        "",
        "Hm é.",
        [ROME],
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{json.dumps(ROME)}", "", None, [ROME]),
    ("own", "<think>Hm</think>So. <|call|>[weather(2)] b", "So. <|call|>[weather(2)] b", "Hm", []),
    ("own", '<think>Hm</think>So.<|call|>[weather(city="Rome", days=2)]', "So.", "Hm", [ROME]),
]


@pytest.fixture(scope="module")
def tokenizers(llama, tmp_path_factory):
    return {name: marked_tokenizer(llama, tmp_path_factory.mktemp(name), **how) for name, how in FORMATS.items()}


@pytest.mark.parametrize(("format", "written", "text", "reasoning", "calls"), CASES)
def test_each_format_is_split(tokenizers, format, written, text, reasoning, calls):
    output = split(tokenizers[format], written, tools=TOOLS)
    assert (output.text, output.reasoning, arguments(output)) == (text, reasoning, calls)
    assert {call["function"]["name"] for call in calls_in(output)} <= {"weather"}
    assert len({call["id"] for call in calls_in(output)}) == len(calls)
    for end in range(0, len(written), 7):  # wherever the limit cuts it
        split(tokenizers[format], written[:end], "length", tools=TOOLS)


def test_a_tokenizers_own_template_gives_what_transformers_does(tokenizers):
    tokenizer = tokenizers["own"]
    written = CASES[-1][1]
    stock = tokenizer.transformers.parse_response(written, prefix="assistant:")
    output = split(tokenizer, written, tools=TOOLS)
    assert (output.text, output.reasoning) == (stock["content"], stock["thinking"])
    assert arguments(output) == [call["function"]["arguments"] for call in stock["tool_calls"]]


def test_calls_are_read_only_if_they_were_wanted_and_are_whole(tokenizers):
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        output = split(tokenizers["hermes"], HERMES, **options)
        assert (output.text, output.tool_calls) == (HERMES, None)
    assert arguments(split(tokenizers["hermes"], HERMES, "length", tools=TOOLS)) == [ROME]
    assert split(tokenizers["xml"], XML[:50], "length", tools=TOOLS).tool_calls is None
    output = split(tokenizers["hermes"], HERMES * 2, tools=TOOLS, parallel_tool_calls=False)
    assert (arguments(output), output.text) == ([ROME], HERMES)


def test_the_prompt_is_the_one_that_transformers_renders(pipe, caplog):
    def history(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]

    cases = [
        ({"tools": TOOLS}, {"tools": TOOLS}),
        ({"tools": [tool["function"] for tool in TOOLS], "tool_choice": "time"}, {"tools": TOOLS}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, {}),
    ]
    results = pipe.generate([Request(history(json.dumps(ROME)), **ours) for ours, _ in cases], max_new_tokens=1)
    for (_, theirs), result in zip(cases, results, strict=True):
        stock = pipe.tokenizer.apply_chat_template(history(ROME), add_generation_prompt=True, **theirs)
        assert result.prompt_token_ids == stock["input_ids"]
    assert "does not use 'enable_thinkng'" in caplog.text

    own, plain = pipe.generate(
        [Request(ASK, chat_template_kwargs={"chat_template": "mine"}), Request("Hi", tools=TOOLS)], max_new_tokens=1
    )
    assert "can't set chat_template" in own.error and "list of messages" in plain.error


def test_only_a_chats_answer_is_split(pipe):
    written = f"<think>Hm, so</think>\n\nOne. {HERMES}"
    options = writing(pipe.tokenizer, written)
    result = streamed(pipe, ASK, tools=TOOLS, **options)
    assert (result.text, result.reasoning, arguments(result)) == ("One.", "Hm, so", [ROME])
    assert streamed(pipe, ASK, stop="e.", **options).text == "On"
    assert streamed(pipe, ASK, parse_response=False, **options).text == written == streamed(pipe, "Hi", **options).text
    assert streamed(pipe, "Hi", parse_response=True, **options).reasoning == "Hm, so"


def test_a_job_that_the_first_release_began_is_not_split_halfway(pipe, tmp_path):
    options = writing(pipe.tokenizer, "<think>Hm</think>Yes")
    pipe.generate([ASK], tmp_path / "new", **options)
    fields = json.loads((tmp_path / "new/run.json").read_text())
    (tmp_path / "old").mkdir()
    old = {name: value for name, value in fields.items() if name not in ("sha256", "llguidance")}
    (tmp_path / "old/run.json").write_bytes(encode_run(old))
    assert pipe.generate([ASK], tmp_path / "new", **options)[0].reasoning == "Hm"  # from the journal
    assert pipe.generate([ASK], tmp_path / "old", **options)[0].text == "<think>Hm</think>Yes"


ANSWER = '{"a": "<think>b</think>"}'
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("model", "variables", "written", "reasoning"),
    [
        (None, {}, "<think>Not {JSON}</think>\n\n", "Not {JSON}"),
        (None, {}, "", None),
        (None, {"opened": True}, "Not {JSON}</think>\n\n", "Not {JSON}"),
        (None, {"enable_thinking": False}, "", None),
        ({"marks": []}, {}, "<think>a </thin k></think>\n\n", "a </thin k>"),
        ({"template": HARMONY, "marks": [], "special": HARMONY_MARKS}, {}, ANALYSIS + FINAL, "Hm é."),
    ],
)
def test_a_schema_applies_after_the_reasoning(pipe, tmp_path, model, variables, written, reasoning):
    opened = in_process.pipeline(chat_model(tmp_path, **model)) if model else contextlib.nullcontext(pipe)
    with opened as pipe:
        options = {"json_schema": {"type": "object"}, "chat_template_kwargs": variables}
        tokens = pipe.tokenizer.encode(written) + [pipe.tokenizer.encode(letter)[0] for letter in ANSWER]
        result = streamed(pipe, ASK, **options, **writing(pipe.tokenizer, tokens))
        assert (result.reasoning, result.text, result.parsed) == (reasoning, ANSWER, json.loads(ANSWER))
        if "enable_thinking" in variables:
            assert streamed(pipe, ASK, **options, **writing(pipe.tokenizer, "<think>")).text.startswith("{")


def test_an_answers_own_line_break_is_not_taken_for_the_gap_after_the_reasoning(pipe):
    assert streamed(pipe, ASK, choice=["\nyes"], chat_template_kwargs={"enable_thinking": False}).text == "\nyes"
    assert (
        streamed(pipe, ASK, choice=["\nyes"], **writing(pipe.tokenizer, "<think>Hm</think>\n\n\nyes")).text == "\nyes"
    )


def test_any_model_can_be_made_to_call_a_tool(llama, pipe):
    options = {"tools": TOOLS, "temperature": 1.0, "seed": 2, "max_new_tokens": 150}
    with in_process.pipeline(llama) as plain:
        named = streamed(plain, ASK, tool_choice={"type": "function", "function": {"name": "weather"}}, **options)
        (many,) = plain.generate(
            "Hi", tool_choice="required", num_return_sequences=16, **options | {"temperature": 20.0}
        )
        cut = streamed(plain, ASK, tool_choice="weather", **options | {"max_new_tokens": 9})
    (given,) = arguments(named)
    jsonschema.validate(given, WEATHER)
    assert (named.text, named.finish_reason) == ("", "stop")
    assert (cut.text, cut.finish_reason, cut.tool_calls) == ('[{"name":', "length", None)
    whole = [output.tool_calls for output in many.outputs if output.finish_reason == "stop"]
    assert {call["function"]["name"] for calls in whole for call in calls} == {"weather", "time"}
    assert max(map(len, whole)) > 1

    options = writing(pipe.tokenizer, f"<think>Hm, so</think>\n\n[{CALL}]")
    thought = streamed(pipe, ASK, tools=TOOLS, tool_choice="required", **options)
    assert (thought.reasoning, arguments(thought)) == ("Hm, so", [ROME])


@pytest.mark.slow
def test_a_published_tokenizer():
    tokenizer = load_tokenizer(open_source("HuggingFaceTB/SmolLM3-3B", weights=False))
    output = split(tokenizer, f"<think>\nHm.\n</think>\n{HERMES}", tools=TOOLS)
    assert (output.text, output.reasoning, arguments(output)) == ("", "Hm.", [ROME])
    options = Options(tools=TOOLS, reasoning_effort="none")
    stock = tokenizer.transformers.apply_chat_template(ASK, TOOLS, add_generation_prompt=True, enable_thinking=False)
    assert tokenizer.encode(ASK, None, options) == stock["input_ids"]

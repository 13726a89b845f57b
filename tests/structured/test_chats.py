"""Histories with tool calls, answers that the user begins, and a schema beside tools."""

import json
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rayresume import Request
from rayresume.core.options import Options
from rayresume.core.rules import FIRST_RULES
from rayresume.errors import UsageError
from rayresume.journal.format import encode_run
from tests import in_process, instant
from tests.commands import rayresume, write_rows
from tests.structured.formats import FORMATS, calling, rendered
from tests.structured.models import ASK, TOOLS, arguments, chat_model, marked_tokenizer, streamed, writing

ROME = {"city": "Rome", "days": 2}
# It fails in the ways that published templates do.
STRICT = (
    "{% for tool in tools or [] %}{{ tool.function.name + ':' + tool.function.description + ';' }}{% endfor %}"
    "{% for m in messages %}{% if 'tool_calls' in m %}"
    "{{ raise_exception('Not both') if m.content and m.reasoning_content }}"
    "[{{ m.content }}{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}]"
    "{% else %}({{ m.content }}){% endif %}{% endfor %}"
)
TWO_CALLS = calling(("weather", {"days": 1}), ("time", {}), content="So")
RESULTS = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": text} for n, text in enumerate(["Sun", "Noon"])]


@pytest.fixture(scope="module")
def strict(llama, tmp_path_factory):
    return marked_tokenizer(llama, tmp_path_factory.mktemp("strict"), template=STRICT)


def prompt(tokenizer, chat, *rules, **options):
    return tokenizer.decode(tokenizer.encode(chat, None, Options(**options), *rules))


@pytest.mark.parametrize("nothing", [[], None, np.array([]), float("nan")])
def test_a_message_with_no_calls_is_an_ordinary_one(strict, nothing):
    assert prompt(strict, [*ASK, {"role": "assistant", "content": "Yes", "tool_calls": nothing}]) == "(Hi)(Yes)"


def test_a_tool_needs_no_description(strict):
    assert prompt(strict, ASK, tools=TOOLS) == "weather:Forecast;time:;(Hi)"


def test_a_reply_with_reasoning_a_remark_and_a_call_can_be_sent_back(strict):
    reply = calling(("time", "{}"), content="So") | {"reasoning": "Hm", "reasoning_content": "Hm", "refusal": None}
    assert prompt(strict, [*ASK, reply, RESULTS[0]]) == "(Hi)[Sotime{}](Sun)"


def test_two_calls_are_rendered_one_by_one_or_refused(strict):
    whole = '(Hi)[Soweather{"days": 1}](Sun)[time{}](Noon)'
    assert prompt(strict, [*ASK, TWO_CALLS, *RESULTS]) == prompt(strict, [*ASK, TWO_CALLS, *RESULTS[::-1]]) == whole
    with pytest.raises(UsageError, match=r"leave out a tool call of messages\[1\]"):
        prompt(strict, [*ASK, TWO_CALLS, RESULTS[0]])
    assert prompt(strict, [*ASK, TWO_CALLS, *RESULTS], FIRST_RULES) == '(Hi)[Soweather{"days": 1}](Sun)(Noon)'


@pytest.mark.parametrize(
    ("comment", "written"),
    [
        ("", '[{"name": "time", "arguments": {}}]'),
        ("{# <tool_call> #}", '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'),
    ],
)
def test_a_template_that_takes_no_calls_gets_them_as_the_model_wrote_them(llama, tmp_path, comment, written):
    template = comment + "{% for m in messages %}({{ m.content }}){% endfor %}"
    chat = [*ASK, calling(("time", "{}"), content="So"), RESULTS[0]]
    assert prompt(marked_tokenizer(llama, tmp_path, template=template), chat) == f"(Hi)(So\n{written})(Sun)"


def test_a_chat_that_pandas_read_as_arrays(pipe):
    def history(listed):
        message = calling(("weather", {"days": listed([1, 2])}))
        return listed([*ASK, message | {"tool_calls": listed(message["tool_calls"])}, RESULTS[0]])

    options = writing(pipe.tokenizer, "<think>Hm</think>Yes")
    plain, arrays = pipe.generate([history(list), history(np.array)], **options)
    assert (arrays.prompt_token_ids, arrays.text, arrays.reasoning) == (plain.prompt_token_ids, "Yes", "Hm")


def run(*flags):
    with mock.patch.object(instant, "InstantDriver", in_process.LocalDriver):
        return rayresume("run", *flags, "-o", "-")


def test_chats_that_datasets_saved_as_parquet(thinker, tmp_path):
    chat = [*ASK, calling(("weather", {"city": None})), RESULTS[0]]

    def json_list(values):
        texts = pyarrow.array(list(map(json.dumps, values)), pyarrow.json_())
        return pyarrow.ListArray.from_arrays([0, len(values)], texts)

    table = pyarrow.table({"messages": json_list(chat), "option.tools": json_list(TOOLS)})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    write_rows(tmp_path / "in.jsonl", [{"messages": chat, "tools": TOOLS}])
    job = ["-m", thinker, "--max-new-tokens", 2, "--option", "prompt_logprobs=0", "-i"]
    (row,) = run(*job, tmp_path / "in.parquet").rows
    assert row["error"] is None and [row] == run(*job, tmp_path / "in.jsonl").rows


def begun(content):
    return [*ASK, {"role": "assistant", "content": content}]


def test_the_user_can_begin_the_answer(pipe):
    result = streamed(pipe, begun("It is"), continue_final_message=True, **writing(pipe.tokenizer, " <think>4"))
    stock = pipe.tokenizer.apply_chat_template(begun("It is"), continue_final_message=True)
    assert (result.prompt_token_ids, result.text, result.reasoning) == (stock["input_ids"], " <think>4", None)
    options = writing(pipe.tokenizer, "<think>", ends=False) | {"max_new_tokens": 9}
    assert streamed(pipe, begun("It is"), continue_final_message=True, choice=[" 4"], **options).text == " 4"


def test_the_user_can_begin_the_reasoning(pipe):
    options = writing(pipe.tokenizer, " me see</think>\n\n4") | {"continue_final_message": True}
    for constraint in ({}, {"regex": "[0-9]"}):
        result = streamed(pipe, begun("<think>Let"), **options, **constraint)
        assert (result.reasoning, result.text) == (" me see", "4")


def test_only_an_assistants_text_can_be_continued(pipe):
    prompts = [ASK, begun(""), [*ASK, calling(("time", {}), content="So")], "Hi"]
    errors = [result.error for result in pipe.generate(prompts, continue_final_message=True, max_new_tokens=1)]
    reasons = ["from the assistant", "some content", "would cut off", "list of messages"]
    assert all(reason in error for reason, error in zip(reasons, errors, strict=True))


def test_a_job_can_continue_its_chats(pipe, thinker, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"messages": begun("It is")}])
    (row,) = run("-m", thinker, "-i", rows, "--continue-final-message", "--max-new-tokens", 8).rows
    options = [{"continue_final_message": True}, {}]
    continued, anew = pipe.generate([Request(begun("It is"), **each) for each in options], max_new_tokens=8)
    assert row["token_ids"] == continued.token_ids != anew.token_ids


SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ANSWER = '{"name": "<tool_call>"}'
THOUGHTS = {
    "harmony": ("<|channel|>analysis<|message|>Hm, so<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    "mistral": ("[THINK]Hm, so[/THINK]", ""),
    "gemma": ("<|channel>thought\nHm, so<channel|>", ""),
}


@pytest.mark.parametrize("format", ["hermes", "qwen_xml", "llama", "mistral", "gemma", "dsml", "harmony"])
def test_beside_tools_a_schema_holds_for_an_answer_that_is_no_call(tmp_path, format):
    thought, mark = THOUGHTS.get(format, ("", ""))
    with in_process.pipeline(chat_model(tmp_path, **{"marks": []} | FORMATS[format])) as pipe:

        def answer(text, spelled="", **options):
            tokens = pipe.tokenizer.encode(thought + text) + [pipe.tokenizer.encode(each)[0] for each in spelled]
            return streamed(pipe, ASK, tools=TOOLS, json_schema=SCHEMA, **writing(pipe.tokenizer, tokens) | options)

        called = answer(rendered(pipe.tokenizer, ("weather", ROME), ("time", {})), stop="unseen")
        assert (arguments(called), called.text, called.parsed) == ([ROME, {}], "", None)
        assert (called.finish_reason, called.reasoning) == ("stop", "Hm, so" if thought else None)
        answered = answer(mark, ANSWER)
        assert (answered.parsed, answered.tool_calls) == (json.loads(ANSWER), None)
        assert not answer(mark, "Hello").text.startswith("H")


def test_beside_a_schema_a_broken_call_does_not_pass_for_an_answer(pipe):
    result = streamed(pipe, ASK, tools=TOOLS, json_schema=SCHEMA, **writing(pipe.tokenizer, "<tool_call>No"))
    assert (result.text, result.finish_reason) == ("<tool_call>No", "length")


def test_a_schema_beside_tools_needs_calls_that_can_be_read(pipe, llama):
    with pytest.raises(UsageError, match="no way to call tools"):
        pipe.generate([ASK], tools=TOOLS, json_schema=SCHEMA, parse_response=False)
    with in_process.pipeline(llama) as plain, pytest.raises(UsageError, match="no way to call tools"):
        plain.generate([ASK], tools=TOOLS, json_schema=SCHEMA)


def test_the_marks_of_an_unknown_format_stay(tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}"
    with in_process.pipeline(chat_model(tmp_path, template, [], ["<|a|>", "<|b|>"])) as pipe:
        written = "<|a|> 5, no 4<|b|>4 <|b|>"
        options = writing(pipe.tokenizer, written)
        assert streamed(pipe, ASK, **options).text == " 5, no 4<|b|>4 "
        assert streamed(pipe, ASK, tools=TOOLS, **options).text == written
        assert streamed(pipe, ASK, parse_response=False, **options).text == written
        assert streamed(pipe, "Hi", **options).text == " 5, no 44 "  # as transformers decodes it


def test_a_run_of_the_first_rules_reads_no_format_that_they_lacked(tmp_path):
    with in_process.pipeline(chat_model(tmp_path / "model", marks=[], **FORMATS["mistral"])) as pipe:
        options = writing(pipe.tokenizer, "[THINK]a[/THINK]b")
        assert pipe.generate([ASK], tmp_path / "new", **options)[0].text == "b"
        fields = json.loads((tmp_path / "new/run.json").read_text())
        (tmp_path / "old").mkdir()
        old = {name: value for name, value in fields.items() if name not in ("sha256", "rules")}
        (tmp_path / "old/run.json").write_bytes(encode_run(old))
        assert pipe.generate([ASK], tmp_path / "old", **options)[0].text == "ab"

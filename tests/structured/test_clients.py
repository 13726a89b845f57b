"""Structured output through OpenAI's own client, LangChain and batch files."""

import csv
import json
from typing import Literal
from unittest import mock

import openai
import pyarrow.parquet
import pydantic
import pytest

from tests import in_process, instant
from tests.commands import rayresume, write_rows
from tests.serve.local import Local
from tests.structured.models import ASK, TOOLS, writing

CHAT = {"model": "tiny", "messages": ASK, "seed": 1, "max_tokens": 200}
CHAT["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}


class Item(pydantic.BaseModel):
    count: int = pydantic.Field(ge=0, le=99)


class Ticket(pydantic.BaseModel):
    kind: Literal["bug", "billing"]
    items: list[Item] = pydantic.Field(max_length=2)
    note: bool | None


@pytest.fixture(scope="module")
def server(thinker):
    with Local(thinker, driver=in_process.LocalDriver) as local:
        yield local


def scripted(server, text):
    return CHAT | {"extra_body": writing(server.manager.driver.tokenizer.transformers, text), "max_tokens": None}


def test_parse_and_stream_with_a_pydantic_class(server):
    completions = server.openai.chat.completions
    parsed = [choice.message.parsed for choice in completions.parse(response_format=Ticket, n=3, **CHAT).choices]
    assert all(isinstance(each, Ticket) for each in parsed)
    with completions.stream(response_format=Ticket, n=3, **CHAT) as stream:
        assert sum(event.type == "content.done" for event in stream) == 3
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(response_format=Ticket, **CHAT | {"max_tokens": 5})


def test_other_ways_to_ask_for_a_structure(server):
    reply = server.openai.chat.completions.create(response_format={"type": "json_object"}, **CHAT | {"max_tokens": 2})
    assert reply.choices[0].message.content in ("{}", '{"')
    kinds = [{"choice": ["17"]}, {"regex": "1[7]"}, {"grammar": 'start: "1" "7"'}, {"json": {"const": 17}}]
    for kind in kinds:
        reply = server.openai.completions.create(model="tiny", prompt="Hi", extra_body={"structured_outputs": kind})
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("17", "stop")
    assert server.ask("/v2/models/tiny/generate", {"text_input": "Hi", "choice": ["17"]}).json["text_output"] == "17"

    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
    with pytest.raises(openai.BadRequestError, match='"not"') as refused:
        server.openai.chat.completions.create(response_format=schema, **CHAT)
    assert refused.value.param == "json_schema"


def test_a_choice_has_the_probability_of_each_label(server):
    extra = {"structured_outputs": {"choice": ["yes", "no"]}, "chat_template_kwargs": {"enable_thinking": False}}
    asked = CHAT | {"extra_body": extra, "temperature": 0}
    (choice,) = server.openai.chat.completions.create(**asked).choices
    assert choice.message.content == max(choice.probs, key=choice.probs.get)
    assert list(choice.probs) == ["yes", "no"] and sum(choice.probs.values()) == pytest.approx(1)
    *_, last = server.openai.chat.completions.create(stream=True, **asked)
    assert last.choices[0].probs == choice.probs


def test_a_tool_call_and_its_second_turn(server):
    completions = server.openai.chat.completions
    call = {"name": "weather", "arguments": {"city": "Rome", "days": 2}}
    first = scripted(server, f"<think>Ask it.</think><tool_call>{json.dumps(call)}</tool_call>") | {"tools": TOOLS}
    (choice,) = completions.create(**first).choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning) == ("tool_calls", None, "Ask it.")
    assert json.loads(message.tool_calls[0].function.arguments) == call["arguments"]
    with completions.stream(**first) as stream:
        (again,) = stream.get_final_completion().choices
    assert (again.finish_reason, again.message.reasoning) == ("tool_calls", "Ask it.")
    assert again.message.tool_calls[0].id == message.tool_calls[0].id
    assert again.message.tool_calls[0].function.arguments == message.tool_calls[0].function.arguments

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
    reply = completions.create(**scripted(server, "Sunny.") | {"tools": TOOLS, "messages": [*ASK, message, result]})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Sunny.", "stop")
    stock = [*ASK, {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}, result]
    rendered = server.manager.driver.tokenizer.transformers.apply_chat_template(stock, TOOLS)
    assert reply.usage.prompt_tokens == len(rendered["input_ids"])


def test_a_forced_call_is_parsed_by_the_client(server):
    tool = openai.pydantic_function_tool(Ticket)
    choice = {"type": "function", "function": {"name": "Ticket"}}
    reply = server.openai.chat.completions.parse(tools=[tool], tool_choice=choice, **CHAT)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Ticket)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain(server, method):
    langchain = pytest.importorskip("langchain_openai")
    given = {name: CHAT[name] for name in ("model", "seed", "extra_body")}
    model = langchain.ChatOpenAI(base_url=str(server.openai.base_url), api_key="-", **given)
    assert isinstance(model.with_structured_output(Ticket, method=method).invoke("Hi"), Ticket)


def test_a_schemas_properties_become_typed_columns(thinker, tmp_path):
    properties = {"id": {"const": "=1"}, "n": {"type": "integer", "minimum": -9, "maximum": -1}}
    properties |= {"x": {"type": "number", "enum": [2]}, "ok": {"type": "boolean"}, "=list": {"const": [1]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=2), encoding="utf-16")
    rows = [{"prompt": "a"}, {"prompt": "b", "max_new_tokens": 3}, {"prompt": "c", "json_schema": {"const": "hi"}}]
    rows += [{"prompt": "d", "choice": ["yes"]}, {"prompt": "e", "json_schema": {"if": {}}}]
    job = ["-m", thinker, "-i", write_rows(tmp_path / "in.jsonl", rows), "--json-schema", tmp_path / "schema.json"]
    with mock.patch.object(instant, "InstantDriver", in_process.LocalDriver):
        assert rayresume("run", *job, "--run-dir", tmp_path / "run", "-o", tmp_path / "out.parquet").code == 3
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    types = [str(table.schema.field(name).type) for name in ("parsed", "parsed_id", "n", "x", "ok", "=list")]
    assert types == ["string", "string", "int64", "double", "bool", "string"]
    whole, cut, own, choice, bad = table.to_pylist()
    assert json.loads(whole["parsed"]) == {"id": "=1", "n": whole["n"], "x": 2, "ok": whole["ok"], "=list": [1]}
    assert (whole["id"], cut["parsed"], cut["n"], own["parsed"], choice["text"]) == (0, None, None, '"hi"', "yes")
    assert '"if"' in bad["error"]

    rayresume("export", tmp_path / "run", "-o", tmp_path / "out.csv")
    first = next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert (first["parsed_id"], first["n"], first["'=list"]) == ("'=1", str(whole["n"]), "[1]")
    assert rayresume("export", tmp_path / "run").rows[0]["parsed"] == json.loads(whole["parsed"])
    assert "--json-schema takes a file" in rayresume("run", *job[:-1], "{}", "-o", "-").err


def test_a_tables_column_is_a_constraint_only_if_it_says_so(thinker, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,choice,choices,Option.Regex\na,B,x,[7] \n")
    with mock.patch.object(instant, "InstantDriver", in_process.LocalDriver):
        outcome = rayresume("run", "-m", thinker, "-i", tmp_path / "in.csv", "-o", "-")
    assert outcome.rows[0]["text"] == "7 " and "name it option.choice" in outcome.err


def test_a_calls_arguments_reach_the_client_before_the_call_ends(server):
    call = {"name": "weather", "arguments": {"city": "Rome", "days": 2}}
    request = scripted(server, f"<tool_call>{json.dumps(call)}</tool_call>") | {"tools": TOOLS}
    request["extra_body"]["max_new_tokens"] -= len(', "days": 2}}') + 2  # and the closing mark, and the EOS token
    choices = [event.choices[0] for event in server.openai.chat.completions.create(stream=True, **request)]
    deltas = []
    for choice in choices:
        deltas += choice.delta.tool_calls or []
    first, *rest = deltas
    assert "".join(delta.function.arguments for delta in deltas) == '{"city": "Rome'
    assert (first.function.name, choices[-1].finish_reason) == ("weather", "length")
    assert first.id and not any(delta.id or delta.function.name for delta in rest)


def test_a_client_of_vllm_can_begin_the_answer(server):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    request = scripted(server, " 4") | {"messages": messages}
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    request["extra_body"] |= fields
    reply = server.openai.chat.completions.create(**request)
    tokens = server.ask("/tokenize", {"messages": messages, **fields}).json["tokens"]
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (" 4", len(tokens))
    assert server.manager.driver.tokenizer.decode(tokens).endswith("It is")
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        server.openai.chat.completions.create(**CHAT | {"extra_body": {"add_generation_prompt": False}})

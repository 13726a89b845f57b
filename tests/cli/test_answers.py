"""Jobs on a model's own weights: outputs that are cut off, and rows that name an adapter."""

import json
from unittest import mock

import peft
import pytest

from rayresume import open_run
from rayresume.core.rules import FIRST_RULES
from tests.commands import rayresume, real_stages, write_rows
from tests.decoding import save_adapter

SCHEMA = {"type": "object", "properties": {"a": {"const": "twelve chars"}}, "required": ["a"]}
CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]


@pytest.fixture
def run(llama, tmp_path):
    def run(*flags, run_dir="run"):
        with real_stages():
            places = ["-i", tmp_path / "in.jsonl", "--run-dir", tmp_path / run_dir, "-o", "-"]
            return rayresume("run", "-m", llama, *places, *flags)

    return run


def test_a_constrained_output_that_was_cut_fails_and_keeps_its_text(run, tmp_path):
    cut = [{"json_schema": SCHEMA}, {"regex": "abcdef"}, {"regex": "abcde|abcdf"}, {"grammar": 'start: "abcdef"'}]
    cut += [{"tools": TOOLS, "tool_choice": "required"}, {"regex": "abcdef", "stop": "b"}]
    rows = [{"messages": CHAT, **options} for options in [*cut, {"regex": "abcd"}, {}]]
    body = {"messages": CHAT, "structured_outputs": {"regex": "abcdef"}}
    write_rows(tmp_path / "in.jsonl", [*rows, {"custom_id": "o", "body": body}])

    outcome = run("--max-new-tokens", 4)
    assert outcome.code == 3 and "9 rows, 7 failed" in outcome.err
    *plain, openai = outcome.rows
    assert [row["text"] for row in plain[:7]] == ['{"a"', "abcd", "abcd", "abcd", '[{"n', "a", "abcd"]
    for line, row in enumerate(plain[:5], 1):
        assert row["error"].startswith(f"line {line}: ") and row["finish_reason"] == "length"
        assert "cut off at 4 tokens. Raise --max-new-tokens" in row["error"]
    assert "by a stop sequence" in plain[5]["error"]
    assert [row["error"] for row in plain[6:]] == [None, None]
    assert openai["error"]["code"] == "incomplete_output"
    assert openai["response"]["body"]["choices"][0]["message"]["content"] == "abcd"

    assert open_run(tmp_path / "run").status()["requests"]["failed"] == 7
    assert "cut off" in rayresume("status", tmp_path / "run").out
    assert rayresume("export", tmp_path / "run").rows == outcome.rows


def test_a_retry_may_give_the_cut_rows_more_tokens(run, tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b", "json_schema": SCHEMA}]
    own_limit = {"prompt": "c", "regex": "abcdef", "max_new_tokens": 2}
    write_rows(tmp_path / "in.jsonl", [*rows, own_limit])
    first = run("--max-new-tokens", 4)
    assert "Changed: max_new_tokens" in run("--max-new-tokens", 40).err
    assert "Changed: max_new_tokens" in run("--max-new-tokens", 3, "--retry-failed").err

    second = run("--max-new-tokens", 40, "--retry-failed")
    assert second.code == 3 and second.rows[1]["parsed"] == {"a": "twelve chars"}
    assert second.rows[::2] == first.rows[::2]

    write_rows(tmp_path / "in.jsonl", [*rows, own_limit | {"max_new_tokens": 9}, {"prompt": "new"}])
    third = run("--max-new-tokens", 40, "--retry-failed")
    assert third.code == 0 and [len(row["token_ids"]) for row in third.rows[2:]] == [6, 4]
    assert run("--max-new-tokens", 4).rows == third.rows


@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]])
def test_generate_exits_with_3_on_a_cut_output(llama, prompts):
    command = ["generate", "-m", llama, *prompts, "--option", "regex=abcdef", "--max-new-tokens"]
    with real_stages():
        cut = rayresume(*command, 4)
        assert (cut.code, cut.out.split()[0]) == (3, "abcd") and "cut off" in cut.err
        assert rayresume(*command, 6).code == 0


def test_an_openai_rows_model_chooses_an_adapter(run, llama, tmp_path):
    save_adapter(llama, tmp_path / "lora", peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"]))
    flags = ["--setting", "adapters=" + json.dumps({"pirate": str(tmp_path / "lora")}), "--temperature", 0]
    bodies = [{"model": "pirate"}, {"adapter": "pirate"}, {"model": llama.name}, {}, {"model": "pirat"}]
    rows = [{"custom_id": n, "body": {"prompt": "Hello", **body}} for n, body in enumerate(bodies)]
    write_rows(tmp_path / "in.jsonl", rows)

    def texts(rows):
        return [row["response"]["body"]["choices"][0]["text"] for row in rows]

    outcome = run(*flags)
    named, by_option, base, unnamed = texts(outcome.rows[:4])
    assert named == by_option != base == unnamed
    assert outcome.rows[0]["response"]["body"]["model"] == "pirate"
    assert "line 5: Unknown model 'pirat'" in outcome.rows[4]["error"]["message"]
    assert rayresume("export", tmp_path / "run").rows == outcome.rows

    with mock.patch("rayresume.journal.ownership.CURRENT_RULES", FIRST_RULES):
        run(*flags, "--limit", 1, run_dir="old")
    assert texts(run(*flags, run_dir="old").rows) == [base, named, base, base, base]

"""The check of each finished output against its schema."""

import http.server
import json
import subprocess
import sys
import threading
from unittest import mock

import pytest

from rayresume.outputs import schema_validator as validator
from tests import in_process
from tests.commands import rayresume, real_stages, write_rows
from tests.serve.local import Local
from tests.structured.models import ASK, writing

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
LATEST = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
COUNTS = {"type": "object", "additionalProperties": {"type": "integer"}}
REPEATED = '{"a": 1, "a": 2}'  # no grammar can rule it out
CAUSE = "The output is not valid under json_schema: an object repeats the name 'a'."


def problem(text, schema):
    return validator.problem(text, json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "cause"),
    [
        ({"multipleOf": 0.1}, "0.3", "0.35", "$ breaks multipleOf: 0.35"),
        ({"multipleOf": 0.01}, "1" * 40 + ".07", "1" * 40 + ".071", "multipleOf"),
        ({"exclusiveMaximum": 1}, "0." + "9" * 30, "1.0", "exclusiveMaximum"),
        ({"minimum": 0.1}, "1e999", "0.09", "minimum"),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5", "0", "exclusiveMinimum"),
        (DRAFT_4 | {"maximum": 5, "exclusiveMaximum": True}, "4", "5", "maximum"),
        ({"type": "integer"}, "9" * 5000, "1.5", "type"),
        ({"enum": [1, 0.1, [0]]}, "0.10", "true", "enum"),
        ({"maxLength": 1}, r'"\ud83d\ude00"', '"ab"', "maxLength"),
        ({"pattern": r"^\p{Greek}+$"}, '"αβ"', '"ab"', "pattern"),
        ({"pattern": r"^\D\W$"}, '"٣é"', '"3é"', "pattern"),
        ({"pattern": "^[[:alpha:]]$"}, '"b"', r'"b\n"', "pattern"),
        ({"format": "date"}, '"0000-02-29"', '"2100-02-29"', "format"),
        ({"format": "date-time"}, '"1990-12-31t15:59:60-08:00"', '"1990-12-31T15:59:60Z"', "format"),
        ({"format": "ipv4"}, '"1.2.3.4"', '"1.2.3.256"', "format"),
        ({"items": [{"type": "null"}], "additionalItems": {"const": 1}}, "[null, 1]", "[null, 2]", "$[1] breaks"),
        ({"patternProperties": {r"^\p{Lu}": {"const": 1}}}, '{"É": 1, "e": 2}', '{"É": 2}', "const"),
        ({"patternProperties": {r"\pL": {}}, "additionalProperties": False}, '{"é": 1}', '{"1": 1}', "name '1'"),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}', "maxLength"),
        ({"additionalProperties": {"$ref": "#"}, "type": "object"}, '{"a": {}}', '{"a": {"b": 1}}', "$.a.b breaks"),
        ({}, '[{"a": 1}, {"a": 1}]', r'[{"a": 1, "\u0061": 1}]', "repeats the name 'a'"),
        ({}, "[]", "[", "not JSON"),
    ],
)
def test_only_an_invalid_value_fails(schema, valid, invalid, cause):
    with mock.patch.object(validator.log, "debug") as gave_up:
        assert problem(valid, schema) is None
    assert not gave_up.called
    assert cause in problem(invalid, schema)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"items": {"$ref": "#"}}, "[" * 5000 + "]" * 5000),
        ({"anyOf": [{"multipleOf": 3}, {"type": "number"}]}, "1e999999999"),
        ({"type": "number"}, "1e" + "9" * 30),
        ({"anyOf": [{"minimum": "a", "type": "string"}, {"type": "number"}]}, "1"),
        ({"pattern": "^(?=a)"}, '"a"'),
    ],
    ids=["deep", "quotient", "exponent", "mistake", "look-ahead"],
)
def test_what_cannot_be_checked_passes(schema, text):
    assert problem(text, schema) is None


def test_no_pattern_backtracks():
    """Python's `re` would take years over each of these."""
    slow = "^(a+)+$"
    text = json.dumps("a" * 80 + "!")
    assert "does not match" in problem(f"[{text}]", LATEST | {"pattern": slow, "items": {"$ref": "#"}})
    assert "not allowed" in problem(f"{{{text}: 1}}", {"patternProperties": {slow: {}}, "additionalProperties": False})


def test_a_recursive_union_is_not_checked_once_for_each_path():
    """There are 3**30 of them."""
    schema = {"anyOf": [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in "abc"]}
    for innermost, is_valid in (("c", True), ("d", False)):
        text = '{"of": ' * 30 + f'{{"op": "{innermost}"}}' + ', "op": "c"}' * 30
        assert (problem(text, schema) is None) == is_valid


def test_nothing_is_fetched():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            asked.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/schema.json"
        assert problem("1", {"$schema": url, "$ref": url}) is None
        server.shutdown()
    assert not asked


def test_jsonschema_is_imported_only_for_a_check():
    modules = "rayresume, rayresume.__main__, rayresume.driver.tracker"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'jsonschema' not in sys.modules"], check=True)


def test_an_invalid_output_fails_and_keeps_its_text(pipe, tmp_path):
    options = {"json_schema": COUNTS, **writing(pipe.tokenizer, REPEATED)}
    (result,) = pipe.generate("Hi", tmp_path, **options)
    assert (result.error, result.text, result.finish_reason, result.parsed) == (CAUSE, REPEATED, "error", None)
    assert pipe.generate("Hi", tmp_path, **options) == [result]  # from the journal
    chunks = list(pipe.stream("Hi", **options))
    assert "".join(chunk.text for chunk in chunks) == REPEATED
    assert (chunks[-1].error, chunks[-1].finish_reason) == (CAUSE, "error")


def test_the_arguments_of_a_forced_call_are_checked(pipe):
    options = {"tools": [{"name": "f", "parameters": COUNTS}], "tool_choice": "f", "parse_response": False}
    results = []
    for arguments in ('{"a": 1}', REPEATED):
        call = f'[{{"name": "f", "arguments": {arguments}}}]'
        results += pipe.generate(ASK, **options, **writing(pipe.tokenizer, call))
    good, bad = results
    assert good.error is None and good.finish_reason == "stop"
    assert bad.error.startswith("The arguments of the call of f are not valid: an object repeats the name")
    assert bad.finish_reason == "error" and bad.tool_calls[0]["function"]["name"] == "f"


def test_an_invalid_output_is_a_failed_row(pipe, thinker, tmp_path):
    texts = (REPEATED, '{"a": 1, "b": 2}')
    rows = [{"prompt": "Hi", "json_schema": COUNTS, **writing(pipe.tokenizer, text)} for text in texts]
    with real_stages():
        outcome = rayresume("run", "-m", thinker, "-i", write_rows(tmp_path / "in.jsonl", rows), "-o", "-")
    bad, good = outcome.rows
    assert bad["error"].endswith(CAUSE) and (bad["text"], bad["parsed"]) == (REPEATED, None)
    assert (good["error"], good["parsed"]) == (None, {"a": 1, "b": 2})


def two_names(tokenizer):
    """Options under which each output has two names, which about half the time are the same."""
    schema = {"patternProperties": {"^[ab]$": {"type": "null"}}, "additionalProperties": False, "type": "object"}
    schema["maxProperties"] = 2
    bias = dict.fromkeys(tokenizer.encode(',"'), 100)
    return {"json_schema": schema, "logit_bias": bias, "temperature": 1, "seed": 1}


def test_a_stream_keeps_the_outputs_beside_an_invalid_one(pipe):
    options = two_names(pipe.tokenizer) | {"num_return_sequences": 8, "max_new_tokens": 40}
    (result,) = pipe.generate("Hi", **options)
    assert {output.finish_reason for output in result.outputs} == {"stop", "error"}
    chunks = list(pipe.stream("Hi", **options))
    for index, output in enumerate(result.outputs):
        own = [chunk for chunk in chunks if chunk.output_index == index]
        assert ("".join(chunk.text for chunk in own), own[-1].finish_reason) == (output.text, output.finish_reason)


def completion(tokenizer):
    body = {"model": "tiny", "prompt": "Hi", "structured_outputs": {"json": COUNTS}}
    return body | writing(tokenizer, REPEATED)


def test_the_server_answers_an_invalid_output_with_an_error(pipe, thinker):
    body = completion(pipe.tokenizer)
    options = two_names(pipe.tokenizer)
    several = {"model": "tiny", "prompt": "Hi", "n": 8, "max_tokens": 40, **options}
    with Local(thinker, driver=in_process.LocalDriver) as server:
        whole = server.ask("/v1/completions", body)
        streamed = server.ask("/v1/completions", body | {"stream": True})
        assert server.ask("/v1/completions", several).json["error"]["code"] == "invalid_output"
    assert whole.status == 500
    for error in (whole.json["error"], streamed.events[-1]["error"]):
        assert (error["code"], error["message"]) == ("invalid_output", f"{CAUSE} The model wrote: {REPEATED}")


def test_an_openai_row_keeps_its_invalid_output(pipe, thinker, tmp_path):
    rows = [{"custom_id": "a", "url": "/v1/completions", "body": completion(pipe.tokenizer)}]
    with real_stages():
        (row,) = rayresume("run", "-m", thinker, "-i", write_rows(tmp_path / "in.jsonl", rows), "-o", "-").rows
    assert row["error"]["code"] == "invalid_output" and row["response"]["body"]["choices"][0]["text"] == REPEATED


def test_a_new_call_gets_the_rewritten_schema(pipe):
    schema = {"type": "object", "propertyNames": {"const": "a"}, "required": ["a"]}
    schema["additionalProperties"] = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    (result,) = pipe.generate("Hi", json_schema=schema, **writing(pipe.tokenizer, '{"a": 0}'))
    assert result.text.startswith('{"a": 0.')

"""Constrained decoding on a random model, which would never write anything valid by itself."""

import http.server
import json
import math
import re
import threading
from importlib.metadata import version
from typing import Literal
from unittest import mock

import jsonschema
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLParserLimits

from rayresume import RayResumeError, Request
from rayresume.driver import call
from rayresume.sample import grammars, trial
from rayresume.sample.grammars import Grammars
from tests import in_process
from tests.chain import stock_model
from tests.small_tokenizer import save_sentencepiece
from tests.structured.models import EOS, TOOLS, WEATHER, writing
from tests.tiny import tiny_model

SAMPLING = {"temperature": 1.5, "top_k": 0, "seed": 1}
LIST = {"type": "array", "items": WEATHER | {"additionalProperties": False}, "minItems": 3, "maxItems": 3}
LIST["$defs"] = WEATHER["$defs"]


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def objects(values):
    def schema(properties, required_count, extra):
        required = list(properties)[:required_count]
        return {"type": "object", "properties": properties, "required": required} | extra

    return st.builds(
        schema,
        st.dictionaries(st.text('a"é\\/ ', max_size=3), values, max_size=3),
        st.integers(0, 3),
        st.sampled_from([{}, {"additionalProperties": False}, {"additionalProperties": {"type": "null"}}]),
    )


def bounded(kind, low, high, sizes):
    return st.lists(sizes, min_size=2, max_size=2).map(lambda two: {"type": kind, low: min(two), high: max(two)})


SCHEMAS = st.recursive(
    st.one_of(
        bounded("string", "minLength", "maxLength", st.integers(0, 5)),
        bounded("integer", "minimum", "maximum", st.integers(-500, 500)),
        bounded("number", "minimum", "maximum", st.integers(-50, 50).map(lambda n: n / 4)),
        st.lists(st.none() | st.integers(-9, 9) | st.text(max_size=3), min_size=1, max_size=3).map(
            lambda values: {"enum": values}
        ),
        st.sampled_from([{"type": ["boolean", "null"]}, {"type": "string", "format": "ipv4"}]),
        st.just({"type": "string", "pattern": "^x[0-9]{1,3}$"}),
    ),
    lambda values: st.one_of(
        objects(values),
        st.builds(dict, bounded("array", "minItems", "maxItems", st.integers(0, 3)), items=values),
        st.lists(values, min_size=2, max_size=2).map(lambda choices: {"anyOf": choices}),
    ),
    max_leaves=6,
)


def test_finished_outputs_are_valid_under_generated_schemas(pipe):
    reasons = []

    @settings(max_examples=40)
    @given(SCHEMAS)
    def check(schema):
        (result,) = pipe.generate("Hi", json_schema=schema, num_return_sequences=4, max_new_tokens=50, **SAMPLING)
        assert result.error is None
        for output in result.outputs:
            reasons.append(output.finish_reason)
            if output.finish_reason == "stop":
                validate(output.parsed, schema)
                assert output.parsed == json.loads(output.text)
            else:
                assert (output.finish_reason, output.parsed, len(output.token_ids)) == ("length", None, 50)

    check()
    assert reasons.count("stop") > 100 and "length" in reasons


class Ticket(pydantic.BaseModel):
    kind: Literal["bug", "billing"]
    urgent: bool


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    key: pydantic.UUID4


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    account: int = pydantic.Field(ge=0, le=2**63 - 1)
    password: pydantic.SecretStr = pydantic.Field(max_length=3)
    limit: Literal[1.5] = math.inf


def test_pydantics_usual_fields_and_openais_wrapper(pipe):
    wrapped = {"name": "owner", "strict": True, "schema": Owner.model_json_schema()}
    (result,) = pipe.generate("Hi", json_schema=wrapped, num_return_sequences=8, max_new_tokens=200, **SAMPLING)
    assert {type(Owner.model_validate_json(output.text).pet) for output in result.outputs} == {Cat, Dog}


def test_an_eos_token_with_text_is_no_part_of_the_answer(pipe):
    (dot,) = pipe.tokenizer.encode(".")
    (result,) = pipe.generate("Hi", regex="[0-9]+", eos_token_id=dot, logit_bias={dot: 100})
    assert result.text.isdigit() and result.token_ids[1:] == [dot]


def test_each_kind_of_constraint(pipe):
    lark = 'start: "(" item ("," item)~2 ")"\nitem: /[xyz]/ | "é"'
    kinds = [{"json_schema": Ticket}, {"json_schema": json.dumps(Ticket.model_json_schema(), indent=2)}, {}]
    kinds += [{"regex": r"\d{3}/[a-f]{1,4}"}, {"grammar": lark}, {"json_schema": {}}, {"json_schema": {"const": None}}]
    requests = [Request("Hi", seed=4, **kind) for kind in kinds]
    model, text, choice, regex, grammar, anything, null = pipe.generate(
        requests, choice=['say "a"', "b\n", "🦙"], max_new_tokens=60, **SAMPLING
    )
    assert Ticket(**model.parsed) == Ticket.model_validate_json(text.text)
    assert choice.text in ('say "a"', "b\n", "🦙") and choice.parsed is None
    assert re.fullmatch(r"\d{3}/[a-f]{1,4}", regex.text) and re.fullmatch(r"\(([xyzé],){2}[xyzé]\)", grammar.text)
    assert anything.text[0] in '{["-0123456789tfn' and (null.text, null.finish_reason) == ("null", "stop")


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 3, "early_stopping": "never"}])
def test_the_tokens_are_those_of_transformers_with_the_same_mask(pipe, thinker, search):
    letters = pipe.tokenizer.encode("abcdefgh")
    prompt = pipe.tokenizer.encode("Hi")

    def allowed(_, ids):
        may_end = len(ids) >= len(prompt) + 2
        return [*letters, EOS] if may_end else letters

    (result,) = pipe.generate(prompt, regex="[a-h]{2,}", max_new_tokens=9, **search)
    stock = stock_model(thinker).generate(
        torch.tensor([prompt]),
        prefix_allowed_tokens_fn=allowed,
        max_new_tokens=9,
        **search,
    )
    for output, row in zip(result.outputs, stock[:, len(prompt) :].tolist(), strict=True):
        assert output.token_ids == (row[: row.index(EOS) + 1] if EOS in row else row)


@pytest.mark.parametrize(
    "options",
    [{}, SAMPLING | {"num_return_sequences": 3}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=["greedy", "sampled", "beams"],
)
def test_a_lost_stage_and_a_resumed_driver_change_no_token(thinker, tmp_path, options):
    options = options | {"json_schema": LIST, "max_new_tokens": 120}
    with in_process.pipeline(thinker) as pipe:
        clean = pipe.generate(["Hi", "Bye"], **options)
        for result in clean:
            for output in result.outputs:
                validate(output.parsed, LIST)
        in_process.losing(pipe, 1, at=30)
        assert pipe.generate(["Hi", "Bye"], **options) == clean and len(pipe.stats().recoveries) == 1
        if "num_beams" not in options:
            in_process.holding(pipe, at=40)
            stream = pipe.stream(["Hi", "Bye"], tmp_path, **options)
            assert any(chunk.offset > 20 for chunk in stream)
            stream.close()
            status = json.loads((tmp_path / "status.json").read_text())
            assert status["tokens_committed"] > 20 and not status["requests"]["done"]
    with in_process.pipeline(thinker, replicas=2) as pipe:
        assert pipe.generate(["Hi", "Bye"], tmp_path, **options) == clean
        assert pipe.generate(["Hi", "Bye"], tmp_path, **options)[0].parsed == clean[0].parsed  # from the journal


@pytest.mark.parametrize("options", [{}, SAMPLING])
def test_drafts_change_no_token(pipe, options):
    prompt = '{"city": "Rome", "days": 2}, ' * 2
    options = options | {"json_schema": LIST, "max_new_tokens": 120}
    plain = pipe.generate(prompt, **options)
    chunks = list(pipe.stream(prompt, prompt_lookup_num_tokens=8, **options))
    assert [token for chunk in chunks for token in chunk.token_ids] == plain[0].token_ids
    assert max(len(chunk.token_ids) for chunk in chunks[:-1]) > 3  # drafts were accepted


def test_only_a_valid_output_ends_with_stop(pipe):
    schema = {"type": "array", "items": {"type": "integer"}}
    text = writing(pipe.tokenizer, "[1, 22]", ends=False)
    cut = [{"stop": "22"}, {"stop_token_sequences": [pipe.tokenizer.encode(",")]}, {"max_new_tokens": 6}]
    cut += [{"stopping_criteria": lambda *_: True}, {"max_new_tokens": 4, "forced_eos_token_id": EOS}]
    for result in pipe.generate([Request("Hi", **each) for each in cut], json_schema=schema, **text):
        assert (result.finish_reason, result.parsed) == ("length", None) and "[1, 22".startswith(result.text)
    (whole,) = pipe.generate("Hi", json_schema=schema, stop="x", **text)
    assert (whole.finish_reason, whole.parsed) == ("stop", [1, 22])
    (stopped,) = pipe.generate("Hi", regex="[a-z;]+", stop=";", **writing(pipe.tokenizer, "ab;cd"))
    assert (stopped.finish_reason, stopped.text) == ("stop", "ab")


def test_nothing_overrides_the_mask_and_whitespace_is_bounded(pipe):
    blanks = dict.fromkeys([*pipe.tokenizer.encode(" \n\t\r"), EOS, 270], 1000)
    options = {"logit_bias": blanks, "logits_processor": lambda _, scores: scores.nan_to_num(neginf=0.0)}
    (result,) = pipe.generate("Hi", json_schema=Ticket, max_new_tokens=60, **options)
    assert result.text == json.dumps(result.parsed)
    (digits,) = pipe.generate("Hi", regex=r"\d+", max_new_tokens=9, min_new_tokens=3, logit_bias=blanks)
    assert (len(digits.text), digits.token_ids[-1]) == (3, EOS)
    (endless,) = pipe.generate("Hi", regex=r"\d+", max_new_tokens=9, ignore_eos=True, logit_bias=blanks)
    assert endless.text.isdigit() and len(endless.text) == 9
    (stuck,) = pipe.generate("Hi", choice=["a"], suppress_tokens=pipe.tokenizer.encode("a"))
    assert "No label can be chosen" in stuck.error
    (stuck,) = pipe.generate("Hi", regex="[ab]", suppress_tokens=pipe.tokenizer.encode("ab"))
    assert "No token can be chosen" in stuck.error


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


BAD = {
    "uniqueItems": {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
    "oneOf can't be enforced": {"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}},
    "Invalid type: strin": {"json_schema": {"type": "strin"}},
    "'minLength'": {"json_schema": {"type": "string", "minLength": "3"}},
    "format: colour": {"json_schema": {"type": "string", "format": "colour"}},
    "pattern is not valid: look-around": {"json_schema": {"type": "string", "pattern": "(?=a)"}},
    "minimum (5)": {"json_schema": {"type": "integer", "minimum": 5, "maximum": 2}},
    "$ref '/a' does not exist": {"json_schema": {"$ref": "#/a"}},
    "enum has an integer beyond": {"json_schema": {"enum": [2**53 + 1]}},
    "minimum has an integer beyond": {"json_schema": {"type": "integer", "minimum": 2**60 + 1}},
    "minProperties": {"json_schema": {"type": "object", "minProperties": 2}},
    "it is GBNF": {"grammar": 'root ::= "a"'},
    "no text": {"json_schema": {"$ref": "#"}},
    "not valid JSON": {"json_schema": "{'type': 'object'}"},
    "is a JSON object": {"json_schema": "[]"},
    "Invalid regex": {"regex": "(a"},
    "Invalid grammar": {"grammar": "start: missing"},
    "limit of 32 levels": {"json_schema": nested(40)},
    "the limit of 32": {"json_schema": "[" * 100_000},
    "limit of 256 properties": {"json_schema": {"properties": {f"p{n}": {} for n in range(300)}}},
    "limit is 131,072": {"choice": ["abcdefgh"] * 20_000},
    "a pattern has 60,000 characters": {"json_schema": {"pattern": "a?" * 30_000}},
    "limit is 8,192": {"regex": "a?" * 30_000},
    "too complex": {"regex": "xy" + "a?" * 1000},
    # llguidance would overflow its stack on these.
    "references are nested too deeply": {"json_schema": chain(3000)},
    "nested too deeply to": {"grammar": "start:a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(2800)) + 'a2800:"a"'},
}


def test_a_bad_grammar_fails_its_own_request_and_says_why(pipe, monkeypatch):
    monkeypatch.setattr(grammars, "COLD_LIMITS", grammars.LIMITS)  # or a step would work for a second before it fails
    *bad, good = pipe.generate([*(Request("Hi", **each) for each in BAD.values()), Request("Hi", choice=["ok"])])
    assert good.text == "ok"
    for cause, result in zip(BAD, bad, strict=True):
        assert cause in result.error and len(result.error) < 400
    with pytest.raises(RayResumeError, match="uniqueItems"):  # one for all requests is refused before any work
        pipe.generate("Hi", **BAD["uniqueItems"])
    with mock.patch.object(trial, "SECONDS", 0.001), pytest.raises(RayResumeError, match="s of CPU time"):
        pipe.generate("Hi", json_schema={"properties": {f"p{n}": {"format": "date-time"} for n in range(256)}})


@pytest.mark.parametrize(
    ("schema", "is_closed"),
    [
        ({"properties": {"a": {}}}, True),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {}}}}}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, False),
        ({"properties": {"a": {}}, "required": ["a", "b"]}, False),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, False),
    ],
)
def test_no_property_is_invented_unless_the_schema_asks_for_more(pipe, schema, is_closed):
    (result,) = pipe.generate("Hi", json_schema=schema, **writing(pipe.tokenizer, '{"a": "x", "b": 2}'))
    assert result.parsed == ({"a": "x"} if is_closed else {"a": "x", "b": 2})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "regex and choice can't be combined"),
        ({"choice": []}, "choice"),
        ({"choice": "abc"}, "choice"),
        ({"choice": ["\ud800"]}, "choice"),
        ({"regex": "\ud800"}, "regex"),
        ({"json_schema": 3}, "pydantic class"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "date"}, "no function named 'date'"),
        ({"tools": TOOLS, "regex": "a"}, "no way to call tools"),
        ({"tools": TOOLS * 2}, "same name"),
    ],
)
def test_options_that_make_no_sense_are_refused(pipe, options, cause):
    with pytest.raises(RayResumeError, match=cause):
        pipe.generate("Hi", **options)


def test_no_ref_is_fetched(pipe, tmp_path):
    asked = []
    (tmp_path / "schema.json").write_text("{}")

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            asked.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/schema.json", (tmp_path / "schema.json").as_uri()]
        results = pipe.generate([Request("Hi", json_schema={"$ref": url}) for url in urls])
        server.shutdown()
    assert all("nothing is fetched" in result.error for result in results) and not asked


def test_a_grammar_is_compiled_once_by_the_driver_and_once_beside_the_last_stages_step(thinker, tmp_path, caplog):
    threads = []
    compile = Grammars._compile

    def watched(*args):
        threads.append(threading.current_thread().name)
        return compile(*args)

    with mock.patch.object(Grammars, "_compile", watched), in_process.pipeline(thinker) as pipe:
        pipe.generate(["Hi"] * 20, tmp_path, json_schema=Ticket)
    assert threads == [threading.current_thread().name, "rayresume-grammars_0"]
    assert json.loads((tmp_path / "run.json").read_text())["llguidance"] == version("llguidance")
    call._check_llguidance("0.1")
    assert "began with llguidance 0.1" in caplog.text


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("t5", {}), ("bart", {"forced_bos_token_id": 1})])
def test_sentencepiece_text_is_what_the_grammar_allowed(tmp_path, family, settings):
    model = save_sentencepiece(tiny_model(tmp_path, family, vocab_size=288, eos_token_id=2))
    with in_process.pipeline(model) as pipe:
        red = pipe.tokenizer.convert_tokens_to_ids("▁red")
        (result,) = pipe.generate("a b", choice=["red fox", "red é"], logit_bias={red: 100}, **settings)
    assert result.text in ("red fox", "red é") and result.finish_reason == "stop"
    assert (red in result.token_ids) == (family != "llama")  # only a decoder's own text loses its first space


def test_a_row_does_not_fail_for_the_lexer_states_that_other_rows_have_made(thinker, monkeypatch):
    monkeypatch.setattr(grammars, "LIMITS", LLParserLimits(max_lexer_states=150, verbose_errors=False))
    options = {"regex": "[a-z ]*[aeiou][a-z ]{24}", "max_new_tokens": 40, **SAMPLING}
    with in_process.pipeline(thinker) as pipe:
        rows = [Request("Hi", id=number) for number in range(12)]
        (alone,) = pipe.generate(rows[:1], **options)
        with mock.patch.object(grammars, "LLMatcher", wraps=grammars.LLMatcher) as compiling:
            together = pipe.generate(rows, **options)
        assert compiling.call_count > 2, "the shared lexer never ran out of states"
        assert [result.error for result in together] == [None] * 12
        assert together[0] == alone == pipe.generate(rows[:1], **options)[0]
    monkeypatch.undo()
    with in_process.pipeline(thinker) as pipe:
        assert pipe.generate(rows, **options) == together


def test_each_of_many_schemas_is_tried_once_and_in_one_process(pipe):
    schemas = [{"enum": [f"{number}-{each}" for each in range(150)]} for number in range(70)]
    rows = [Request("Hi", json_schema=schemas[number % 70]) for number in range(140)]
    starting = mock.patch.object(trial.subprocess, "Popen", wraps=trial.subprocess.Popen)
    trying = mock.patch.object(trial.trials, "problem", wraps=trial.trials.problem)
    with starting as started, trying as tried:
        results = pipe.generate(rows, max_new_tokens=10)
    assert all(result.parsed in schemas[result.id % 70]["enum"] for result in results)
    assert tried.call_count == 70 and started.call_count <= 1

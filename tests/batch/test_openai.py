"""Bodies are checked against the types of OpenAI's own client."""

import pytest
from openai.types import Completion, ErrorObject, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params

from rayresume.core.request import Chunk, Output, Request, Result, Score
from rayresume.core.validation import FieldError
from rayresume.entrypoints.openai import protocol as openai
from rayresume.entrypoints.openai.protocol import CHAT, COMPLETIONS, parse
from rayresume.entrypoints.openai.responses import ResponseBuilder, error_body
from rayresume.inputs.fields import OPTION_NAMES
from rayresume.inputs.options import resolve
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.source import open_source
from tests.checkpoints import save
from tests.small_tokenizer import save_sentencepiece

MESSAGES = [{"role": "user", "content": "Hi"}]
MINIMAL = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "Hi"}}
SCORES = [Score(-1.0, ((1, -0.5),)), Score(-0.25, ((3, -0.25),)), Score(float("-inf"), ((1, -2.0),))]
OUTPUT = Output("é!", [2, 3, 4], "length", SCORES)


class Vocabulary:
    pieces = (b"<s>", b"Hi", b"\xc3", b"\xa9", b"!", b"Hi")

    def piece_bytes(self, id):
        return self.pieces[id]

    def decode(self, ids):
        return b"".join(self.pieces[id] for id in ids if id).decode(errors="replace")


def reply(url, **fields):
    return ResponseBuilder(parse(url, MINIMAL[url] | fields), "1", "m", Vocabulary())


def resolved(url, job=None, **fields):
    (request,) = parse(url, MINIMAL[url] | fields, job).requests(0)
    return resolve({"do_sample": False, "top_k": 20, "top_p": 0.8}, job or {}, request.options)


def test_every_field_of_the_client_is_accounted_for():
    for url, params in ((CHAT, chat_create_params), (COMPLETIONS, completion_create_params)):
        known = {*OPTION_NAMES, *openai.BODIES[url].model_fields, *openai.IGNORED, *openai.UNSUPPORTED}
        assert set(params.CompletionCreateParamsStreaming.__annotations__) <= known


def test_the_body_goes_before_the_job_and_the_job_before_openais_defaults():
    options = resolved(COMPLETIONS, temperature=None, user="me", suffix="")
    assert (options.do_sample, options.temperature, options.top_p, options.top_k) == (True, 1, 1, 0)
    assert (options.max_new_tokens, resolved(CHAT).max_new_tokens) == (16, None)
    for job in ({"temperature": 0, "max_new_tokens": 5}, {"do_sample": False, "max_new_tokens": 5}):
        assert (resolved(COMPLETIONS, job).do_sample, resolved(COMPLETIONS, job).max_new_tokens) == (False, 5)
        options = resolved(CHAT, job, temperature=0.5, n=2, max_completion_tokens=7.0, max_tokens=9)
        assert (options.do_sample, options.num_return_sequences, options.max_new_tokens) == (True, 2, 7)


def test_options_reach_the_request():
    options = resolved(CHAT, logit_bias={"5": -100}, stop="x", seed=3, logprobs=True, top_logprobs=2, top_k=4)
    assert (options.logit_bias, options.stop, options.seed) == (((5, -100),), ("x",), 3)
    assert (options.logprobs, options.top_k) == (2, 4)
    assert resolved(CHAT, logprobs=False, tools=[], response_format={"type": "text"}).logprobs is None
    assert parse(CHAT, {"messages": [{"role": "developer", "content": "a"}]}).prompts[0][0]["role"] == "system"
    call = parse(COMPLETIONS, {"prompt": ["a", [1, 2]]})
    assert call.requests("r") == [Request("a", "r-0", **call.options), Request([1, 2], "r-1", **call.options)]


@pytest.mark.parametrize(
    ("url", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [*MESSAGES, {"role": "narrator", "content": "a"}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        (CHAT, {"temperature": 2.5}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"max_tokens": -1}, "max_tokens"),
        (CHAT, {"max_tokens": "8"}, "max_tokens"),
        (CHAT, {"n": True}, "n"),
        (CHAT, {"logprobs": 1}, "logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"top_k": -2}, "top_k"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"echo": True, "stream": True}, "echo"),
    ],
)
def test_a_malformed_body_names_its_field(url, fields, param):
    with pytest.raises(FieldError) as raised:
        parse(url, MINIMAL[url] | fields)
    error = ErrorObject.model_validate(error_body(str(raised.value), raised.value.field)["error"], strict=True)
    assert error.param == param and param in error.message


def test_a_chat_completion():
    body = reply(CHAT, n=2, temperature=0, logprobs=True, top_logprobs=1).body([Result(0, [0, 1], [OUTPUT])])
    completion = ChatCompletion.model_validate(body, strict=True)
    assert [(choice.index, choice.message.content) for choice in completion.choices] == [(0, "é!"), (1, "é!")]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 6)
    tokens = completion.choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "é!"
    assert [token.logprob for token in tokens] == [-1, -0.25, -9999] and tokens[0].top_logprobs[0].token == "Hi"


def test_a_completion_with_and_without_its_prompt():
    result = Result(0, [0, 1], [OUTPUT], None, [Score(-3.0, ((4, -0.1),))])
    (choice,) = Completion.model_validate(reply(COMPLETIONS, logprobs=1).body([result]), strict=True).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.text_offset) == ("é!", "length", [0, 0, 1])
    assert choice.logprobs.top_logprobs[:2] == [{"Hi": -0.5, "\\xc3": -1.0}, {"\\xa9": -0.25}]

    echoing = reply(COMPLETIONS, prompt=[0, 1], logprobs=1, echo=True)
    (choice,) = echoing.body([result])["choices"]
    assert (echoing.request.options["prompt_logprobs"], choice["text"]) == (1, "Hié!")
    assert choice["logprobs"]["token_logprobs"] == [None, -3, -1, -0.25, -9999]
    assert choice["logprobs"]["text_offset"] == [0, 0, 2, 2, 3]


def test_a_chat_stream():
    stream = reply(CHAT, n=2, stream=True, stream_options={"include_usage": True})
    chunks = [Chunk(0, 1, 0, [1], "Hi"), Chunk(0, 0, 0, [4], "!", "stop"), Chunk(0, 1, 1, [4], "!", "length")]
    events = [
        *(event for chunk in chunks for event in stream.chunks(chunk)),
        stream.usage_chunk([Result(0, [0, 1], [OUTPUT])]),
    ]
    *parts, last = [ChatCompletionChunk.model_validate(event, strict=True) for event in events]
    seen = [(c.index, c.delta.role, c.delta.content, c.finish_reason) for part in parts for c in part.choices]
    assert seen == [
        (1, "assistant", "", None),
        (1, None, "Hi", None),
        (0, "assistant", "", None),
        (0, None, "!", "stop"),
        (1, None, "!", "length"),
    ]
    assert (last.choices, last.usage.total_tokens) == ([], 5)


def test_a_completion_stream_numbers_its_choices_and_offsets_as_the_whole_does():
    fields = {"prompt": ["a", "b"], "n": 2, "logprobs": 1}
    whole = reply(COMPLETIONS, **fields).body([Result(0, [1], [OUTPUT, OUTPUT])] * 2)["choices"][3]
    stream = reply(COMPLETIONS, stream=True, **fields)
    list(stream.chunks(Chunk(1, 1, 0, [2, 3], "é", None, None, SCORES[:2])))
    (event,) = stream.chunks(Chunk(1, 1, 2, [4], "!", "length", None, SCORES[2:]))
    tail = {name: values[2:] for name, values in whole["logprobs"].items()}
    assert event["choices"] == [whole | {"text": "!", "logprobs": tail}]


def test_vllms_spellings():
    options = resolved(COMPLETIONS, {"top_k": 5}, top_k=-1, min_tokens=3)
    assert (options.top_k, options.min_new_tokens) == (0, 3)
    with pytest.raises(FieldError, match="min_tokens=-1"):
        resolved(CHAT, min_tokens=-1)


@pytest.mark.parametrize(
    "fields", [{}, {"do_sample": True}, {"do_sample": False}, {"num_beams": 2}, {"temperature": 0}]
)
def test_the_models_preferences_do_not_apply(fields):
    model = {"repetition_penalty": 1.1, "min_p": 0.1, "no_repeat_ngram_size": 3, "min_length": 9, "num_beams": 4}
    model |= {"temperature": 0.6, "do_sample": True}
    options = parse(CHAT, MINIMAL[CHAT] | fields).options
    assert resolve(model | {"eos_token_id": 2}, options) == resolve({"eos_token_id": 2}, options)
    assert resolve(model, options).do_sample == (fields in ({}, {"do_sample": True}))
    assert resolved(CHAT, {"repetition_penalty": 1.2}, **fields).repetition_penalty == 1.2


@pytest.mark.parametrize("chosen", [1, 5])
def test_of_two_tokens_with_one_text_the_more_likely_is_listed(chosen):
    top = ((1, -0.5), (5, -2.0))
    output = Output("Hi", [chosen], "length", [Score(dict(top)[chosen], top)])
    (choice,) = reply(COMPLETIONS, logprobs=2).body([Result(0, [1], [output])])["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{"Hi": -0.5}]


def test_echoed_offsets_leave_out_the_space_that_sentencepiece_adds(tmp_path):
    tokenizer = load_tokenizer(open_source(save_sentencepiece(save(tmp_path, {}))))
    bos, red, fox, runs = tokenizer.encode("red fox runs")
    result = Result(0, [bos, red], [Output(" fox runs", [fox, runs], "length", SCORES[:2])], None, SCORES[:1])
    parsed = parse(COMPLETIONS, {"prompt": "red", "echo": True, "logprobs": 0})
    (choice,) = ResponseBuilder(parsed, "1", "m", tokenizer).choices([result])
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("red fox runs", [0, 0, 3, 7])


def test_a_messages_other_fields_reach_the_template():
    messages = [MESSAGES[0] | {"name": "me", "keys": 1}]
    assert parse(CHAT, {"messages": messages}).prompts == [messages]

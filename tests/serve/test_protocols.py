"""The OpenAI and Triton endpoints, with their own clients and with malformed requests."""

import gzip
import json

import numpy as np
import openai
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.serve.local import Client, Local

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS, MODEL = "/v1/chat/completions", "/v1/completions", "/v2/models/tiny"
LIMIT = 10_000


@pytest.fixture(scope="module")
def server(llama):
    with Local(llama, api_key="sesame", max_body_bytes=LIMIT, max_sequences=16, options={"max_new_tokens": 6}) as local:
        yield local


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").object == "model"


def test_completions_of_several_prompts(server):
    reply = server.openai.completions.create(model="tiny", prompt=["ab", "xyz"], n=2, max_tokens=5, logprobs=0)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(server.expected(prompt, 5) for prompt in ("ab", "ab", "xyz", "xyz"))
    )
    assert reply.choices[3].logprobs.token_logprobs == [-1.0] * 5
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 20)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_chat_stream_adds_up_to_the_whole_answer(server, temperature):
    body = {"model": "tiny", "messages": HELLO, "n": 2, "max_tokens": 30, "logprobs": True, "temperature": temperature}
    whole = server.openai.chat.completions.create(**body)
    *chunks, last = server.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content == server.expected(HELLO, 30)
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert parts[0].delta.role == "assistant"
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)


def test_usage_counts_the_cached_tokens_under_each_salt(server):
    def cached(salt, **how):
        body = {"model": "tiny", "prompt": "z" * 40, "extra_body": {"cache_salt": salt}}
        reply = server.openai.completions.create(**body, **how)
        return ([*reply][-1] if how else reply).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 32]
    assert cached("b", stream=True, stream_options={"include_usage": True}) == 32


def test_a_stream_ends_with_done_and_takes_the_operators_options(server):
    answer = server.ask(COMPLETIONS, {"prompt": "a", "stream": True})
    assert answer.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert answer.data.endswith(b"\n\ndata: [DONE]\n\n")
    assert "".join(event["choices"][0]["text"] for event in answer.events) == server.expected("a", 6)


@pytest.mark.parametrize(
    ("url", "body", "status", "field"),
    [
        (COMPLETIONS, {}, 400, "prompt"),
        (COMPLETIONS, {"prompt": ""}, 400, "prompt"),
        (COMPLETIONS, {"prompt": ["a", "b" * 9000]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [999]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, 400, "prompt"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"999": 1}}, 400, "logit_bias"),
        (COMPLETIONS, {"prompt": "a", "adapter": "folder/lora"}, 400, "adapter"),
        (COMPLETIONS, {"prompt": "a", "logits_processor": "print"}, 400, "logits_processor"),
        (COMPLETIONS, {"prompt": "a", "model": "other/model"}, 404, "model"),
        (COMPLETIONS, {"prompt": "a", "n": 17}, 400, None),
        (CHAT, {"messages": HELLO, "temperature": "hot"}, 400, "temperature"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (CHAT, b'{"messages": ', 400, None),
        (CHAT, b'{"temperature": NaN}', 400, None),
        (CHAT, b"[]", 400, None),
        (CHAT, b"\xff", 400, None),
        pytest.param(CHAT, b"[" * 9000, 400, None, id="deep"),
        (CHAT, None, 405, None),
        ("/v1/embeddings", {}, 404, None),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(server, url, body, status, field):
    answer = server.ask(url, body)
    error = answer.json["error"]
    assert (answer.status, error["param"], error["type"]) == (status, field, "invalid_request_error")
    assert (field or "") in error["message"]
    assert server.manager.num_sequences == 0


def test_the_body_limit_holds_however_the_body_comes(server):
    def body(size):
        return b'{"prompt": "a"}'.ljust(size)

    for size, status in ((LIMIT, 200), (LIMIT + 1, 413)):
        assert server.ask(COMPLETIONS, body(size)).status == status
        assert server.ask(COMPLETIONS, gzip.compress(body(size)), {"Content-Encoding": "gzip"}).status == status
    pieces = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (body(LIMIT), b" ", b""))
    assert server.ask(COMPLETIONS, pieces, {"Transfer-Encoding": "chunked"}).status == 413
    assert server.ask(COMPLETIONS, body(20), {"Content-Encoding": "gzip"}).status == 400


@pytest.mark.parametrize("key", [None, "sesam", "sesamé"])
def test_only_probes_need_no_key(server, key):
    stranger = Client(server.port)
    stranger.headers = {"Authorization": f"Bearer {key}"} if key else {}
    with pytest.raises(openai.AuthenticationError):
        stranger.openai.completions.create(model="tiny", prompt="a")
    assert [stranger.ask(url).status for url in ("/v1/models", "/v2", MODEL, "/elsewhere")] == [401] * 4
    assert [stranger.ask(url).status for url in ("/v2/health/live", "/v2/health/ready")] == [200] * 2


def test_triton_health_and_metadata(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("tiny", headers=server.headers)
    assert client.is_model_ready("tiny", "1", headers=server.headers)
    assert not client.is_model_ready("tiny", "2", headers=server.headers)
    assert "binary_tensor_data" in client.get_server_metadata(headers=server.headers)["extensions"]
    metadata = client.get_model_metadata("tiny", headers=server.headers)
    assert metadata["inputs"] == [{"name": "text_input", "datatype": "BYTES", "shape": [-1]}]
    with pytest.raises(InferenceServerException, match=r"404.*not served here"):
        client.get_model_metadata("other", headers=server.headers)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(("binary_in", "binary_out"), [(True, None), (False, False), (True, False), (False, True)])
def test_triton_infer(server, client, binary_in, binary_out, compression):
    prompts = [["ab"], ["café"], ["x"]]
    tensor = triton.InferInput("text_input", [3, 1], "BYTES")
    tensor.set_data_from_numpy(np.array(prompts, object), binary_data=binary_in)
    outputs = None if binary_out is None else [triton.InferRequestedOutput("text_output", binary_data=binary_out)]
    how = {"headers": dict(server.headers), "request_compression_algorithm": compression, "request_id": "7"}
    result = client.infer("tiny", [tensor], outputs=outputs, parameters={"max_tokens": 4}, **how)
    expected = [[server.expected(prompt, 4)] for (prompt,) in prompts]
    texts = result.as_numpy("text_output")
    assert (texts if binary_out is False else np.char.decode(texts.astype(bytes))).tolist() == expected
    assert ("data" in result.get_output("text_output")) == (binary_out is False)
    assert result.get_response()["id"] == "7"


def test_generate(server):
    whole = server.ask(f"{MODEL}/generate", {"id": "7", "text_input": "a", "max_tokens": 9, "stream": False}).json
    about = {"id": "7", "model_name": "tiny", "model_version": "1"}
    assert whole == about | {"text_output": server.expected("a", 9), "finish_reason": "length"}
    events = server.ask(f"{MODEL}/generate_stream", {"text_input": "a", "parameters": {"max_new_tokens": 9}}).events
    assert "".join(event["text_output"] for event in events) == whole["text_output"]


def tensor(**changes):
    return {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]} | changes]}


@pytest.mark.parametrize(
    ("url", "body", "binary", "named"),
    [
        ("infer", {}, None, "inputs"),
        ("infer", tensor(name="prompt"), None, "inputs[0].name"),
        ("infer", tensor(datatype="FP32"), None, "inputs[0].datatype"),
        ("infer", tensor(shape=[2]), None, "inputs[0].shape"),
        ("infer", tensor(shape=[0], data=[]), None, "inputs[0].shape"),
        ("infer", tensor(data=[1]), None, "inputs[0].data"),
        ("infer", tensor(data=[""]), None, "text_input"),
        ("infer", tensor() | {"outputs": [{"name": "logits"}]}, None, "outputs"),
        ("infer", tensor() | {"parameters": []}, None, "parameters"),
        ("infer", tensor() | {"temperature": 1}, None, "temperature"),
        ("infer", tensor(parameters={"binary_data_size": 6}), b"\1\0\0\0a", "binary_data_size"),
        ("infer", tensor(parameters={"binary_data_size": 5}), b"\2\0\0\0a", "text_input"),
        ("infer", tensor(parameters={"binary_data_size": 5}), b"\1\0\0\0\xff", "UTF-8"),
        ("generate", {"text_input": ["a"]}, None, "text_input"),
        ("generate", {"text_input": "a", "max_tokens": "many"}, None, "max_tokens"),
        ("generate", {"text_input": "a", "parameters": {"num_return_sequences": [2]}}, None, "num_return_sequences"),
        ("generate_stream", {"text_input": "a", "parameters": {"temprature": 1}}, None, "temperature"),
    ],
)
def test_a_bad_request_is_refused_in_tritons_shape(server, url, body, binary, named):
    header = json.dumps(body).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))} if binary else {}
    answer = server.ask(f"{MODEL}/{url}", header + (binary or b""), headers)
    assert answer.status == 400
    assert named in answer.json["error"]


def test_tritons_empty_word_lists_ask_for_nothing(server):
    def generate(**fields):
        return server.ask(f"{MODEL}/generate", {"text_input": "a", "max_tokens": 5, "bad_words": "", **fields})

    text = server.expected("a", 5)
    assert generate(stop_words="", top_k=-1).json["text_output"] == text
    assert generate(stop_words=[text[2]]).json["text_output"] == text[:2]
    assert "bad_words_ids" in generate(bad_words="no").json["error"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_clients_stream_helper_counts_each_log_probability_once(server, temperature):
    body = {"model": "tiny", "messages": HELLO, "n": 2, "logprobs": True, "temperature": temperature}
    with server.openai.chat.completions.stream(**body) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, whole in zip(streamed.choices, server.openai.chat.completions.create(**body).choices, strict=True):
        assert (ours.message.content, ours.logprobs.content) == (whole.message.content, whole.logprobs.content)

"""One request must not stall the others: it is refused at a limit, or its work stays off the event loop."""

import contextlib
import json
import threading
from unittest import mock

import pytest

from rayresume.entrypoints.openai import protocol
from rayresume.entrypoints.openai.responses import ResponseBuilder
from rayresume.serve import http, manager
from tests.gate import until
from tests.serve.local import Local, answer

URL, SMALL = "/v1/completions", {"prompt": "a", "max_tokens": 2}
VOCABULARY = range(256)
FULL_BIAS = dict.fromkeys(VOCABULARY, 1)


@pytest.fixture(scope="module")
def server(llama):
    with Local(llama, max_sequences=4096) as local:
        yield local


@contextlib.contextmanager
def paused(owner, name, when):
    """Calls of a function for which `when(*args)` is true wait until the block ends. Yields the list of them."""
    real, calls, release = getattr(owner, name), [], threading.Event()

    def wait_first(*args, **keywords):
        if when(*args):
            calls.append(args)
            release.wait()
        return real(*args, **keywords)

    with mock.patch.object(owner, name, wait_first):
        try:
            yield calls
        finally:
            release.set()


@pytest.mark.parametrize(
    ("fields", "param", "reason"),
    [
        ({"prompt": [[1] * 500] * 4, "n": 128, "temperature": 0, "echo": True, "logprobs": 20}, "logprobs", "2097152"),
        ({"prompt": "a" * ((2 << 20) - 100)}, "prompt", "characters, and the limit"),
        ({"stop": [*map(str, range(5000)), "x" * 100_000]}, "stop", "1024 characters"),
        ({"prompt": ["a"] * 2049, "logit_bias": FULL_BIAS}, "logit_bias", "524288"),
        ({"n": 128, "bad_words_ids": [[1, 2]] * 2049}, "bad_words_ids", "524288"),
        ({"prompt": ["a"] * 33, "n": 128, "temperature": 0}, None, "4224 sequences"),
        ({"num_beams": 256, "eos_token_id": [2] * 200}, "num_beams", "32768"),
        ({"num_beams": 1000}, "num_beams", "32768"),
        ({"repetition_penalty": 1e-320}, "repetition_penalty", "1e-30 or more"),
        ({"suppress_tokens": list(VOCABULARY), "stream": True}, "suppress_tokens", "every token"),
        ({"begin_suppress_tokens": list(VOCABULARY)}, "begin_suppress_tokens", "every token"),
    ],
)
def test_a_request_past_a_limit_is_refused_before_any_work(server, fields, param, reason):
    stock = server.manager.driver.tokenizer.transformers
    with mock.patch.object(stock, "encode") as encode, mock.patch.object(server.manager, "_admit") as admit:
        reply = server.ask(URL, SMALL | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert reason in reply.json["error"]["message"]
    assert not encode.called and not admit.called


def test_large_options_within_the_limits_are_served(server):
    stops = [*(f"no {number}" for number in range(5000)), "x" * 1024, (text := server.expected("a", 9))[2:4]]
    reply = server.ask(URL, {"prompt": ["a"] * 8, "max_tokens": 9, "stop": stops, "logit_bias": FULL_BIAS})
    assert [choice["text"] for choice in reply.json["choices"]] == [text[:2]] * 8


def test_a_request_that_the_kv_cache_cannot_hold_is_refused_and_never_journaled(llama, tmp_path):
    with Local(llama, run_dir=str(tmp_path), settings={"kv_cache_bytes": 4096}) as server:
        reply = server.ask(URL, {"prompt": "a", "max_tokens": 100})
        assert reply.status == 400 and "112 tokens (7,168 bytes" in reply.json["error"]["message"]
        assert not [path for path in (tmp_path / "log").iterdir() if b'"admit"' in path.read_bytes()]
        assert server.ask(URL, {"prompt": "a", "max_tokens": 60}).status == 200

        unlimited = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})
        assert unlimited.status == 500 and "Raise kv_cache_bytes" in unlimited.json["error"]["message"]
        until(lambda: not server.manager.num_sequences)


def test_a_body_is_parsed_while_others_are_served(server):
    with paused(protocol, "parse", lambda url, body, options: "user" in body) as calls:
        slow = server.send(URL, SMALL | {"user": "slow"})
        until(lambda: calls)
        assert server.ask(URL, SMALL).status == 200
    assert answer(slow).status == 200


def test_large_bodies_are_tokenized_one_at_a_time_and_only_for_clients_that_stay(server):
    large = json.dumps(SMALL | {"prompt": ["slow"] * 3}).ljust(manager.LARGE_BODY + 1).encode()
    stock, in_thread, waiting = server.manager.driver.tokenizer.transformers, server.manager.in_thread, []

    async def counted(*args):
        waiting.append(args)
        try:
            return await in_thread(*args)
        finally:
            waiting.remove(args)

    with (
        mock.patch.object(server.manager, "in_thread", counted),
        mock.patch.object(stock, "encode", wraps=stock.encode) as encode,
    ):
        with paused(stock, "encode", lambda text: text == "slow") as calls:
            connections = [server.send(URL, large) for _ in range(40)]  # more than asyncio has threads
            until(lambda: calls and len(waiting) == 40)
            assert server.ask(URL, SMALL).status == 200
            for connection in connections:
                connection.close()
            until(lambda: not waiting)
            assert server.ask(URL, SMALL).status == 200
        assert server.ask(URL, json.dumps(SMALL).ljust(len(large)).encode()).status == 200
    assert [call.args for call in encode.call_args_list].count(("slow",)) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_built_while_others_are_served_and_only_while_its_client_stays(server, monkeypatch, stream):
    monkeypatch.setattr(http, "WRITE_BYTES", 1)
    body = {"prompt": ["a"] * 50, "max_tokens": 1, "logprobs": 0, "stream": stream}
    built, logprobs = [], ResponseBuilder._logprobs
    monkeypatch.setattr(ResponseBuilder, "_logprobs", lambda *args: built.append(args[1]) or logprobs(*args))
    with paused(ResponseBuilder, "_logprobs", lambda builder, scores, offsets: scores is not None) as calls:
        connection = server.send(URL, body)
        until(lambda: calls)
        assert server.ask(URL, SMALL).status == 200
        connection.close()
        for _ in range(2):  # for the server to see the disconnect
            assert server.ask(URL, SMALL).status == 200
    assert server.ask(URL, SMALL).status == 200
    assert until(lambda: sum(scores is not None for scores in built)) == 1


def test_a_large_response_is_written_in_pieces(server, monkeypatch):
    writes, sizes = http._writes, []

    async def measured(pieces):
        async for data in writes(pieces):
            sizes.append(len(data))
            yield data

    monkeypatch.setattr(http, "_writes", measured)
    body = {"prompt": ["a", "b"], "n": 128, "temperature": 0, "max_tokens": 500, "logprobs": 0}
    reply = server.ask(URL, body)
    assert [choice["index"] for choice in reply.json["choices"]] == list(range(256))
    assert sum(sizes) == len(reply.data) > 2 * http.WRITE_BYTES
    assert max(sizes) < 1.1 * http.WRITE_BYTES

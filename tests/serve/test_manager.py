"""Retries, disconnects, limits and restarts."""

import asyncio
import math
import time
from pathlib import Path

import openai
import pytest

import rayresume
from rayresume.errors import OwnershipError
from rayresume.journal.log import Log
from rayresume.serve import collector, manager
from tests.gate import until
from tests.instant import InstantExecutor
from tests.serve.local import Local, answer

URL, KEY = "/v1/completions", {"Idempotency-Key": "order 66"}
BODY = {"prompt": "a", "max_tokens": 20}
STREAM = BODY | {"stream": True}


@pytest.fixture
def server(llama, tmp_path):
    with Local(llama, run_dir=str(tmp_path), max_sequences=3) as local:
        yield local


def test_the_server_is_ready_while_any_replica_is(llama, monkeypatch):
    async def no_room(*_):
        await asyncio.Event().wait()

    def lose(replica):
        stage = replica.stages[0]
        server.manager.driver.background.post(stage.reservation.loss.set_result, "its node died")
        until(lambda: stage not in replica.stages)

    with Local(llama, settings={"replicas": 2}) as server:
        first, second = server.manager.driver.fleet.replicas
        until(lambda: first.state == second.state == "running")
        monkeypatch.setattr(InstantExecutor, "reserve", no_room)
        text = server.ask(URL, BODY).json["choices"][0]["text"]
        lose(first)
        assert server.is_ready()
        assert "".join(event["choices"][0]["text"] for event in server.ask(URL, STREAM).events) == text
        lose(second)
        regrouped = until(lambda: next((each for each in (first, second) if each.state == "running"), None))
        assert server.is_ready()
        lose(regrouped)
        until(lambda: not server.is_ready())


def held(server, body, headers=None):
    """A request's connection, once it has a few tokens and can get no more."""
    server.steps = 5
    connection = server.send(URL, body, headers)
    until(lambda: server.steps <= 0)
    return connection


def text(answer):
    return "".join(event["choices"][0]["text"] for event in answer.events)


def endings(folder):
    return [result.finish_reason for result in rayresume.open_run(folder).results()]


@pytest.mark.parametrize("body", [BODY, STREAM])
def test_a_client_that_leaves_frees_its_request(server, tmp_path, body):
    held(server, body).close()
    assert until(lambda: endings(tmp_path)) == ["cancelled"]
    assert server.manager.num_sequences == 0


def test_a_retry_joins_the_first_and_then_gets_the_journals_answer(server, tmp_path):
    first, second = held(server, STREAM, KEY), server.send(URL, STREAM, KEY).getresponse()
    first.close()
    third = server.send(URL, STREAM, KEY)
    server.steps = math.inf
    assert second.read().endswith(b"[DONE]\n\n")
    third, fourth = answer(third), server.ask(URL, dict(reversed(STREAM.items())), KEY)
    assert text(third) == text(fourth) == server.expected("a", 20)
    assert len({(event["id"], event["created"]) for event in third.events + fourth.events}) == 1
    assert endings(tmp_path) == ["length"]
    assert not any(b"order 66" in file.read_bytes() for file in Path(tmp_path).glob("log/*.jsonl"))


def test_simultaneous_retries_run_once(server, tmp_path):
    connections = [server.send(URL, BODY, KEY) for _ in range(2)]
    assert len({answer(connection).data for connection in connections}) == 1
    assert endings(tmp_path) == ["length"]


def test_a_key_is_refused_with_another_body(server):
    first = held(server, BODY, KEY)
    assert server.ask(URL, BODY | {"max_tokens": 21}, KEY).status == 422
    server.steps = math.inf
    assert answer(first).status == 200
    assert server.ask(URL, BODY | {"prompt": "b"}, KEY).json["error"]["code"] == "idempotency_key_reused"


def test_a_keyed_request_is_freed_if_nobody_comes_back(server, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "RETRY_WINDOW", 0.1)
    held(server, STREAM, KEY).close()
    until(lambda: endings(tmp_path))
    server.steps = math.inf
    assert text(server.ask(URL, STREAM, KEY)) == server.expected("a", 20)
    assert endings(tmp_path) == ["cancelled", "length"]


def test_a_full_server_refuses_all_but_retries(server):
    first = held(server, BODY | {"n": 2}, KEY)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.openai.completions.create(model="tiny", prompt="a", n=2)
    assert refusal.value.response.headers["retry-after"] == "1"
    retry = server.send(URL, BODY | {"n": 2}, KEY)
    server.steps = math.inf
    assert answer(first).json == answer(retry).json
    assert server.ask(URL, BODY | {"n": 3}).status == 200


def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(collector, "KEEP_ALIVE", 0.01)
    assert b": waiting\n" in held(server, STREAM).getresponse()


def test_a_restart_returns_continues_and_cancels(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Log, "MAX_ENTRIES", 3)  # so that answers are in results objects as well as in the log
    done = {f"done {number}": {"prompt": ["a", "b"], "max_tokens": number} for number in range(1, 6)}
    # The first prompt stops at once, so this request is half finished.
    with Local(llama, run_dir=str(tmp_path)) as server:
        split = {"prompt": ["b", "a"], "max_tokens": 9, "stop": server.expected("b", 2)}
        answers = {key: server.ask(URL, body, {"Idempotency-Key": key}).json for key, body in done.items()}
        cut = held(server, split, KEY)
        until(lambda: len(endings(tmp_path)) == 11)
        unkeyed = server.openai.completions.create(model="tiny", prompt="a", stream=True)
    assert answer(cut).status == 503
    with pytest.raises(openai.APIError, match="restarting"):
        list(unkeyed)

    with Local(llama, steps=0, run_dir=str(tmp_path)) as server:
        assert {key: server.ask(URL, body, {"Idempotency-Key": key}).json for key, body in done.items()} == answers
        assert server.ask(URL, BODY, KEY).status == 422
        until(lambda: len(endings(tmp_path)) == 12)
        server.steps = math.inf
        assert [choice["text"] for choice in server.ask(URL, split, KEY).json["choices"]] == [
            "",
            server.expected("a", 9),
        ]
        assert server.ask(URL, BODY).status == 200
    assert endings(tmp_path)[10:] == ["stop", "length", "cancelled", "length"]


def test_answers_expire_on_a_quiet_server(llama, tmp_path):
    with Local(llama, run_dir=str(tmp_path), keep_seconds=1) as server:
        began = time.time()
        assert server.ask(URL, BODY, KEY).status == 200
        until(lambda: list(tmp_path.glob("snapshots/*")) and not list(tmp_path.glob("results/*")))
        assert time.time() > began + 0.5
        assert endings(tmp_path) == []
        assert server.ask(URL, BODY | {"prompt": "b"}, KEY).status == 200


def test_a_server_that_loses_its_run_says_so(llama, server, tmp_path):
    waiting = held(server, BODY, KEY)
    with Local(llama, run_dir=str(tmp_path)) as refused:
        assert "is being run by" in str(refused.manager.error)
        assert refused.ask(URL, BODY).status == 503
    with Local(llama, run_dir=str(tmp_path), take_over=True) as successor:
        server.steps = math.inf
        assert answer(waiting).status == 503
        assert isinstance(server.manager.error, OwnershipError)
        assert not server.is_ready()
        assert successor.ask(URL, BODY, KEY).json["choices"][0]["text"] == server.expected("a", 20)


def test_an_unnamed_run_goes_with_its_server(llama):
    with Local(llama, options={"top_k": 7}) as server:
        assert server.ask(URL, BODY).status == 200
        assert rayresume.open_run(server.manager.url).status()["requests"]["done"] == 1
    with pytest.raises(rayresume.RayResumeError, match="no run"):
        rayresume.open_run(server.manager.url)

"""The Files and Batch API with OpenAI's client, vLLM's other endpoints, and draining."""

import asyncio
import gzip
import json
import math
import tempfile
from unittest import mock

import openai
import pytest

from rayresume import open_run
from rayresume.errors import StoreError
from rayresume.serve.batches import batches
from tests.gate import until
from tests.serve.local import Local, answer

COMPLETIONS = "/v1/completions"


def rows(count, **body):
    body = {"model": "tiny", "max_tokens": 5, "temperature": 0, **body}
    return [{"custom_id": f"c{n}", "url": COMPLETIONS, "body": {"prompt": f"Hi {n}", **body}} for n in range(count)]


def submit(server, content, name="rows.jsonl"):
    data = content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
    file = server.openai.files.create(file=(name, data), purpose="batch")
    return server.openai.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h")


def ended(server, batch):
    return until(lambda: (now := server.openai.batches.retrieve(batch.id)).status not in batches.OPEN and now)


def lines(server, file_id):
    return list(map(json.loads, server.openai.files.content(file_id).text.splitlines()))


def texts(server, batch):
    return [row["response"]["body"]["choices"][0]["text"] for row in lines(server, batch.output_file_id)]


def engine(server, replica=0):
    engine = server.manager.driver.fleet.replicas[replica].engine
    return getattr(engine, "scheduler", None) or engine._handle.server.engine.scheduler


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    limits = {"max_file_bytes": 50_000, "max_body_bytes": 5000, "max_sequences": 8}
    with Local(llama, api_key="k", run_dir=str(tmp_path_factory.mktemp("server") / "run"), **limits) as local:
        yield local


def test_files(server, tmp_path):
    files, data, name = server.openai.files, bytes(range(256)) * 100, f"../../..{tmp_path}/x.jsonl"
    made = [files.create(file=(name, data), purpose="batch") for _ in range(3)]
    assert (made[0].filename, made[0].bytes, list(tmp_path.iterdir())) == (name, len(data), [])
    assert files.retrieve(made[0].id) == made[0] and files.content(made[0].id).content == data
    assert list(files.list(limit=1, purpose="batch"))[:3] == made[::-1]
    assert files.delete(made[0].id).deleted
    for call in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError):
            call(made[0].id)
    assert server.ask("/v1/files/..%2Frun.json/content").status == 404
    for size in (50_001, 60_000):
        with pytest.raises(openai.APIStatusError, match="limit of 50000 bytes"):
            files.create(file=b"x" * size, purpose="batch")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        files.create(file=b"x", purpose="vision")
    for headers in ({}, {"Content-Type": "multipart/form-data; boundary=a"}):
        assert server.ask("/v1/files", b"junk", headers).status == 400


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_files_may_be_deleted_while_they_are_listed(server, order):
    files, seen = server.openai.files, []
    made = [files.create(file=b"x", purpose="batch").id for _ in range(5)]
    before = [file.id for file in files.list(order=order)]
    for file in files.list(limit=2, order=order):
        seen.append(file.id)
        if file.id in made and file.id != made[2]:
            files.delete(file.id)
    assert seen == before
    with pytest.raises(openai.BadRequestError):
        files.list(after="file-unknown")


def test_only_a_passing_fault_is_retried_and_no_batch_blocks_the_next(server):
    faults = [ValueError("a secret"), StoreError("down"), mock.DEFAULT]
    with (
        mock.patch.object(batches, "answers", wraps=batches.answers, side_effect=faults),
        mock.patch.object(batches, "RETRY_AFTER", 0),
    ):
        first, second = (ended(server, batch) for batch in [submit(server, rows(1)) for _ in range(2)])
    assert (first.status, first.errors.data[0].code, second.status) == ("failed", "server_error", "completed")
    assert "secret" not in first.errors.data[0].message and len(texts(server, second)) == 1


def test_a_batch_has_an_output_file_and_an_error_file(server):
    good = rows(30)
    bad = {
        "not served": {"body": {"prompt": "a", "model": "other"}},
        "endpoint": {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "a"}]}},
        "takes 8 at most": {"body": {"prompt": "a", "n": 9}},
        "too long": {"body": {"prompt": "a" * 600}},
        "beside the body": {"prompt": "a"},
    }
    batch = ended(server, submit(server, good + [{"custom_id": cause} | row for cause, row in bad.items()]))
    assert (batch.status, batch.request_counts.model_dump()) == (
        "completed",
        {"total": 35, "completed": 30, "failed": 5},
    )
    assert texts(server, batch) == [server.expected(row["body"]["prompt"], 5) for row in good]
    assert all(row["custom_id"] in row["error"]["message"] for row in lines(server, batch.error_file_id))
    assert next(iter(server.openai.batches.list())) == batch
    with pytest.raises(openai.ConflictError):
        server.openai.batches.cancel(batch.id)
    with pytest.raises(openai.NotFoundError):
        server.openai.batches.create(input_file_id="../run", endpoint=COMPLETIONS, completion_window="24h")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b"{}", mtime=0), "not JSON Lines"),
        (b'{"a": 1}', "no row has"),
        (rows(4), "limit of 3"),
    ],
)
def test_a_file_that_is_no_batch_fails_it(server, content, cause):
    with mock.patch.object(batches, "MAX_ROWS", 3):
        batch = ended(server, submit(server, content))
    assert batch.status == "failed" and cause in (message := batch.errors.data[0].message) and "/tmp" not in message


def test_a_batch_outlives_its_server_and_a_cancelled_one_keeps_what_it_has(llama, tmp_path):
    how = {"run_dir": str(tmp_path), "settings": {"max_live_requests": 2}}
    with Local(llama, steps=100, **how) as server:
        first, second, third = (submit(server, rows(12, max_tokens=20)) for _ in range(3))
        until(lambda: server.openai.batches.retrieve(first.id).request_counts.completed)
        assert server.openai.batches.cancel(third.id).status == "cancelled"
        with pytest.raises(openai.ConflictError):
            server.openai.files.delete(first.input_file_id)
    status = open_run(tmp_path / "batches" / first.id).status()
    assert 0 < status["requests"]["done"] < 12

    # Too few steps to run the first batch again from its start, and enough to begin the second
    with Local(llama, steps=230, **how) as server:
        assert texts(server, ended(server, first)) == [server.expected(f"Hi {n}", 20) for n in range(12)]
        until(lambda: server.openai.batches.retrieve(second.id).request_counts.completed)
        assert server.openai.batches.cancel(second.id).status in ("cancelling", "cancelled")
        second = ended(server, second)
        assert second.status == "cancelled" and 0 < len(texts(server, second)) == second.request_counts.completed < 12
        assert not engine(server).running and ended(server, third).output_file_id is None
    assert not list(tmp_path.glob("batches/*/run.json"))


def too_large(name):
    return {"custom_id": name, "body": {"prompt": "a" * 200}}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_row_that_does_not_fit_fails_alone_and_says_why(llama, monkeypatch, replicas):
    monkeypatch.setattr("rayresume.driver.run.MAX_SET_ASIDE", 2)  # so that the run stops several times
    grows = {"custom_id": "grows", "body": {"prompt": "a", "max_tokens": 300}}
    large = [too_large(f"large {n}") for n in range(20)]
    with Local(llama, settings={"kv_cache_bytes": 4096, "max_live_requests": 2, "replicas": replicas}) as server:
        batch = ended(server, submit(server, [grows, *large[:10], *rows(3), *large[10:]]))
        assert (batch.status, batch.errors) == ("completed", None)
        assert batch.request_counts.model_dump() == {"total": 24, "completed": 3, "failed": 21}
        assert texts(server, batch) == [server.expected(f"Hi {n}", 5) for n in range(3)]
        failed = lines(server, batch.error_file_id)
        assert [row["custom_id"] for row in failed] == [row["custom_id"] for row in [grows, *large]]
        assert all("kv_cache_bytes" in row["error"]["message"] for row in failed)


def test_the_cause_of_a_row_that_does_not_fit_outlives_the_server(llama, tmp_path):
    how = {"run_dir": str(tmp_path), "settings": {"kv_cache_bytes": 4096}}
    with mock.patch.object(batches, "answers", side_effect=StoreError("down")) as fault, Local(llama, **how) as server:
        batch = submit(server, [too_large("large"), *rows(1)])
        until(lambda: fault.called)
    with Local(llama, **how) as server:
        (failed,) = lines(server, ended(server, batch).error_file_id)
    assert failed["error"]["code"] == "cannot_run" and "kv_cache_bytes" in failed["error"]["message"]


def test_a_running_batch_has_no_temporary_file_that_a_kill_would_leave(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Local(llama, steps=1) as server:
        submit(server, rows(2))
        until(lambda: server.steps <= 0)
        assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    "settings", [{"max_live_requests": 4}, {"kv_cache_bytes": 30 << 10}, {"max_live_requests": 4, "replicas": 2}]
)
def test_interactive_requests_go_first(llama, settings):
    with Local(llama, steps=0, settings=settings) as server:
        batch = submit(server, rows(40, max_tokens=400, prompt="a" * 100))
        server.steps = 4
        until(
            lambda: server.steps <= 0 and all(engine(server, n).num_blocked for n in range(settings.get("replicas", 1)))
        )
        asked = server.send(COMPLETIONS, {"prompt": "b" * 100, "max_tokens": 5})
        queues = [engine(server, n) for n in range(settings.get("replicas", 1))]
        until(lambda: any(not each.is_background for one in queues for each in [*one.waiting, *one.running]))
        server.steps = 40  # far from the end of any row
        assert answer(asked).json["choices"][0]["text"] == server.expected("b", 5)
        server.openai.batches.cancel(batch.id)


def test_health_tokenize_and_detokenize(server):
    stock, chat = server.manager.driver.tokenizer.transformers, [{"role": "user", "content": "é"}]
    assert server.ask("/health", headers={"Authorization": ""}).status == 200
    reply = server.ask("/tokenize", {"model": "tiny", "prompt": "Hé", "return_token_strs": True}).json
    assert reply == {"count": 3, "max_model_len": 512, "tokens": stock.encode("Hé"), "token_strs": stock.tokenize("Hé")}
    assert server.ask("/detokenize", {"tokens": reply["tokens"]}).json == {"prompt": "Hé"}
    rendered = stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert server.ask("/tokenize", {"messages": chat}).json["tokens"] == rendered
    for path, body in [("/tokenize", {}), ("/tokenize", {"messages": [{}]}), ("/detokenize", {"tokens": [2**70]})]:
        assert server.ask(path, body).status == 400
    assert server.ask("/tokenize", {"prompt": "a"}, {"Authorization": ""}).status == 401


@pytest.mark.parametrize(("seconds", "steps", "status"), [(300, math.inf, 200), (0.05, 0, 503)])
def test_draining_answers_the_requests_under_way_and_takes_no_more(llama, seconds, steps, status):
    with Local(llama, steps=2, drain_seconds=seconds) as server:
        asked = server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 50})
        until(lambda: server.steps <= 0)
        drained = asyncio.run_coroutine_threadsafe(server.manager.drain(), server._loop)
        until(lambda: server.ask("/health").status == 503)
        assert server.ask(COMPLETIONS, {"prompt": "a"}).status == 503
        server.steps = steps
        assert answer(asked).status == status
        drained.result(60)

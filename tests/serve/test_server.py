"""The real command, on Ray Serve and real stages. The tests share one server and run in order."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import tritonclient.http as triton

import rayresume
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.source import open_source
from tests.gate import until
from tests.pipelines import stock_tokens
from tests.serve.local import Client
from tests.tiny import talking_model

HELLO = [{"role": "user", "content": "Hello"}]
LONG = 300  # tokens: far more than go by between a stream's first and a signal
TIMEOUT = 400


class Server(Client):
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            super().__init__(free.getsockname()[1], "sesame")
        self.model = talking_model(folder / "tiny", eos_token_id=None, max_position_embeddings=4096)
        self.run_dir, self.log = folder / "run", folder / "log"
        flags = ["--model", self.model, "--stages", "2", "--port", str(self.port), "--run-dir", self.run_dir]
        command, env = [sys.executable, "-m", "rayresume", "serve", *flags], {"RAYRESUME_API_KEY": "sesame"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
        self.tokenizer = load_tokenizer(open_source(self.model))

    def stock(self, prompt, count):
        return self.tokenizer.decode(*stock_tokens(self.model, [self.tokenizer.encode(prompt)], max_new_tokens=count))

    def status(self):
        return rayresume.open_run(self.run_dir).status()

    def stage(self, index):
        return until(lambda: self.status()["stages"][index]["workers"], TIMEOUT)[0]["pid"]

    def chat(self, count, **how):
        body = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": count, "stream": True}
        deltas = (chunk.choices[0].delta for chunk in self.openai.chat.completions.create(**body, **how))
        return (delta.content for delta in deltas if not delta.role)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    try:
        server.long = server.stock(HELLO, LONG)
        until(lambda: "Serving tiny" in server.log.read_text() or server.process.poll() is not None, TIMEOUT)
        assert server.is_ready(), server.log.read_text()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def test_both_clients_get_what_transformers_generates(server):
    reply = server.openai.completions.create(model="tiny", prompt="Once", max_tokens=12, temperature=0, logprobs=2)
    assert reply.choices[0].text == (expected := server.stock("Once", 12))
    assert len(reply.choices[0].logprobs.top_logprobs) == reply.usage.completion_tokens == 12

    tensor = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array(["Once"], object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("tiny", [tensor], parameters={"max_tokens": 12}, headers=dict(server.headers))
    assert result.as_numpy("text_output").tolist() == [expected.encode()]
    assert Client(server.port).ask("/v1/models").status == 401
    assert server.ask("/v1/completions", b" " * (3 << 20)).status == 413


def test_options_that_leave_no_token_are_the_clients_error(server):
    reply = server.ask("/v1/completions", {"prompt": "Once", "bad_words_ids": [[token] for token in range(256)]})
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert "rule out every token" in reply.json["error"]["message"]


def test_nothing_listens_beyond_loopback(server):
    sockets = [(each, process) for process in server.family() for each in process.net_connections()]
    listening = {each.laddr: process.name() for each, process in sockets if each.status == psutil.CONN_LISTEN}
    assert ("127.0.0.1", server.port) in listening
    loopback = ("127.0.0.1", "::ffff:127.0.0.1", "::1")
    assert {address: name for address, name in listening.items() if address.ip not in loopback} == {}


def test_a_client_that_leaves_frees_its_request(server):
    with server.openai.completions.create(model="tiny", prompt="Leaving", max_tokens=4000, stream=True) as stream:
        next(iter(stream))
    until(lambda: "cancelled" in [result.finish_reason for result in rayresume.open_run(server.run_dir).results()])


def test_a_stage_killed_in_mid_stream_is_a_pause(server):
    victim, done = server.stage(1), server.status()["requests"]["done"]
    stream = server.chat(LONG)
    first = next(stream)
    os.kill(victim, signal.SIGKILL)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit("".join, stream)
        until(lambda: server.ask("/v2/health/ready").status == 503)
        assert server.ask("/v2/health/live").status == 200
        assert server.status()["requests"]["done"] == done, "the kill came too late"
        assert first + rest.result() == server.long
    assert server.is_ready()
    assert [recovery["stage"] for recovery in until(lambda: server.status()["recoveries"])] == [1]
    until(lambda: "Stage 1 was lost" in server.log.read_text())


def test_a_killed_replica_is_replaced_and_a_retry_continues(server):
    key, stage, before = {"extra_headers": {"Idempotency-Key": "again"}}, server.stage(1), server.status()
    stream = server.chat(LONG, **key)
    heard = next(stream)
    os.kill(stage, signal.SIGSTOP)
    until(lambda: server.status()["tokens_committed"] > before["tokens_committed"])
    for pid in (before["owner"]["pid"], stage):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(Exception, match=r"(?i)connection|closed"):
        list(stream)

    until(lambda: server.status()["owner"] != before["owner"], TIMEOUT)
    assert "".join(server.chat(LONG, **key)) == server.long
    assert server.long.startswith(heard)
    assert server.status()["requests"]["total"] == before["requests"]["total"] + 1

    # The dead replica's placement groups would have kept their GPUs.
    gcs = next(process for process in server.family() if process.name() == "raylet").cmdline()
    address = next(flag for flag in gcs if flag.startswith("--gcs-address=")).partition("=")[2]
    states = (
        f"import ray; ray.init({address!r}); print(*(g['state'] for g in ray.util.placement_group_table().values()))"
    )
    listed = subprocess.run([sys.executable, "-c", states], capture_output=True, text=True, check=True).stdout
    assert sorted(listed.split()) == ["CREATED"] * 2 + ["REMOVED"] * 4  # each life had one for its whole pipeline too


def test_sigterm_drains_until_the_next_then_tells_clients_commits_and_leaves_nothing(server):
    family = server.family()
    stream = server.chat(4000, extra_headers={"Idempotency-Key": "last"})
    next(stream)
    server.process.terminate()
    until(lambda: server.ask("/health").status == 503)
    drained = server.status()["tokens_committed"]
    until(lambda: server.status()["tokens_committed"] > drained)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)
    assert server.process.wait(TIMEOUT) == 0
    status = server.status()
    assert (status["state"], status["requests"]["total"] - status["requests"]["done"]) == ("interrupted", 1)
    until(lambda: not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in family))
    assert all(line.startswith("rayresume: ") for line in server.log.read_text().splitlines()), server.log.read_text()

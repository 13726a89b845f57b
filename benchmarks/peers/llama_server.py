"""llama.cpp's server, on loopback. It starts with the first job, and sleeps between turns."""

import json
import socket
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.peers.contender import CONTEXT, Finished
from benchmarks.peers.jobs import Chat, Job

SLOTS = 16  # the requests that it runs at once
START_SECONDS = 60


class LlamaServer:
    def __init__(self, program: Path, options: Sequence[object]) -> None:
        self._command = [program, *options, "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT, "--no-kv-unified"]
        self._process: subprocess.Popen[bytes] | None = None
        self._port = 0
        self._opener = build_opener(ProxyHandler({}))

    def run_job(self, job: Job, chats: list[Chat]) -> Finished:
        if self._process is None:
            self._start()
        began = time.perf_counter()
        with ThreadPoolExecutor(2 * SLOTS) as clients:
            new_tokens = sum(clients.map(partial(self._answer, job), chats))
        return Finished(time.perf_counter() - began, new_tokens)

    def _answer(self, job: Job, chat: Chat) -> int:
        body = {"messages": chat, "temperature": 0, "max_tokens": job.new_tokens, "ignore_eos": job.ignores_eos}
        if job.labels:
            body["grammar"] = f"root ::= {' | '.join(map(json.dumps, job.labels))}"
        if job.schema:
            body["json_schema"] = job.schema
        return self._ask("v1/chat/completions", json.dumps(body).encode())["usage"]["completion_tokens"]

    def _ask(self, path: str, body: bytes | None = None) -> Any:
        request = Request(f"http://127.0.0.1:{self._port}/{path}", body, {"Content-Type": "application/json"})
        with self._opener.open(request) as response:
            return json.load(response)

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        command = [*self._command, "--host", "127.0.0.1", "--port", self._port, "--offline", "--log-disable"]
        self._process = subprocess.Popen(list(map(str, command)))
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self._ask("health")
                return
            except OSError:  # It is not listening yet, or is still loading.
                time.sleep(0.1)
        raise RuntimeError("llama-server did not start")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

"""The real application, request manager and journal on a loopback port, with `tests.instant`'s stages and no Ray."""

import asyncio
import contextlib
import http.client
import json
import math
import socket
import threading
from typing import NamedTuple
from unittest import mock

import openai
import uvicorn

from rayresume.serve import manager
from rayresume.serve.app import application
from rayresume.serve.config import configure
from tests.gate import until
from tests.instant import InstantDriver, InstantHandle, follow


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.data.splitlines() if line.startswith(b"data: {")]


class Client:
    def __init__(self, port, api_key=None):
        self.port, self.headers = port, {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "-", max_retries=0)

    def send(self, path, body=None, headers=None):
        """The connection, with its answer yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))
        return connection

    def ask(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self.ask("/v2/health/ready").status == 200


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


class Local(Client):
    """A context manager. The last stage answers only `steps` more steps, until that is raised again."""

    def __init__(self, model, steps=math.inf, driver=InstantDriver, **given):
        self.config, self.steps = configure(model=str(model), name="tiny", **given), steps
        self._driver_class = driver
        self._socket = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._socket.getsockname()[1], given.get("api_key"))

    def __enter__(self):
        self._started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        with mock.patch.object(manager, "Driver", self._driver):
            self._thread.start()
            self._started.wait()
            until(lambda: self.manager.ready or self.manager.error)
        return self

    def _driver(self, *args):
        driver = self._driver_class(*args)
        until(lambda: all(replica.is_ready for replica in driver.start().replicas))
        for last in (replica.stages[-1].handle for replica in driver.fleet.replicas):
            last.answer = lambda ref: asyncio.ensure_future(self._metered(InstantHandle.answer(None, ref)))
        return driver

    async def _metered(self, answer):
        while self.steps <= 0:
            await asyncio.sleep(0.005)
        self.steps -= 1
        return await answer

    async def _serve(self):
        self._loop, self.manager = asyncio.get_running_loop(), manager.RequestManager(self.config)
        self._server = uvicorn.Server(uvicorn.Config(application(self.manager), log_config=None, access_log=False))
        self._started.set()
        await asyncio.gather(self.manager.run(), self._server.serve([self._socket]))

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self.manager.stop)
        self._server.should_exit = True
        self._thread.join(60)
        assert not self._thread.is_alive()

    def expected(self, prompt, count):
        """The text that the instant model continues a prompt with."""
        tokenizer = self.manager.driver.tokenizer
        tokens = tokenizer.encode(prompt)[-1:]
        for _ in range(count):
            tokens.append(follow(tokens[-1]))
        return tokenizer.decode(tokens[1:])

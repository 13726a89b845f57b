"""The real driver, engine, stages and journal in one process, around a model that costs nothing.

`python -m tests.instant run ...` is the `rayresume` command with this driver.
"""

import asyncio
import copy
import secrets
from unittest import mock

import numpy as np

from rayresume.__main__ import main as command_main
from rayresume.aio import spawn
from rayresume.core.planning.partition import partition
from rayresume.core.request import Score
from rayresume.core.runner import RunnerInfo, Sample
from rayresume.core.stats import Metrics, Worker
from rayresume.driver.driver import Driver
from rayresume.engine.fleet.fleet import Fleet
from rayresume.engine.protocol import Invoke
from rayresume.engine.server import EngineServer
from rayresume.storage.store import open_store
from rayresume.worker.runner.budget import IDLE_BLOCKS
from rayresume.worker.stage import Stage


def follow(token):
    """The model: each token is followed by a letter or so of the byte tokenizer."""
    return (7 * token + 3) % 90


class InstantRunner:
    progress = 0

    def __init__(self, last, kv_cache_bytes=None):
        self.last, num_blocks = last, (kv_cache_bytes or 1 << 30) // 1024
        self.info = RunnerInfo(0, num_blocks, 1024, "float32", exact=True, max_idle_blocks=IDLE_BLOCKS)

    def start(self, spans, rows):
        output = self.run(spans, rows)
        return lambda: output

    def run(self, spans, rows):
        if rows is None:
            rows = np.array([t for span in spans for t in span.tokens[span.start : span.stop]], "<i4")[:, None]
        if not self.last:
            return rows.view(np.uint8)
        tokens, row, samples = rows.view("<i4")[:, 0].tolist(), -1, []
        for span in spans:
            row += span.stop - span.start
            chosen = [follow(tokens[row])] if span.samples else []
            samples.append(Sample(chosen, [Score(-1.0)] * len(chosen) * (span.context.options.logprobs is not None)))
        return samples

    def matcher(self, context): ...

    def fork(self, child, parent, length, copies): ...

    def free(self, key): ...

    def use_threads(self, count): ...


class InstantHandle:
    def __init__(self, stage):
        self.stage, self.info, self.workers = stage, stage.runner.info, [Worker(0, "node", 0, "name", "here")]
        self.client = self

    def step(self, step, inputs):
        return self.stage.step(step, lambda: inputs)

    def answer(self, ref):
        (answer := asyncio.get_running_loop().create_future()).set_result(ref)
        return answer

    async def ping(self, epoch):
        self.stage.flush()  # pings come as often as an actor writes
        return self.stage.ping(epoch)

    def __getattr__(self, name):
        """The rest of the protocol is either the stage's own method, or nothing to wait for."""

        async def call(*args):
            return getattr(self.stage, name, lambda: None)(*args)

        return call

    async def start(self): ...

    def stop(self): ...


class InstantEngine:
    """An engine that is reached through messages, as if it were in another process."""

    def __init__(self, server):
        self.server = server

    async def start(self):
        return Worker(0, "node", 0, "engine", "here")

    async def send(self, commands):
        await self.server.send([each if isinstance(each, Invoke) else copy.deepcopy(each) for each in commands])

    async def poll(self):
        return await self.server.poll()

    def stop(self):
        if self.server._invoked:
            self.server._invoked.cancel()


class InstantReservation:
    node = "node"

    def __init__(self, driver):
        self.driver, self.loss = driver, asyncio.get_running_loop().create_future()

    def launch(self, part):
        last = part.stage + 1 == part.num_stages
        output = None if last else self.driver.processor.shape.boundary(part.layers.stop)
        runner = self.driver.runner(part.layers, last)
        return InstantHandle(Stage(part.stage, runner, self.store, output, secrets.token_hex(6)))

    def store(self, run):
        return open_store(run.url, self.driver.settings.storage_options)

    async def lost(self):
        return await self.loss

    def release(self): ...


class InstantExecutor:
    spares_ready, room_for_a_stage = 0, "room"

    def __init__(self, driver, config):
        self.driver, self.config = driver, config

    async def run(self):
        await asyncio.Event().wait()

    async def reserve(self, count):
        return [InstantReservation(self.driver) for _ in range(count)]

    def launch_engine(self, replica, split, node):
        return InstantEngine(EngineServer(self.config.engine, self.driver.processor, split, Metrics()))

    def refill_spares(self): ...

    def close(self): ...


class InstantDriver(Driver):
    executor_class = InstantExecutor

    def runner(self, layers, last):
        return InstantRunner(last, self.settings.kv_cache_bytes)

    def start(self):
        if self.fleet is None:
            stages = self.settings.stages
            self._executor = self.background.submit(
                self._bring_up(partition(self.processor.shape, 2 if stages == "auto" else stages))
            )
            self._undo.callback(self._shut_down)
            self._executor.result()
        return self.fleet

    async def _bring_up(self, layers):
        config = self.fleet_config([layers])
        self.fleet = Fleet(executor := self.executor_class(self, config), config)
        self._work = spawn(self._run(self.fleet, executor))
        return executor


def main():
    with mock.patch("rayresume.driver.driver.Driver", InstantDriver):
        command_main()


if __name__ == "__main__":
    main()

"""The real driver, engine, stages and journal in one process, around a model that costs nothing.

`python -m tests.instant run ...` is the `rayresume` command with this driver.
"""

import asyncio
import secrets
from unittest import mock

import numpy as np

from rayresume.aio import spawn
from rayresume.core.partition import partition
from rayresume.core.request import Score
from rayresume.core.runner import RunnerInfo, Sample
from rayresume.core.scheduler import Scheduler
from rayresume.core.stats import Worker
from rayresume.engine.engine import Engine
from rayresume.engine.supervisor import Supervisor
from rayresume.entrypoints import cli
from rayresume.entrypoints.driver import Driver
from rayresume.storage.store import open_store
from rayresume.worker.budget import IDLE_BLOCKS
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

    def fork(self, child, parent, length, copies): ...

    def free(self, key): ...

    def use_threads(self, count): ...


class InstantHandle:
    def __init__(self, stage):
        self.stage, self.info, self.workers = stage, stage.runner.info, [Worker(0, "node", 0, "name", "here")]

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


class InstantExecutor:
    spares_ready = 0

    def __init__(self, driver, layers):
        self.driver, self.layers, self.settings = driver, layers, driver.settings

    def launch(self, index):
        last = index == len(self.layers) - 1
        output = None if last else self.driver.processor.shape.boundary(self.layers[index].stop)
        runner = self.driver.runner(self.layers[index], last)
        return InstantHandle(Stage(index, runner, self.store, output, secrets.token_hex(6)))

    def store(self, run):
        return open_store(run.url, self.settings.storage_options)

    def refill_spares(self): ...

    def close(self): ...


class InstantDriver(Driver):
    def runner(self, layers, last):
        return InstantRunner(last, self.settings.kv_cache_bytes)

    def start(self):
        if self.engine is None:
            stages = self.settings.stages
            self._executor = self.background.submit(
                self._bring_up(partition(self.processor.shape, 2 if stages == "auto" else stages))
            )
            self._undo.callback(self._shut_down)
            self._executor.result()
        return self.engine

    async def _bring_up(self, layers):
        settings = self.settings
        executor = InstantExecutor(self, layers)
        scheduler = Scheduler(layers, settings.max_live_requests, settings.max_batch_tokens, settings.prefix_cache)
        self.engine = Engine(Supervisor(executor, len(layers), settings.timeouts), scheduler)
        self._work = spawn(self._run(self.engine, executor))
        return executor


def main():
    with mock.patch("rayresume.entrypoints.driver.Driver", InstantDriver):
        cli.main()


if __name__ == "__main__":
    main()

"""A pipeline with a real model whose stages are in this process, for tests that need no actors."""

import asyncio
from unittest import mock

import rayresume
from rayresume.executor.interface import StageLostError
from rayresume.worker.loading import load
from tests.instant import InstantDriver


class LocalDriver(InstantDriver):
    def runner(self, layers, last):
        return load(self.source, self.worker_config(layers, 0.5))


def pipeline(model, **settings):
    with mock.patch("rayresume.entrypoints.pipeline.Driver", LocalDriver):
        return rayresume.Pipeline(model, progress=False, **{"stages": 2, "max_batch_tokens": 48} | settings)


def losing(pipe, stage, at):
    """Have a stage lost, once, when the last stage is sent a piece that starts `at` a position, or in a range."""
    stages = pipe._driver.fleet.replicas[0].stages
    supervisor, last = stages[stage], stages[-1].handle
    handle, step = supervisor.handle, last.step

    def watched(sent, inputs):
        if any(start in (at if isinstance(at, range) else [at]) for _, start, *_ in sent.pieces):
            supervisor.lose(handle, StageLostError("lost"))
        return step(sent, inputs)

    last.step = watched


def holding(pipe, at):
    """Have the last stage never answer once it is sent position `at`."""
    last = pipe._driver.fleet.replicas[0].stages[-1].handle
    step, answer = last.step, last.answer
    last.step = lambda sent, inputs: None if any(piece[1] >= at for piece in sent.pieces) else step(sent, inputs)
    last.answer = lambda ref: asyncio.Future() if ref is None else answer(ref)

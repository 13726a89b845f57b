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
    settings = {"stages": 2, "max_batch_tokens": 48} | settings
    with mock.patch("rayresume.entrypoints.pipeline.Driver", LocalDriver):
        return rayresume.Pipeline(model, progress=False, **settings)


def losing(pipe, stage, at):
    """Have a stage lost, once, when the last stage is sent a piece that starts `at` a position, or in a range."""
    stages = pipe._driver.fleet.replicas[0].stages
    supervisor = stages[stage]
    handle = supervisor.handle
    last = stages[-1].handle
    step = last.step
    positions = at if isinstance(at, range) else [at]

    def watched(sent, inputs):
        if any(start in positions for _, start, *_ in sent.pieces):
            supervisor.lose(handle, StageLostError("lost"))
        return step(sent, inputs)

    last.step = watched


def holding(pipe, at):
    """Have the last stage never answer once it is sent position `at`."""
    last = pipe._driver.fleet.replicas[0].stages[-1].handle
    step = last.step
    answer = last.answer

    def step_unless_held(sent, inputs):
        if any(start >= at for _, start, *_ in sent.pieces):
            return None
        return step(sent, inputs)

    def answer_unless_held(ref):
        return asyncio.Future() if ref is None else answer(ref)

    last.step = step_unless_held
    last.answer = answer_unless_held

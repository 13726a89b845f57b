"""Stages in one process, driven by the scheduler."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

from rayresume.core.messages import PLACEHOLDER, Boundary, Failure, Open, RunRef, Step, StepOutput
from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import CacheKind, SequenceInfo
from rayresume.errors import StoreError, StoreRefusedError
from rayresume.executor.ray.stage_handle import RayStageClient
from rayresume.executor.ray.wire import unpack
from rayresume.worker.stage import Stage
from tests.simulation.model import FakeRunner, shape

OPEN = Open(1, SequenceInfo(Options(max_new_tokens=9), PromptLayout(6)), [1, 2, 3, 4, 5, 6], [0], None)


def stage_holding_four(index=0, cache_kind=CacheKind.POSITIONS):
    stage = Stage(index, FakeRunner(shape(), range(index, index + 1), cache_kind=cache_kind), None, None, "writer")
    assert isinstance(run(stage, 0, 4, ops=[OPEN], upstream=boundary(0, 4) if index else None), Boundary)
    return stage


def boundary(start, stop):
    return Boundary({}, [(1, start, stop)], np.zeros((stop - start, 8), np.uint8))


def run(stage, start, stop, key=1, epoch=0, ops=(), upstream=None, tokens=None):
    piece = (key, start, tokens or OPEN.tokens[start:stop], 0, 0)
    inputs = [upstream] if upstream else []
    return stage.step(Step(epoch, ops, [piece], {}, {}, 1), lambda: inputs)


@pytest.mark.parametrize(
    ("stage", "step"),
    [
        ({}, {"start": 5, "stop": 6}),
        ({}, {"start": 4, "stop": 5, "key": 2}),
        ({"cache_kind": CacheKind.STATE}, {"start": 3, "stop": 5}),
        ({"index": 1}, {"start": 4, "stop": 6, "upstream": boundary(5, 6)}),
        ({}, {"start": 4, "stop": 5, "tokens": PLACEHOLDER}),
    ],
    ids=["a gap", "an empty cache", "recurrent state cut back", "rows for other positions", "a token never sampled"],
)
def test_input_that_does_not_continue_the_cache_is_never_computed(stage, step):
    stage = stage_holding_four(**stage)
    answer = run(stage, **step)
    assert answer.kind == "error" and "PositionError" in answer.message
    assert stage.ping().tokens_computed == 4


def test_a_step_of_an_earlier_epoch_is_dropped():
    stage = stage_holding_four()
    stage.ping(epoch=1)
    assert run(stage, 4, 5) == Failure(0, "stale")
    assert stage.sync(1, [OPEN]) == {1: 4}


def test_a_report_counts_only_positions_that_match_the_engines_tokens_and_blocks():
    stage = stage_holding_four()
    assert stage.sync(1, [OPEN._replace(tokens=[1, 2, 0, 4])]) == {1: 2}
    assert stage.sync(1, [OPEN._replace(blocks=[1])]) == {1: 0}
    assert stage.sync(2, []) == {} and not stage.sequences


@pytest.mark.parametrize(("error", "sees"), [(StoreRefusedError("no credentials"), False), (StoreError("down"), True)])
def test_a_store_that_refuses_a_stage_is_not_shared_and_one_that_is_down_may_be(error, sees):
    stage = Stage(0, FakeRunner(shape(), range(1)), lambda _: Mock(get=Mock(side_effect=error)), None, "writer")
    assert stage.sees(RunRef("id", "url")) is sees


def test_an_encoder_stage_takes_a_placeholder_at_any_position():
    stage = Stage(0, FakeRunner(shape(encoder_layers=2), range(1)), None, None, "writer")
    step = Step(0, [OPEN], [(1, 6, PLACEHOLDER, 1, 0)], {}, {}, 1)
    assert stage.step(step, lambda: [StepOutput({1: 5}, {})]).layout == [(1, 6, 7)]


def test_a_stage_holds_only_what_all_of_its_ranks_hold():
    healthy = stage_holding_four()
    failed = stage_holding_four()

    def actor(stage):
        async def call(method, epoch, packed, stages_on_host):
            return stage.sync(epoch, unpack(packed), stages_on_host)

        return Mock(call=call)

    client = RayStageClient([actor(healthy), actor(failed)], [], healthy.runner.info)
    assert asyncio.run(client.sync(1, [OPEN], 1)) == {1: 4}
    assert run(failed, 5, 6, epoch=1).kind == "error"
    assert asyncio.run(client.sync(2, [OPEN], 1)) == {1: 0}
    assert all(isinstance(run(rank, 0, 6, epoch=2), Boundary) for rank in (healthy, failed))

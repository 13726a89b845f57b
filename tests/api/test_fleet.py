"""Replicas on a real cluster. The tests are one story, in which the fleet shrinks and grows back."""

import asyncio
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import ray

import rayresume
from rayresume import RayResumeError, Request, chaos
from rayresume.aio import spawn
from rayresume.engine.fleet import balancing
from rayresume.executor.ray import ray_private
from rayresume.executor.ray.allocator import Allocator
from tests import in_process, raylets
from tests.api import driver_script
from tests.gate import Gate, until
from tests.pipelines import disturbed, stock_tokens, survived

PROMPTS = [[(7 * n + at) % 256 for at in range(10 + n)] for n in range(4)]
OPTIONS = {"max_new_tokens": 50, "logprobs": 0}


@pytest.fixture(scope="module")
def nodes():
    with raylets.cluster(gpu_nodes=4) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def pipe(nodes, llama):
    settings = {"replicas": 2, "stages": 2, "min_stages": 1, "resplit_timeout": 1, "prefix_cache": False, "spares": 0}
    with rayresume.Pipeline(llama, **settings) as pipe:
        until(lambda: states(pipe) == ["running", "running"])
        yield pipe


@pytest.fixture(scope="module")
def lone(llama):
    with in_process.pipeline(llama) as lone:
        yield lone


@pytest.fixture(scope="module")
def expected(llama, lone):
    results = lone.generate(PROMPTS, **OPTIONS)
    assert [result.token_ids for result in results] == stock_tokens(llama, PROMPTS, max_new_tokens=50)
    return results


def states(pipe):
    return [replica.state for replica in pipe.stats().replicas]


def workers(pipe):
    return [[stage.workers and stage.workers[0] for stage in replica.stages] for replica in pipe.stats().replicas]


def running(pipe):
    (replica,) = (replica for replica in pipe.stats().replicas if replica.state == "running")
    return replica


def halted(pipe, fault, **options):
    """With the fault in mid-sequence, once the driver has heard of the tokens so far."""

    def when_reported():
        clients = [replica.engine for replica in pipe._driver.fleet.replicas if replica.is_ready]
        until(lambda: all(any(len(each.sequences[0].tokens) > 25 for each in list(c.requests)) for c in clients))
        fault()

    return disturbed(pipe, when_reported, PROMPTS, at=30, **OPTIONS, **options)


def test_every_kind_of_request_gets_the_bits_of_a_lone_replica(pipe, lone, expected):
    stop = next(letter for letter in expected[3].text[5:] if letter.isascii())
    kinds = [{}, {"temperature": 1.0, "num_return_sequences": 2}, {"num_beams": 3}, {"stop": stop}]
    kinds += [{"prompt_logprobs": 1, "max_new_tokens": 0}, {"logits_processor": [lambda _, scores: -scores]}]
    kinds += [{"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}, "temperature": 1.0}]
    requests, options = [Request(PROMPTS[n % 4], **kind) for n, kind in enumerate(kinds)], OPTIONS | {"seed": 3}
    results = pipe.generate(requests, **options)
    assert results == lone.generate(requests, **options) and results[3].finish_reason == "stop"
    assert isinstance(results[-1].parsed, list)
    assert "".join(chunk.text for chunk in pipe.stream(PROMPTS[0], **options)) == results[0].text

    stats = pipe.stats()
    own_node = ray.get_runtime_context().get_node_id()
    assert stats.exact and stats.stages == stats.replicas[0].stages
    assert all(each.requests_done > 1 and each.engine.node == own_node for each in stats.replicas)
    with pytest.raises(RayResumeError, match="needs replicas=1"):
        pipe.as_transformers()


def test_a_failed_look_at_the_nodes_stops_nothing(pipe, expected):
    with mock.patch.object(ray_private, "draining_nodes", side_effect=ConnectionError) as look:
        until(lambda: look.call_count > 1)
    assert pipe.generate(PROMPTS, **OPTIONS) == expected


def test_an_engine_dies_and_its_stages_stay(pipe, lone):
    before, engine = workers(pipe), pipe.stats().replicas[1].engine

    def fault():
        os.kill(engine.pid, signal.SIGKILL)
        until(lambda: pipe.stats().recoveries)

    grammar = {"regex": r"([a-z]{3}-\d{2} ){7}"}
    assert halted(pipe, fault, **grammar) == lone.generate(PROMPTS, **OPTIONS, **grammar)
    until(lambda: states(pipe) == ["running", "running"])
    (recovery,) = pipe.stats().recoveries
    assert (recovery.stage, recovery.replica, recovery.moved, workers(pipe)) == (None, 1, 2, before)
    assert pipe.stats().replicas[1].engine.pid != engine.pid


@pytest.fixture
def none_is_slow(monkeypatch):
    """`survived` brakes a replica, and its request would then be moved to the one that has just recovered."""
    monkeypatch.setattr(balancing, "SLOW", math.inf)


@pytest.mark.usefixtures("none_is_slow")
def test_a_replica_that_loses_its_first_node_is_mended_in_place(pipe, nodes, llama):
    (lost, kept), _ = workers(pipe)
    nodes.add(num_gpus=1)
    recovery, repeated = survived(pipe, llama, lambda: nodes.remove(lost.node), stage=0)
    assert not recovery.handed_over and workers(pipe)[0][1] == kept
    assert repeated <= 2  # the tokens whose answers were in flight


@pytest.mark.usefixtures("none_is_slow")
def test_a_stage_on_a_draining_node_hands_over(pipe, nodes, llama):
    _, (kept, leaving) = workers(pipe)
    new = nodes.add(num_gpus=1).node_id
    recovery, repeated = survived(pipe, llama, lambda: nodes.drain(leaving.node), stage=1)
    assert (recovery.handed_over, recovery.recomputed, repeated) == (True, 0, 0) and recovery.replayed > 40
    assert workers(pipe)[1][0] == kept and workers(pipe)[1][1].node == new


def test_two_replicas_that_each_lose_a_node_regroup_into_one(pipe, nodes, expected, tmp_path):
    (first, kept_last), (kept_first, last) = workers(pipe)

    def fault():
        assert chaos.freeze(tmp_path, stage=1, seconds=0, replica=1).pid == last.pid
        nodes.remove(first.node)
        nodes.drain(last.node, seconds=1)
        until(lambda: [kept_first, kept_last] in workers(pipe))

    assert halted(pipe, fault, run_dir=tmp_path) == expected
    assert sorted(states(pipe)) == ["running", "waiting"] and running(pipe).stages[1].tokens_replayed > 25
    recoveries = rayresume.open_run(tmp_path).status()["recoveries"]
    assert "its node is being drained" in [one["cause"] for one in recoveries]
    assert any(one["moved"] and one["recomputed"] > 25 for one in recoveries)


def test_the_last_survivor_resplits(pipe, nodes, expected):
    survivor, other = (stage.workers[0].node for stage in running(pipe).stages)

    def fault():
        nodes.remove(other)
        until(lambda: len(pipe.stats().stages) == 1)

    assert halted(pipe, fault) == expected
    assert [stage.workers[0].node for stage in running(pipe).stages] == [survivor]


def test_the_fleet_grows_back(pipe, nodes, expected):
    def fault():
        nodes.add(num_gpus=3)
        until(lambda: len(pipe.stats().stages) == 2)

    assert halted(pipe, fault) == expected
    until(lambda: states(pipe) == ["running", "running"])
    before = [replica.requests_done for replica in pipe.stats().replicas]
    assert pipe.generate(PROMPTS, **OPTIONS) == expected
    assert [replica.requests_done - done for replica, done in zip(pipe.stats().replicas, before, strict=True)] == [2, 2]


def test_room_comes_whole_or_not_at_all_and_on_few_nodes(pipe):
    pipe.close()
    until(lambda: ray.available_resources().get("GPU") == 4)

    async def two_jobs():
        """Each would take far more than there is."""
        jobs = [Allocator(gpus=1, ranks=1) for _ in range(2)]
        asked = {spawn(job.reserve(3)) for job in jobs for _ in range(20)}
        for _ in range(2):
            (granted,), asked = await asyncio.wait(asked, timeout=60, return_when=asyncio.FIRST_COMPLETED)
            groups, places = zip(*granted.result(), strict=True)
            assert len(groups) == 3 and len(set(places)) == 1
            await asyncio.to_thread(until, lambda: ray.available_resources().get("GPU") == 1)
            for group in groups:
                ray.util.remove_placement_group(group)
        for job in jobs:
            job.close()

    asyncio.run(two_jobs())
    until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"})


@pytest.mark.slow
def test_a_driver_killed_under_three_replicas_resumes_under_one(nodes, llama, lone, tmp_path):
    gate, run_dir, settings = (
        Gate(tmp_path, 40),
        tmp_path / "run",
        {"replicas": "auto", "max_live_requests": 1, "spares": 0},
    )
    arguments = [llama, run_dir, "1", tmp_path, "40", json.dumps(settings)]
    command, root = [sys.executable, "-m", "tests.api.driver_script", *arguments], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=os.environ | {"RAY_ADDRESS": nodes.cluster.address}) as driver:
        try:
            until(lambda: gate.reached.exists() or driver.poll() is not None)
            status = rayresume.open_run(run_dir).status
            until(lambda: status()["tokens_committed"] >= 3 * 25)  # each of three requests is held on its own replica
            assert len(status()["replicas"]) == 3
        finally:
            driver.kill()
    gate.open()
    prompts, options = driver_script.PROMPTS, driver_script.OPTIONS | {"logits_processor": [gate]}
    with rayresume.Pipeline(llama, stages=1) as one:
        assert one.generate(prompts, run_dir, take_over=True, **options) == lone.generate(prompts, **options)
    assert len(status()["replicas"]) == 1

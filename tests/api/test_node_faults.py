"""A lone replica on a cluster whose nodes come and go."""

import subprocess
import time

import pytest
import ray

import rayresume
from rayresume import RayResumeError, chaos
from tests import raylets
from tests.cluster.metadata import metadata_service
from tests.gate import until
from tests.pipelines import disturbed, stage_actors, stock_tokens, survived

PROMPTS = [[(7 * n + at) % 256 for at in range(10 + n)] for n in range(3)]


@pytest.fixture(scope="module")
def nodes():
    with raylets.cluster(gpu_nodes=2) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def pipe(nodes, llama):
    with rayresume.Pipeline(llama, stages=2) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def expected(llama):
    return stock_tokens(llama, PROMPTS, max_new_tokens=50)


def tokens(results):
    return [result.token_ids for result in results]


def node_of(pipe, stage):
    return pipe.stats().stages[stage].workers[0].node


def test_each_stage_gets_a_gpu_and_one_more_would_be_too_many(pipe, llama):
    assert node_of(pipe, 0) != node_of(pipe, 1) and ray.cluster_resources()["GPU"] == 2
    until(lambda: "GPU" not in ray.available_resources())
    with pytest.raises(RayResumeError, match="Too few GPUs: 3 stages of 1 need 3"):
        rayresume.Pipeline(llama, stages=3)


def test_without_capacity_a_run_stops_after_its_time_and_can_be_resumed(pipe, llama, expected, tmp_path):
    with pytest.raises(RayResumeError, match="waiting 3 s for a node with 0.5 free GPU") as stopped:  # noqa: RUF043
        rayresume.generate(llama, PROMPTS, gpus_per_stage=0.5, capacity_timeout=3, run_dir=tmp_path, max_new_tokens=50)
    assert stopped.value.exit_code == 75 and rayresume.open_run(tmp_path).status()["state"] == "interrupted"
    assert tokens(pipe.generate(PROMPTS, tmp_path, max_new_tokens=50)) == expected


def test_a_spare_takes_over_the_gpu_of_a_dead_process(pipe, expected, tmp_path, monkeypatch):
    until(lambda: pipe.stats().spares_ready == 2)  # By default, each GPU node has one.
    spares = {name for name in stage_actors() if "-spare-" in name}
    (old,) = pipe.stats().stages[0].workers
    monkeypatch.setattr(chaos.socket, "gethostname", lambda: "another machine")  # so that chaos goes through Ray

    def fault():
        assert chaos.kill(tmp_path, stage=0).pid == old.pid

    assert tokens(disturbed(pipe, fault, PROMPTS, at=30, run_dir=tmp_path, max_new_tokens=50)) == expected
    (new,) = pipe.stats().stages[0].workers
    assert "-spare-" in new.name and new.node == old.node and ray.cluster_resources()["GPU"] == 2

    (refill,) = until(lambda: {name for name in stage_actors() if "-spare-" in name} - spares)
    assert ray.get(ray.get_actor(refill, namespace="rayresume").location.remote()).node == old.node


def test_a_stage_whose_node_dies_waits_for_another_and_says_so(pipe, nodes, expected, tmp_path):
    def fault():
        nodes.remove(old)
        wanted = "a node with 1 free GPU for stage 1"
        until(lambda: rayresume.open_run(tmp_path).status()["waiting_for"] == wanted)
        joined.append(nodes.add(num_gpus=1).node_id)

    old, joined = node_of(pipe, 1), []
    assert tokens(disturbed(pipe, fault, PROMPTS, at=30, run_dir=tmp_path, max_new_tokens=50)) == expected
    assert [node_of(pipe, 1)] == joined and pipe.stats().stages[1].tokens_replayed > 30


def spot_notice(nodes, node):
    """AWS's notice, from a stand-in, through the watcher that a cluster's nodes run."""
    with metadata_service() as metadata:
        metadata.interrupt(int(time.time()) + 600)
        subprocess.run([*metadata.watcher("aws", nodes.cluster.address), f"--node-id={node}"], check=True, timeout=120)


@pytest.mark.parametrize(("stage", "warn"), [(0, raylets.Nodes.drain), (1, spot_notice)])
def test_a_stage_on_a_draining_node_hands_over_while_the_pipeline_works(pipe, nodes, llama, stage, warn):
    old = node_of(pipe, stage)
    new = nodes.add(num_gpus=1).node_id
    recovery, repeated = survived(pipe, llama, lambda: warn(nodes, old), stage)
    assert (recovery.handed_over, recovery.cause, repeated) == (True, "its node is being drained", 0)
    assert recovery.replayed + recovery.recomputed > 2 * 40 and node_of(pipe, stage) == new
    until(lambda: old not in {node["NodeID"] for node in ray.nodes() if node["Alive"]})  # Ray ends it once it is idle.

"""`chaos`, on processes that stand in for a run's actors. tests/api strikes real ones."""

import signal
import socket
import subprocess
import time

import pytest

from rayresume import RayResumeError, chaos
from tests.commands import interrupted, questions, rayresume, say, unclose


@pytest.fixture
def start():
    started = []

    def start(name="ray::StageActor"):
        started.append(subprocess.Popen([name, "600"], executable="sleep"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def replica_on(*processes):
    """A replica as status.json lists it, with one process for each stage."""
    return {"stages": [{"workers": [{"pid": process.pid, "host": socket.gethostname()}]} for process in processes]}


@pytest.fixture
def running(llama, tmp_path):
    """Gives a run whose status says that one replica is running on the given processes."""
    run = tmp_path / "run"
    interrupted(20, "-m", llama, "-i", questions(tmp_path / "in.jsonl", 60), "--max-new-tokens", 2, "--run-dir", run)
    unclose(run)

    def running(*processes):
        replica = replica_on(*processes)
        say(run, updated=time.time() + 600, stages=replica["stages"], replicas=[replica])
        return run

    return running


def test_only_the_chosen_stage_is_killed(running, start):
    spared = start()
    chosen = start()
    outcome = rayresume("chaos", running(spared, chosen), "--stage", 1, "--every", 0, "--count", 1)
    assert outcome.out == f"kill stage 1: process {chosen.pid} on {socket.gethostname()}\n"
    assert chosen.wait(60) == -signal.SIGKILL and spared.poll() is None


def test_only_the_chosen_replica_is_struck(running, start):
    spared = start()
    chosen = start()
    run = running(spared)
    say(run, replicas=[replica_on(spared), replica_on(chosen)])
    strikes = list(chaos.run(run, every=0, count=8, actions=["freeze"], freeze_seconds=0, seed=1))
    assert {(strike.replica, strike.pid) for strike in strikes} == {(0, spared.pid), (1, chosen.pid)}
    outcome = rayresume("chaos", run, "--replica", 1, "--every", 0, "--count", 1)
    assert outcome.out.startswith(f"kill stage 0 of replica 1: process {chosen.pid} ")
    assert chosen.wait(60) == -signal.SIGKILL and spared.poll() is None


def test_the_seed_decides_the_strikes(running, start):
    run = running(start(), start(), start())
    flags = ["--action", "freeze", "--freeze-seconds", 0, "--every", 0, "--count", 12]
    first, again, other = (rayresume("chaos", run, *flags, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other and all(f"freeze stage {stage}" in first for stage in range(3))


def test_a_process_that_has_inherited_an_actors_number_is_left_alone(running, start):
    stranger = start("editor")
    with pytest.raises(RayResumeError, match="in vain for stage 0"):
        chaos.kill(running(stranger), patience=1)
    assert stranger.poll() is None


@pytest.mark.parametrize(
    ("flag", "named"), [("--stage=1", "stages 0 to 0"), ("--replica=1", "replicas 0 to 0"), ("--action=melt", "melt")]
)
def test_bad_flags_strike_nothing(running, start, flag, named):
    actor = start()
    outcome = rayresume("chaos", running(actor), flag, "--every", 0)
    assert outcome.code == 2 and named in outcome.err and actor.poll() is None

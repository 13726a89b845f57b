"""A large fleet on a simulated clock: `python -m benchmarks.fleet`.

The fleet, router, supervisors, engines and schedulers are the product's. A GPU is two stated times, for a step and for
a load, which are about those of a quarter of a 70B model on an L40S. Each machine has one GPU. There is no journal, so
a request that moves is recomputed, which costs the GPUs as much as a replay.
"""

import argparse
import asyncio
import contextlib
import logging
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

from rayresume.aio import now, spawn
from rayresume.core import topology
from rayresume.core.messages import StageStatus, StepOutput
from rayresume.core.options import Options
from rayresume.core.request_state import RequestListener
from rayresume.core.runner import RunnerInfo
from rayresume.core.stats import Metrics, Worker
from rayresume.engine.engine import EngineConfig
from rayresume.engine.fleet.fleet import Fleet, FleetConfig
from rayresume.engine.fleet.supervisor import Supervisor
from rayresume.engine.remote_client import RemoteEngineClient
from rayresume.engine.server import EngineServer
from rayresume.inputs.admission import InputProcessor
from tests.instant import InstantEngine
from tests.simulation import model
from tests.simulation.clock import Jump

SCALE = 8  # real requests that one simulated request stands for, which makes this so much quicker
STEP, POSITION, ENGINE_START, HOP = 0.05, 0.00018 * SCALE, 2.0, 0.001  # seconds
LIFETIME, AWAY = 3600.0, 300.0  # of a machine, in seconds: the first on average
STAGES, WARM_UP = 4, 200.0
PROMPT, NEW_TOKENS = 256, (128, 384)
ENGINE = EngineConfig(max_sequences=256 // SCALE, max_batch_tokens=512 // SCALE, prefix_cache=False)
SPLIT, PROCESSOR = [range(n, n + 1) for n in range(STAGES)], InputProcessor(model.shape(), 1024)


class Stage:
    """A ref is the time at which an answer is ready, with its step."""

    info, workers = RunnerInfo(0, 1 << 14, 0, "bfloat16", exact=True), (Worker(0, "", 0, "", ""),)

    def __init__(self, machine: "Machine") -> None:
        self.client, self._machine, self._busy_until = self, machine, 0.0

    def step(self, step: Any, inputs: list) -> tuple[float, Any]:
        start = max(now(), self._busy_until, *(ready + HOP for ready, _ in inputs))
        seconds = STEP + POSITION * sum(len(piece[2]) for piece in step.pieces) if step.pieces else 0
        self._busy_until = start + (seconds if self._machine.is_alive else 1e9)
        return self._busy_until, step

    def answer(self, ref: tuple[float, Any]) -> asyncio.Future:
        answer, output = asyncio.Future(), StepOutput({piece[0]: 1 for piece in ref[1].pieces if piece[3]}, {})
        answer.get_loop().call_at(ref[0] + HOP, lambda: answer.done() or answer.set_result(output))
        return answer

    async def sync(self, epoch: int, sequences: list, stages_on_host: int) -> dict[int, int]:
        self._busy_until = 0
        return {each.key: 0 for each in sequences}

    async def load(self) -> None:
        await asyncio.sleep(self._machine.cloud.load)

    async def ping(self, epoch: int) -> StageStatus:
        return StageStatus()

    async def start(self) -> None: ...

    async def flush(self) -> None: ...

    def stop(self) -> None: ...


class Engine(InstantEngine):
    async def start(self) -> Worker:
        await asyncio.sleep(ENGINE_START)
        return await super().start()

    async def send(self, commands: list) -> None:
        await self.server.send(commands)


class Machine:
    def __init__(self, cloud: "Cloud") -> None:
        self.cloud, self.node, self.is_alive, self._is_known_dead = cloud, str(id(self)), True, asyncio.Event()
        cloud.alive.append(self)
        cloud.free.append(self)

    def die(self) -> None:
        self.is_alive = False
        self.cloud.alive.remove(self)
        self.cloud.free = [machine for machine in self.cloud.free if machine is not self]
        asyncio.get_running_loop().call_later(self.cloud.unnoticed, self._is_known_dead.set)

    def launch(self, part: Any) -> Stage:
        return Stage(self)

    async def lost(self) -> str:
        await self._is_known_dead.wait()
        return "its node died"

    def release(self) -> None:
        self.cloud.free += [self] * self.is_alive


class Cloud:
    spares_ready, room_for_a_stage = 0, "a machine"

    def __init__(self, load: float, unnoticed: float) -> None:
        self.load, self.unnoticed = load, unnoticed
        self.alive: list[Machine] = []
        self.free: list[Machine] = []

    async def reserve(self, count: int) -> list[Machine]:
        while len(self.free) < count:
            await asyncio.sleep(0.5)
        return [self.free.pop() for _ in range(count)]

    def launch_engine(self, replica: int, split: list[range], node: str) -> Engine:
        return Engine(EngineServer(ENGINE, PROCESSOR, split, Metrics()))

    def refill_spares(self) -> None: ...

    async def churn(self, rng: random.Random) -> None:
        """One machine's place. It starts at a random point of its cycle."""
        await asyncio.sleep(rng.uniform(0, AWAY) if rng.random() < AWAY / (LIFETIME + AWAY) else 0)
        while True:
            machine = Machine(self)
            await asyncio.sleep(rng.expovariate(1 / LIFETIME))
            machine.die()
            await asyncio.sleep(AWAY)


class Job(RequestListener):
    """Endless, with as many requests unanswered as a call keeps."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._rng, self._live, self._finished_tokens = fleet, random.Random(0), set(), 0
        for _ in range(2 * (1 + len(fleet.replicas)) * ENGINE.max_sequences):
            self._add()

    def _add(self) -> None:
        request = PROCESSOR.request([1] * PROMPT, Options(max_new_tokens=self._rng.randint(*NEW_TOKENS)))
        self._live.add(request)
        self._fleet.router.add(request, self, None, 0)

    def on_finished(self, request: Any) -> None:
        self._live.remove(request)
        self._finished_tokens += request.options.max_new_tokens
        asyncio.get_running_loop().call_soon(self._add)

    @property
    def tokens(self) -> int:
        return SCALE * (self._finished_tokens + sum(len(each.sequences[0].tokens) - PROMPT for each in self._live))


def restarting_replicas(gpus: int) -> contextlib.ExitStack:
    """A broken replica keeps its GPUs, waits for those it lacks, and loads again. Its requests start over."""
    assign, close = Supervisor.assign, RemoteEngineClient.close

    def mend(holdings: list[topology.Holding], parts: list, most: int) -> list[list[int]]:
        groups, pipelines = defaultdict(list), []
        for index, holding in enumerate(holdings):
            groups[holding.replica].append(index)
        new = groups.pop(None, [])
        for own in [*sorted(groups.values(), key=len, reverse=True), *[[]] * (most - len(groups))]:
            if len(own) + len(new) >= STAGES:
                pipelines.append(own + [new.pop() for _ in range(STAGES - len(own))])
        return pipelines

    def reload(stage: Supervisor, *args: Any) -> None:
        stage.part = None
        assign(stage, *args)

    def start_over(client: RemoteEngineClient) -> list:
        for request in (requests := close(client)):
            request.restore(0, [], [], None)
        return requests

    patches = contextlib.ExitStack()
    patches.enter_context(
        mock.patch.multiple(topology, regroup=mend, requests_for_room=lambda held, *_: [1] * (gpus - held))
    )
    patches.enter_context(mock.patch.object(Supervisor, "assign", reload))
    patches.enter_context(mock.patch.object(RemoteEngineClient, "close", start_over))
    return patches


async def story(cloud: Cloud, replicas: int, losses: str, seconds: float) -> tuple[float, float]:
    """New tokens a second, and the mean number of whole pipelines that the live GPUs could form."""
    fleet, places = Fleet(cloud, FleetConfig([SPLIT], ENGINE, replicas)), range(replicas * STAGES)
    tasks = [spawn(fleet.run()), *(spawn(cloud.churn(random.Random(n))) for n in places if losses == "churn")]
    for _ in places if losses != "churn" else ():
        Machine(cloud)
    await fleet.started.wait()
    job = Job(fleet)
    await asyncio.sleep(WARM_UP)
    before, pipelines = job.tokens, 0
    for machine in random.Random(0).sample(cloud.alive, len(places) // 2) if losses == "half" else ():
        machine.die()
    for _ in range(int(seconds)):
        pipelines += len(cloud.alive) // STAGES
        await asyncio.sleep(1)
    assert not tasks[0].done(), tasks[0].exception()
    return (job.tokens - before) / seconds, pipelines / seconds


def simulate(load: float, unnoticed: float, case: tuple[int, str, float, bool]) -> tuple[float, float]:
    replicas, losses, seconds, restarts = case
    logging.disable()
    with (
        restarting_replicas(replicas * STAGES) if restarts else contextlib.nullcontext(),
        asyncio.Runner(loop_factory=Jump.loop) as runner,
    ):
        return runner.run(story(Cloud(load, unnoticed), replicas, losses, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=30, help="simulated, with losses")
    parser.add_argument("--load", type=float, default=60, help="seconds for a stage to start and load")
    parser.add_argument("--unnoticed", type=float, default=15, help="seconds from a machine's death until Ray says so")
    parser.add_argument("--no-restart", action="store_true", help="leave out the replicas that restart")
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    cases = [(1, "none", 1800, False), (args.replicas, "none", 200, False)]
    ways = (False,) if args.no_restart else (False, True)
    cases += [(args.replicas, how, 60 * args.minutes, restarts) for how in ("churn", "half") for restarts in ways]
    with ProcessPoolExecutor(args.processes) as pool:
        figures = pool.map(partial(simulate, args.load, args.unnoticed), cases)
        one, _ = next(figures)
        print(f"Simulated. One replica makes {one:.0f} tokens/s.\n")
        print("| losses | recovery | pipelines possible | tokens/s | of what they would give |\n" + "|---" * 5 + "|")
        for (_, losses, _, restarts), (speed, pipelines) in zip(cases[1:], figures, strict=True):
            cells = losses, "restart" if restarts else "regroup", f"{pipelines:.1f}", f"{speed:.0f}"
            print(f"| {' | '.join(cells)} | {speed / one / pipelines:.1%} |", flush=True)


if __name__ == "__main__":
    main()

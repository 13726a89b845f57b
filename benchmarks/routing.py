"""What a fleet asks of its one driver, and how long a move takes: `python -m benchmarks.routing`.

`--driver` runs `rayresume run` on one core, over engines that are real Ray actors but only emit tokens. The reader,
tokenizer, router, Ray calls and journal are real. There are no activation records.

`--move` streams from two real replicas of a tiny model, and takes a node of one of them away.
"""

import argparse
import asyncio
import json
import os
import resource
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

import rayresume
from benchmarks.batch_rows import in_new_process, make_model, write_input
from benchmarks.emitter import NEW_TOKENS, Emitter
from benchmarks.growth import spread
from rayresume.driver.settings import parse_settings
from rayresume.engine.protocol import Invoke
from rayresume.entrypoints.batch.job import run_batch
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.executor.ray.cluster import connection
from rayresume.executor.ray.engine_actor import RayEngineHandle
from tests import raylets
from tests.gate import until
from tests.instant import InstantDriver, InstantExecutor


class EmitterHandle(RayEngineHandle):
    async def send(self, commands: list) -> None:
        """Leaves out the stages, which are in this process and are never used."""
        await super().send([each._replace(arguments=()) if isinstance(each, Invoke) else each for each in commands])


class Emitting(InstantExecutor):
    def launch_engine(self, replica: int, split: list[range], node: str) -> EmitterHandle:
        return EmitterHandle(f"engine{replica}", ray.get_runtime_context().get_node_id(), Emitter, split, replica)


class EmittingDriver(InstantDriver):
    executor_class = Emitting


def drive(model: Path, folder: Path, rows: int, replicas: int) -> dict[str, Any]:
    folder.mkdir()
    write_input(folder / "in.jsonl", rows)
    connection.acquire().result()
    given = {"progress": False, "replicas": replicas, "stages": 1, "frozen_timeout": 600}
    with closing(EmittingDriver(model, parse_settings(given))) as driver:
        fleet, me, (own, *others) = driver.start(), psutil.Process(), sorted(os.sched_getaffinity(0))
        until(lambda: driver.error or all(replica.state == "running" for replica in fleet.replicas), 600)
        if driver.error:
            raise driver.error
        for process, cores in [(me, [own]), *((child, others) for child in me.children(recursive=True))]:
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores or [own])
        began, cpu, ends = time.monotonic(), time.process_time(), []
        # The job closes its driver once all is committed.
        with mock.patch.object(driver, "close", lambda: ends.append((time.monotonic(), time.process_time()))):
            summary = run_batch(driver, InputSpec([str(folder / "in.jsonl")]), {}, run_dir=folder / "run")
    connection.release().result()
    assert (summary.rows, summary.failed) == (rows, 0) and summary.tokens // rows in NEW_TOKENS
    return {
        "rows": rows,
        "tokens/s": round(summary.tokens / (ends[0][0] - began)),
        "tokens a CPU second": round(summary.tokens / (ends[0][1] - cpu)),
        "peak MB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3),
    }


def move(model: Path) -> float:
    """The longest that a moved request then waits for a token, from when the driver learns that its node is dead."""
    with (
        raylets.cluster(gpu_nodes=4) as nodes,
        rayresume.Pipeline(model, stages=2, replicas=2, progress=False) as pipe,
    ):
        until(lambda: all(replica.state == "running" for replica in pipe.stats().replicas))
        prompts, options = [[n + 1] * 20 for n in range(8)], {"max_new_tokens": 400, "ignore_eos": True}
        expected = [result.token_ids for result in pipe.generate(prompts, cache_salt="a", **options)]
        node, tokens, times = pipe.stats().replicas[1].stages[1].workers[0].node, {}, {}
        losing = None
        for chunk in pipe.stream(prompts, **options):
            tokens.setdefault(chunk.index, []).extend(chunk.token_ids)
            times.setdefault(chunk.index, []).append(time.time())
            if losing is None and len(tokens) == 8 and min(map(len, tokens.values())) > 100:
                losing = pipe._driver.background.submit(asyncio.to_thread(nodes.remove, node))
        (recovery,) = (each for each in pipe.stats().recoveries if each.moved)
    assert [tokens[index] for index in range(8)] == expected
    assert recovery.moved == 4
    gaps = (pair for each in times.values() for pair in pairwise(each))
    return max(after - max(before, recovery.time) for before, after in gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--driver", action="store_true", help="only this part")
    parser.add_argument("--move", action="store_true", help="only this part")
    parser.add_argument("--rows", type=int, nargs="+", default=[40_000, 400_000])
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = in_new_process(make_model, Path(folder, "model"))
        for rows in args.rows if args.driver or not args.move else ():
            print(json.dumps(in_new_process(drive, model, Path(folder, str(rows)), rows, args.replicas)), flush=True)
        if args.move or not args.driver:
            pauses = [in_new_process(move, model) for _ in range(args.rounds)]
            print(f"Moved requests pause for {spread(pauses)} s after their loss is known.")


if __name__ == "__main__":
    main()

"""What the journal and the driver cost when nothing fails: `python -m benchmarks.journal [cost] [driver] [writers]`."""

import argparse
import contextlib
import json
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
import psutil

import rayresume
from benchmarks.workloads import WORKLOADS, requests
from rayresume.core.blocks import BlockNames
from rayresume.core.messages import Origin, RunRef
from rayresume.journal.recorder import WRITERS, ActivationRecorder
from rayresume.storage.store import open_store
from tests.minio import Minio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0, "ignore_eos": True}
NOWHERE = "memory://runs"  # no stage can see it, so none records, and commits stay in the driver's memory


@contextlib.contextmanager
def store(url: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, RAYRESUME_STORE=url):
        yield


def as_requests(workload: list[tuple[list[int], int]]) -> list[rayresume.Request]:
    return [rayresume.Request(prompt, max_new_tokens=new) for prompt, new in workload]


def thread_seconds(pid: int) -> dict[int, float]:
    """Each thread's time on a CPU, to the nanosecond."""
    seconds = {}
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread.id}/schedstat") as stats:  # noqa: PTH123
            seconds[thread.id] = int(stats.read().split()[0]) / 1e9
    return seconds


def cost(model: str, rounds: int) -> None:
    """Throughput with each store over that with none, and, as that is within the noise, the CPU time behind it."""
    work, cores = as_requests(WORKLOADS["mixed"]), len(os.sched_getaffinity(0))
    with (
        Minio() as minio,
        tempfile.TemporaryDirectory() as disk,
        rayresume.Pipeline(
            model, prefix_cache=False, stages=2, storage_options=minio.storage_options, progress=False
        ) as pipe,
    ):
        stores = {"none": NOWHERE, "disk": disk, "minio": minio.url("runs")}
        pids = [os.getpid(), minio.pid, *(stage.workers[0].pid for stage in pipe.stats().stages)]
        measured: dict[str, list[tuple[float, float, float]]] = {name: [] for name in stores}
        for url in stores.values():
            with store(url):
                pipe.generate(work[:4], **GREEDY)
        for number in range(rounds):
            for name in [*stores, *stores][number % 3 :][:3]:
                before, began = list(map(thread_seconds, pids)), time.perf_counter()
                with store(stores[name]):
                    pipe.generate(work, **GREEDY)
                seconds = time.perf_counter() - began
                driver, server, *stages = (
                    sorted(now - then.get(thread, 0) for thread, now in thread_seconds(pid).items())
                    for pid, then in zip(pids, before, strict=True)
                )
                # A stage's busiest threads run the model. The rest are Ray's and the journal's.
                beside = sum(driver) + sum(sum(threads[:-cores]) for threads in stages)
                measured[name].append((seconds, beside / seconds / cores, sum(server) / seconds / cores))

    for name in ("disk", "minio"):
        pairs = list(zip(measured["none"], measured[name], strict=True))
        ratios = [without[0] / with_[0] for without, with_ in pairs]
        report(
            store=name,
            throughput_ratio=statistics.median(ratios),
            least=min(ratios),
            most=max(ratios),
            journal_share_of_all_cpus=statistics.median(with_[1] - without[1] for without, with_ in pairs),
            minio_share_of_all_cpus=statistics.median(with_[2] for _, with_ in pairs),
        )


def driver(model: str, rounds: int) -> None:
    """The driver's CPU time for each step with 256 requests decoding: its own work, and with Ray's calls."""
    from rayresume.core.sched.scheduler import Scheduler

    spent, steps = [0.0], [0]

    def timed(method):
        def call(*args):
            began = time.thread_time()
            answer = method(*args)
            spent[0] += time.thread_time() - began
            steps[0] += method.__name__ == "update"
            return answer

        return call

    work = as_requests(requests([(1, 40)] * 256))
    with (
        rayresume.Pipeline(model, prefix_cache=False, stages=2, progress=False) as pipe,
        mock.patch.multiple(Scheduler, schedule=timed(Scheduler.schedule), update=timed(Scheduler.update)),
    ):
        began = time.process_time()
        pipe.generate(work, **GREEDY)
        whole = time.process_time() - began
    report(steps=steps[0], scheduler_ms_a_step=1e3 * spent[0] / steps[0], process_ms_a_step=1e3 * whole / steps[0])


def writers(model: str, rounds: int) -> None:
    """The MB/s that one stage's recorder gets into MinIO, when it is offered more."""
    with Minio() as minio:
        for latency in (0.0, 0.1):
            speeds = {1: [], WRITERS: []}
            for count in [*speeds] * rounds:
                speeds[count].append(sustained(minio, count, latency))
            for count, each in speeds.items():
                mb_s, cores = zip(*each, strict=True)
                spread = {"mb_s": statistics.median(mb_s), "least": min(mb_s), "most": max(mb_s)}
                report(added_seconds=latency, writers=count, **spread, own_cores=statistics.median(cores))


def sustained(minio: Minio, count: int, latency: float, seconds: float = 4) -> tuple[float, float]:
    """MB/s and cores used, with an 8B model's prefill steps. Each request takes `latency` longer, as on a network."""
    bucket = open_store(minio.url("records"), minio.storage_options)
    distant = mock.NonCallableMock(put=lambda *args, **how: (time.sleep(latency), bucket.put(*args, **how)))
    recorder, origin = ActivationRecorder("boundary", "writer", lambda _: distant), Origin(RunRef("", ""), 0, "", b"")
    rows, tokens = np.random.default_rng(0).integers(256, size=(512, 8192), dtype=np.uint8), list(range(512))
    recorder.start_writers(count)
    began, cpu_began = time.perf_counter(), time.process_time()
    while time.perf_counter() < began + seconds:
        recorder.add(rows, [(0, origin, BlockNames(b"", {}), tokens, 0, 512, 0)])
        time.sleep(0.003)
    recorder.forget(origin.run)
    took, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    objects = bucket.list("activations")
    bucket.delete(objects)
    assert recorder.num_dropped, "it kept up with all that it was offered"
    return sum(objects.values()) / took / 1e6, cpu / took


def report(**figures: object) -> None:
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    parts = {"cost": cost, "driver": driver, "writers": writers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("rayresume").setLevel(logging.ERROR)
    for part in arguments.parts:
        parts[part](arguments.model, arguments.rounds)

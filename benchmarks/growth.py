"""The parts of `benchmarks.speed` that are no race on a workload: a long prefill, scaling, start-up and memory."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import rayresume
from benchmarks.engines import as_requests, run_on, transformers_generate
from benchmarks.limits import Limits
from benchmarks.workloads import WORKLOADS, Workload, requests
from rayresume.core.planning.shape import ModelShape

KV_BUDGET, ALLOWANCE = 128e6, 600e6


def timed(work: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def prefill(model: str, pipeline: rayresume.Pipeline, shape: ModelShape, rounds: int) -> None:
    length = min(2048, shape.max_length - 1)
    workload = requests([(length, 1)])
    with transformers_generate(model, "float32") as stock:
        stock(requests([(64, 1)]))
        ours, theirs = zip(
            *((timed(run_on, pipeline, workload), timed(stock, workload)) for _ in range(rounds)), strict=True
        )
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    print(f"Prefill of {length} tokens: {spread(ours)} s, transformers {spread(theirs)} s, {spread(ratios)}x its speed")


def _decoding(pipeline: rayresume.Pipeline, workload: Workload) -> float:
    """Seconds a token, from the moment when every request has its first."""
    waiting, times = set(range(len(workload))), []
    for chunk in pipeline.stream(as_requests(workload)):
        waiting.discard(chunk.index)
        if not waiting and not chunk.finish_reason:  # a last chunk waits for its commit
            times.append((time.perf_counter(), len(chunk.token_ids)))
    return (times[-1][0] - times[0][0]) / sum(count for _, count in times[1:])


def scaling(pipeline: rayresume.Pipeline, shape: ModelShape, limits: Limits, rounds: int) -> None:
    short = min(200, shape.max_length // 11)
    cases = {"8": [(8, 17)] * 8, "80": [(8, 17)] * 80, "short": [(short, 33)], "long": [(10 * short, 33)]}
    ms: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, shapes in cases.items():
            ms[name].append(1e3 * _decoding(pipeline, requests(shapes)))
    reading = 1e3 * 9 * short * 4 * sum(layer.kv_values for layer in shape.layers) / limits.bandwidth
    print(f"Decoding, ms a token: {spread(ms['8'])} with 8 requests, {spread(ms['80'])} with 80")
    print(
        f"Decoding, ms a token: {spread(ms['short'])} after {short} tokens, {spread(ms['long'])} after {10 * short};"
        f" reading the added keys and values takes at least {reading:.2f}"
    )


def start(model: str, rounds: int) -> None:
    def first_token(stages: int) -> float:
        command = [sys.executable, "-m", "rayresume", "generate", "Hello", f"--model={model}", f"--stages={stages}"]
        began = time.perf_counter()
        with subprocess.Popen(
            [*command, "--gpus-per-stage=0", "--max-new-tokens=2"], stdout=subprocess.PIPE
        ) as process:
            assert process.stdout and process.stdout.read(1), "the process ended before its first token"
            return time.perf_counter() - began

    first_token(1)  # This fills the caches.
    for stages in (1, 2):
        seconds = [first_token(stages) for _ in range(rounds)]
        print(f"From the command to the first token, with --stages {stages}: {spread(seconds, 1)} s")


def memory(model: str) -> None:
    with rayresume.Pipeline(model, stages=2, gpus_per_stage=0, kv_cache_bytes=int(KV_BUDGET)) as pipeline:
        run_on(pipeline, WORKLOADS["mixed"])
        for index, stage in enumerate(pipeline.stats().stages):
            (worker,) = stage.workers
            peak = 1024 * int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            allowed = worker.weight_bytes + KV_BUDGET + ALLOWANCE
            print(
                f"Stage {index} peaked at {peak / 1e6:.0f} MB; {worker.weight_bytes / 1e6:.0f} MB of weights,"
                f" the KV budget and {ALLOWANCE / 1e6:.0f} MB make {allowed / 1e6:.0f} MB"
            )

"""The card itself: the most that it can do, and how much of the time it is idle. A CPU stands in for a missing one."""

import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch

from benchmarks.gpu.bench import Bench, Ceilings

T = TypeVar("T")

ROUNDS = 5
CALLS = 10  # in a round


def in_own_process(function: Callable[..., T], *args: Any) -> T:
    """Whatever uses the card outside a stage runs so, or its memory would stay taken."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def best_device() -> tuple[torch.device, torch.dtype]:
    """With the arithmetic that a stage would use there."""
    if torch.cuda.is_available():
        return torch.device("cuda"), torch.bfloat16
    return torch.device("cpu"), torch.float32


def report_ceilings(bench: Bench) -> None:
    name, bench.ceilings = in_own_process(_measure_ceilings, bench.size.matrix_width, bench.size.copy_bytes)
    print(f"{name}, with torch {torch.__version__}:")
    print(f"- a product of matrices {bench.size.matrix_width:,} wide: {bench.ceilings.flops / 1e12:.4g} TFLOP/s")
    print(
        f"- a copy of {bench.size.copy_bytes >> 20:,} MiB: {bench.ceilings.bandwidth / 1e9:,.0f} GB/s, read and written"
    )


def _measure_ceilings(width: int, copy_bytes: int) -> tuple[str, Ceilings]:
    device, dtype = best_device()
    matrix = torch.randn(width, width, device=device, dtype=dtype)
    source = torch.ones(copy_bytes, device=device, dtype=torch.uint8)
    target = torch.empty_like(source)
    flops = 2 * width**3 / _seconds(lambda: matrix @ matrix.T, device)
    bandwidth = 2 * copy_bytes / _seconds(lambda: target.copy_(source), device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    return name, Ceilings(flops, bandwidth)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Of one call, in the best round."""
    rounds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS):
            work()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - began) / CALLS)
    return min(rounds)


@dataclass
class Idleness:
    share: float = float("nan")


@contextmanager
def watching_idleness() -> Iterator[Idleness]:
    """The share of the block's time in which no kernel ran on the card, or in which the CPU's cores were idle."""
    idleness = Idleness()
    if not torch.cuda.device_count():
        psutil.cpu_percent()
        yield idleness
        idleness.share = 1 - psutil.cpu_percent() / 100
        return
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield idleness
        finally:
            sampler.terminate()
        percentages = [int(word) for word in sampler.communicate()[0].split() if word.isdigit()]
    if percentages:  # a partitioned card reports none
        idleness.share = 1 - statistics.mean(percentages) / 100

"""What faults cost: `python -m benchmarks.faults [failure] [rates] [signals] [soak]`.

Every disturbed output is compared with an undisturbed one. Stages that share cores flatter replay's wall time, so
the work that was repeated is reported too, in positions through the whole model.
"""

import argparse
import logging
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

import rayresume
from benchmarks.journal import GREEDY, MODEL, NOWHERE, as_requests, report, store
from benchmarks.workloads import WORKLOADS, requests
from tests.gate import until


class Streamed(NamedTuple):
    tokens: list[list[int]]
    seconds: float
    pause: float  # the longest between two chunks, once every request has had one


def stream(pipe: rayresume.Pipeline, work: list[rayresume.Request], meddle: Callable[[int], bool | None]) -> Streamed:
    """`meddle` is called with the count of tokens so far. It returns True to end the stream."""
    tokens: list[list[int]] = [[] for _ in work]
    began = last = time.perf_counter()
    count, pause = 0, 0.0
    for chunk in pipe.stream(work, **GREEDY):
        pause, last = max(pause, (time.perf_counter() - last) * all(tokens)), time.perf_counter()
        tokens[chunk.index] += chunk.token_ids
        if meddle(count := count + len(chunk.token_ids)):
            break
    return Streamed(tokens, time.perf_counter() - began, pause)


def kill(pipe: rayresume.Pipeline, stage: int, how: int = signal.SIGKILL) -> None:
    os.kill(until(lambda: pipe.stats().stages[stage].workers)[0].pid, how)


def failure(model: str) -> None:
    """The last of two stages is lost halfway through 8 requests of 128 + 96 tokens."""
    work, half = as_requests(requests([(128, 96)] * 8)), 8 * 48

    def measure(pipe: rayresume.Pipeline, how: str, number: int = signal.SIGKILL) -> None:
        until(lambda: pipe.stats().spares_ready == pipe._driver.settings.spares)
        run = stream(pipe, work, lambda count: kill(pipe, 1, number) if count == half else None)
        assert run.tokens == clean.tokens
        (first, last), recovery = (len(stage.layers) for stage in pipe.stats().stages), pipe.stats().recoveries[-1]
        lost = recovery.replayed or recovery.recomputed / 2  # without a record, both stages run the same positions
        again = (lost * last + (recovery.replayed + recovery.recomputed - lost) * first) / (first + last)
        report(how=how, pause_s=run.pause, latency_ratio=run.seconds / clean.seconds, positions_again=round(again))

    with rayresume.Pipeline(model, prefix_cache=False, stages=2, spares=1) as pipe:
        pipe.generate(work[:2], max_new_tokens=4)
        clean = stream(pipe, work, lambda _: None)
        report(how="no fault", pause_s=clean.pause, seconds=clean.seconds)
        measure(pipe, "replay, spare")
        with store(NOWHERE):
            measure(pipe, "from tokens, spare")
        until(lambda: pipe.stats().spares_ready)
        one = as_requests(WORKLOADS["single"])
        report(how="one stream, spare", pause_s=stream(pipe, one, lambda n: kill(pipe, 1) if n == 32 else None).pause)
    with rayresume.Pipeline(model, prefix_cache=False, stages=2) as pipe:
        report(how="one stream, none", pause_s=stream(pipe, one, lambda n: kill(pipe, 1) if n == 32 else None).pause)
        measure(pipe, "replay, no spare")
        measure(pipe, "replay, no spare, SIGSTOP", signal.SIGSTOP)

        wasted, began = stream(pipe, work, lambda count: count >= half).seconds, time.perf_counter()
        with rayresume.Pipeline(model, prefix_cache=False, stages=2) as restarted:
            marks: list[float] = []
            stream(restarted, work, lambda count: marks.append(time.perf_counter()) if count == half else None)
            total = wasted + time.perf_counter() - began
        pause = marks[0] - began
        report(how="restart", pause_s=pause, latency_ratio=total / clean.seconds, positions_again=8 * 128 + half)


def rates(model: str) -> None:
    """Throughput on three times "mixed", with a spare, while stages are killed in turn."""
    work, clean = as_requests(WORKLOADS["mixed"] * 3), None
    with rayresume.Pipeline(model, prefix_cache=False, stages=2, spares=1, max_live_requests=32) as pipe:
        for every in (float("inf"), 20, 10):
            until(lambda: pipe.stats().spares_ready)
            due, kills = [time.perf_counter() + every / 2], []

            def meddle(_: int, due: list[float] = due, kills: list[int] = kills, every: float = every) -> None:
                if time.perf_counter() >= due[0]:
                    kills.append((len(kills) + 1) % 2)
                    kill(pipe, kills[-1])
                    due[0] += every

            run = stream(pipe, work, meddle)
            clean = clean or run
            assert run.tokens == clean.tokens
            report(
                kill_every_s=every, kills=len(kills), seconds=run.seconds, throughput_ratio=clean.seconds / run.seconds
            )


def signals(model: str) -> None:
    """How long a driver takes to leave, and how many seconds of tokens a kill -9 loses."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        with tempfile.TemporaryDirectory() as run_dir:
            flags = ["--model", model, "--stages", "2", "--run-dir", run_dir, "--ignore-eos", "--no-chat", "Once"]
            command = [sys.executable, "-m", "rayresume", "generate", *flags]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                assert process.stdout is not None
                writes: list[float] = []
                while len(writes) < 150 and os.read(process.stdout.fileno(), 4096):  # one write a token
                    writes.append(time.perf_counter())
                family = psutil.Process(process.pid).children(recursive=True)
                process.send_signal(number)
                code, seconds = process.wait(), time.perf_counter() - writes[-1]
            committed = rayresume.open_run(run_dir).status()["tokens_committed"]
            lost = writes[-1] - writes[min(committed, len(writes)) - 1]
            report(signal=number.name, exit_code=code, exit_s=seconds, seconds_of_tokens_lost=lost)
            for process in psutil.wait_procs(family, timeout=3)[1]:  # Ray's agents linger for a minute
                process.kill()


def soak(model: str, kills: int = 100) -> None:
    """Rounds of requests with a kill every few tokens, each of a stage chosen at random."""
    work, rng = as_requests(requests([(16, 40)] * 2)), random.Random(0)
    with rayresume.Pipeline(model, prefix_cache=False, stages=2) as pipe:
        clean, memory = stream(pipe, work, lambda _: None), []

        def meddle(count: int) -> None:
            if count % 8 == 0 and count < 70 and len(memory) == len(pipe.stats().recoveries) < kills:
                processes = [me := psutil.Process(), *me.children(recursive=True)]
                memory.append((me.memory_info().rss, sum(map(_private_bytes, processes))))
                kill(pipe, rng.randrange(2))

        while len(memory) < kills:
            assert stream(pipe, work, meddle).tokens == clean.tokens, "a token changed"
            until(lambda: len(pipe.stats().recoveries) == len(memory))
        fifth = max(1, kills // 5)
        early, late = (
            [statistics.median(column) / 1e6 for column in zip(*part, strict=True)]
            for part in (memory[fifth : 2 * fifth], memory[-fifth:])
        )
        report(
            kills=len(memory),
            changed_tokens=0,
            driver_mb=[round(early[0]), round(late[0])],
            all_mb=[round(early[1]), round(late[1])],
        )


def _private_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss - process.memory_info().shared
    except psutil.NoSuchProcess:
        return 0


if __name__ == "__main__":
    parts = {"failure": failure, "rates": rates, "signals": signals, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    logging.getLogger("rayresume").setLevel(logging.ERROR)
    for part in arguments.parts:
        parts[part](arguments.model)

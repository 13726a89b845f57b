"""What a stream sees when a stage is killed or frozen, and how long a new command takes to its first token."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import rayresume
from benchmarks.gpu.bench import Bench, print_header, print_row
from tests.gate import until

FAULTS = {"kill -9": signal.SIGKILL, "freeze": signal.SIGSTOP}
ROWS = 8
PROMPT_TOKENS = 128
NEW_TOKENS = 256
STRIKE_AFTER = 32  # tokens of the first row
FIRST_TOKEN = """
import json, sys, rayresume
with rayresume.Pipeline(sys.argv[1], **json.loads(sys.argv[2])) as pipe:
    for chunk in pipe.stream([1, 2, 3], max_new_tokens=2):
        print(chunk.token_ids, flush=True)
"""


class Streamed(NamedTuple):
    outputs: dict[int, list[tuple[int, float]]]  # each row's tokens, with their log-probabilities
    pause: float  # the longest wait for a chunk, after the first


def report(bench: Bench) -> None:
    """The two pipelines run side by side, each on half of the card, as most of their time is spent waiting."""
    prompts = bench.prompts(ROWS, PROMPT_TOKENS)
    print(f"{ROWS} streams on {bench.model.name}, in two stages. The second is struck.\n")
    print_header("Fault", "Spare", "Pause, s", "Replayed", "Recomputed", "Same bits")
    with ThreadPoolExecutor(2) as threads:
        outcomes = [threads.submit(_strike_pipeline, bench, prompts, spares) for spares in (0, 1)]
    assert all(outcome.result() for outcome in outcomes), "A fault changed a token or a log-probability."


def _strike_pipeline(bench: Bench, prompts: list[list[int]], spares: int) -> bool:
    """Returns whether every fault left the bits as they were."""
    matches = []
    with bench.pipeline(share=0.25, stages=2, spares=spares) as pipe:
        clean = _stream(pipe, prompts, "clean")
        for fault, number in FAULTS.items():
            until(lambda: pipe.stats().spares_ready == spares)
            before = pipe.stats()
            struck = _stream(pipe, prompts, fault, number)
            after = pipe.stats()
            recoveries = after.recoveries[len(before.recoveries) :]
            recovery = next(each for each in recoveries if each.stage == 1)
            assert recovery.replayed + recovery.recomputed, f"The {fault} came when no request was running."
            assert after.kv_pages >= 0.9 * before.kv_pages, f"The KV cache shrank to {after.kv_pages} pages."
            matches.append(struck.outputs == clean.outputs)
            cells = fault, bool(spares), f"{struck.pause:.1f}", recovery.replayed, recovery.recomputed, matches[-1]
            print_row(*cells)
    return all(matches)


def _stream(pipe: rayresume.Pipeline, prompts: list[list[int]], salt: str, strike: int | None = None) -> Streamed:
    """`strike` is a signal to send to the second stage on the way."""
    (victim,) = pipe.stats().stages[1].workers
    outputs = defaultdict(list)
    times = []
    for chunk in pipe.stream(prompts, max_new_tokens=NEW_TOKENS, logprobs=0, cache_salt=salt):
        assert not chunk.error, chunk.error
        times.append(time.perf_counter())
        outputs[chunk.index] += zip(chunk.token_ids, chunk.logprobs, strict=True)
        if strike and len(outputs[0]) >= STRIKE_AFTER:
            os.kill(victim.pid, strike)
            strike = None
    return Streamed(outputs, max(later - earlier for earlier, later in pairwise(times)))


def report_start(bench: Bench) -> None:
    command = [sys.executable, "-c", FIRST_TOKEN, bench.model, json.dumps(bench.pipeline_settings())]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        first_line = program.stdout.readline()
        seconds = time.perf_counter() - began
        program.communicate()
    assert first_line and program.returncode == 0, f"The program exited with {program.returncode}."
    print(f"From a new Python process, which starts its own Ray, to the first token: {seconds:.1f} s.")

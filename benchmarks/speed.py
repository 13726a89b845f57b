"""rayresume beside stock transformers on this machine's CPU: `python -m benchmarks.speed`.

Engines take turns within each round, so that a noisy minute costs them all alike. Speeds are new tokens a second,
prefill included, as median (least-most). rayresume runs with its journal on. It computes in float32 as transformers
does here, but keeps a 16-bit checkpoint's weights in 16 bits, so it reads half the bytes. Exits with 1 if the engines'
answers disagree. `benchmarks.peers` has the faster engines.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

import rayresume
from benchmarks import engines, growth, limits
from benchmarks.engines import Run
from benchmarks.workloads import WORKLOADS, requests
from rayresume.core.planning.shape import ModelShape
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import describe

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
PARTS = [*WORKLOADS, "prefill", "scaling", "start", "memory"]
AGREEMENT = 0.9  # of the requests: rounding may flip a near tie, and the rest of that request with it


class Engine(NamedTuple):
    open: Callable[[str], AbstractContextManager[Run]]
    bits: int | None  # of its weights; None for the checkpoint's, with float32 arithmetic


ENGINES = {
    "rayresume-1": Engine(partial(engines.ours, stages=1), None),
    "rayresume-2": Engine(partial(engines.ours, stages=2), None),
    "transformers": Engine(partial(engines.transformers_generate, dtype="float32"), 32),
    "transformers-batching": Engine(partial(engines.transformers_continuous, dtype="float32"), 32),
}


def race(
    name: str, runs: dict[str, Run], bits: dict[str, int | None], shape: ModelShape, machine: limits.Limits, rounds: int
) -> bool:
    """Print one workload's table. True if the engines agree."""
    workload = WORKLOADS[name]
    tokens = sum(new for _, new in workload)
    speeds: dict[str, list[float]] = {engine: [] for engine in runs}
    answers: dict[str, list[list[int]]] = {engine: [] for engine in runs}
    for turn in range(rounds):
        for engine in list(runs)[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            answer = runs[engine](workload)
            speeds[engine].append(tokens / (time.perf_counter() - began))
            assert [len(each) for each in answer] == [new for _, new in workload], f"{engine} stopped early or late"
            answers[engine] += answer

    median = {engine: statistics.median(each) for engine, each in speeds.items()}
    peers = [engine for engine in runs if bits[engine] == 32] or list(runs)[:1]
    best, judge = max(peers, key=median.__getitem__), "transformers" if "transformers" in runs else peers[0]
    print(f"\n| {name} | tokens/s | against {best} | of bandwidth | of FLOPs | same answers as {judge} |")
    print("|---" * 6 + "|")
    agreed = True
    for engine in runs:
        ratios = [a / b for a, b in zip(speeds[engine], speeds[best], strict=True)]
        size = (bits[engine] or 8 * shape.parameter_bytes) / 8
        bandwidth, flops = machine.shares(shape, size, workload, tokens / median[engine])
        same = statistics.mean(a == b for a, b in zip(answers[engine], answers[judge], strict=True))
        agreed &= same >= AGREEMENT
        cells = growth.spread(speeds[engine], 1), growth.spread(ratios), *(f"{x:.0%}" for x in (bandwidth, flops, same))
        print(f"| {engine} | {' | '.join(cells)} |", flush=True)
    return agreed


def measure(model: str, chosen: dict[str, Engine], parts: list[str], machine: limits.Limits, rounds: int) -> bool:
    shape, agreed = describe(open_source(model)), True
    print(f"\n## {model} ({8 * shape.parameter_bytes:.0f}-bit checkpoint)")
    if workloads := [part for part in parts if part in WORKLOADS]:
        with ExitStack() as stack:
            runs = {}
            for name, engine in chosen.items():
                runs[name] = stack.enter_context(engine.open(model))
                runs[name](requests([(8, 3), (12, 2)]))  # warms it up
            for name in workloads:
                agreed &= race(name, runs, {each: chosen[each].bits for each in runs}, shape, machine, rounds)
    print()
    if {"prefill", "scaling"} & set(parts):
        length = min(shape.max_length, 4096)
        with rayresume.Pipeline(
            model, prefix_cache=False, stages=1, gpus_per_stage=0, max_model_len=length, progress=False
        ) as pipeline:
            engines.run_on(pipeline, requests([(64, 2)]))
            if "prefill" in parts:
                growth.prefill(model, pipeline, shape, rounds)
            if "scaling" in parts:
                growth.scaling(pipeline, shape, machine, rounds)
    if "memory" in parts:
        growth.memory(model)
    if "start" in parts:
        growth.start(model, rounds)
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(ENGINES)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help=f"{', '.join(MODELS)}, or Hub ids")
    parser.add_argument("--engines", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    machine = limits.measure()
    print(f"{engines.CORES} cores, {machine.bandwidth / 1e9:.1f} GB/s, {machine.flops / 1e9:.0f} GFLOP/s in float32")
    chosen = {name: engine for name, engine in ENGINES.items() if name in args.engines}
    agreed = [measure(MODELS.get(model, model), chosen, args.parts, machine, args.rounds) for model in args.models]
    if not all(agreed):
        print("The engines' answers disagree.", file=sys.stderr)
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())

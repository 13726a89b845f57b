"""rayresume against OpenVINO GenAI and llama.cpp on this machine's CPU, like with like: `python -m benchmarks.peers`.

Run it once with --setup, which installs OpenVINO and builds llama.cpp in the work folder. Converted models and losses
are kept there too.

  kind      rayresume                         OpenVINO                             llama.cpp
  float32   its default                       fp16, float32 arithmetic and KV      f16
  bfloat16  dtype="bfloat16"                  fp16, with its default arithmetic    bf16
  int8      the same, quantization="int8"     int8, with its default arithmetic    Q8_0
  int4      the same, quantization="int4"     int4, with its default arithmetic    Q4_0

The workloads label, extract and write are the jobs of `jobs.py`. Every engine has its prefix cache filled first, and
their speeds are rows a second. The other workloads are random tokens that share nothing, and their speeds are new
tokens a second, prefill included.

Engines take turns within each round, so that a noisy minute costs them all alike. Ratios are taken within a round, and
figures are given as median (least-most). Loss is the rise in mean negative log-likelihood over stock transformers in
float32, in nats a token. A peer's size is that of its file.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.engines import CACHE, CORES, Unavailable
from benchmarks.growth import spread
from benchmarks.peers import install, jobs, llama_cpp, loss, openvino, ours
from benchmarks.peers.contender import Bench, Contender
from benchmarks.peers.llama_server import SLOTS
from benchmarks.workloads import UNIFORM_BATCH, WORKLOADS, Workload, requests

OURS = "rayresume"
ENGINES = {OURS: ours.contender, "openvino": openvino.contender, "llama.cpp": llama_cpp.contender}
KINDS = ["float32", "bfloat16", "int8", "int4"]
RACES = WORKLOADS | {"batch": UNIFORM_BATCH, "long": requests([(1400, 24)] * 4)}
JOBS = list(jobs.NEW_TOKENS)
SETTLE = 0.2  # seconds for the last engine's threads to stop spinning

Entry = tuple[str, str]  # kind, engine
Speeds = dict[Entry, list[float]]
PLAIN: Entry = ("float32", OURS)


def race(contenders: dict[Entry, Contender], speed: Callable[[Contender], float | None], rounds: int) -> Speeds:
    speeds: Speeds = {}
    for turn in range(rounds):
        for entry in list(contenders)[:: -1 if turn % 2 else 1]:
            time.sleep(SETTLE)
            if measured := speed(contenders[entry]):
                speeds.setdefault(entry, []).append(measured)
    return speeds


def tokens_a_second(workload: Workload, contender: Contender) -> float | None:
    seconds = contender.seconds(workload)
    return seconds and sum(new for _, new in workload) / seconds


def rows_a_second(job: jobs.Job, contender: Contender) -> float:
    chats = job.chats()
    return len(chats) / contender.run_job(job, chats).seconds


def fill_caches(job: jobs.Job, contenders: dict[Entry, Contender]) -> None:
    """One row leaves the instruction in a cache. llama.cpp's server has a cache for each slot, so more rows follow."""
    for (kind, engine), contender in contenders.items():
        contender.run_job(job, job.chats(1))
        finished = contender.run_job(job, job.chats(SLOTS))
        print(f"{engine} {kind} writes {finished.new_tokens / SLOTS:.0f} tokens a row.", flush=True)


def lead(speeds: Speeds, entry: Entry, rivals: list[Entry]) -> str:
    """The entry's speed over that of each round's fastest rival."""
    if not rivals:
        return ""
    return spread([own / max(speeds[rival][turn] for rival in rivals) for turn, own in enumerate(speeds[entry])])


def report(name: str, speeds: Speeds, contenders: dict[Entry, Contender], losses: dict[Entry, float]) -> None:
    print(f"\n| {name} | engine | MB | loss | speed | over the fastest peer | over our float32 | of its bytes |")
    print("|---" * 8 + "|")
    for entry in speeds:
        kind, engine = entry
        size, ratios = contenders[entry].weight_bytes, ["", "", ""]
        if engine == OURS:
            ratios[0] = lead(speeds, entry, [each for each in speeds if each[0] == kind and each != entry])
            if entry != PLAIN and PLAIN in speeds:
                ratios[1:] = lead(speeds, entry, [PLAIN]), f"{size / contenders[PLAIN].weight_bytes:.3f}"
        cells = f"{size / 1e6:.0f}", f"{losses[entry]:+.4f}" if losses else "", spread(speeds[entry], 1), *ratios
        print(f"| {kind} | {engine} | {' | '.join(cells)} |", flush=True)


def measure(bench: Bench, entries: list[Entry], workloads: list[str], texts: str, rounds: int, score: bool) -> None:
    print(f"## {bench.model} on {CORES} cores", flush=True)
    if score:  # first, while no engine holds memory
        print(f"transformers in float32: {loss.baseline(bench):.4f} nats a token", flush=True)
    with ExitStack() as stack:
        contenders = {}
        for kind, engine in entries:
            try:
                contenders[kind, engine] = stack.enter_context(ENGINES[engine](bench, kind))
            except Unavailable as reason:
                print(f"{engine} {kind} is left out: {reason}")
        losses = {entry: loss.loss(bench, each) for entry, each in contenders.items() if score}
        for contender in contenders.values():  # kernels are compiled on first use, for one row and for many
            contender.seconds(requests([(32, 4)]))
            contender.seconds(requests([(8, 3)] * 32))
        for name in workloads:
            if name in JOBS:
                job = jobs.jobs(bench.model, texts)[name]
                fill_caches(job, contenders)
                speeds = race(contenders, partial(rows_a_second, job), rounds)
            else:
                speeds = race(contenders, partial(tokens_a_second, RACES[name]), rounds)
            report(name, speeds, contenders, losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--setup", action="store_true", help="install the peers, and exit")
    parser.add_argument("--convert", action="store_true", help="convert the model for the peers, and exit")
    parser.add_argument("--work", type=Path, default=CACHE / "peers", metavar="FOLDER")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama type")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--workloads", nargs="+", choices=[*RACES, *JOBS], help="llama.cpp can't run mixed")
    parser.add_argument("--ours-only", action="store_true", help="against our own 16-bit path, on single and mixed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-loss", action="store_true", help="ours is scored again whenever its source changes")
    parser.add_argument("--texts", choices=list(jobs.SETS), default="held-out", help="for the jobs")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    bench = Bench(args.model, args.work.resolve())
    entries = [(kind, engine) for kind in KINDS if kind in args.kinds for engine in ENGINES if engine in args.engines]
    if args.setup:
        install.set_up(bench.work)
    elif args.convert:
        for kind, engine in entries:
            if engine != OURS:
                print((openvino if engine == "openvino" else llama_cpp).convert(bench, kind), flush=True)
    else:
        if args.ours_only:
            entries = [(kind, OURS) for kind in KINDS if kind in ("float32", *args.kinds)]
        workloads = args.workloads or (["single", "mixed"] if args.ours_only else ["single", "batch", "long", *JOBS])
        measure(bench, entries, workloads, args.texts, args.rounds, not args.no_loss)


if __name__ == "__main__":
    main()

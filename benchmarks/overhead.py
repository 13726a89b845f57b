"""What the engine itself costs, on a model whose arithmetic is free: `python -m benchmarks.overhead [--against REF]`.

The model has 4 layers of width 64. Prompts have 32 tokens, except that 32 requests have 16 to 47.
With `--against`, that commit is exported, and its pipeline takes turns with this
checkout's in every round. Each side is a process with a Ray of its own, and runs with the journal on.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROMPT, VOCABULARY = 32, 256
NEW_TOKENS = {1: 256, 32: 64, 256: 64}  # by the number of requests

Timer = Callable[[int], tuple[float, int]]  # from the number of requests to tokens a second and a hash of the tokens


def serve(model: str, stages: int) -> None:
    """Time a workload for each line of stdin. It uses only the public interface, so any release can run it."""
    import rayresume

    with rayresume.Pipeline(model, stages=stages, gpus_per_stage=0, progress=False) as pipe:
        rng = random.Random(0)  # new prompts each time, so that none is in the prefix cache
        for count in map(int, sys.stdin):
            new = NEW_TOKENS[count]
            prompts = [rng.choices(range(VOCABULARY), k=PROMPT + (n - 16) * (count == 32)) for n in range(count)]
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                results = pipe.generate(prompts, f"{folder}/run", max_new_tokens=new, ignore_eos=True)
                seconds = time.perf_counter() - began
            tokens = tuple(token for result in results for token in result.token_ids)
            print(json.dumps([len(tokens) / seconds, hash(tokens)]), flush=True)


@contextlib.contextmanager
def side(checkout: Path, model: Path, stages: int, counts: list[int]) -> Iterator[Timer]:
    command = [sys.executable, __file__, "--serve", str(model), "--stages", str(stages)]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def timer(count: int) -> tuple[float, int]:
            os.write(process.stdin.fileno(), b"%d\n" % count)
            return json.loads(process.stdout.readline())

        for count in counts:  # warms it up
            timer(count)
        yield timer


def compare(checkouts: dict[str, Path], model: Path, stages: int, counts: list[int], rounds: int) -> None:
    from benchmarks.growth import spread

    with contextlib.ExitStack() as stack:
        timers = {name: stack.enter_context(side(path, model, stages, counts)) for name, path in checkouts.items()}
        for count in counts:
            speeds = {name: [] for name in timers}
            for number in range(rounds):
                hashes = set()
                for name in list(timers)[:: -1 if number % 2 else 1]:
                    speed, tokens = timers[name](count)
                    speeds[name].append(speed)
                    hashes.add(tokens)
                assert len(hashes) == 1, "the tokens differ"
            ours, *others = speeds.values()
            cells = [f"{statistics.median(each):.0f}" for each in speeds.values()]
            cells += [spread([a / b for a, b in zip(ours, theirs, strict=True)]) for theirs in others]
            print(f"| {stages} | {count} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", metavar="REF", help="a commit, or a folder that holds another checkout")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--requests", type=int, nargs="+", choices=NEW_TOKENS, default=[1, 256])
    parser.add_argument("--type", default="llama", help="the architecture, such as qwen3_5_text")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", metavar="MODEL", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.stages[0])
    from tests.tiny import tiny_model

    with tempfile.TemporaryDirectory() as folder:
        checkouts, model = {"tokens/s": ROOT}, tiny_model(Path(folder, "model"), args.type)
        if args.against and Path(args.against).is_dir():
            checkouts[args.against] = Path(args.against).absolute()
        elif args.against:
            archive = subprocess.run(["git", "archive", args.against], cwd=ROOT, check=True, stdout=subprocess.PIPE)
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            checkouts[args.against] = Path(folder)
        columns = ["stages", "requests", *checkouts, *["ratio"] * bool(args.against)]
        print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
        for stages in args.stages:
            compare(checkouts, model, stages, args.requests, args.rounds)
    return None


if __name__ == "__main__":
    main()

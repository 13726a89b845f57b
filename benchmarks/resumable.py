"""What `resumable()` costs when nothing fails: `python -m benchmarks.resumable`.

One GPT-2 pass in a block of its own, entry and exit included, against the same pass without. At the default interval
the cost is less than a shared machine's noise, so it takes many rounds to show, and the time that a
block spends outside the model's own code is also measured directly.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from rayresume import resumable
from rayresume.resumable.recorder import CallRecorder

MODEL = "openai-community/gpt2"
TARGET = 0.02

Work = Callable[[], Any]  # The output is freed after the clock stops. Its first item is compared.


def summary(shares: list[float]) -> dict[str, object]:
    """The median, and the two order statistics that enclose the true one with 95% confidence, given 6 rounds."""
    ordered, outside = sorted(shares), max(0, math.floor(len(shares) / 2 - 0.98 * math.sqrt(len(shares)) - 0.5))
    interval = [round(ordered[outside], 4), round(ordered[-1 - outside], 4)]
    return {"overhead": round(statistics.median(shares), 4), "interval": interval, "rounds": len(shares)}


def side_by_side(model: torch.nn.Module, work: Work, folder: str, rounds: int, every: float = 300) -> dict[str, object]:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    expected = work()[0]
    for number in range(rounds):
        for recorded in (False, True) if number % 2 else (True, False):  # A drifting machine favours neither.
            started = perf_counter()
            with resumable(model, folder, every=every) if recorded else nullcontext():
                output = work()
            seconds[recorded].append(perf_counter() - started)
            if not torch.equal(output[0], expected):
                raise SystemExit("The output changed.")
            del output
    shares = [ours / plain - 1 for ours, plain in zip(seconds[True], seconds[False], strict=True)]
    return summary(shares) | {"plain_seconds": round(statistics.median(seconds[False]), 3)}


def directly(model: torch.nn.Module, work: Work, folder: str, rounds: int) -> dict[str, object]:
    """A block's time outside the modules' own code, over its time inside. The timers count against it."""
    original, inside = CallRecorder.call, 0.0

    def timed(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        nonlocal inside
        inside -= perf_counter()
        output = run(*args, **kwargs)
        inside += perf_counter()
        return output

    def call(self: CallRecorder, module: torch.nn.Module, run: Callable[..., object], /, *args, **kwargs) -> object:
        nonlocal inside
        inside += perf_counter() * (module is not model)  # The parent's clock stops meanwhile.
        output = original(self, module, partial(timed, run), *args, **kwargs)
        inside -= perf_counter() * (module is not model)
        return output

    shares, seconds = [], []
    with mock.patch.object(CallRecorder, "call", call):
        for _ in range(rounds):
            inside, started = 0.0, perf_counter()
            with resumable(model, folder):
                output = work()
            seconds.append(perf_counter() - started - inside)
            shares.append(seconds[-1] / inside)
            del output
    return summary(shares) | {"milliseconds": round(1000 * statistics.median(seconds), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=60, help="side by side; the other cases take fewer")
    arguments = parser.parse_args()
    rounds, few = arguments.rounds, min(6, arguments.rounds)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=torch.Generator().manual_seed(0))
    forward = partial(model, tokens)

    def report(case: str, figures: dict[str, object]) -> None:
        print(json.dumps({"case": case} | figures), flush=True)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        report("a pass", side_by_side(model, forward, folder, rounds) | {"target": TARGET})
        report("a pass, timed directly", directly(model, forward, folder, min(40, rounds)))
        report("a pass, every=0", side_by_side(model, forward, folder, few, every=0))


if __name__ == "__main__":
    main()

"""What `resumable()` costs when nothing fails: `python -m benchmarks.resumable`.

One GPT-2 pass in a block of its own, entry and exit included, against the same pass without. The median over rounds
that run both back to back. The target is under 2% at the default interval. That is less than a shared machine's noise,
so the time that a block spends outside the model's own code is also measured directly.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from rayresume.resuming import resumable
from rayresume.resuming.recorder import Recorder

MODEL = "openai-community/gpt2"
TARGET = 0.02


def measure(model: torch.nn.Module, tokens: torch.Tensor, every: float, rounds: int) -> dict[str, object]:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        expected = model(tokens).logits
        for number in range(rounds):
            for recorded in (False, True) if number % 2 else (True, False):  # A drifting machine favours neither.
                started = time.perf_counter()
                with resumable(model, folder, every=every) if recorded else nullcontext():
                    logits = model(tokens).logits
                seconds[recorded].append(time.perf_counter() - started)
                if not torch.equal(logits, expected):
                    raise SystemExit("The logits changed.")
                del logits
    overheads = [ours / plain - 1 for ours, plain in zip(seconds[True], seconds[False], strict=True)]
    low, median, high = statistics.quantiles(overheads, n=4)
    return {
        "every": every,
        "plain_seconds": round(statistics.median(seconds[False]), 3),
        "overhead": round(median, 4),
        "overhead_quartiles": [round(low, 4), round(high, 4)],
    }


def bookkeeping(model: torch.nn.Module, tokens: torch.Tensor, rounds: int) -> dict[str, object]:
    """A block's time outside the modules' own code, over its time inside."""
    original, inside, shares = Recorder.call, [0.0], []

    def timed(sign: int, work: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        answer = work(*args, **kwargs)
        seconds = time.perf_counter() - started
        inside[0] += sign * seconds
        return answer

    def call(self: Recorder, module: torch.nn.Module, run: Callable[..., object], /, *args, **kwargs) -> object:
        # A child's whole call lies within its parent's run, so it is taken off again.
        return timed(-(module is not model), original, self, module, partial(timed, 1, run), *args, **kwargs)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), mock.patch.object(Recorder, "call", call):
        for _ in range(rounds):
            inside[0], started = 0.0, time.perf_counter()
            with resumable(model, folder):
                logits = model(tokens).logits
            shares.append((time.perf_counter() - started) / inside[0] - 1)
            del logits
    low, median, high = statistics.quantiles(shares, n=4)
    return {"bookkeeping": round(median, 4), "bookkeeping_quartiles": [round(low, 4), round(high, 4)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=30, help="at least 2")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=torch.Generator().manual_seed(0))
    print(json.dumps(measure(model, tokens, 300, arguments.rounds) | {"target": TARGET}))
    print(json.dumps(bookkeeping(model, tokens, max(2, arguments.rounds // 2))))
    print(json.dumps(measure(model, tokens, 0, max(2, arguments.rounds // 10))))


if __name__ == "__main__":
    main()

"""What `resumable()` costs when nothing fails: `python -m benchmarks.resumable`.

One GPT-2 pass in a block of its own, entry and exit included, against the same pass without. The median over rounds
that run both back to back. The target is under 2% at the default interval.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM

from rayresume.resuming import resumable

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=30, help="at least 2")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=torch.Generator().manual_seed(0))
    print(json.dumps(measure(model, tokens, 300, arguments.rounds) | {"target": TARGET}))
    print(json.dumps(measure(model, tokens, 0, max(2, arguments.rounds // 10))))


if __name__ == "__main__":
    main()

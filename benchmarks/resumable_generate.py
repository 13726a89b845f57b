"""What `resumable()` costs around `generate()`: `python -m benchmarks.resumable_generate`.

A shared machine's speed drifts by more than this cost within one generation. So two processes generate the same tokens,
one of them in a block, and take turns token by token: a drift slows both alike. Each one's clock runs during its own
turns, from before the block's entry to after its exit. The two swap roles each round.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from benchmarks.resumable import MODEL, summary
from rayresume import resumable

TARGET = 0.10
PROMPT_TOKENS = 32
SETTLE_SECONDS = 0.01  # OpenMP's idle threads spin for a while, and would take a core from the other process.

Options = dict[str, Any]

# The arguments of `resumable`, or None for no block, and those of `generate`.
CASES: dict[str, tuple[Options | None, Options]] = {
    "default": ({}, {}),
    "sampled": ({}, {"do_sample": True}),
    "saved": ({"keep": True}, {}),
    "callback": ({}, {"logits_processor": [lambda _, scores: scores]}),
    "control": (None, {}),
}


class Turns:
    """A clock that runs only while this process has the turn."""

    def __init__(self, referee: Connection) -> None:
        self._referee, self._waited = referee, 0.0

    def now(self) -> float:
        return time.perf_counter() - self._waited

    def hand_over(self) -> None:
        stopped = time.perf_counter()
        self._referee.send(None)
        self._referee.recv()
        self._waited += time.perf_counter() - stopped


def generate_in_turns(referee: Connection, tokens: int) -> None:
    """Answers each turn with None, and a generation's last with its seconds and its tokens."""
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    turns, linear = Turns(referee), nn.Linear.forward

    def head(*args: Any) -> torch.Tensor:
        turns.hand_over()
        return linear(*args)

    # A turn ends before the head, GPT-2's only `Linear`, whose weights push everything else out of the CPU's caches
    # anyway. A hook would keep the model from being recorded. The block, too, counts only its own turns' time.
    with mock.patch.object(nn.Linear, "forward", head), mock.patch("time.monotonic", turns.now), torch.no_grad():
        for case, is_measured in iter(referee.recv, None):
            block, options = CASES[case]
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as folder:
                started = turns.now()
                with resumable(model, folder, **block) if is_measured and block is not None else nullcontext():
                    output = model.generate(
                        prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0, **options
                    )
                seconds = turns.now() - started
            referee.send((seconds, output.tolist()))


@contextmanager
def generating_process(tokens: int) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=generate_in_turns, args=(theirs, tokens), daemon=True)
    process.start()
    theirs.close()  # So that its death is an error here, not a wait.
    yield ours
    ours.send(None)
    process.join()


def one_round(case: str, measured: Connection, plain: Connection) -> tuple[float, float]:
    """The seconds of the two."""
    results: dict[Connection, Any] = {}
    while not any(results.values()):
        for side in (measured, plain):
            time.sleep(SETTLE_SECONDS)
            side.send((case, side is measured))
            results[side] = side.recv()
    if results[measured][1] != results[plain][1]:
        raise SystemExit("The output changed.")
    return results[measured][0], results[plain][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    with generating_process(arguments.tokens) as first, generating_process(arguments.tokens) as second:
        one_round("control", first, second)  # to warm up
        for case in arguments.cases:
            orders = islice(cycle([(first, second), (second, first)]), arguments.rounds)
            rounds = [one_round(case, *order) for order in orders]
            figures = summary([measured / plain - 1 for measured, plain in rounds]) | {
                "added_ms_per_token": round(statistics.median(a - b for a, b in rounds) * 1000 / arguments.tokens, 2),
                "plain_seconds": round(statistics.median(plain for _, plain in rounds), 2),
            }
            print(json.dumps({"case": case} | figures | ({"target": TARGET} if case == "default" else {})), flush=True)


if __name__ == "__main__":
    main()

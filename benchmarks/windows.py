"""The time for a token early and late in a sequence, with a sink window and without: `python -m benchmarks.windows`."""

import argparse
import json
import statistics
import time

import rayresume
from benchmarks.decoding import MODEL
from benchmarks.workloads import requests

WINDOWS = {"a window of 256": {"max_attention_window_size": 256, "sink_token_length": 4}, "no window": {}}
EARLY, LATE, NEW = 256, 8000, 64


def token_seconds(pipe: rayresume.Pipeline, prompt: list[int], window: dict[str, int]) -> float:
    """From the first new token to the last. After the first round, the prefix cache has the prompt."""
    chunks = pipe.stream([prompt], max_new_tokens=NEW, temperature=0, ignore_eos=True, **window)
    (first, count), *_, (last, _) = ((time.perf_counter(), len(chunk.token_ids)) for chunk in chunks)
    return (last - first) / (NEW - count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    prompts = [prompt for prompt, _ in requests([(EARLY, NEW), (LATE, NEW)])]
    with rayresume.Pipeline(arguments.model, stages=1, progress=False) as pipe:
        for name, window in WINDOWS.items():
            rounds = [[token_seconds(pipe, prompt, window) for prompt in prompts] for _ in range(arguments.rounds)]
            ratios = sorted(late / early for early, late in rounds)
            figures = {
                "late over early": round(statistics.median(ratios), 2),
                "range": [round(ratios[0], 2), round(ratios[-1], 2)],
            }
            figures["early ms"] = round(1e3 * statistics.median(early for early, _ in rounds), 1)
            print(json.dumps({"case": name} | figures), flush=True)


if __name__ == "__main__":
    main()

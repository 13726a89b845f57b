"""What Medusa heads gain and cost: `python -m benchmarks.speculation HEADS`. `examples/train_medusa.py` makes some.

Each figure is a ratio of speeds within one pipeline, against `num_draft_tokens=0`. Both sides run back to back.
"""

import argparse
import json
import statistics
import time
from typing import Any

import rayresume
from benchmarks.decoding import MIXED, MODEL

# The heads were neither trained nor designed on these. Tune with other prompts, or the figure flatters them.
HELD_OUT = [
    "How does a refrigerator keep food cold?",
    "Why do leaves change colour in autumn?",
    "Tell me a bedtime story about a fox who is afraid of the dark.",
    "Write a limerick about a forgetful wizard.",
    "Write a JavaScript function that removes duplicates from an array.",
    "Give me a SQL query for the five customers who spent the most.",
    "Plan three days in Kyoto for a family with small children.",
    "What led to the fall of the Western Roman Empire?",
    "Compose a polite note that declines a job offer.",
    "My basil keeps wilting on the windowsill. What am I doing wrong?",
    "How do I cook a risotto without it turning to glue?",
    "Should I pay off my loan early or build up savings first?",
    "A train covers 180 km in two and a half hours. What is its average speed?",
    "Argue for and against a four-day working week.",
    "Pretend that you are a museum guide, and introduce a dinosaur skeleton.",
    "Rewrite this more formally: sorry, can't make it tomorrow, something came up.",
    "What is the difference between a virus and a bacterium?",
    "I have an interview on Monday and I am nervous. Any tips?",
    "Explain the offside rule to someone who has never watched football.",
    "Come up with names for a bakery that opens only at night.",
]
SINGLE = [[rayresume.Request([{"role": "user", "content": text}], max_new_tokens=128)] for text in HELD_OUT]
CASES = {
    "one request": (SINGLE, {"temperature": 0}, 1.3),
    "one request, sampled": (SINGLE, {"temperature": 0.7, "seed": 0}, None),
    "mixed": ([MIXED], {"temperature": 0, "ignore_eos": True}, 0.95),
}


def compare(pipe: rayresume.Pipeline, calls: list[Any], options: dict[str, Any], rounds: int) -> dict[str, Any]:
    before, ratios, speeds = pipe.stats(), [], []
    for number in range(rounds):
        seconds, tokens = {None: 0.0, 0: 0.0}, 0
        for index, requests in enumerate(calls):
            outputs = []
            for drafts in (None, 0) if (number + index) % 2 else (0, None):  # a drifting machine favours neither
                start = time.perf_counter()
                outputs.append([each.token_ids for each in pipe.generate(requests, num_draft_tokens=drafts, **options)])
                seconds[drafts] += time.perf_counter() - start
            if pipe.stats().exact and outputs[0] != outputs[1]:
                raise SystemExit("Drafts changed the output.")
            tokens += sum(map(len, outputs[0]))
        ratios.append(seconds[0] / seconds[None])
        speeds.append(tokens / seconds[0])
    (old, old_right), (new, new_right) = (
        (stats.tokens_drafted, stats.tokens_drafted * (stats.acceptance_rate or 0)) for stats in (before, pipe.stats())
    )
    return {
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
        "plain tokens/s": round(statistics.median(speeds), 1),
        "drafts a token": round((new - old) / tokens / rounds, 2),
        "acceptance rate": round((new_right - old_right) / max(1, new - old), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speculator")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=CASES)
    arguments = parser.parse_args()
    settings = {"speculator": arguments.speculator, "stages": arguments.stages, "prefix_cache": False}
    with rayresume.Pipeline(arguments.model, progress=False, **settings) as pipe:
        pipe.generate(["Hello"], max_new_tokens=8)  # warm up
        for name in [arguments.only] if arguments.only else CASES:
            calls, options, target = CASES[name]
            figures = compare(pipe, calls, options, arguments.rounds)
            print(json.dumps({"case": name, "target": target} | figures), flush=True)


if __name__ == "__main__":
    main()

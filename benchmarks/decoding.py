"""What prompt lookup gains and costs, and what sampling and a schema cost: `python -m benchmarks.decoding`.

Each figure is a ratio of speeds within one pipeline, the median over rounds that run both sides back to back.
"""

import argparse
import json
import statistics
import time
from typing import Any, NamedTuple

import rayresume
from benchmarks.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """def moving_average(values, window):
    if window <= 0:
        raise ValueError("window must be positive")
    averages = []
    for start in range(len(values) - window + 1):
        averages.append(sum(values[start:start + window]) / window)
    return averages
"""
COPY = [
    {"role": "user", "content": f"Repeat this code, renaming the function to rolling_mean:\n\n```python\n{CODE}```"}
]
FRESH = [{"role": "user", "content": "Explain how vaccines work."}]
LOOKUP = {"prompt_lookup_num_tokens": 10}
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0}
# More items than any request has tokens for, so that both sides write as many.
ITEM = {"name": {"type": "string", "maxLength": 30}, "count": {"type": "integer"}, "kind": {"enum": ["bug", "billing"]}}
SCHEMA = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": ITEM, "required": list(ITEM)}}
MIXED = [rayresume.Request(prompt, max_new_tokens=new) for prompt, new in WORKLOADS["mixed"]]


class Case(NamedTuple):
    requests: list[rayresume.Request]
    options: dict[str, Any]  # compared with plain greedy decoding
    target: float
    rounds: int


CASES = {
    "lookup on a copy-heavy prompt": Case([rayresume.Request(COPY, max_new_tokens=96)], LOOKUP, 1.5, 4),
    "lookup where drafts miss": Case([rayresume.Request(FRESH, max_new_tokens=96)], LOOKUP, 0.95, 12),
    "top-p and a repetition penalty on mixed": Case(MIXED, SAMPLING, 0.85, 6),
    "one schema on mixed": Case(MIXED, {"json_schema": SCHEMA}, 0.9, 8),
}


def compare(pipe: rayresume.Pipeline, case: Case, rounds: int) -> dict[str, Any]:
    speeds: dict[bool, list[float]] = {False: [], True: []}
    for number in range(rounds):
        tokens = {}
        for varied in (False, True) if number % 2 else (True, False):  # so that a drifting machine favours neither
            options = {"temperature": 0, "ignore_eos": True} | (case.options if varied else {})
            start = time.perf_counter()
            tokens[varied] = [result.token_ids for result in pipe.generate(case.requests, **options)]
            speeds[varied].append(sum(map(len, tokens[varied])) / (time.perf_counter() - start))
        if case.options is LOOKUP and pipe.stats().exact and tokens[True] != tokens[False]:
            raise SystemExit("Prompt lookup changed the output.")
    ratios = [varied / plain for plain, varied in zip(speeds[False], speeds[True], strict=True)]
    return {
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
        "target": case.target,
        "greedy tokens/s": round(statistics.median(speeds[False]), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="for every case, instead of its own")
    parser.add_argument("--only", default="", help="the cases with this in their name")
    arguments = parser.parse_args()
    with rayresume.Pipeline(arguments.model, prefix_cache=False, stages=arguments.stages) as pipe:
        pipe.generate([COPY, FRESH], max_new_tokens=8, **SAMPLING, **LOOKUP)  # warm up
        pipe.generate([FRESH], max_new_tokens=8, json_schema=SCHEMA)
        for name, case in ((name, case) for name, case in CASES.items() if arguments.only in name):
            print(json.dumps({"case": name} | compare(pipe, case, arguments.rounds or case.rounds)), flush=True)


if __name__ == "__main__":
    main()

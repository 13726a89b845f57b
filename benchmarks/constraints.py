"""What labels and a schema cost: `python -m benchmarks.constraints`.

Labels are timed against their prompts alone. A schema is timed against the first rules, which a run that 0.2.0 began
still follows: there the model spells the fixed text itself, a token at each step.
"""

import argparse
import secrets
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import rayresume
from rayresume.core.rules import FIRST_RULES

LABELS = ["billing", "shipping delay", "technical problem", "refund", "something else"]
BOOLEAN = {"type": "boolean"}
QUANTITY = {"type": "integer", "minimum": 1, "maximum": 999}
SENTIMENT = {"enum": ["positive", "negative", "neutral"]}
SHORT_TEXT = {"type": "string", "maxLength": 20}
CLOSED_FIELDS = {"quantity": QUANTITY, "sentiment": SENTIMENT, "is_urgent": BOOLEAN, "wants_refund": BOOLEAN}
FIELDS = {
    "Six fields, two of them text": {"customer": SHORT_TEXT, "product": SHORT_TEXT, **CLOSED_FIELDS},
    "Six fields, none of them text": {"topic": {"enum": LABELS}, "needs_reply": BOOLEAN, **CLOSED_FIELDS},
}
NAMES = ["Ada", "Bo", "Carmen", "Dev", "Elif", "Femi", "Grace", "Hiro"]
PRODUCTS = ["kettle", "backpack", "desk lamp", "keyboard", "tent", "blender", "monitor", "jacket"]
STORY = "I wrote to you last week and have heard nothing since. The box was wet, and one of the parts was missing. "


def ticket(number: int) -> str:
    return f"{NAMES[number % 8]} ordered {number + 2} of our {PRODUCTS[number // 8 % 8]}s, and they came late."


def chats(count: int, question: str, story: str = "") -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": f"{ticket(number)} {story}{question}"}] for number in range(count)]


def run(pipe: rayresume.Pipeline, prompts: list[Any], **options: Any) -> list[rayresume.Result]:
    """The rows share the chat template's opening, as in any job, but find nothing of an earlier round's."""
    return pipe.generate(prompts, cache_salt=secrets.token_hex(), **options)


def under_first_rules(work: Callable[[], list[rayresume.Result]]) -> list[rayresume.Result]:
    with mock.patch("rayresume.driver.call.rules_of", return_value=FIRST_RULES):
        return work()


def compare(name: str, first: Callable[[], Any], second: Callable[[], Any], rounds: int) -> None:
    """The seconds of `first` over those of `second`, in turns."""
    counts = []
    for work in (first, second):
        results = work()
        counts.append(statistics.mean(len(result.token_ids) for result in results))
    prompt = statistics.mean(len(result.prompt_token_ids) for result in results)
    ratios = [_seconds(first) / _seconds(second) for _ in range(rounds)]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    print(
        f"| {name} | {prompt:.0f} | {counts[0]:.0f} and {counts[1]:.0f} | {statistics.median(ratios):.2f} ({spread}) |"
    )


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| | Prompt tokens | New tokens | Ratio of times |\n|---|---|---|---|")
    with rayresume.Pipeline(arguments.model, stages=1, progress=False) as pipe:
        for rows in (1, 64):
            prompts = chats(rows, f"Which is the topic: {', '.join(LABELS)}?", STORY * 6)
            labels = partial(run, pipe, prompts, choice=LABELS)
            alone = partial(run, pipe, prompts, max_new_tokens=1)
            compare(f"Five labels over the prompt alone, {rows} rows", labels, alone, arguments.rounds)
        for name, fields in FIELDS.items():
            schema = {"type": "object", "properties": fields, "required": list(fields)}
            for rows in (1, 64):
                prompts = chats(rows, "Describe this as JSON.")
                today = partial(run, pipe, prompts, json_schema=schema, max_new_tokens=200)
                before = partial(under_first_rules, today)
                compare(f"{name}: the first rules over today's, {rows} rows", before, today, arguments.rounds)
        report_free_text(pipe, arguments.rounds)


def report_free_text(pipe: rayresume.Pipeline, rounds: int) -> None:
    """A grammar that fixes nothing gives the same tokens under both rules, and should take as long."""
    for rows in (1, 64):
        options = {"regex": "[a-zA-Z ,.]*", "max_new_tokens": 32, "ignore_eos": True}
        today = partial(run, pipe, chats(rows, "Describe this."), **options)
        before = partial(under_first_rules, today)
        compare(f"Free text: the first rules over today's, {rows} rows", before, today, rounds)


if __name__ == "__main__":
    main()

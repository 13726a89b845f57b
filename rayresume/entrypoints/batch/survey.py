"""Counts what a job's rows come to, with the model's tokenizer and none of its weights."""

from collections import Counter

from rayresume.core.request import Json, Request
from rayresume.entrypoints.batch.adapters import ModelNames
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.errors import ErrorCode
from rayresume.inputs.admission import Admission, InputProcessor
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.journal.failures import Failures

SHOWN = 10  # how many of the rows that are too long are listed


def survey(
    file: Input, processor: InputProcessor, tokenizer: Tokenizer | None, options: Json, names: ModelNames
) -> Json:
    shared = processor.options(options)
    processor.check_grammar(shared)
    processor.check_generation_config(shared)

    def admit(number: int, request: Request) -> Admission:
        return processor.admit(number, request, options, shared, seed=0)

    first_prompt = None
    lengths = Counter[int]()  # how many prompts have each length
    most_new_tokens = 0
    too_long: list[Json] = []
    num_too_long = 0
    failures = Failures()
    num_failed = 0
    for row in map(names.applied, file.rows()):
        admission = row.admission(admit)
        if admission.prompt:
            lengths[len(admission.prompt)] += 1
            first_prompt = first_prompt or admission.prompt
        if admission.options:
            most_new_tokens += (admission.options.max_new_tokens or 0) * admission.options.num_return_sequences
        elif admission.error_code is ErrorCode.PROMPT_TOO_LONG:
            num_too_long += 1
            if num_too_long <= SHOWN:
                too_long.append(
                    {"id": row.id, "line": row.line, "file": row.place.file, "tokens": len(admission.prompt)}
                )
        else:
            num_failed += 1
            failures.add(row.index, admission.error or "", admission.source)
    return {
        "files": len(file.locations),
        "rows": file.count,
        "first_prompt": _text(first_prompt, tokenizer) if first_prompt else None,
        "prompt_tokens": {
            "total": sum(length * count for length, count in lengths.items()),
            "least": min(lengths, default=0),
            "median": _median(lengths),
            "most": max(lengths, default=0),
        },
        "most_new_tokens": most_new_tokens,
        "too_long": {"count": num_too_long, "first": too_long},
        "failures": failures.by_count(num_failed),
    }


def _text(prompt: list[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return str(prompt)
    return tokenizer.decode(prompt, keep=tokenizer.special_tokens)


def _median(lengths: Counter[int]) -> int:
    total = lengths.total()
    seen = 0
    for length in sorted(lengths):
        seen += lengths[length]
        if 2 * seen >= total:
            return length
    return 0

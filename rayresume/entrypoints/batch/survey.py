"""What a job's rows come to, with the model's tokenizer and none of its weights."""

from collections import Counter
from itertools import accumulate

from rayresume.core.request import Json
from rayresume.entrypoints.batch.adapters import ModelNames
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.errors import ErrorCode
from rayresume.inputs.admission import InputProcessor
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.journal.failures import Failures

SHOWN = 10  # rows that are too long


def survey(
    file: Input, processor: InputProcessor, tokenizer: Tokenizer | None, options: Json, names: ModelNames
) -> Json:
    processor.check_grammar(shared := processor.options(options))
    processor.check_generation_config(shared)
    lengths, failures, too_long, first = Counter[int](), Failures(), list[Json](), None
    num_too_long = num_failed = most_new = 0
    for row in map(names.applied, file.rows()):
        admission = row.admission(lambda number, request: processor.admit(number, request, options, shared, seed=0))
        if admission.prompt:
            lengths[len(admission.prompt)] += 1
            first = first or admission.prompt
        if admission.options:
            most_new += (admission.options.max_new_tokens or 0) * admission.options.num_return_sequences
        elif admission.error_code is ErrorCode.PROMPT_TOO_LONG:
            num_too_long += 1
            where = {"id": row.id, "line": row.line, "file": row.place.file, "tokens": len(admission.prompt)}
            too_long += [where] * (num_too_long <= SHOWN)
        else:
            num_failed += 1
            failures.add(row.index, admission.error or "", admission.source)
    ordered = sorted(lengths) or [0]
    reached = zip(ordered, accumulate(lengths[length] for length in ordered), strict=True)
    return {
        "files": len(file.locations),
        "rows": file.count,
        "first_prompt": first and (tokenizer.decode(first, keep=tokenizer.special_tokens) if tokenizer else str(first)),
        "prompt_tokens": {
            "total": sum(length * count for length, count in lengths.items()),
            "least": ordered[0],
            "median": next(length for length, count in reached if 2 * count >= lengths.total()),
            "most": ordered[-1],
        },
        "most_new_tokens": most_new,
        "too_long": {"count": num_too_long, "first": too_long},
        "failures": failures.by_count(num_failed),
    }

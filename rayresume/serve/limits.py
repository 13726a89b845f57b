"""Limits on one request, so that it can't stall the others. They apply at admission, never to a stored request."""

from typing import Any

from rayresume.core.options import Options
from rayresume.core.request import Json, PromptInput
from rayresume.core.validation import FieldError, invalid

# The numbers and characters in the options, over all sequences. Each stores its options and applies them at every step.
MAX_OPTION_VALUES = 1 << 19
MAX_BEAM_CANDIDATES = 1 << 15  # the candidates that are ranked at each step, over all beams of all prompts
MAX_STOP_LENGTH = 1024  # characters
MAX_PROMPT_SCORES = 1 << 21  # the log-probabilities of prompt tokens, over all choices
MAX_CHARACTERS_PER_TOKEN = 64  # A text with more than this for each position of the model is not tokenized.
MIN_REPETITION_PENALTY = 1e-30  # A logit that is divided by less can overflow float32.


def check_sequences(sequences: int, most: int) -> None:
    if sequences > most:
        raise FieldError(f"The request asks for {sequences} sequences, and this server takes {most} at most.")


def check_options(given: Json, options: Options, sequences: int, vocab_size: int) -> None:
    """`given` are the request's own options, and `options` those that it would run with."""
    sizes = {name: _size(value) for name, value in given.items() if isinstance(value, str | list | dict)}
    total = sum(sizes.values())
    if total * sequences > MAX_OPTION_VALUES:
        name = max(sizes, key=sizes.__getitem__)
        raise FieldError(
            f"{name} is too large: the options have {total} values for each of {sequences} sequences, and the limit "
            f"is {MAX_OPTION_VALUES} in all. Send fewer prompts in one request.",
            name,
        )
    candidates = sequences * options.beam_candidates
    if options.num_beams > 1 and candidates > MAX_BEAM_CANDIDATES:
        raise FieldError(
            f"The beam search is too wide: it would rank {candidates} candidates at each step, and the limit is "
            f"{MAX_BEAM_CANDIDATES}. Lower num_beams, or send fewer prompts in one request.",
            "num_beams",
        )
    gives_stop = "stop" in given or "stop_strings" in given
    if gives_stop and any(len(stop) > MAX_STOP_LENGTH for stop in options.stop):
        raise FieldError(f"A stop string is longer than the limit of {MAX_STOP_LENGTH} characters.", "stop")
    if options.repetition_penalty < MIN_REPETITION_PENALTY:
        raise invalid("repetition_penalty", options.repetition_penalty, f"expected {MIN_REPETITION_PENALTY} or more")
    if len({*options.suppress_tokens, *options.begin_suppress_tokens}) >= vocab_size:
        name = "suppress_tokens" if options.suppress_tokens else "begin_suppress_tokens"
        raise FieldError(f"{name} rules out every token.", name)


def check_prompt(field: str, prompt: PromptInput, max_model_len: int) -> None:
    size = _size(prompt)
    limit = MAX_CHARACTERS_PER_TOKEN * max_model_len
    if size > limit:
        reason = f"it has {size} characters, and the limit for a model of {max_model_len} tokens is {limit}"
        raise FieldError(f"Invalid {field}. The prompt is too long: {reason}.", field)


def check_prompt_scores(prompt_tokens: int, options: Options, copies: int) -> None:
    if options.prompt_logprobs is None:
        return
    scores_per_choice = prompt_tokens * (1 + options.prompt_logprobs)
    if scores_per_choice * options.num_return_sequences * copies > MAX_PROMPT_SCORES:
        raise FieldError(
            f"The response would have more than {MAX_PROMPT_SCORES} log-probabilities of prompt tokens, which is the "
            "limit. Lower logprobs or n, or send fewer prompts in one request.",
            "logprobs",
        )


def _size(value: Any) -> int:
    """How many numbers and characters a JSON value holds."""
    size = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, str):
            size += len(item)
        else:
            size += 1
    return size

"""Penalties and constraints, in transformers' order.

transformers' processors take one setting for a whole batch and copy every logit. Here each rule names the few tokens
that it changes for one row, and one indexed write applies it to all rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from rayresume.core.runner import Span
from rayresume.errors import ErrorCode
from rayresume.kernels.memory import is_out_of_memory, to_device
from rayresume.sample.grammars import Matcher

LARGEST = 1e15  # beyond any logit, yet finite in float32 at the lowest temperature


class Choice:
    """The choice of a span's token number `position`, from row `row` of the logits."""

    __slots__ = (
        "context",
        "error",
        "error_code",
        "is_set_aside",
        "matcher",
        "options",
        "position",
        "row",
        "step",
        "tokens",
    )

    def __init__(self, span: Span, position: int, row: int) -> None:
        self.tokens, self.position, self.row = span.tokens, position, row
        self.context, self.options = span.context, span.context.options
        self.step = position - span.context.prompt_length  # new tokens before this one
        self.error: str | None = None
        self.error_code: ErrorCode | None = None
        self.is_set_aside = False  # the error is this deployment's, and so no answer to the request
        self.matcher: Matcher | None = None
        if span.matcher and not span.context.wanted and self.step >= (skipped := self.forces_bos):
            is_draft = position > span.stop - span.samples + 1
            matcher = span.matcher.copy(is_guess=True) if is_draft else span.matcher
            self.matcher = matcher.seek(span.tokens[span.context.prompt_length + skipped : position])

    def code_failed(self, option: str, error: Exception) -> None:
        """A user's code fails only the user's request, unless it has broken the device."""
        if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
            raise error
        if not self.error:
            self.error = f"{option} raised {type(error).__name__}: {error}"
            self.is_set_aside = isinstance(error, ImportError | MemoryError) or is_out_of_memory(error)

    @property
    def forces_bos(self) -> bool:
        """Whether the sequence's first new token is `forced_bos_token_id`."""
        return self.options.forced_bos_token_id is not None and self.length - self.step == 1

    @property
    def length(self) -> int:
        return self.position - self.context.prefix

    @property
    def history(self) -> list[int]:
        return self.tokens[self.context.prefix : self.position]

    @property
    def given_prompt(self) -> list[int]:
        """An encoder's input, or else the prompt without an adapter's virtual tokens."""
        context = self.context
        return (
            self.tokens[: context.prefix] if context.is_encoded else self.tokens[context.prefix : context.prompt_length]
        )

    def follows(self, phrase: Sequence[int]) -> bool:
        return len(phrase) <= self.length and self.tokens[self.position - len(phrase) : self.position] == list(phrase)


def apply_rules(scores: Tensor, choices: Sequence[Choice]) -> None:
    """Change `scores`, which has a row for each choice, in place."""
    _add(scores, [_biases(choice) for choice in choices])
    _penalize_repeats(scores, choices)
    _add(scores, [_count_penalties(choice) for choice in choices])
    _fill(scores, [_banned(choice, scores.shape[1]) for choice in choices], -math.inf)
    forced = [_forced(choice) for choice in choices]
    if any(forced):
        scores[[row for row, tokens in enumerate(forced) if tokens]] = -math.inf
        _fill(scores, forced, 0.0)
    _fill(scores, [_suppressed(choice) for choice in choices], -math.inf)
    for row, choice in enumerate(choices):
        for processor in choice.options.logits_processor:
            _process(scores[row : row + 1], choice, processor)
    _follow_grammars(scores, choices)  # last, so that nothing can undo it


def ends_sequence(choice: Choice, token: int, device: torch.device) -> bool:
    """Whether its grammar or a custom criterion ends the sequence once `token` is added."""
    if (matcher := choice.matcher) and (matcher.copy() if choice.options.num_beams > 1 else matcher).ends_with(token):
        return True
    if not choice.options.stopping_criteria:
        return False
    ids = torch.tensor([[*choice.history, token]], device=device)
    try:
        return any(bool(criterion(ids, None)) for criterion in choice.options.stopping_criteria)
    except Exception as error:
        choice.code_failed("stopping_criteria", error)
        return False


def _follow_grammars(scores: Tensor, choices: Sequence[Choice]) -> None:
    masks = {}
    fixed = {}
    for row, choice in enumerate(choices):
        if not choice.matcher:
            continue
        if forced := choice.matcher.forced():
            fixed[row] = forced[0]
        else:
            masks[row] = ~choice.matcher.allowed(scores.shape[1])
        if (error := choice.matcher.error) and not choice.error:
            choice.error = f"No token can be chosen: the grammar has failed: {error}."
            choice.error_code = ErrorCode.NO_TOKEN
    if fixed:  # such a token is no choice of the model's, so it stands even if a rule has banned it
        cells = list(fixed), list(fixed.values())
        kept = scores[cells].nan_to_num(nan=math.nan, neginf=0.0)
        scores[cells[0]] = -math.inf
        scores[cells] = kept
    if scores.is_cpu:  # in place, and with NumPy's faster loop
        for row, mask in masks.items():
            np.putmask(scores.numpy()[row], mask, -math.inf)
    elif masks:
        whole = np.zeros(scores.shape, np.bool_)
        whole[list(masks)] = list(masks.values())
        scores.masked_fill_(to_device(torch.from_numpy(whole), scores.device), -math.inf)


def _process(scores: Tensor, choice: Choice, processor: Callable[[Tensor, Tensor], Tensor]) -> None:
    try:
        changed = processor(torch.tensor([choice.history], device=scores.device), scores)
        if not isinstance(changed, Tensor) or changed.shape != scores.shape:
            raise TypeError(f"it must return a tensor of shape {tuple(scores.shape)}")
        scores.copy_(changed).clamp_(max=LARGEST)
    except Exception as error:
        choice.code_failed("logits_processor", error)


def _biases(choice: Choice) -> Mapping[int, float]:
    options = choice.options
    if not options.logit_bias and not options.sequence_bias:
        return {}
    biases = defaultdict(float, options.logit_bias)
    for phrase, bias in dict(options.sequence_bias).items():
        if choice.follows(phrase[:-1]):
            biases[phrase[-1]] += bias
    return biases


def _count_penalties(choice: Choice) -> Mapping[int, float]:
    """As OpenAI defines them, these count new tokens only."""
    presence, frequency = choice.options.presence_penalty, choice.options.frequency_penalty
    if not presence and not frequency:
        return {}
    counts = Counter(choice.tokens[choice.context.prompt_length : choice.position])
    return {token: -presence - frequency * count for token, count in counts.items()}


def _banned(choice: Choice, vocabulary: int) -> list[int]:
    options, banned = choice.options, []
    if size := options.no_repeat_ngram_size:
        history = choice.history
        banned += _completions(history, history, size)
    if size := options.encoder_no_repeat_ngram_size:
        banned += _completions(choice.given_prompt, choice.history, size)
    for phrase in options.bad_words_ids:
        if choice.follows(phrase[:-1]) and not (len(phrase) == 1 and phrase[0] in options.eos_token_id):
            banned.append(phrase[-1])
    if choice.step < options.min_new_tokens if options.min_new_tokens else choice.length < options.min_length:
        banned += (token for token in options.eos_token_id if token < vocabulary)  # some configs name one beyond it
    return banned


def _completions(source: list[int], history: list[int], size: int) -> list[int]:
    """The tokens that, after `history`, would repeat one of the runs of `size` tokens in `source`."""
    if len(source) < size or len(history) < size - 1:
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(source), size)
    return runs[(runs[:, :-1] == history[len(history) - size + 1 :]).all(axis=1), -1].tolist()


def _forced(choice: Choice) -> Sequence[int]:
    options = choice.options
    if options.forced_eos_token_id and choice.step + 1 == options.max_new_tokens:
        return options.forced_eos_token_id
    if options.forced_bos_token_id is not None and choice.length == 1:
        return (options.forced_bos_token_id,)
    return ()


def _suppressed(choice: Choice) -> Sequence[int]:
    options = choice.options
    if not options.begin_suppress_tokens:
        return options.suppress_tokens
    return options.suppress_tokens + (options.begin_suppress_tokens if choice.step == choice.forces_bos else ())


def _penalize_repeats(scores: Tensor, choices: Sequence[Choice]) -> None:
    seen = [choice.history if choice.options.repetition_penalty != 1 else [] for choice in choices]
    if any(seen):
        cells = _cells(scores, seen)
        penalties = scores.new_tensor([min(choice.options.repetition_penalty, LARGEST) for choice in choices])[cells[0]]
        before = scores[cells]
        scores[cells] = torch.where(before < 0, before * penalties, before / penalties)


def _add(scores: Tensor, amounts: Sequence[Mapping[int, float]]) -> None:
    if any(amounts):
        values = torch.tensor([amount for row in amounts for amount in row.values()], dtype=torch.float64)
        scores[_cells(scores, amounts)] += values.clamp(-LARGEST, LARGEST).to(scores)


def _fill(scores: Tensor, tokens: Sequence[Collection[int]], value: float) -> None:
    if any(tokens):
        scores[_cells(scores, tokens)] = value


def _cells(scores: Tensor, tokens: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
    """An index of each row's `tokens`."""
    rows = np.repeat(np.arange(len(tokens)), [len(row) for row in tokens])
    columns = np.fromiter(chain.from_iterable(tokens), np.int64, len(rows))
    cells = torch.from_numpy(np.stack([rows, columns])).to(scores.device)
    return cells[0], cells[1]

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
from numpy.typing import NDArray
from torch import Tensor

from rayresume.core.runner import Span
from rayresume.errors import ErrorCode
from rayresume.kernels.memory import is_out_of_memory, to_device
from rayresume.kernels.selection import backend_for
from rayresume.sample.grammars import Matcher

LARGEST = 1e15  # beyond any logit, yet finite in float32 at the lowest temperature


class Choice:
    """One token to be chosen: the token at `position` of a span's sequence, from the row `row` of the logits."""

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
        context = span.context
        self.tokens = span.tokens
        self.position = position
        self.row = row
        self.context = context
        self.options = context.options
        self.step = position - context.prompt.length  # the number of new tokens before this one
        self.error: str | None = None
        self.error_code: ErrorCode | None = None
        self.is_set_aside = False  # the error is this deployment's fault, so it is not the request's answer
        self.matcher: Matcher | None = None
        if span.matcher and not context.wanted:
            self.matcher = self._matcher_here(span)

    def _matcher_here(self, span: Span) -> Matcher | None:
        """The span's matcher, moved to this position. A forced BOS token comes before the grammar, and has none."""
        first_step = self.first_free_step
        if self.step < first_step:
            return None
        follows_draft = self.position > span.stop - span.samples + 1
        matcher = span.matcher.copy(is_guess=True) if follows_draft else span.matcher
        output = self.tokens[self.context.prompt.length + first_step : self.position]
        return matcher.seek(output)

    def code_failed(self, option: str, error: Exception) -> None:
        """Note an error in a user's function. It fails only that user's request, unless it has broken the device."""
        if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
            raise error
        if not self.error:
            self.error = f"{option} raised {type(error).__name__}: {error}"
            self.is_set_aside = isinstance(error, ImportError | MemoryError) or is_out_of_memory(error)

    @property
    def first_free_step(self) -> int:
        """1 if the sequence's first new token is `forced_bos_token_id`, and otherwise 0."""
        if self.options.forced_bos_token_id is None:
            return 0
        # transformers forces that token only after a sequence of one token.
        start_length = self.length - self.step
        return 1 if start_length == 1 else 0

    @property
    def history(self) -> list[int]:
        """The tokens before this one, as the rules see them: without an encoder's input or virtual tokens."""
        return self.tokens[self.context.prompt.text_start : self.position]

    @property
    def length(self) -> int:
        """The length of `history`."""
        return self.position - self.context.prompt.text_start

    @property
    def given_prompt(self) -> list[int]:
        """An encoder's input, or else the prompt without an adapter's virtual tokens."""
        return self.context.prompt.given_tokens(self.tokens)

    def follows(self, phrase: Sequence[int]) -> bool:
        """Whether `history` ends with these tokens."""
        if len(phrase) > self.length:
            return False
        return self.tokens[self.position - len(phrase) : self.position] == list(phrase)


def apply_rules(scores: Tensor, choices: Sequence[Choice]) -> None:
    """Change `scores`, which has a row for each choice, in place."""
    vocab_size = scores.shape[1]
    _add(scores, [_biases(choice) for choice in choices])
    _penalize_repeats(scores, choices)
    _add(scores, [_count_penalties(choice) for choice in choices])
    _fill(scores, [_banned(choice, vocab_size) for choice in choices], -math.inf)
    _keep_only(scores, [_forced(choice) for choice in choices])
    _fill(scores, [_suppressed(choice) for choice in choices], -math.inf)
    for row, choice in enumerate(choices):
        for processor in choice.options.logits_processor:
            _run_processor(scores[row : row + 1], choice, processor)
    _follow_grammars(scores, choices)  # last, so that nothing can undo it


def ends_sequence(choice: Choice, token: int, device: torch.device) -> bool:
    """Whether the grammar or a custom criterion ends the sequence once `token` is added."""
    matcher = choice.matcher
    if matcher:
        if choice.options.num_beams > 1:
            matcher = matcher.copy()  # a beam tries several tokens at the same place
        if matcher.ends_with(token):
            return True
    if not choice.options.stopping_criteria:
        return False
    ids = torch.tensor([[*choice.history, token]], device=device)
    try:
        return any(bool(criterion(ids, None)) for criterion in choice.options.stopping_criteria)
    except Exception as error:
        choice.code_failed("stopping_criteria", error)
        return False


# The tokens that each rule changes for one choice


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
    """The presence and frequency penalties. As OpenAI defines them, they count new tokens only."""
    presence = choice.options.presence_penalty
    frequency = choice.options.frequency_penalty
    if not presence and not frequency:
        return {}
    counts = Counter(choice.tokens[choice.context.prompt.length : choice.position])
    return {token: -presence - frequency * count for token, count in counts.items()}


def _banned(choice: Choice, vocab_size: int) -> list[int]:
    options = choice.options
    banned = []
    if options.no_repeat_ngram_size:
        history = choice.history
        banned += _ngram_endings(history, history, options.no_repeat_ngram_size)
    if options.encoder_no_repeat_ngram_size:
        banned += _ngram_endings(choice.given_prompt, choice.history, options.encoder_no_repeat_ngram_size)
    for phrase in options.bad_words_ids:
        is_only_eos = len(phrase) == 1 and phrase[0] in options.eos_token_id
        if not is_only_eos and choice.follows(phrase[:-1]):
            banned.append(phrase[-1])
    if options.min_new_tokens:
        is_too_short = choice.step < options.min_new_tokens
    else:
        is_too_short = choice.length < options.min_length
    if is_too_short:
        # Some configs name an EOS token that is beyond the vocabulary.
        banned += [token for token in options.eos_token_id if token < vocab_size]
    return banned


def _ngram_endings(source: list[int], history: list[int], size: int) -> list[int]:
    """The tokens that, after `history`, would repeat one of the n-grams of this size in `source`."""
    if len(source) < size or len(history) < size - 1:
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(np.array(source), size)
    latest = history[len(history) - size + 1 :]
    begins_alike = (ngrams[:, :-1] == latest).all(axis=1)
    return ngrams[begins_alike, -1].tolist()


def _forced(choice: Choice) -> Sequence[int]:
    options = choice.options
    if options.forced_eos_token_id and choice.step + 1 == options.max_new_tokens:
        return options.forced_eos_token_id
    if options.forced_bos_token_id is not None and choice.length == 1:
        return (options.forced_bos_token_id,)
    return ()


def _suppressed(choice: Choice) -> Sequence[int]:
    options = choice.options
    if options.begin_suppress_tokens and choice.step == choice.first_free_step:
        return options.suppress_tokens + options.begin_suppress_tokens
    return options.suppress_tokens


# Rules that write to the scores themselves


def _penalize_repeats(scores: Tensor, choices: Sequence[Choice]) -> None:
    seen = [choice.history if choice.options.repetition_penalty != 1 else [] for choice in choices]
    if not any(seen):
        return
    rows, columns = _cells(scores, seen)
    row_penalties = [min(choice.options.repetition_penalty, LARGEST) for choice in choices]
    penalties = _beside(scores, torch.tensor(row_penalties, dtype=scores.dtype))[rows]
    before = scores[rows, columns]
    scores[rows, columns] = torch.where(before < 0, before * penalties, before / penalties)


def _run_processor(scores: Tensor, choice: Choice, processor: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Apply a user's logits processor to one row."""
    try:
        changed = processor(torch.tensor([choice.history], device=scores.device), scores)
        if not isinstance(changed, Tensor) or changed.shape != scores.shape:
            raise TypeError(f"it must return a tensor of shape {tuple(scores.shape)}")
        scores.copy_(changed).clamp_(max=LARGEST)
    except Exception as error:
        choice.code_failed("logits_processor", error)


def _follow_grammars(scores: Tensor, choices: Sequence[Choice]) -> None:
    fixed_tokens = {}  # by row
    forbidden_masks = {}  # by row
    for row, choice in enumerate(choices):
        matcher = choice.matcher
        if not matcher:
            continue
        forced = matcher.forced()
        if forced:
            fixed_tokens[row] = forced[0]
        else:
            forbidden_masks[row] = ~matcher.allowed(scores.shape[1])
        error = matcher.error
        if error and not choice.error:
            choice.error = f"No token can be chosen: the grammar has failed: {error}."
            choice.error_code = ErrorCode.NO_TOKEN
    if fixed_tokens:
        _keep_fixed_tokens(scores, fixed_tokens)
    if forbidden_masks:
        _apply_masks(scores, forbidden_masks)


def _keep_fixed_tokens(scores: Tensor, fixed_tokens: Mapping[int, int]) -> None:
    """The model does not choose a token that the grammar fixes, so it stands even if a rule has banned it."""
    rows, columns = _beside(scores, torch.tensor([list(fixed_tokens), list(fixed_tokens.values())]))
    kept = scores[rows, columns].nan_to_num(nan=math.nan, neginf=0.0)
    scores.index_fill_(0, rows, -math.inf)
    scores[rows, columns] = kept


def _apply_masks(scores: Tensor, forbidden_masks: Mapping[int, NDArray[np.bool_]]) -> None:
    if not backend_for(scores.device).has_graphs and scores.is_cpu:
        for row, mask in forbidden_masks.items():  # NumPy works in place, and its loop is faster than torch's
            np.putmask(scores.numpy()[row], mask, -math.inf)
        return
    # The masks go to the device as bits.
    rows, vocab_size = scores.shape
    packed = np.zeros((rows, -(-vocab_size // 8), 1), np.uint8)
    for row, mask in forbidden_masks.items():
        packed[row, :, 0] = np.packbits(mask, bitorder="little")
    bits = _beside(scores, torch.from_numpy(packed)) >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    scores.masked_fill_((bits & 1).flatten(1)[:, :vocab_size].bool(), -math.inf)


# Indexed writes. Each takes a list with one entry for each row.


def _add(scores: Tensor, amounts: Sequence[Mapping[int, float]]) -> None:
    if any(amounts):
        values = torch.tensor([amount for row in amounts for amount in row.values()], dtype=torch.float64)
        scores[_cells(scores, amounts)] += _beside(scores, values.clamp(-LARGEST, LARGEST).to(scores.dtype))


def _fill(scores: Tensor, tokens: Sequence[Collection[int]], value: float) -> None:
    if any(tokens):
        scores[_cells(scores, tokens)] = scores.new_full((), value)


def _keep_only(scores: Tensor, tokens: Sequence[Collection[int]]) -> None:
    """In each row that lists any tokens, give those a score of 0 and rule out all others."""
    if any(tokens):
        rows = [row for row, row_tokens in enumerate(tokens) if row_tokens]
        scores.index_fill_(0, _beside(scores, torch.tensor(rows)), -math.inf)
        _fill(scores, tokens, 0.0)


def _cells(scores: Tensor, tokens: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
    """The rows and the columns that index each row's `tokens` in `scores`."""
    rows = np.repeat(np.arange(len(tokens)), [len(row) for row in tokens])
    columns = np.fromiter(chain.from_iterable(tokens), np.int64, len(rows))
    cells = _beside(scores, torch.from_numpy(np.stack([rows, columns])))
    return cells[0], cells[1]


def _beside(scores: Tensor, tensor: Tensor) -> Tensor:
    """A host tensor on the device of `scores`. Any other way to get a list or a number there waits for the device."""
    return to_device(tensor, scores.device)

"""From the last stage's logits to tokens and scores. The only state that lasts between calls is a span's matcher."""

import itertools
import math
from collections.abc import Callable, Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from rayresume.core.recovery import common_prefix
from rayresume.core.request import Score
from rayresume.core.rules import edition
from rayresume.core.runner import Candidate, OutputKind, Sample, Span
from rayresume.errors import ErrorCode
from rayresume.sample.draws import draw, gumbel_noise, has_kernel, log_softmax, start_choosing, warp
from rayresume.sample.logprobs import ScoreQuery, compute_scores, prompt_queries, token_queries
from rayresume.sample.row_groups import copy_rows, row_groups
from rayresume.sample.rules import Choice, apply_rules, ends_sequence

NO_TOKEN = "No token can be chosen: the options rule out every token."
NOT_FINITE = "The model's logits are not finite."
ALL_RULED_OUT = -2  # in place of a token, where the logits were finite
MAX_FORCED = 64  # the most tokens that a grammar adds to one sample

Picks = dict[int, list[Candidate]]  # by the row of the logits: its one token, or its beam's candidates


@torch.inference_mode()
def sample(spans: Sequence[Span], logits: Tensor) -> list[Sample]:
    """Answer each span. `logits` has the rows of each one's last `max(samples, scored)` positions, in order."""
    if all(span.context.plain and not span.scored for span in spans):
        sampling = [span for span in spans if span.samples]
        if has_kernel(logits) or not any(span.context.options.do_sample for span in sampling):
            chosen = iter(_plain_tokens(logits, sampling))
            return [_plain_sample(span, list(islice(chosen, span.samples))) for span in spans]
    return _sample_with_rules(spans, logits)


# The quick way, for a batch in which no request has rules or wants scores


def plain_samples(spans: Sequence[Span], tokens: Sequence[int]) -> list[Sample]:
    """The samples for tokens that are already chosen, one for each span that samples. -1 is for logits not finite."""
    samples = (Sample([token]) if token >= 0 else Sample(error=NOT_FINITE) for token in tokens)
    return [next(samples) if span.samples else Sample() for span in spans]


def _plain_tokens(logits: Tensor, spans: Sequence[Span]) -> list[int]:
    if not spans:
        return []
    if not has_kernel(logits):
        return _argmax(logits)
    choices = []
    for span in spans:
        for position in range(span.stop - span.samples + 1, span.stop + 1):
            choices.append(Choice(span, position, row=0))  # the kernel takes the rows in order
    return start_choosing(logits, choices).tolist()


def _plain_sample(span: Span, chosen: list[int]) -> Sample:
    """Keep the drafts that were right and one more token, as `_accept_tokens` does."""
    if len(chosen) > 1:
        drafts = span.tokens[span.stop - span.samples + 1 : span.stop]
        accepted = common_prefix(chosen, drafts)
        if accepted and chosen[accepted] < 0:
            # The drafts go out before the failure, since one of them may end the sequence.
            return Sample(chosen[:accepted])
        chosen = chosen[: accepted + 1]
    if chosen == [-1]:
        return Sample(error=NOT_FINITE)
    return Sample(chosen or ())


def _argmax(scores: Tensor) -> list[int]:
    """Each row's best token, or -1 if its score is not finite."""
    if scores.is_cpu:  # NumPy's argmax is vectorized, and torch's is not
        values = scores.float().numpy()
        tokens = values.argmax(1)
        best_values = values[np.arange(len(values)), tokens]
        return np.where(np.isfinite(best_values), tokens, -1).tolist()
    best = scores.max(1)
    return torch.where(best.values.isfinite(), best.indices, -1).tolist()


# With rules, but without waiting for the device


def can_sample_ahead(spans: Sequence[Span]) -> bool:
    """Whether no span needs its logits, or code of the user's, once its token is chosen."""
    for span in spans:
        options = span.context.options
        wants_scores = span.scored or options.logprobs is not None or options.output_logits
        has_code = options.logits_processor or options.stopping_criteria
        if span.samples > 1 or wants_scores or has_code or span.context.output_kind is not OutputKind.TOKENS:
            return False
    return True


def sample_ahead(spans: Sequence[Span], logits: Tensor) -> tuple[Tensor, Callable[[list[int]], list[Sample]]]:
    """Start to choose a token for each row. Returns them on the device, and a function from them to the samples."""
    rows = itertools.count()
    choices_by_span = [[Choice(span, span.stop, next(rows))] if span.samples else [] for span in spans]
    choices = list(chain.from_iterable(choices_by_span))
    chosen = logits.new_empty(len(choices), dtype=torch.int64)
    for group in row_groups(logits, choices, kind=lambda _: None):
        own_rows = slice(group[0].row, group[-1].row + 1)
        scores = logits[own_rows].to(torch.float32, copy=True)
        apply_rules(scores, group)
        chosen[own_rows] = start_choosing(scores, group)
    chosen = torch.where((chosen < 0) & logits.amax(1).isfinite(), ALL_RULED_OUT, chosen)
    device = logits.device

    def samples_of(tokens: list[int]) -> list[Sample]:
        picks = {}
        for choice, token in zip(choices, tokens, strict=True):
            picks[choice.row] = [_bare_candidate(token)]
            if token < 0 and not choice.error:
                _fail(choice, has_finite_logits=token == ALL_RULED_OUT)
        return [_accept_tokens(span, own, picks, device) for span, own in zip(spans, choices_by_span, strict=True)]

    return chosen, samples_of


# The general way


def _sample_with_rules(spans: Sequence[Span], logits: Tensor) -> list[Sample]:
    # Find each span's rows.
    choices_by_span: list[list[Choice]] = []
    prompt_queries_by_span: list[list[ScoreQuery]] = []
    logit_samples: dict[int, Sample] = {}  # by the index of the span
    to_pick: list[Choice] = []
    end = 0
    for index, span in enumerate(spans):
        end += max(span.samples, span.scored)
        # Position p has the row `row_offset + p`, which predicts token p + 1.
        row_offset = end - span.stop
        positions = range(span.stop - span.samples, span.stop)
        choices = [Choice(span, position + 1, row_offset + position) for position in positions]
        choices_by_span.append(choices)
        if not span.context.wanted:
            to_pick += choices
        wants_logits = span.context.output_kind is OutputKind.LOGITS
        if wants_logits:
            rows = logits[end - span.scored : end].to("cpu", torch.float32, copy=True)
            logit_samples[index] = Sample(logits=rows.numpy())
        scores_prompt = span.scored and not wants_logits
        prompt_queries_by_span.append(prompt_queries(span, row_offset) if scores_prompt else [])

    # Pick a token at every position, and then decide which of them count.
    picks = _pick(logits, to_pick)
    device = logits.device
    samples = []
    token_queries_by_span = []
    for index, (span, choices) in enumerate(zip(spans, choices_by_span, strict=True)):
        answer = _answer(span, choices, picks, device)
        samples.append(logit_samples.get(index, answer))
        token_queries_by_span.append(token_queries(span, choices, answer))

    # Add the scores that were asked for.
    if not any(prompt_queries_by_span) and not any(token_queries_by_span):
        return samples
    token_scores = compute_scores(logits, token_queries_by_span)
    prompt_scores = compute_scores(logits, prompt_queries_by_span)
    return list(map(_with_scores, samples, token_scores, prompt_scores))


def _method(choice: Choice) -> tuple[bool, int]:
    """Whether a choice samples, and how many candidates it proposes if it is a beam's. Others have 0."""
    options = choice.options
    candidate_count = options.beam_candidates if options.num_beams > 1 else 0
    return options.do_sample, candidate_count


def _pick(logits: Tensor, choices: Sequence[Choice]) -> Picks:
    """Apply each choice's rules, and pick from what they leave. A choice that is left with nothing gets an error."""
    picks = {}
    for group in row_groups(logits, choices, _method):
        _, candidate_count = _method(group[0])
        scores = copy_rows(logits, [choice.row for choice in group])
        if candidate_count:
            scores = log_softmax(scores)
        apply_rules(scores, group)
        are_usable = scores.amax(1).isfinite()
        group_picks = _pick_candidates(scores, group, candidate_count) if candidate_count else _pick_one(scores, group)
        for choice, pick, is_usable in zip(group, group_picks, are_usable.tolist(), strict=True):
            picks[choice.row] = pick
            if not (is_usable and pick) and not choice.error:
                _fail(choice, has_finite_logits=bool(logits[choice.row].max().isfinite()))
    return picks


def _fail(choice: Choice, has_finite_logits: bool) -> None:
    """Say why a choice is left with no token."""
    if has_finite_logits:
        choice.error = NO_TOKEN
        choice.error_code = ErrorCode.NO_TOKEN
    else:
        choice.error = NOT_FINITE


def _pick_one(scores: Tensor, choices: Sequence[Choice]) -> list[list[Candidate]]:
    """For each row, a list of its one token. The list is empty if no token can be chosen."""
    if has_kernel(scores):
        tokens = start_choosing(scores, choices).tolist()
    elif choices[0].options.do_sample:
        floors = warp(scores, choices)
        tokens = draw(scores, floors, choices)
    else:
        tokens = _argmax(scores)
    vocab_size = scores.shape[1]
    return [[_bare_candidate(token)] if 0 <= token < vocab_size else [] for token in tokens]


def _bare_candidate(token: int) -> Candidate:
    return Candidate(token, 0.0, 0.0, None)


def _pick_candidates(scores: Tensor, choices: Sequence[Choice], count: int) -> list[list[Candidate]]:
    """For each beam's row, its best `count` tokens. To sample without replacement, they are ranked with noise."""
    if choices[0].options.do_sample:
        floors = warp(scores, choices)
        scores.masked_fill_(scores < floors, -math.inf)
        noise = gumbel_noise(scores, choices)
    else:
        noise = torch.zeros_like(scores)
    renormalized = [row for row, choice in enumerate(choices) if choice.options.renormalize_logits]
    if renormalized:
        scores[renormalized] = log_softmax(scores[renormalized])

    best = (scores + noise).topk(min(count, scores.shape[1])).indices
    best_tokens = best.tolist()
    best_logprobs = scores.gather(1, best).tolist()
    best_noise = noise.gather(1, best).tolist()
    picks = []
    for row in range(len(choices)):
        candidates = []
        for token, logprob, token_noise in zip(best_tokens[row], best_logprobs[row], best_noise[row], strict=True):
            if math.isfinite(logprob):
                candidates.append(Candidate(token, logprob, token_noise, None))
        picks.append(candidates)
    return picks


def _answer(span: Span, choices: Sequence[Choice], picks: Picks, device: torch.device) -> Sample:
    """A span's sample, still without scores."""
    if choices and span.context.wanted:
        return Sample(candidates=[_bare_candidate(token) for token in span.context.wanted])
    if choices and span.context.output_kind is OutputKind.CANDIDATES:
        return _beam_sample(choices[0], picks, device)
    return _accept_tokens(span, choices, picks, device)


def _accept_tokens(span: Span, choices: Sequence[Choice], picks: Picks, device: torch.device) -> Sample:
    """Take the picked tokens for as long as the drafts foresaw them.

    What follows a wrong draft never counts, not even an error.
    """
    tokens: list[int] = []
    stopped = False
    for choice in choices:
        if not choice.error:
            token = picks[choice.row][0].token
            stopped = ends_sequence(choice, token, device)  # this may set the choice's error
        if choice.error:
            # The tokens before the failure go out first, since one of them may end the sequence.
            return Sample(tokens) if tokens else _failed(choice)
        tokens.append(token)
        is_last = choice.position == span.stop
        if stopped or is_last or token != span.tokens[choice.position]:
            break
    answer = Sample(tokens, stopped=stopped)
    if tokens and choice.matcher and not stopped:
        return _with_forced_tokens(answer, choice)
    return answer


def _with_forced_tokens(answer: Sample, choice: Choice) -> Sample:
    """Add the tokens that the grammar fixes after `choice`, so that they go through the stages as one chunk."""
    options = choice.options
    matcher = choice.matcher
    assert matcher and options.max_new_tokens is not None
    has_ended = answer.tokens[-1] in options.eos_token_id and not options.ignore_eos
    if has_ended or not edition(options.rules).forces_tokens:
        return answer
    room = min(options.max_new_tokens - choice.step - 1, MAX_FORCED)
    # These options must look at each position, so the fixed tokens go as drafts that are always right.
    if options.logprobs is not None or options.output_logits or options.stopping_criteria:
        return answer._replace(drafts=matcher.forced()[:room])
    forced: list[int] = []
    stopped = False
    while len(forced) < room and not stopped:
        following = matcher.forced()
        if not following:
            break
        forced.append(following[0])
        stopped = matcher.ends_with(following[0])
    drafts = [] if stopped else matcher.likely()[: room - len(forced)]
    return answer._replace(forced=forced, stopped=stopped, drafts=drafts)


def _beam_sample(choice: Choice, picks: Picks, device: torch.device) -> Sample:
    candidates = [pick._replace(stopped=ends_sequence(choice, pick.token, device)) for pick in picks[choice.row]]
    return _failed(choice) if choice.error else Sample(candidates=candidates)


def _failed(choice: Choice) -> Sample:
    return Sample(error=choice.error, is_set_aside=choice.is_set_aside, error_code=choice.error_code)


def _with_scores(answer: Sample, scores: list[Score], prompt_scores: list[Score]) -> Sample:
    if any(math.isnan(score.logprob) for score in scores + prompt_scores):
        return Sample(error=NOT_FINITE)
    if not scores and not prompt_scores:
        return answer
    if answer.candidates and scores:
        candidates = [pick._replace(score=score) for pick, score in zip(answer.candidates, scores, strict=True)]
        return answer._replace(candidates=candidates, prompt_scores=prompt_scores)
    return answer._replace(scores=scores, prompt_scores=prompt_scores)

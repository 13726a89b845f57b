"""From the last stage's logits to tokens and scores. A span's matcher is all that lasts between calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rayresume.core.recovery import common_prefix
from rayresume.core.request import Score
from rayresume.core.rules import FIRST_RULES
from rayresume.core.runner import Candidate, Sample, Span
from rayresume.errors import ErrorCode
from rayresume.sample.draws import choose, draw, gumbel_noise, has_kernel, log_softmax, warp
from rayresume.sample.rules import LARGEST, Choice, apply_rules, ends_sequence

NO_TOKEN = "No token can be chosen: the options rule out every token."
NOT_FINITE = "The model's logits are not finite."
MAX_FORCED = 64  # tokens that a grammar adds to one sample
CPU_VALUES = 1 << 18  # logits that are worked on together, within a CPU's cache

T = TypeVar("T")


class _Query(NamedTuple):
    """The scores wanted from one row of the logits."""

    row: int
    tokens: list[int]
    top: int
    raw: bool


@torch.inference_mode()
def sample(spans: Sequence[Span], logits: Tensor) -> list[Sample]:
    """Answer each span. `logits` has the rows of each one's last `max(samples, scored)` positions, in order."""
    if all(span.context.plain and not span.scored for span in spans):
        sampling = [span for span in spans if span.samples]
        if has_kernel(logits) or not any(span.context.options.do_sample for span in sampling):
            chosen = iter(_plain_tokens(logits, sampling))
            return [_plain_sample(span, list(islice(chosen, span.samples))) for span in spans]
    choices: list[list[Choice]] = []
    prompts: list[list[_Query]] = []
    raw: dict[int, Sample] = {}
    end = 0
    for i, span in enumerate(spans):
        end += max(span.samples, span.scored)
        if span.context.raw:
            raw[i] = Sample(logits=logits[end - span.scored : end].to("cpu", torch.float32, copy=True).numpy())
        # The row of position p is `offset + p`, and predicts token p + 1.
        offset = end - span.stop
        choices.append([Choice(span, p + 1, offset + p) for p in range(span.stop - span.samples, span.stop)])
        prompts.append(_prompt_queries(span, offset) if span.scored and i not in raw else [])

    picks = _choose(logits, [choice for each in choices for choice in each if not choice.context.wanted])
    samples, queries = [], []
    for i, (span, each) in enumerate(zip(spans, choices, strict=True)):
        if each and span.context.wanted:
            answer = Sample(candidates=[Candidate(token, 0.0, 0.0, None) for token in span.context.wanted])
        elif _is_beam(each):
            answer = _extend(each[0], picks, logits.device)
        else:
            answer = _accept(span, each, picks, logits.device)
        samples.append(raw.get(i, answer))
        queries.append(_token_queries(span, each, answer))
    if not any(prompts) and not any(queries):
        return samples
    scores = zip(_score(logits, queries), _score(logits, prompts), strict=True)
    return [_with_scores(answer, *each) for answer, each in zip(samples, scores, strict=True)]


def _argmax(scores: Tensor) -> list[int]:
    """Each row's best token, or -1 if its score is not finite."""
    if scores.is_cpu:  # NumPy's is vectorized, and torch's is not
        values = scores.float().numpy()
        tokens = values.argmax(1)
        return np.where(np.isfinite(values[np.arange(len(values)), tokens]), tokens, -1).tolist()
    best = scores.max(1)
    return torch.where(best.values.isfinite(), best.indices, -1).tolist()


def _plain_tokens(logits: Tensor, spans: Sequence[Span]) -> list[int]:
    if not spans:
        return []
    if not has_kernel(logits):
        return _argmax(logits)
    return choose(
        logits, [Choice(span, span.stop - back, 0) for span in spans for back in reversed(range(span.samples))]
    )


def _plain_sample(span: Span, chosen: list[int]) -> Sample:
    """As `_accept`."""
    if len(chosen) > 1:
        right = common_prefix(chosen, span.tokens[span.stop - span.samples + 1 : span.stop])
        chosen = chosen[: right + (not right or chosen[right] >= 0)]
    return Sample(error=NOT_FINITE) if chosen == [-1] else Sample(chosen or ())


def plain_samples(tokens: Sequence[int]) -> list[Sample]:
    return [Sample([token]) if token >= 0 else Sample(error=NOT_FINITE) for token in tokens]


def _is_beam(choices: Sequence[Choice]) -> bool:
    return bool(choices) and choices[0].options.num_beams > 1


def _choose(logits: Tensor, choices: Sequence[Choice]) -> dict[int, list[Candidate]]:
    """For each choice's row, its one token or its beam's candidates."""

    def method(choice: Choice) -> tuple[bool, int]:
        options = choice.options
        return options.do_sample, options.beam_candidates if options.num_beams > 1 else 0

    picks = {}
    for group in _groups(logits, choices, method):
        _, candidates = method(group[0])
        scores = _copy_rows(logits, [choice.row for choice in group])
        if candidates:
            scores = log_softmax(scores)
        apply_rules(scores, group)
        usable = scores.amax(1).isfinite()
        found = _candidates(scores, group, candidates) if candidates else _tokens(scores, group)
        for choice, pick, fine in zip(group, found, usable.tolist(), strict=True):
            picks[choice.row] = pick
            if (fine and pick) or choice.error:
                continue
            if logits[choice.row].max().isfinite():
                choice.error = NO_TOKEN
                choice.error_code = ErrorCode.NO_TOKEN
            else:
                choice.error = NOT_FINITE
    return picks


def _tokens(scores: Tensor, choices: Sequence[Choice]) -> list[list[Candidate]]:
    if has_kernel(scores):
        tokens = choose(scores, choices)
    else:
        tokens = draw(scores, warp(scores, choices), choices) if choices[0].options.do_sample else _argmax(scores)
    return [[Candidate(token, 0.0, 0.0, None)] if 0 <= token < scores.shape[1] else [] for token in tokens]


def _candidates(scores: Tensor, choices: Sequence[Choice], count: int) -> list[list[Candidate]]:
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
    rows = zip(best.tolist(), scores.gather(1, best).tolist(), noise.gather(1, best).tolist(), strict=True)
    return [
        [Candidate(token, value, noise, None) for token, value, noise in zip(*row, strict=True) if math.isfinite(value)]
        for row in rows
    ]


def _accept(span: Span, choices: Sequence[Choice], picks: dict[int, list[Candidate]], device: torch.device) -> Sample:
    """Take choices for as long as the drafts foresaw them. What follows a wrong draft never counts, errors included."""
    tokens, stopped = [], False
    for choice in choices:
        if not choice.error:
            tokens.append(picks[choice.row][0].token)
            stopped = ends_sequence(choice, tokens[-1], device)
        if choice.error:
            # Tokens before the failure go out first, since one of them may end the sequence.
            return Sample(tokens[:done]) if (done := choice.row - choices[0].row) else _failed(choice)
        if stopped or choice.position == span.stop or tokens[-1] != span.tokens[choice.position]:
            break
    sample = Sample(tokens, stopped=stopped)
    return _with_forced(sample, choice) if tokens and choice.matcher and not stopped else sample


def _with_forced(sample: Sample, choice: Choice) -> Sample:
    """Add the tokens that the grammar fixes after `choice`, so that they go through the stages as one chunk."""
    options = choice.options
    matcher = choice.matcher
    assert matcher and options.max_new_tokens is not None
    if options.rules == FIRST_RULES or (sample.tokens[-1] in options.eos_token_id and not options.ignore_eos):
        return sample
    room = min(options.max_new_tokens - choice.step - 1, MAX_FORCED)
    # Where each position must be looked at, they go as drafts that are always right.
    if options.logprobs is not None or options.output_logits or options.stopping_criteria:
        return sample._replace(drafts=matcher.forced()[:room])
    forced: list[int] = []
    stopped = False
    while len(forced) < room and not stopped and (following := matcher.forced()):
        forced.append(following[0])
        stopped = matcher.ends_with(following[0])
    drafts = [] if stopped else matcher.likely()[: room - len(forced)]
    return sample._replace(forced=forced, stopped=stopped, drafts=drafts)


def _extend(choice: Choice, picks: dict[int, list[Candidate]], device: torch.device) -> Sample:
    candidates = [pick._replace(stopped=ends_sequence(choice, pick.token, device)) for pick in picks[choice.row]]
    return _failed(choice) if choice.error else Sample(candidates=candidates)


def _failed(choice: Choice) -> Sample:
    return Sample(error=choice.error, is_set_aside=choice.is_set_aside, error_code=choice.error_code)


def _prompt_queries(span: Span, offset: int) -> list[_Query]:
    options = span.context.options
    positions = range(span.stop - span.scored, min(span.stop, span.context.prompt_length - 1))
    return [_Query(offset + p, [span.tokens[p + 1]], options.prompt_logprobs or 0, False) for p in positions]


def _token_queries(span: Span, choices: Sequence[Choice], answer: Sample) -> list[_Query]:
    options = span.context.options
    if options.logprobs is None and not (options.output_logits or span.context.wanted):
        return []
    tokens = [[pick.token for pick in answer.candidates]] if answer.candidates else [[token] for token in answer.tokens]
    return [
        _Query(choice.row, each, options.logprobs or 0, options.output_logits)
        for choice, each in zip(choices, tokens, strict=False)
    ]


def _score(logits: Tensor, queries: Sequence[Sequence[_Query]]) -> list[list[Score]]:
    """For each span, the scores of all its queries' tokens."""
    found = {}
    # Rows that share a group ask for as many alternatives, since that count decides the order of ties.
    for group in _groups(
        logits, [query for each in queries for query in each], lambda q: (len(q.tokens), q.top, q.raw)
    ):
        rows = _copy_rows(logits, [query.row for query in group])
        logprobs = log_softmax(rows).clamp_(min=-LARGEST)  # JSON has no infinity
        values = logprobs.gather(1, torch.tensor([query.tokens for query in group], device=rows.device)).tolist()
        top_values, top_tokens = (part.tolist() for part in logprobs.topk(min(group[0].top, rows.shape[1])))
        raw = rows.cpu().numpy().astype("<f4", copy=False) if group[0].raw else None
        for i, query in enumerate(group):
            top = tuple(zip(top_tokens[i], top_values[i], strict=True))
            row_bytes = None if raw is None else raw[i].tobytes()
            found[query.row] = [Score(value, top, row_bytes) for value in values[i]]
    return [[score for query in each for score in found[query.row]] for each in queries]


def _with_scores(answer: Sample, scores: list[Score], prompt_scores: list[Score]) -> Sample:
    if any(math.isnan(score.logprob) for score in scores + prompt_scores):
        return Sample(error=NOT_FINITE)
    if not scores and not prompt_scores:
        return answer
    if answer.candidates and scores:
        candidates = [pick._replace(score=score) for pick, score in zip(answer.candidates, scores, strict=True)]
        return answer._replace(candidates=candidates, prompt_scores=prompt_scores)
    return answer._replace(scores=scores, prompt_scores=prompt_scores)


def _groups(logits: Tensor, items: Sequence[T], kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
    """Items of one kind at a time: few enough to stay in a CPU's cache, or to bound a GPU's scratch memory."""
    size = max(8, CPU_VALUES // max(1, logits.shape[1])) if logits.is_cpu else 256
    kinds = defaultdict(list)
    for item in items:
        kinds[kind(item)].append(item)
    for alike in kinds.values():
        for start in range(0, len(alike), size):
            yield alike[start : start + size]


def _copy_rows(logits: Tensor, rows: list[int]) -> Tensor:
    return logits.index_select(0, torch.tensor(rows, device=logits.device)).float()

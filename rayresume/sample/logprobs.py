"""The scores that a request asks for: log-probabilities of its tokens and its prompt, and raw logits."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from rayresume.core.request import Score
from rayresume.core.runner import Sample, Span
from rayresume.sample.draws import log_softmax
from rayresume.sample.row_groups import copy_rows, row_groups
from rayresume.sample.rules import LARGEST, Choice


class ScoreQuery(NamedTuple):
    """The scores that are wanted from one row of the logits."""

    row: int
    tokens: list[int]  # to be scored
    top: int  # how many of the likeliest tokens to list
    with_logits: bool


def prompt_queries(span: Span, row_offset: int) -> list[ScoreQuery]:
    """Position `p` of the span has the row `row_offset + p`, which scores the prompt's token `p + 1`."""
    top = span.context.options.prompt_logprobs or 0
    start = span.stop - span.scored
    stop = min(span.stop, span.context.prompt.length - 1)
    return [
        ScoreQuery(row_offset + position, [span.tokens[position + 1]], top, with_logits=False)
        for position in range(start, stop)
    ]


def token_queries(span: Span, choices: Sequence[Choice], answer: Sample) -> list[ScoreQuery]:
    """The queries for the tokens of `answer`, or for its candidates, which all come from one row."""
    options = span.context.options
    if options.logprobs is None and not options.output_logits and not span.context.wanted:
        return []
    if answer.candidates:
        tokens_by_row = [[candidate.token for candidate in answer.candidates]]
    else:
        tokens_by_row = [[token] for token in answer.tokens]
    # There are more choices than tokens after a wrong draft.
    return [
        ScoreQuery(choice.row, tokens, options.logprobs or 0, options.output_logits)
        for choice, tokens in zip(choices, tokens_by_row, strict=False)
    ]


def compute_scores(logits: Tensor, queries_by_span: Sequence[Sequence[ScoreQuery]]) -> list[list[Score]]:
    """For each span, the scores of all its queries' tokens, in order."""
    scores_by_row: dict[int, list[Score]] = {}
    for group in row_groups(logits, list(chain.from_iterable(queries_by_span)), _kind):
        scores_by_row |= _score_group(logits, group)
    return [[score for query in queries for score in scores_by_row[query.row]] for queries in queries_by_span]


def _kind(query: ScoreQuery) -> tuple[int, int, bool]:
    """The queries of a group must ask for the same number of top tokens, as that number decides the order of ties."""
    return len(query.tokens), query.top, query.with_logits


def _score_group(logits: Tensor, group: Sequence[ScoreQuery]) -> dict[int, list[Score]]:
    rows = copy_rows(logits, [query.row for query in group])
    logprobs = log_softmax(rows).clamp_(min=-LARGEST)  # JSON has no infinity
    tokens = torch.tensor([query.tokens for query in group], device=rows.device)
    token_logprobs = logprobs.gather(1, tokens).tolist()
    likeliest = logprobs.topk(min(group[0].top, rows.shape[1]))
    top_logprobs = likeliest.values.tolist()
    top_tokens = likeliest.indices.tolist()
    raw_rows = rows.cpu().numpy().astype("<f4", copy=False) if group[0].with_logits else None

    scores_by_row = {}
    for index, query in enumerate(group):
        top = tuple(zip(top_tokens[index], top_logprobs[index], strict=True))
        raw_bytes = None if raw_rows is None else raw_rows[index].tobytes()
        scores_by_row[query.row] = [Score(logprob, top, raw_bytes) for logprob in token_logprobs[index]]
    return scores_by_row

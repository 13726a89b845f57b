# mypy: allow-untyped-defs
"""Greedy choice, the top-k, top-p and min-p filters, and the draw: one program for each row, and no sorting.

Probabilities are summed as integers, so the order of a sum can't change it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels.cuda.rows import row_options

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "point")  # a temperature of 0 is greedy, and `point` is random
UNIT = tl.constexpr(2.0**40)  # the mass of the likeliest token
COLUMNS = 8192


@triton.jit
def _scores(row, column, vocabulary):
    return tl.load(row + column, column < vocabulary, other=float("-inf")).to(tl.float32)


@triton.jit
def _mass(scores, best, temperature):
    return (tl.exp((scores - best) / temperature) * UNIT).to(tl.int64)


@triton.jit
def _weigh(row, vocabulary, floor, best, temperature, BY_MASS: tl.constexpr, COLUMNS: tl.constexpr):
    """The count or the mass of the scores from `floor` up, and the nearest scores on both sides of it."""
    total = tl.zeros([COLUMNS], tl.int64)
    above, below = tl.full([COLUMNS], float("inf"), tl.float32), tl.full([COLUMNS], float("-inf"), tl.float32)
    for first in range(0, vocabulary, COLUMNS):
        scores = _scores(row, first + tl.arange(0, COLUMNS), vocabulary)
        kept = scores >= floor
        total += tl.where(kept, _mass(scores, best, temperature), 0) if BY_MASS else kept.to(tl.int64)
        above = tl.minimum(above, tl.where(kept, scores, float("inf")))
        below = tl.maximum(below, tl.where(kept, float("-inf"), scores))
    return tl.sum(total, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _highest_floor(row, vocabulary, low, best, temperature, wanted, BY_MASS: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest score from which up there is `wanted`, by bisection. Each step moves a bound to a real score."""
    high = best
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where(middle > low, middle, high)
        total, above, below = _weigh(row, vocabulary, middle, best, temperature, BY_MASS, COLUMNS)
        enough = total.to(tl.float64) >= wanted
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit(do_not_specialize=["rows"])
def sample_kernel(logits, logits_row, settings, rows, tokens, vocabulary, COLUMNS: tl.constexpr):
    index, column = tl.program_id(0), tl.arange(0, COLUMNS)
    row = logits + index.to(tl.int64) * logits_row
    tops, places = tl.full([COLUMNS], float("-inf"), tl.float32), tl.zeros([COLUMNS], tl.int32)
    for first in range(0, vocabulary, COLUMNS):
        scores = _scores(row, first + column, vocabulary)
        scores = tl.where(scores != scores, float("inf"), scores)
        tops, places = tl.maximum(tops, scores), tl.where(scores > tops, first + column, places)
    best = tl.max(tops, 0)
    token = tl.min(tl.where(tops == best, places, vocabulary), 0)
    temperature = tl.load(settings + index).to(tl.float32)

    if tl.abs(best) == float("inf"):
        token = -1
    elif temperature > 0:
        top_k, top_p = tl.load(settings + rows + index), tl.load(settings + 2 * rows + index)
        min_p, point = tl.load(settings + 3 * rows + index).to(tl.float32), tl.load(settings + 4 * rows + index)
        floor = best - 28 * temperature  # below it, a mass rounds to 0
        if top_k > 0:
            floor = _highest_floor(row, vocabulary, floor, best, temperature, top_k, False, COLUMNS)
        if top_p < 1:
            wanted = top_p * _weigh(row, vocabulary, floor, best, temperature, True, COLUMNS)[0].to(tl.float64)
            floor = _highest_floor(row, vocabulary, floor, best, temperature, wanted, True, COLUMNS)
        if min_p > 0:
            floor = tl.maximum(floor, best + tl.log(min_p) * temperature)
        total = _weigh(row, vocabulary, floor, best, temperature, True, COLUMNS)[0]
        left = tl.minimum((point * total.to(tl.float64)).to(tl.int64), total - 1)
        first = 0
        while left >= 0:
            scores = _scores(row, first + column, vocabulary)
            masses = tl.where(scores >= floor, _mass(scores, best, temperature), 0)
            within = tl.sum(masses, 0)
            if within > left:
                token = first + tl.sum((tl.cumsum(masses, 0) <= left).to(tl.int32), 0)
            left, first = tl.where(first + COLUMNS < vocabulary, left - within, -1), first + COLUMNS
    tl.store(tokens + index, token)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row, or -1 where the best logit is not finite. `settings` is float64, `[SETTINGS, rows]`."""
    (rows, vocabulary), logits = logits.shape, logits if logits.stride(1) == 1 else logits.contiguous()
    tokens, columns = logits.new_empty(rows, dtype=torch.int64), min(COLUMNS, triton.next_power_of_2(vocabulary))
    sample_kernel[(rows,)](
        logits, logits.stride(0), settings, rows, tokens, vocabulary, columns, **row_options(columns)
    )
    return tokens

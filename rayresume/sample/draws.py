"""Random numbers, the top-k, top-p and min-p filters, and the draw.

Every sum here runs along one row in an order that the row alone decides, so its neighbours can't change its bits.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayresume.core.options import Options
from rayresume.core.random import gumbel, keyed_uniforms
from rayresume.kernels.memory import to_device
from rayresume.kernels.selection import backend_for
from rayresume.sample.rules import Choice

SHORTLIST = 512  # top-p nearly always ends within this many tokens, and then the rest need no sorting
NUM_KERNEL_SETTINGS = 5  # temperature, top-k, top-p, min-p and a random number
UNIT = 2.0**40  # a probability of 1, where probabilities are summed as integers


def uniforms(choices: Sequence[Choice], count: int) -> NDArray[np.float64]:
    """`count` random numbers for each choice. They depend only on its seed, its sequence and its position."""
    return keyed_uniforms([(choice.options.seed or 0, choice.context.index, choice.step) for choice in choices], count)


def has_kernel(scores: Tensor) -> bool:
    """Whether `start_choosing` can be used, in place of `warp` and `draw`."""
    return backend_for(scores.device).sampler() is not None


def kernel_settings(choices: Sequence[Choice]) -> NDArray[np.float64]:
    """The sampling kernel's `SETTINGS`, with a column for each choice. A temperature of 0 means greedy."""
    filters = []
    for choice in choices:
        options = choice.options
        temperature = _temperature(options) if options.do_sample else 0.0
        filters.append((temperature, options.top_k, options.top_p, options.min_p))
    return np.ascontiguousarray(np.hstack([np.array(filters, np.float64), uniforms(choices, 1)]).T)


def start_choosing(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """A token for each row from the sampling kernel, or -1 where the best score is not finite."""
    sampler = backend_for(scores.device).sampler()
    assert sampler
    settings = to_device(torch.from_numpy(kernel_settings(choices)), scores.device)
    return sampler(scores, settings)


def log_softmax(scores: Tensor) -> Tensor:
    if not _sums_follow_batch(scores):
        return scores.log_softmax(1)
    shifted = scores - scores.amax(1, keepdim=True)
    return shifted - _sum_of_exp(shifted).log().float()


def _temperature(options: Options) -> float:
    return min(max(options.temperature, 1e-20), 1e20)


def warp(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """Apply each row's temperature in place. Returns each row's floor, the least score that its filters keep."""
    options = [choice.options for choice in choices]
    vocabulary = scores.shape[1]
    scores /= scores.new_tensor([_temperature(row) for row in options])[:, None]

    # Whatever the filters say, a row keeps one token, and a beam enough of them to continue.
    min_kept = [min(row.continuations, vocabulary) if row.num_beams > 1 else 1 for row in options]
    top_ks = [row.top_k if row.top_k < vocabulary else 0 for row in options]  # 0 keeps all
    settings = [(kept, k, row.top_p, row.min_p) for kept, k, row in zip(min_kept, top_ks, options, strict=True)]
    kept, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64, device=scores.device).T[..., None]
    has_top_p_alone = any(row.top_p < 1 and not k for row, k in zip(options, top_ks, strict=True))

    shortlist = SHORTLIST if has_top_p_alone else 1
    best = _largest(scores, min(vocabulary, max(*min_kept, *top_ks, shortlist)))
    kth = top_k.maximum(kept).long() - 1
    floors = torch.where(top_k > 0, best.gather(1, kth), -math.inf)
    floors = floors.maximum(best[:, :1] + min_p.log().float())
    if any(row.top_p < 1 for row in options):
        mass = _cumulative_mass(best)
        wanted_mass = top_p * mass.gather(1, kth)  # top-p applies to what top-k has left
        if has_top_p_alone:
            wanted_mass = torch.where(top_k > 0, wanted_mass, top_p / _top_probability(scores))
            if ((mass[:, -1:] < wanted_mass) & (top_p < 1)).any():  # the shortlist is too short
                best = _largest(scores, vocabulary)
                mass = _cumulative_mass(best)
        last = torch.searchsorted(mass, wanted_mass).clamp_(max=best.shape[1] - 1)
        floors = torch.where(top_p < 1, floors.maximum(best.gather(1, last)), floors)
    return floors.minimum(best.gather(1, kept.long() - 1))


def draw(scores: Tensor, floors: Tensor, choices: Sequence[Choice]) -> list[int]:
    """Invert each row's cumulative distribution. A row with no token gets the vocabulary's size."""
    points = uniforms(choices, 1)
    if scores.is_cpu:
        return [_draw_row(*row) for row in zip(scores.numpy(), floors.numpy(), points[:, 0], strict=True)]
    return _draw_batch(scores, floors, torch.from_numpy(points).to(scores.device))


def _draw_batch(scores: Tensor, floors: Tensor, points: Tensor) -> list[int]:
    mass = scores.masked_fill(scores < floors, -math.inf).softmax(1).cumsum(1, dtype=torch.float64)
    return torch.searchsorted(mass, mass[:, -1:] * points)[:, 0].tolist()


def _draw_row(scores: NDArray[np.float32], floor: NDArray[np.float32], point: float) -> int:
    """The same draw from only the tokens that are kept, which on a CPU saves four passes over the vocabulary."""
    kept = np.flatnonzero(scores >= floor)
    values = scores[kept]
    best = values.max(initial=-math.inf)
    if not math.isfinite(best):
        return len(scores)
    mass = np.exp(values - best).cumsum(dtype=np.float64)
    return int(kept[mass.searchsorted(mass[-1] * point)])


def gumbel_noise(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    return torch.from_numpy(gumbel(uniforms(choices, scores.shape[1]))).to(scores)


def _largest(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in descending order."""
    if not scores.is_cpu:
        return scores.topk(count).values
    values = scores.numpy()  # NumPy's selection and sort are vectorized, and torch's are not
    if count < values.shape[1]:
        values = np.partition(values, -count)[:, -count:]
    return torch.from_numpy(np.sort(values)[:, ::-1].copy())


def _cumulative_mass(best: Tensor) -> Tensor:
    """Cumulative probabilities of sorted scores, with the likeliest token's probability as 1."""
    shifted = best - best[:, :1]
    if _sums_follow_batch(best):
        return _exp_as_integers(shifted).cumsum(1).double() / UNIT
    return shifted.double().exp_().cumsum_(1)


def _top_probability(scores: Tensor) -> Tensor:
    """The probability of each row's likeliest token."""
    if _sums_follow_batch(scores):
        return 1 / _sum_of_exp(scores - scores.amax(1, keepdim=True))
    return scores.softmax(1).amax(1, keepdim=True)


def _sums_follow_batch(scores: Tensor) -> bool:
    return backend_for(scores.device).sums_follow_batch


def _sum_of_exp(shifted: Tensor) -> Tensor:
    return _exp_as_integers(shifted).sum(1, keepdim=True).double() / UNIT


def _exp_as_integers(shifted: Tensor) -> Tensor:
    """A GPU orders a sum by the batch's shape. Integers give the same sum in any order."""
    return (shifted.exp() * UNIT).long()

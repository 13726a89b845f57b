"""Random numbers, the top-k, top-p and min-p filters, and the draw.

Every sum here runs along one row in an order that the row alone decides, so its neighbours can't change its bits.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayresume.model.sampling_rules import Choice


def splitmix64(seeds: NDArray[np.uint64], numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `numbers` of the SplitMix64 generators that start from `seeds`."""
    bits = seeds + (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def uniforms(choices: Sequence[Choice], count: int) -> NDArray[np.float64]:
    """`count` numbers strictly between 0 and 1 for each choice. Stored runs depend on every bit of them."""
    keys = [((choice.options.seed or 0) % 2**64, choice.context.index, choice.step) for choice in choices]
    seeds, indexes, steps = np.array(keys, np.uint64).T
    bits = splitmix64(splitmix64(splitmix64(seeds, indexes), steps)[:, None], np.arange(count, dtype=np.uint64))
    return ((bits >> 12) + 0.5) / 2**52


def warp(scores: Tensor, choices: Sequence[Choice]) -> None:
    """Apply each row's temperature and filters, in place."""
    options, vocabulary = [choice.options for choice in choices], scores.shape[1]
    scores /= scores.new_tensor([min(max(row.temperature, 1e-20), 1e20) for row in options])[:, None]
    if not any(0 < row.top_k < vocabulary or row.top_p < 1 or row.min_p for row in options):
        return

    # Each filter keeps the scores above some floor, and finding that takes only the largest values, not their tokens.
    fewest = [min(row.continuations if row.num_beams > 1 else 1, vocabulary) for row in options]
    most = [min(max(row.top_k or vocabulary, least), vocabulary) for row, least in zip(options, fewest, strict=True)]
    settings = [(least, k, row.top_p, row.min_p) for least, k, row in zip(fewest, most, options, strict=True)]
    least, k, top_p, min_p = torch.tensor(settings, dtype=torch.float64, device=scores.device).T[..., None]
    best = _largest(scores, max(most))
    last = k.long() - 1
    if any(row.top_p < 1 for row in options):
        mass = (best - best[:, :1]).exp_().cumsum(1, dtype=torch.float64)
        last = torch.where(top_p < 1, torch.searchsorted(mass, mass.gather(1, last) * top_p).minimum(last), last)
    floor = best.gather(1, last).maximum(best[:, :1] + min_p.log().float()).minimum(best.gather(1, least.long() - 1))
    scores.masked_fill_(scores < floor, -math.inf)


def draw(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """A token for each row, by inverting its cumulative distribution. A row with none gets one past the last."""
    mass = scores.softmax(1).cumsum(1, dtype=torch.float64)
    return torch.searchsorted(mass, mass[:, -1:] * torch.from_numpy(uniforms(choices, 1)).to(scores.device))[:, 0]


def gumbel_noise(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """The k largest of scores plus this noise are a draw of k without replacement."""
    return torch.from_numpy(-np.log(-np.log(uniforms(choices, scores.shape[1])))).to(scores)


def _largest(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in descending order."""
    if not scores.is_cpu:
        return scores.topk(count).values
    # NumPy's vectorized sort is over ten times as fast as torch's.
    negated = -scores.numpy()
    if count < scores.shape[1]:
        negated.partition(count - 1)
    return torch.from_numpy(-np.sort(negated[:, :count]))

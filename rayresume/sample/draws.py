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
from rayresume.kernels.cuda.checks import sampling_obstacle
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.memory import to_device
from rayresume.sample.rules import Choice

SHORTLIST = 512  # top-p nearly always ends within this many tokens, and then the rest need no sorting
UNIT = 2.0**40


def uniforms(choices: Sequence[Choice], count: int) -> NDArray[np.float64]:
    return keyed_uniforms([(choice.options.seed or 0, choice.context.index, choice.step) for choice in choices], count)


def has_kernel(scores: Tensor) -> bool:
    """Whether `choose` can be used, in place of `warp` and `draw`."""
    return uses_triton(scores.device.type) and not sampling_obstacle(scores.device)


def kernel_settings(choices: Sequence[Choice]) -> NDArray[np.float64]:
    """For the GPU's sampling kernel: its `SETTINGS` by choice."""
    options = [choice.options for choice in choices]
    filters = [(_temperature(row) * row.do_sample, row.top_k, row.top_p, row.min_p) for row in options]
    return np.ascontiguousarray(np.hstack([np.array(filters, np.float64), uniforms(choices, 1)]).T)


def choose(scores: Tensor, choices: Sequence[Choice]) -> list[int]:
    """A token for each row, or -1 where the best score is not finite."""
    from rayresume.kernels.cuda.sampling import sample

    return sample(scores, to_device(torch.from_numpy(kernel_settings(choices)), scores.device)).tolist()


def log_softmax(scores: Tensor) -> Tensor:
    if not uses_triton(scores.device.type):
        return scores.log_softmax(1)
    shifted = scores - scores.amax(1, keepdim=True)
    return shifted - _total(shifted).log().float()


def _temperature(options: Options) -> float:
    return min(max(options.temperature, 1e-20), 1e20)


def warp(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """Apply each row's temperature in place, and return the least score that its filters keep: `[rows, 1]`."""
    options, vocabulary = [choice.options for choice in choices], scores.shape[1]
    scores /= scores.new_tensor([_temperature(row) for row in options])[:, None]
    fewest = [min(row.continuations, vocabulary) if row.num_beams > 1 else 1 for row in options]
    most = [row.top_k if row.top_k < vocabulary else 0 for row in options]
    settings = [(least, k, row.top_p, row.min_p) for least, k, row in zip(fewest, most, options, strict=True)]
    least, k, top_p, min_p = torch.tensor(settings, dtype=torch.float64, device=scores.device).T[..., None]
    unbounded = any(row.top_p < 1 and not count for row, count in zip(options, most, strict=True))

    best = _largest(scores, min(vocabulary, max(*fewest, *most, SHORTLIST if unbounded else 1)))
    kth = k.maximum(least).long() - 1
    floors = torch.where(k > 0, best.gather(1, kth), -math.inf).maximum(best[:, :1] + min_p.log().float())
    if any(row.top_p < 1 for row in options):
        mass = _mass(best)
        wanted = top_p * mass.gather(1, kth)
        if unbounded:
            wanted = torch.where(k > 0, wanted, top_p / _likeliest(scores))
            if ((mass[:, -1:] < wanted) & (top_p < 1)).any():
                best = _largest(scores, vocabulary)
                mass = _mass(best)
        last = torch.searchsorted(mass, wanted).clamp_(max=best.shape[1] - 1)
        floors = torch.where(top_p < 1, floors.maximum(best.gather(1, last)), floors)
    return floors.minimum(best.gather(1, least.long() - 1))


def draw(scores: Tensor, floors: Tensor, choices: Sequence[Choice]) -> list[int]:
    """A token for each row, by inverting its cumulative distribution. A row with none gets one past the last."""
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
    if not math.isfinite(best := values.max(initial=-math.inf)):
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


def _mass(best: Tensor) -> Tensor:
    """Cumulative probabilities, in units of the likeliest token's."""
    shifted = best - best[:, :1]
    return (
        _units(shifted).cumsum(1).double() / UNIT
        if uses_triton(best.device.type)
        else shifted.double().exp_().cumsum_(1)
    )


def _likeliest(scores: Tensor) -> Tensor:
    """The probability of each row's likeliest token."""
    if uses_triton(scores.device.type):
        return 1 / _total(scores - scores.amax(1, keepdim=True))
    return scores.softmax(1).amax(1, keepdim=True)


def _total(shifted: Tensor) -> Tensor:
    return _units(shifted).sum(1, keepdim=True).double() / UNIT


def _units(shifted: Tensor) -> Tensor:
    """A GPU orders a sum by the batch's shape. Integers give the same sum in any order."""
    return (shifted.exp() * UNIT).long()

# mypy: allow-untyped-defs
"""A linear layer in which each row has one of several matrices, and the weighted sum that ends a mixture of experts.

The rows of one expert go through its own linear kernel together, so any packing or quantization works, and a row's
bits depend on no other row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayresume.kernels.cpu.linear import SIGNATURE, Panels
from rayresume.kernels.cpu.native import caller, inner, kernel
from rayresume.kernels.cpu.rowwise import SMALL
from rayresume.kernels.cpu.simd import LANES, fma, load, splat, store
from rayresume.kernels.cpu.thread_pool import bind, parallel, share

# With at least so many busy experts for each thread, a thread takes whole experts. With fewer, they share each one.
EXPERTS_PER_THREAD = 4

_call_linear = caller(SIGNATURE)


class SortedPairs(NamedTuple):
    """A pair is one of a row's `k` choices. Pair `row * k + i` is the row's choice `i`."""

    order: NDArray[np.int64]  # the pairs, sorted by expert
    places: NDArray[np.int64]  # where each pair is in `order`
    bounds: NDArray[np.int64]  # Expert e has `order[bounds[e] : bounds[e + 1]]`.


@kernel
def _group(choices, experts):
    """A counting sort."""
    bounds = np.zeros(experts + 1, np.int64)
    for choice in choices:
        if not 0 <= choice < experts:
            raise IndexError("a router chose an expert that does not exist")
        bounds[choice + 1] += 1
    for expert in range(experts):
        bounds[expert + 1] += bounds[expert]
    next_place = bounds.copy()
    order = np.empty(len(choices), np.int64)
    places = np.empty(len(choices), np.int64)
    for pair, choice in enumerate(choices):
        places[pair] = next_place[choice]
        order[places[pair]] = pair
        next_place[choice] += 1
    return order, places, bounds


def group_by_expert(choices: Tensor, experts: int) -> SortedPairs:
    return SortedPairs(*_group(choices.long().numpy().ravel(), experts))


@inner
def _multiply(expert, _, job):
    kernels, bounds, x, depth, biases, y, padded, threads = job
    first = bounds[expert]
    rows = bounds[expert + 1] - first
    if rows:
        entry, matrix = kernels[expert]
        bias = biases + 4 * expert * padded
        _call_linear(entry, (matrix, x + 4 * first * depth, rows, bias, y + 4 * first * padded, threads))


@kernel
def _grouped_linear(kernels, bounds, x, depth, biases, y, padded, threads):
    experts = len(kernels)
    busy = 0
    for expert in range(experts):
        busy += bounds[expert + 1] > bounds[expert]
    if busy >= EXPERTS_PER_THREAD * threads:
        across, within = threads, 1
    else:
        across, within = 1, threads
    parallel(bind(_multiply, (kernels, bounds, x, depth, biases, y, padded, within)), experts, across)


class GroupedLinear:
    def __init__(self, matrices: Sequence[Panels], biases: Tensor | None) -> None:
        """`biases` is `[experts, width]`."""
        self._matrices = matrices
        self._kernels = np.array([(matrix.entry, matrix.matrix) for matrix in matrices], np.int64)
        self._biases = torch.zeros(len(matrices), matrices[0].padded, dtype=torch.float32)
        if biases is not None:
            self._biases[:, : matrices[0].width] = biases

    def __call__(self, x: Tensor, groups: SortedPairs) -> Tensor:
        """From `[pairs, depth]` to `[pairs, width]`. Both have the pairs in `groups.order`."""
        first = self._matrices[0]
        if x.shape != (len(groups.order), first.depth) or len(groups.bounds) != len(self._matrices) + 1:
            raise ValueError(f"{tuple(x.shape)} does not fit these experts and their groups")
        x = x.float().contiguous()
        y = torch.empty(len(x), first.padded, dtype=torch.float32)
        inputs = (x.data_ptr(), first.depth, self._biases.data_ptr())
        _grouped_linear(self._kernels, groups.bounds, *inputs, y.data_ptr(), first.padded, torch.get_num_threads())
        return y[:, : first.width]


@inner
def _combine_rows(part, parts, job):
    outputs, row_bytes, places, shares, y, width = job
    rows, choices = shares.shape
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for i in range(0, width, LANES):
            total = splat(0.0)
            for choice in range(choices):
                output = outputs + places[row * choices + choice] * row_bytes
                total = fma(load(output + 4 * i, width - i), shares[row, choice], total)
            store(y + 4 * (row * width + i), width - i, total)


@kernel
def _combine(outputs, row_bytes, places, shares, y, width, threads):
    parts = threads if len(places) * width > SMALL else 1
    parallel(bind(_combine_rows, (outputs, row_bytes, places, shares, y, width)), parts, threads)


def combine(outputs: Tensor, shares: Tensor, groups: SortedPairs) -> Tensor:
    """Each row's sum of its experts' `outputs`, in the order of its choices. The router's `shares` are `[rows, k]`."""
    if outputs.stride(1) != 1 or outputs.dtype is not torch.float32:
        outputs = outputs.float().contiguous()
    width = outputs.shape[1]
    y = torch.empty(len(shares), width, dtype=torch.float32)
    weights = shares.float().contiguous().numpy()
    threads = torch.get_num_threads()
    _combine(outputs.data_ptr(), 4 * outputs.stride(0), groups.places, weights, y.data_ptr(), width, threads)
    return y

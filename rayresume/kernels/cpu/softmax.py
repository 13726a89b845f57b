# mypy: allow-untyped-defs
"""One query's running softmax, as in FlashAttention.

Its state is `width` sums of weighted values, then 16 partial sums of weights, then the highest score so far. The sums
are relative to that score. The key at position p always goes into partial sum p % 16.
"""

import numpy as np

from rayresume.kernels.cpu.bfloat16 import INPUT_BYTES, store_inputs
from rayresume.kernels.cpu.native import inlined, inner
from rayresume.kernels.cpu.simd import (
    LANES,
    exp,
    floats,
    greatest,
    larger,
    load,
    rough_exp,
    splat,
    store,
    tanh,
    total,
    where_lane_below,
)

NO_SCORE = -3e38  # The highest score before any key. It is finite, so that it can be subtracted from itself.


@inner
def state_size(width):
    """In bytes."""
    return 4 * (width + 2 * LANES)


@inner
def begin_state(state, width, sinks, head):
    """A learned sink counts as a first key: its score is the highest so far, and so its weight is 1."""
    for d in range(0, width, LANES):
        store(state + 4 * d, LANES, splat(0.0))
    store(state + 4 * width, LANES, where_lane_below(1 if sinks else 0, 1.0, 0.0))
    floats(state)[width + LANES] = floats(sinks)[head] if sinks else NO_SCORE


@inner
def copy_state(source, target, width):
    for at in range(0, state_size(width), 4 * LANES):
        store(target + at, LANES, load(source + at, LANES))


@inner
def cap(scores, count, softcap):
    for at in range(scores, scores + 4 * count, 4 * LANES):
        store(at, LANES, tanh(load(at, LANES) / softcap) * softcap)


@inner
def mask(scores, begin, end, low, high, gap):
    """Of the keys `begin..end`, hide those outside `low..high` and those in the range `gap`."""
    gap_begin, gap_end = gap
    for key in range(begin, end, LANES):
        at = scores + 4 * (key - begin)
        if key < low or key + LANES > high:  # Some of these 16 keys lie outside `low..high`.
            below_high = where_lane_below(high - key, load(at, LANES), -np.inf)
            store(at, LANES, where_lane_below(low - key, -np.inf, below_high))
        if key < gap_end and key + LANES > gap_begin:  # Some lie in the gap.
            x = load(at, LANES)
            after_gap = where_lane_below(gap_end - key, -np.inf, x)
            store(at, LANES, where_lane_below(gap_begin - key, x, after_gap))


@inlined
def rescale(scores, count, state, width):
    """Make the state relative to the highest of `count` new scores, if that is the highest so far."""
    old_top = floats(state)[width + LANES]
    tops = splat(old_top)
    for key in range(0, count, LANES):
        tops = larger(load(scores + 4 * key, LANES), tops)
    new_top = greatest(tops)
    if new_top > old_top:
        floats(state)[width + LANES] = new_top
        factor = exp(splat(old_top - new_top))
        for d in range(0, width + LANES, LANES):
            store(state + 4 * d, LANES, load(state + 4 * d, LANES) * factor)


@inlined
def weigh(scores, count, state, width, rounds):
    """After `rescale`, turn the scores into weights, in place. With `rounds`, they become bfloat16 inputs."""
    top = floats(state)[width + LANES]
    sums = load(state + 4 * width, LANES)
    if rounds:
        for key in range(0, count, LANES):
            weights = rough_exp(load(scores + 4 * key, LANES) - top)
            store_inputs(scores + INPUT_BYTES * key, weights)
            sums = sums + weights
    else:
        for key in range(0, count, LANES):
            weights = exp(load(scores + 4 * key, LANES) - top)
            store(scores + 4 * key, LANES, weights)
            sums = sums + weights
    store(state + 4 * width, LANES, sums)


@inner
def finish(state, width, out, size):
    """Divide the weighted values by the sum of the weights, and write the first `size` to `out`."""
    total_weight = total(load(state + 4 * width, LANES))
    for d in range(0, size, LANES):
        store(out + 4 * d, size - d, load(state + 4 * d, LANES) / total_weight)

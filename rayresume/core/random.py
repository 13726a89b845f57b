"""Random numbers as a pure function of a request's seed, so that there is no generator's state to lose."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Key = tuple[int, int, int]  # a request's seed, the index of one of its outputs, and a token's number in that output


def splitmix64(seeds: NDArray[np.integer], numbers: NDArray[np.integer]) -> NDArray[np.integer]:
    """The outputs with these `numbers` of the SplitMix64 generators that start from `seeds`. All arrays are uint64."""
    bits = seeds + (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def keyed_uniforms(keys: Sequence[Key], count: int) -> NDArray[np.float64]:
    """`count` numbers strictly between 0 and 1 for each key. Stored runs depend on every bit of them."""
    unsigned_keys = [(seed % 2**64, index, step) for seed, index, step in keys]
    request_seeds, indexes, steps = np.array(unsigned_keys, np.uint64).T
    output_seeds = splitmix64(request_seeds, indexes)
    token_seeds = splitmix64(output_seeds, steps)
    bits = splitmix64(token_seeds[:, None], np.arange(count, dtype=np.uint64))  # [keys, count]
    return ((bits >> 12) + 0.5) / 2**52  # the top 52 bits. Adding a half keeps the result away from 0 and 1.


def gumbel(uniforms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gumbel noise. If it is added to log-probabilities, the k largest sums are a draw of k without replacement."""
    return -np.log(-np.log(uniforms))

"""The start-up check that a GPU really gives a row the same bits in any batch."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from rayresume.core.runner import Span
from rayresume.worker.runner.base import probe_span

LENGTH = 300  # more than one partition of keys
# A chunk begins at each of these distances from the end. With the whole sequence, they use every shape of tile.
CHUNKS = (48, 8, 1)


def is_invariant(step: Callable[[Span], Tensor], length: int, vocabulary: int) -> bool:
    """Run a made-up sequence whole, and then again with its last positions in short chunks, as in decoding.

    It writes to the pools' first blocks.
    """
    tokens = [(3 + 7 * position) % min(vocabulary, 100) for position in range(length)]

    def run(start: int, stop: int) -> Tensor:
        return step(replace(probe_span(start, stop, scored=stop - start), tokens=tokens))

    whole = run(0, length)
    edges = [0, *(length - count for count in CHUNKS if count < length), length]
    return all(same_bits(run(start, stop), whole[start:stop]) for start, stop in pairwise(edges))


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))

"""The start-up check that a GPU really gives a row the same bits in any batch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rayresume.core.runner import Span
from rayresume.worker.runner.base import probe_span

LENGTH = 300  # more than one partition of keys
CHUNKS = (1, 7, 40)  # with the whole sequence, these use every shape of tile


def is_invariant(step: Callable[[Span], Tensor], length: int, vocabulary: int) -> bool:
    """Run a made-up sequence whole, and then its last positions again, as decoding and short chunks would.

    It writes to the pools' first blocks.
    """
    tokens = [(3 + 7 * position) % min(vocabulary, 100) for position in range(length)]

    def run_last(count: int) -> Tensor:
        return step(replace(probe_span(length - count, length, scored=count), tokens=tokens))

    whole = run_last(length)
    return all(same_bits(run_last(count), whole[-count:]) for count in CHUNKS if count < length)


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))

"""The start-up check that a GPU really gives a row the same bits in any batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rayresume.core.blocks import blocks_for
from rayresume.core.options import Options
from rayresume.core.runner import SequenceInfo, Span

LENGTH = 300  # more than one partition of keys
CHUNKS = (1, 7, 40)  # with the whole, these use every shape of tile


def is_invariant(step: Callable[[Sequence[Span], slice], Tensor], length: int, vocabulary: int) -> bool:
    """Run a made-up sequence whole, and then its last positions again as decoding and as short chunks would.

    `step` takes a span and its positions. It writes to the pool's first blocks.
    """
    tokens = [(3 + 7 * at) % min(vocabulary, 100) for at in range(length)]
    context, blocks = SequenceInfo(Options(), length), range(blocks_for(length))

    def tail(count: int) -> Tensor:
        span = Span(-1, context, tokens, length - count, length, 0, count, blocks, 0, blocks)
        return step([span], slice(span.start, span.stop))

    whole = tail(length)
    return all(same_bits(tail(count), whole[-count:]) for count in CHUNKS if count < length)


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))

"""How much a replica takes on at once. The defaults follow the card and the model, and change no answer."""

from collections.abc import Sequence
from typing import NamedTuple

from rayresume.core.planning.sizing import Gpus, Sizing


class BatchLimits(NamedTuple):
    """Its fields are named after the settings that override them."""

    max_batch_tokens: int
    max_live_requests: int


SMALLEST = BatchLimits(max_batch_tokens=512, max_live_requests=256)  # also for CPUs, and cards of unknown size
LARGEST = BatchLimits(max_batch_tokens=8192, max_live_requests=1024)
ACTIVATION_SHARE = 1 / 16  # of the memory that a stage's weights leave free
SHORT_ROW = 256  # positions. If the rows are longer than this, the KV cache limits how many run.


def default_limits(sizing: Sizing, splits: Sequence[Sequence[range]], gpus: Gpus | None) -> BatchLimits:
    """The largest limits that suit every stage of every split, on the smallest of the cards."""
    if gpus is None or not sizing.share:
        return SMALLEST
    positions = []
    sequences = []
    for split in splits:
        for layers in split:
            spare = sizing.spare_bytes(layers, gpus.smallest)
            positions.append(spare * ACTIVATION_SHARE / sizing.activation_bytes(layers))
            row_bytes = sizing.sequence_bytes(layers, min(SHORT_ROW, sizing.max_model_len))
            sequences.append(spare / max(1, row_bytes))  # a stage of encoder layers caches nothing
    return BatchLimits(
        max_batch_tokens=_doubled(SMALLEST.max_batch_tokens, min(*positions, LARGEST.max_batch_tokens)),
        max_live_requests=_doubled(SMALLEST.max_live_requests, min(*sequences, LARGEST.max_live_requests)),
    )


def _doubled(value: int, limit: float) -> int:
    """`value`, doubled for as long as it stays within `limit`."""
    while 2 * value <= limit:
        value *= 2
    return value

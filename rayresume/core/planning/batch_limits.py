"""How much a replica takes on at once. The defaults follow the card and the model, and change no answer."""

from collections.abc import Sequence
from typing import NamedTuple

from rayresume.core.planning.sizing import Gpus, Sizing


class BatchLimits(NamedTuple):
    """The limits of one replica. The fields are named after the settings that override them."""

    max_batch_tokens: int
    max_live_requests: int


SMALLEST = BatchLimits(max_batch_tokens=512, max_live_requests=256)  # CPUs and cards of unknown size get these
LARGEST = BatchLimits(max_batch_tokens=8192, max_live_requests=1024)
ACTIVATION_SHARE = 1 / 16  # a batch's activations may take this share of the memory that the weights leave free
SHORT_ROW = 256  # the positions that a request is assumed to have. The KV cache limits how many longer ones run.


def default_limits(sizing: Sizing, splits: Sequence[Sequence[range]], gpus: Gpus | None) -> BatchLimits:
    """The largest limits that suit every stage of every split, on the smallest of the cards."""
    if gpus is None or not sizing.share:
        return SMALLEST
    row_length = min(SHORT_ROW, sizing.max_model_len)
    most_positions: float = LARGEST.max_batch_tokens
    most_sequences: float = LARGEST.max_live_requests
    for split in splits:
        for layers in split:
            spare = sizing.spare_bytes(layers, gpus.smallest)
            row_bytes = max(1, sizing.sequence_bytes(layers, row_length))  # a stage of encoder layers caches nothing
            most_positions = min(most_positions, spare * ACTIVATION_SHARE / sizing.activation_bytes(layers))
            most_sequences = min(most_sequences, spare / row_bytes)
    return BatchLimits(
        max_batch_tokens=_doubled(SMALLEST.max_batch_tokens, most_positions),
        max_live_requests=_doubled(SMALLEST.max_live_requests, most_sequences),
    )


def _doubled(value: int, limit: float) -> int:
    """`value`, doubled for as long as it stays within `limit`."""
    while 2 * value <= limit:
        value *= 2
    return value

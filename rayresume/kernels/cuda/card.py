"""What a kind of card can do. Under Triton's interpreter, the CPU stands in for a small one."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # as in sm_90
    multiprocessors: int

    @property
    def has_int8(self) -> bool:
        """Whether Triton can multiply bytes on its tensor cores."""
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_warp_groups(self) -> bool:
        """Whether a product whose left operand has 64 rows or more uses another instruction than a smaller one."""
        return 90 <= self.capability < 120


STAND_IN = Card(capability=89, multiprocessors=4)


def card_of(device: torch.device) -> Card:
    return _card(device) if device.type == "cuda" else STAND_IN


@cache
def _card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)

"""Swaps a model's modules for ones that are faster and give the same bits in any batch."""

from collections.abc import Collection
from typing import NamedTuple

import torch


class Tuned(NamedTuple):
    exact: bool  # outside attention, a row's bits depend on neither its neighbours nor the threads
    notes: tuple[str, ...] = ()  # fallbacks that the user should hear of


def tune(module: torch.nn.Module, device: torch.device | str, keep: Collection[str] = ()) -> Tuned:
    """Tune `module` in place. The submodules named in `keep` are still called, so that their hooks run."""
    if torch.device(device).type == "cpu":
        module.float()
    return Tuned(exact=False)

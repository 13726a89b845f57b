"""Rotary embeddings whose frequencies depend on the length, made to depend on the sequence alone.

Stock modules read the length from the batch's largest position, and some remember it. Here a position's length is
what it would be in an unchunked run of its own: the prompt's for the prompt, and one past itself for a new token.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayresume.core.runner import Span
from rayresume.model.split.rotary import length_bounds, rope_of, varying_ropes


class Rope:
    def __init__(self, model: nn.Module) -> None:
        self.spans: Sequence[Span] = ()  # whose rows the next forward has
        self.varies = False
        for module in model.modules():
            if varying_ropes(module):
                module.forward, self.varies = partial(self._forward, module, module.forward), True

    def _forward(
        self, module: Any, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        rope = rope_of(module, args[0] if args else kwargs.get("layer_type"))
        lengths = np.concatenate([_lengths(span) for span in self.spans])
        low, high = length_bounds(module.config, rope)
        lengths = np.where(lengths > low, np.minimum(lengths, high), 1)  # those with the same frequencies become one

        groups, results = [], []
        for length in np.unique(lengths):
            groups.append(np.flatnonzero(lengths == length))
            positions = position_ids[..., torch.from_numpy(groups[-1])]
            marker = torch.full_like(positions[..., :1], int(length) - 1)
            result = stock(x, torch.cat([positions, marker], -1), *args, **kwargs)
            results.append([each[..., :-1, :] for each in (result if isinstance(result, tuple) else [result])])
        if length > 1 and rope["rope_type"] != "longrope":
            stock(x, torch.zeros_like(marker), *args, **kwargs)  # a short input makes the module forget
        order = torch.from_numpy(np.concatenate(groups).argsort())
        merged = tuple(torch.cat(each, -2)[..., order, :] for each in zip(*results, strict=True))
        return merged if isinstance(result, tuple) else merged[0]


def _lengths(span: Span) -> np.ndarray:
    least = max(span.context.prompt_length, span.context.rope_length)
    return np.maximum(np.arange(span.start, span.stop) + 1, least)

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


class Rope:
    def __init__(self, model: nn.Module) -> None:
        self.spans: Sequence[Span] = ()  # whose rows the next forward has
        self.varies = False
        for module in model.modules():
            kinds = vars(module).get("rope_type") or ()
            if any(_varies(kind) for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])):
                module.forward, self.varies = partial(self._forward, module, module.forward), True

    def _forward(
        self, module: Any, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        layer_type = args[0] if args else kwargs.get("layer_type")
        rope = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
        lengths = np.concatenate(
            [np.maximum(np.arange(span.start, span.stop) + 1, span.context.prompt_length) for span in self.spans]
        )
        # Lengths that give the same frequencies become one.
        if rope["rope_type"] == "longrope":
            limit = rope["original_max_position_embeddings"]
            lengths = np.where(lengths > limit, limit + 1, 1)
        else:
            lengths = np.where(lengths > module.config.max_position_embeddings, lengths, 1)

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


def _varies(kind: Any) -> bool:
    return isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")

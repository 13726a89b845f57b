"""Rotary embeddings whose frequencies depend on the length, made to depend on each sequence's own length.

Stock modules read the length from the batch's largest position, and some remember it. Here a position's length is
what it would be in an unchunked run of its own: the prompt's length in the prompt, and one past itself after that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayresume.core.runner import Span
from rayresume.model.split.rotary import length_bounds, rope_of, varying_ropes
from rayresume.worker.forward_batch import current_batch


def patch_varying_ropes(model: nn.Module) -> bool:
    """Returns whether the model has any."""
    modules = [module for module in model.modules() if varying_ropes(module)]
    for module in modules:
        module.forward = partial(_forward, module, module.forward)
    return bool(modules)


def _forward(module: Any, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the stock module once for each length that the batch has."""
    layer_type = args[0] if args else kwargs.get("layer_type")
    rope = rope_of(module, layer_type)
    lengths = np.concatenate([_lengths(span) for span in current_batch().spans])
    # The frequencies change only between these bounds. Lengths with the same frequencies become one.
    low, high = length_bounds(module.config, rope)
    lengths = np.where(lengths > low, np.minimum(lengths, high), 1)

    groups = []
    results = []
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        positions = position_ids[..., torch.from_numpy(rows)]
        # One more position tells the module the length. Its result is dropped.
        marker = torch.full_like(positions[..., :1], int(length) - 1)
        result = stock(x, torch.cat([positions, marker], -1), *args, **kwargs)
        tensors = result if isinstance(result, tuple) else [result]
        groups.append(rows)
        results.append([tensor[..., :-1, :] for tensor in tensors])
    if lengths.max() > 1 and rope["rope_type"] != "longrope":
        stock(x, torch.zeros_like(marker), *args, **kwargs)  # a short input makes the module forget the length

    batch_order = torch.from_numpy(np.concatenate(groups).argsort())
    merged = tuple(torch.cat(parts, -2)[..., batch_order, :] for parts in zip(*results, strict=True))
    return merged if isinstance(result, tuple) else merged[0]


def _lengths(span: Span) -> np.ndarray:
    least = max(span.context.prompt.length, span.context.prompt.rope_length)
    return np.maximum(np.arange(span.start, span.stop) + 1, least)

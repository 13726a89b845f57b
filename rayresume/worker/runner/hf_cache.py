"""transformers' caches, of which a stage fills only its own layers."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer


class _Reported:
    """Takes the place of `get_seq_length` in a layer that another stage fills.

    Models read their positions and their masks' sizes from layers that a stage need not own.
    """

    length = 0

    def __call__(self) -> int:
        return self.length


def _is_filled(layer: Any) -> bool:
    return not isinstance(getattr(layer, "get_seq_length", None), _Reported)


def _own(cache: Any) -> Any:
    """The cache of the self-attention layers."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def keep_all_positions(cache: Any) -> None:
    """Make a new cache keep what leaves a window, so that it can be cut back. The masks still hide it."""
    layers = _own(cache).layers
    if {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, DummyLayer}:
        layers[:] = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in layers]


def mark_unfilled(cache: Any) -> None:
    """Find the layers that other stages fill. Call it after a cache's first forward pass."""
    for layer in _own(cache).layers:
        if not (getattr(layer, "is_initialized", False) or any(getattr(layer, "has_previous_state", {}).values())):
            layer.get_seq_length = _Reported()


def report_length(cache: Any, length: int) -> None:
    """Make the layers that other stages fill say that they hold `length` positions."""
    for layer in _own(cache).layers:
        if not _is_filled(layer):
            layer.get_seq_length.length = length
            layer.cumulative_length = length
            states = getattr(layer, "has_previous_state", {})
            states.update(dict.fromkeys(states, length > 0))


def is_croppable(cache: Any) -> bool:
    cache = _own(cache)
    kinds = {type(layer) for layer in cache.layers if _is_filled(layer)}
    return type(cache) is DynamicCache and kinds <= {DynamicLayer, DummyLayer}


def crop(cache: Any, positions: int) -> None:
    """Drop the last `positions`."""
    for layer in _own(cache).layers:
        if _is_filled(layer):
            layer.crop(-positions)


def size_of(value: Any) -> int:
    """The bytes in all tensors that a cache holds, however it holds them."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, dict):
        return size_of(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return size_of(vars(value)) if hasattr(value, "__dict__") and not callable(value) else 0

"""The rotary embeddings whose frequencies depend on a sequence's length."""

import sys
from typing import Any

from torch import nn


def varying_ropes(module: nn.Module) -> list[dict[str, Any]]:
    """Their parameters. A module may have a kind for each type of layer."""
    kinds = vars(module).get("rope_type")
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    varying = [
        layer for layer, kind in by_layer.items() if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")
    ]
    return [rope_of(module, layer) for layer in varying]


def rope_of(module: Any, layer_type: str | None) -> dict[str, Any]:
    return module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters


def length_bounds(config: Any, rope: dict[str, Any]) -> tuple[int, int]:
    """All lengths up to the first give the same frequencies, and so do all from the second on."""
    if rope["rope_type"] == "longrope":
        return rope["original_max_position_embeddings"], rope["original_max_position_embeddings"] + 1
    return config.max_position_embeddings, sys.maxsize

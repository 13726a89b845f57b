"""The rotary embeddings whose frequencies depend on a sequence's length."""

import sys
from typing import Any

from torch import nn


def varying_ropes(module: nn.Module) -> list[dict[str, Any]]:
    """The parameters of this module's rotary embeddings that vary with length. It may have one for each layer type."""
    kinds = vars(module).get("rope_type")
    by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    return [rope_of(module, layer_type) for layer_type, kind in by_layer_type.items() if _varies(kind)]


def _varies(kind: Any) -> bool:
    return isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")


def rope_of(module: Any, layer_type: str | None) -> dict[str, Any]:
    """The module's rotary parameters for one layer type. With None, the module has one set for all layers."""
    return module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters


def length_bounds(config: Any, rope: dict[str, Any]) -> tuple[int, int]:
    """Two lengths. All lengths up to the first give the same frequencies, and so do all from the second on."""
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        return original, original + 1
    return config.max_position_embeddings, sys.maxsize

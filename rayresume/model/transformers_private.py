"""Every use of a private transformers name."""

from typing import Any

from torch import nn


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(model: nn.Module, name: str) -> None:
    """The public setter parses the model's source file, and skips a model that it has doubts about."""
    for config in {id(each): each for module in model.modules() if (each := vars(module).get("config"))}.values():
        config._attn_implementation = name

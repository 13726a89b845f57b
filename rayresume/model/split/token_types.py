"""What a model does with `token_type_ids`: it embeds them, or lets the tokens of one type attend to each other."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rayresume.model.split.tracing import LENGTH, LayerStack

UNKNOWN_TYPE = (IndexError, TypeError, ValueError)  # what a model raises for a type that it has no use for


def possible_prefix_types(model: Any) -> list[int]:
    is_remote = not type(model).__module__.startswith("transformers.")  # it may look for them among its keywords
    if not (_names_types(model) or is_remote):
        return []
    return [0] if hasattr(model.config, "vision_config") else [0, 1]  # there, 1 marks the tokens of an image


def prefix_type(model: Any, stack: LayerStack) -> int | None:
    """The token type that marks a prefix-LM's prefix, found from its masks. `model` is as `trace` left it."""
    return next((each for each in possible_prefix_types(model) if _sees_ahead(model, stack, each)), None)


def count_embedded_types(model: Any) -> int:
    """For a model that is no prefix-LM. GPT-2 and its like look the types up among their tokens."""
    config = model.config
    if not _names_types(model) or config.is_encoder_decoder or hasattr(config, "vision_config"):
        return 0
    return getattr(config, "type_vocab_size", config.vocab_size)


def _names_types(model: Any) -> bool:
    return "token_type_ids" in inspect.signature(model.forward).parameters


def _sees_ahead(model: Any, stack: LayerStack, token_type: int) -> bool:
    given: list[Any] = []
    ids = torch.full((1, LENGTH), 3)
    layers = list(model.get_submodule(stack.path).children())
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: given.extend([*args, *kwargs.values()]), with_kwargs=True
        )
        for layer in layers
    ]
    try:
        with torch.no_grad():
            model(input_ids=ids, token_type_ids=torch.full_like(ids, token_type), use_cache=False)
    except UNKNOWN_TYPE:
        return False
    finally:
        for hook in hooks:
            hook.remove()
    masks = [each for each in given if isinstance(each, Tensor) and each.shape[2:] == (LENGTH, LENGTH)]
    return any(mask[0, 0, 0, 1] == mask[0, 0, 0, 0] for mask in masks)

"""What a model does with `token_type_ids`: it embeds them, or lets the tokens of one type attend to each other."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rayresume.model.split.tracing import LENGTH, LayerStack

UNKNOWN_TYPE = (IndexError, TypeError, ValueError)  # what a model raises for a type that it has no use for


def possible_prefix_types(model: Any) -> list[int]:
    """The token types that might mark a prefix in this model."""
    # Remote code may look for the types among its keywords, without naming them in its signature.
    is_remote = not type(model).__module__.startswith("transformers.")
    if not (_takes_types(model) or is_remote):
        return []
    if hasattr(model.config, "vision_config"):  # In such a model, type 1 marks the tokens of an image.
        return [0]
    return [0, 1]


def prefix_type(model: Any, stack: LayerStack) -> int | None:
    """The token type that marks a prefix-LM's prefix, found from its masks. `model` is as `trace` left it."""
    for token_type in possible_prefix_types(model):
        if _sees_ahead(model, stack, token_type):
            return token_type
    return None


def count_embedded_types(model: Any) -> int:
    """How many token types have an embedding, in a model that is not a prefix-LM.

    GPT-2 and its like have no table of types, and look them up among their tokens.
    """
    config = model.config
    if not _takes_types(model) or config.is_encoder_decoder or hasattr(config, "vision_config"):
        return 0
    return getattr(config, "type_vocab_size", config.vocab_size)


def _takes_types(model: Any) -> bool:
    return "token_type_ids" in inspect.signature(model.forward).parameters


def _sees_ahead(model: Any, stack: LayerStack, token_type: int) -> bool:
    """Whether some layer's mask lets the first token see the second, when all tokens have this type."""
    layer_arguments: list[Any] = []

    def note_arguments(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layer_arguments.extend(args)
        layer_arguments.extend(kwargs.values())

    ids = torch.full((1, LENGTH), 3)
    layers = model.get_submodule(stack.path).children()
    hooks = [layer.register_forward_pre_hook(note_arguments, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            model(input_ids=ids, token_type_ids=torch.full_like(ids, token_type), use_cache=False)
    except UNKNOWN_TYPE:
        return False
    finally:
        for hook in hooks:
            hook.remove()
    masks = [value for value in layer_arguments if isinstance(value, Tensor) and value.shape[2:] == (LENGTH, LENGTH)]
    # A token always sees itself, so the comparison works for both boolean and additive masks.
    return any(mask[0, 0, 0, 1] == mask[0, 0, 0, 0] for mask in masks)

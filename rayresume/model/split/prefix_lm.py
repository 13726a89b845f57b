"""Finds the models whose prompt attends to itself both ways, from the masks that they make."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rayresume.model.split.tracing import LENGTH, LayerStack


def prefix_type(model: Any, stack: LayerStack) -> int | None:
    """The token type that marks such a prompt, if there is one. `model` is as `trace` left it."""
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        return None
    types = [0] if hasattr(model.config, "vision_config") else [0, 1]  # there, 1 marks the tokens of an image
    return next((each for each in types if _sees_ahead(model, stack, each)), None)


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
    except IndexError:  # it embeds its types, and has no such one
        return False
    finally:
        for hook in hooks:
            hook.remove()
    masks = [each for each in given if isinstance(each, Tensor) and each.shape == (1, 1, LENGTH, LENGTH)]
    return any(mask[0, 0, 0, 1] == mask[0, 0, 0, 0] for mask in masks)

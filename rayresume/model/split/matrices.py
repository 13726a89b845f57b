"""The weights of a model that may be quantized: those of linear layers and experts, and what is tied to them."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

# Routers are never quantized. They are tiny, and a changed choice of expert is a large error.
ROUTERS = {"gate", "router", "shared_expert_gate"}


class MatrixShape(NamedTuple):
    shape: torch.Size  # [..., width, depth]
    transposed: bool  # The model stores it as [..., depth, width].
    is_outer: bool  # It is the head, or an embedding that is tied to the head.


def is_transposed(module: nn.Module) -> bool:
    """Whether the module stores its matrices as `[..., depth, width]`."""
    return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))


def matrices(model: Any) -> dict[str, MatrixShape]:
    """The weights that may be quantized, by name."""
    head = model.get_output_embeddings()
    shapes = {}
    for path, module in model.named_modules(remove_duplicate=False):
        is_linear = isinstance(module, nn.Linear | Conv1D) and ROUTERS.isdisjoint(path.split("."))
        is_experts = hasattr(module, "is_transposed")
        for name, weight in module.named_parameters(path, recurse=False):
            if (is_linear and weight.ndim == 2) or (is_experts and weight.ndim == 3):
                transposed = is_transposed(module)
                shape = weight.mT.shape if transposed else weight.shape
                shapes[name] = MatrixShape(shape, transposed=transposed, is_outer=module is head)

    # A tie leads from a target to its source. If a target is quantized, so are its source and the other targets.
    ties = model.all_tied_weights_keys
    sources = {source: shapes[target] for target, source in ties.items() if target in shapes}
    targets = {target: sources[source] for target, source in ties.items() if source in sources}
    return shapes | sources | targets

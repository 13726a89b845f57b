"""The weights of a model that may be quantized: those of linear layers and experts, and what is tied to them."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

ROUTERS = {"gate", "router", "shared_expert_gate"}  # they are tiny, and a changed choice of expert is a large error


class MatrixShape(NamedTuple):
    shape: torch.Size  # [..., width, depth]
    transposed: bool  # it lies as [..., depth, width]
    is_outer: bool  # the head, or an embedding that is tied to it


def is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))


def matrices(model: Any) -> dict[str, MatrixShape]:
    found, head = {}, model.get_output_embeddings()
    for path, module in model.named_modules(remove_duplicate=False):
        is_linear = isinstance(module, nn.Linear | Conv1D) and ROUTERS.isdisjoint(path.split("."))
        for name, weight in module.named_parameters(path, recurse=False):
            if (is_linear and weight.ndim == 2) or (hasattr(module, "is_transposed") and weight.ndim == 3):
                turned = is_transposed(module)
                found[name] = MatrixShape((weight.mT if turned else weight).shape, turned, module is head)
    ties = model.all_tied_weights_keys
    sources = {source: found[target] for target, source in ties.items() if target in found}
    return found | sources | {target: sources[source] for target, source in ties.items() if source in sources}

"""Whether transformers' tensor-parallel plan suits a model and a number of ranks."""

from torch import nn

from rayresume.errors import ModelError
from rayresume.model.split.architecture import Architecture

HEADS = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads")


def require_divisible(architecture: Architecture, ranks: int) -> None:
    """Refuse a model with no plan for its layers, or with heads that `ranks` does not divide.

    Such heads would load, and then crash or mix up their columns.
    """
    plan = architecture.model.tp_plan
    if not plan or not any(".*." in pattern for pattern in plan):
        raise ModelError(f"transformers has no tensor-parallel plan for {architecture.model_type!r}. Use more stages.")
    config = architecture.config.get_text_config(decoder=True)
    for layer in config.per_layer_config:
        for name in HEADS:
            heads = getattr(layer, name, None)
            if heads and heads % ranks:
                raise ModelError(f"tensor_parallel={ranks} does not divide the model's {name}, which is {heads}.")


def splits_experts(architecture: Architecture, ranks: int) -> bool:
    """Whether the experts can be dealt out evenly among the ranks.

    The tensor-parallel plan leaves the experts whole, and they are most of such a model's weights.
    """
    expert_counts = []
    for name, module in architecture.model.named_modules():
        if name.endswith(".experts") and not isinstance(module, nn.ModuleList):
            stacked_weights = next(module.parameters())
            expert_counts.append(len(stacked_weights))
    if not architecture.model.ep_plan or not expert_counts:
        return False
    return all(count % ranks == 0 for count in expert_counts)

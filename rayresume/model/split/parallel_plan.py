"""Whether transformers' tensor-parallel plan suits a model and a number of ranks."""

from torch import nn

from rayresume.errors import ModelError
from rayresume.model.split.architecture import Architecture

HEADS = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads")


def require_divisible(architecture: Architecture, ranks: int) -> None:
    """Heads that don't divide would load, and then crash or mix up their columns."""
    if not architecture.model.tp_plan or not any(".*." in pattern for pattern in architecture.model.tp_plan):
        raise ModelError(f"transformers has no tensor-parallel plan for {architecture.model_type!r}. Use more stages.")
    config = architecture.config.get_text_config(decoder=True)
    for layer in config.per_layer_config:
        for name in HEADS:
            if (heads := getattr(layer, name, None)) and heads % ranks:
                raise ModelError(f"tensor_parallel={ranks} does not divide the model's {name}, which is {heads}.")


def splits_experts(architecture: Architecture, ranks: int) -> bool:
    """The plan for attention leaves experts whole, and they are most of such a model."""
    experts = [module for name, module in architecture.model.named_modules() if name.endswith(".experts")]
    counts = [len(next(module.parameters())) for module in experts if not isinstance(module, nn.ModuleList)]
    return bool(architecture.model.ep_plan and counts) and not any(count % ranks for count in counts)

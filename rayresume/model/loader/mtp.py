"""A checkpoint's own multi-token prediction layers, as transformers builds them for `use_mtp`."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from rayresume.errors import ModelError
from rayresume.model.loader.quantized import published
from rayresume.model.loader.quantized_matrices import gather_matrices, require_packed
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.transformers_private import empty_mtp, fill_mtp, keys_shared_with_mtp


def count_mtp_layers(architecture: Architecture) -> int:
    return getattr(architecture.config.get_text_config(decoder=True), "num_mtp_layers", None) or 0


def mtp_keys(architecture: Architecture) -> re.Pattern[str]:
    """A pattern for the prediction layers' keys. They are stored as layers after the last, or under "mtp"."""
    depth = architecture.decoder.size
    numbers = "|".join(map(str, range(depth, depth + count_mtp_layers(architecture))))
    return re.compile(rf"(^|\.)(layers\.({numbers})\.|mtp)")


def load_mtp(architecture: Architecture, tensors: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """Load the prediction layers, without the embedding, the head and the rotary frequencies. Those are the model's."""
    layer_keys = mtp_keys(architecture)
    patterns = [layer_keys, *map(re.compile, keys_shared_with_mtp(architecture.model))]
    own = {key: tensor for key, tensor in tensors.items() if any(pattern.search(key) for pattern in patterns)}
    if not any(map(layer_keys.search, own)):
        raise ModelError("The checkpoint's config names prediction layers, but their weights were left out of it.")
    layout = published(architecture)
    if layout:
        own = gather_matrices(architecture, layout, own)
    with quiet():
        mtp = empty_mtp(architecture.model, count_mtp_layers(architecture), dtype)
        lacking = fill_mtp(mtp, architecture.model, own, dtype, device)
        if lacking:
            raise ModelError(f"The checkpoint's prediction layers lack {min(lacking)}, or have it in another shape.")
    if layout:
        require_packed(mtp, own, str(architecture.quantization.get("quant_method")))
    return mtp.eval().requires_grad_(False)

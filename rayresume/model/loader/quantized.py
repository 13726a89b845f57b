"""Quantized checkpoints, as far as transformers can be trusted to load a part of one.

Its FP8 and MXFP4 kernels are code that it downloads while loading, and it chooses the modules to leave unquantized from
the pruned model, which gives wrong results. So those weights are widened, and every size counts them so.
"""

import copy
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from rayresume.errors import ModelError
from rayresume.model.split.architecture import Architecture, quiet


def require_loadable(architecture: Architecture, name: str) -> None:
    if not (quantization := architecture.quantization):
        return
    method = quantization.get("quant_method")
    with quiet():  # transformers would only warn, and read the quantized values as weights
        if not AutoHfQuantizer.supports_quant_method(quantization):
            raise ModelError(f"{name} is quantized with {method!r}, which transformers can't load.")
    if method == "awq":
        raise ModelError(
            f"{name} is quantized with AWQ, whose layers mix dtypes in a stage. Use the unquantized model."
        )


def config_to_load(architecture: Architecture) -> Any:
    if not architecture.is_widened:
        return architecture.config
    config = copy.deepcopy(architecture.config)
    config.quantization_config = architecture.quantization | {"dequantize": True}
    return config


def widening_notes(architecture: Architecture, dtype: torch.dtype) -> tuple[str, ...]:
    if not architecture.is_widened:
        return ()
    method, wide = architecture.quantization["quant_method"], str(dtype).removeprefix("torch.")
    return (f"The checkpoint's {method} weights are widened to {wide} as they load, and take that much memory.",)

"""Quantized checkpoints, and plain ones with the same values for stock transformers to run."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from rayresume.kernels.quantized import FP4, FP8, INT4, INT8, ON_LOAD, Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.split.matrices import matrices
from tests.chain import stock_model
from tests.tiny import tiny_model

PUBLISHED = Path(__file__).with_name("fixtures") / "quantized"
SCHEMES = [
    *ON_LOAD.values(),
    Scheme(FP4, 32, half_scales=True),
    Scheme(FP8, 128),
    Scheme(INT4, 64, has_zeros=True),
    Scheme(INT8, 32, half_scales=True, has_zeros=True),
]


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_tensors(folder, change, file="model.safetensors"):
    """`change` takes the dict of tensors, and changes it in place."""
    change(tensors := load_file(folder / file))
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / file)


def published_copy(name, folder):
    return Path(shutil.copytree(PUBLISHED / name, folder / name))


def rounded_copy(folder, quantization, target, dtype=torch.float32):
    model = stock_model(folder)
    weights = {
        id(weight): (weight, each)
        for name, each in matrices(model).items()
        if (weight := model.get_parameter(name)).ndim
    }
    for weight, matrix in weights.values():
        weight.data = (
            QuantizedTensor.of(
                weight.to(dtype),
                ON_LOAD["int8" if matrix.is_outer and quantization == "int4" else quantization],
                matrix.transposed,
            )
            .dequantized()
            .float()
        )
    model.save_pretrained(target)
    return target


def fp8_checkpoint(folder, model_type):
    return as_fp8(tiny_model(folder, model_type, intermediate_size=128))


def as_fp8(folder, keys=r"(proj|\.w\d)\.weight"):
    """In DeepSeek's layout, with blocks of 32 by 32."""

    def quantize(tensors):
        for key in [key for key in tensors if re.search(keys, key)]:
            *experts, rows, columns = tensors[key].shape
            noise = torch.rand(*experts, rows // 32, columns // 32, generator=torch.Generator().manual_seed(len(key)))
            tensors[f"{key}_scale_inv"] = (1 + noise) / 256
            tensors[key] = (tensors[key] / block_scales(tensors, key)).to(torch.float8_e4m3fn)

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    return folder


def block_scales(tensors, key):
    return tensors[f"{key}_scale_inv"].repeat_interleave(32, -2).repeat_interleave(32, -1)


def dequantized_by_stock(folder, target):
    config = FineGrainedFP8Config(weight_block_size=(32, 32), dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    plain = type(model)(model.config)
    plain.load_state_dict(model.state_dict())
    vars(plain.config).pop("quantization_config", None)
    plain.save_pretrained(target)
    return target

"""Quantizes a model's matrices one at a time, as transformers hands each to its module."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rayresume.errors import UsageError
from rayresume.kernels.quantized import ON_LOAD, SLAB, Scheme, quantize
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.split.architecture import Architecture
from rayresume.model.split.matrices import is_transposed, matrices
from rayresume.model.split.pruning import named_tensors

IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def schemes_on_load(architecture: Architecture, quantization: str | None, ranks: int) -> dict[str, Scheme]:
    """The matrices that the setting quantizes, by name."""
    if quantization is None:
        return {}
    if method := architecture.quantization.get("quant_method"):
        raise UsageError(f"The checkpoint is quantized already, with {method}, so leave out {quantization=}.")
    # Ranks look tokens up in their shards of an embedding through torch, which needs it plain.
    kept = ranks > 1 and bool(architecture.model.all_tied_weights_keys)
    inner = ON_LOAD[quantization]
    outer = ON_LOAD["int8"] if quantization == "int4" else inner  # 4 bits hurt most there
    found = {name: matrix for name, matrix in matrices(architecture.model).items() if not (kept and matrix.is_outer)}
    return {name: outer if matrix.is_outer else inner for name, matrix in found.items()}


def quantize_when_set(model: nn.Module, schemes: Mapping[str, Scheme], device: torch.device) -> None:
    """Call this on the empty model, and `settle` on the loaded one."""
    for name, _ in named_tensors(model):
        if name in schemes:
            path = name.rpartition(".")[0]
            module = model.get_submodule(path)
            vars(module)["register_parameter"] = partial(_register, module, path, schemes, device)


def _register(
    module: nn.Module, path: str, schemes: Mapping[str, Scheme], device: torch.device, name: str, weight: nn.Parameter
) -> None:
    if (scheme := schemes.get(f"{path}.{name}")) and not (weight.is_meta or isinstance(weight, QuantizedTensor)):
        own = weight.to_local() if isinstance(weight, DTensor) else weight
        weight = nn.Parameter(_quantized_on(device, own, scheme, is_transposed(module)), requires_grad=False)
        vars(weight)["_is_hf_initialized"] = True  # or it is filled in at random
    nn.Module.register_parameter(module, name, weight)


def _quantized_on(device: torch.device, weight: Tensor, scheme: Scheme, transposed: bool) -> QuantizedTensor:
    """The weight goes to the device a few rows at a time, so it is never there whole in its unpacked size."""
    rows = weight.detach().mT if transposed else weight.detach()
    *stack, width, depth = rows.shape
    stride = scheme.sections(depth).stride
    words = torch.empty(*stack, width, stride, dtype=torch.int32, device=device)
    step = math.ceil(SLAB / depth)
    for matrix, target in zip(rows.view(-1, width, depth), words.view(-1, width, stride), strict=True):
        for slab, part in zip(matrix.split(step), target.split(step), strict=True):
            part.copy_(quantize(scheme, slab.to(device)))
    return QuantizedTensor(words, scheme, depth, None, transposed, weight.dtype)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """transformers' threads would read all weights ahead, as fast as they can."""
    before, os.environ[IN_TURN] = os.environ.get(IN_TURN, "0"), "1"
    try:
        yield
    finally:
        os.environ[IN_TURN] = before


def settle(model: nn.Module) -> None:
    """Leave each module its own part of a quantized weight, which its tensor-parallel `forward` takes as it is."""
    for module in model.modules():
        vars(module).pop("register_parameter", None)
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, DTensor) and isinstance(own := weight.to_local(), QuantizedTensor):
                setattr(module, name, nn.Parameter(own, requires_grad=False))


def coverage_notes(model: nn.Module) -> tuple[str, ...]:
    """Some models keep their experts in classes of their own, whose products no kernel serves."""
    for name, weight in model.named_parameters():
        is_stack = (weight.ndim == 3 and ("experts" in name or ".mlp." in name)) or ".experts.mlp." in name
        if is_stack and not isinstance(weight, QuantizedTensor):
            return (f"This architecture's experts can't be quantized, so {name} and its like stay as they are.",)
    return ()

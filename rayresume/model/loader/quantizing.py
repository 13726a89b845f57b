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
from rayresume.kernels.quantized import INT8, ON_LOAD, SLAB, Scheme, quantize
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.split.architecture import Architecture
from rayresume.model.split.matrices import is_transposed, matrices
from rayresume.model.split.pruning import named_tensors

IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"  # With this variable set, transformers reads one weight after another.


def schemes_on_load(architecture: Architecture, quantization: str | None, ranks: int) -> dict[str, Scheme]:
    """The matrices that the setting quantizes, by name."""
    if quantization is None:
        return {}
    method = architecture.quantization.get("quant_method")
    if method:
        raise UsageError(f"The checkpoint is quantized already, with {method}, so leave out {quantization=}.")
    # Ranks look tokens up in their shards of an embedding through torch, which needs it plain.
    outer_stays_plain = ranks > 1 and bool(architecture.model.all_tied_weights_keys)
    inner_scheme = ON_LOAD[quantization]
    outer_scheme = Scheme(INT8) if quantization == "int4" else inner_scheme  # 4 bits hurt most in outer matrices.
    schemes = {}
    for name, matrix in matrices(architecture.model).items():
        if not matrix.is_outer:
            schemes[name] = inner_scheme
        elif not outer_stays_plain:
            schemes[name] = outer_scheme
    return schemes


def quantize_when_set(model: nn.Module, schemes: Mapping[str, Scheme], device: torch.device) -> None:
    """Make the empty model's modules quantize each matrix as it is set. Call `settle` once the model is loaded."""
    for name, _ in named_tensors(model):
        if name in schemes:
            path = name.rpartition(".")[0]
            module = model.get_submodule(path)
            vars(module)["register_parameter"] = partial(_register, module, path, schemes, device)


def _register(
    module: nn.Module, path: str, schemes: Mapping[str, Scheme], device: torch.device, name: str, weight: nn.Parameter
) -> None:
    """A replacement for a module's `register_parameter`, which quantizes the weight first if it has a scheme."""
    scheme = schemes.get(f"{path}.{name}")
    if scheme and not weight.is_meta and not isinstance(weight, QuantizedTensor):
        own = weight.to_local() if isinstance(weight, DTensor) else weight
        weight = nn.Parameter(_quantized_on(device, own, scheme, is_transposed(module)), requires_grad=False)
        vars(weight)["_is_hf_initialized"] = True  # Otherwise transformers fills it in at random.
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
    return QuantizedTensor(words, scheme, depth, order=None, transposed=transposed, dtype=weight.dtype)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Stop transformers' threads from reading ahead, which would hold many unquantized weights at once."""
    before = os.environ.get(IN_TURN, "0")
    os.environ[IN_TURN] = "1"
    try:
        yield
    finally:
        os.environ[IN_TURN] = before


def settle(model: nn.Module) -> None:
    """Undo `quantize_when_set`, and replace each sharded quantized weight by this rank's own part of it.

    A tensor-parallel `forward` takes that part as it is.
    """
    for module in model.modules():
        vars(module).pop("register_parameter", None)
        for name, weight in list(module.named_parameters(recurse=False)):
            if not isinstance(weight, DTensor):
                continue
            own = weight.to_local()
            if isinstance(own, QuantizedTensor):
                setattr(module, name, nn.Parameter(own, requires_grad=False))


def coverage_notes(model: nn.Module) -> tuple[str, ...]:
    """A note for the user if the model's experts were not quantized.

    Some models keep their experts in classes of their own, whose products no kernel serves.
    """
    for name, weight in model.named_parameters():
        is_stack = (weight.ndim == 3 and ("experts" in name or ".mlp." in name)) or ".experts.mlp." in name
        if is_stack and not isinstance(weight, QuantizedTensor):
            return (f"This architecture's experts can't be quantized, so {name} and its like stay as they are.",)
    return ()

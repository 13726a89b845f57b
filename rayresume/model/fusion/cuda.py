"""The Triton kernels, for the matcher. A fused layer rounds less often than the unfused one, so its bits differ."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from rayresume.kernels.cuda import rows as cuda_rows
from rayresume.kernels.cuda.experts import combine, group_by_expert
from rayresume.kernels.cuda.layer import CudaLayer, Matrix
from rayresume.kernels.cuda.linear import grouped_linear, linear
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.fusion.backend import LayerParts, UnfitError
from rayresume.model.fusion.trace import Operation
from rayresume.model.transformers_private import activate_experts, normalize_experts

EXPERTS = "rayresume"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the norm of a layer's output
SOFTMAX_IN_ONE_WARP = 1024  # values. Torch's kernel for longer rows depends on their alignment.
# A GPU runs the same code for every element.
_ELEMENTWISE = frozenset(
    {"cos", "erf", "exp", "gelu", "log", "log1p", "polar", "pow", "rsqrt", "sigmoid", "silu", "sin", "softplus", "tanh"}
    | {"mul", "view_as_complex", "view_as_real"}
)


class CudaBackend:
    """Unless `exact`, dense matrix products are cuBLAS's."""

    angle_dtypes: Sequence[torch.dtype] = tuple(TOLERANCE)
    normalize, activate = staticmethod(cuda_rows.normalize), staticmethod(cuda_rows.activate)

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device, self.dtype, self._linear = device, dtype, linear if exact else functional.linear

    def attach(self, model: Any) -> None:
        if any(hasattr(part, "is_transposed") for part in model.modules()):
            model.set_experts_implementation(EXPERTS)
        for module in model.modules():
            if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
                module.forward = _LinearForward(module, self._linear)

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module.forward, _LinearForward) and module.weight.dtype == self.dtype

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> CudaLayer:
        (query_heads, size), (kv_heads, _), _ = parts.heads
        norms, width, inner = parts.head_norms, parts.first_norm.width, _matrix(parts.down).weight.shape[1]
        if parts.heads[1:] != [(kv_heads, size)] * 2 or any(map(_has_constant, operations)):
            raise UnfitError
        if any(
            norm.width != size or norm.centered or norm.bias is not None or norm.eps != norms[0].eps for norm in norms
        ):
            raise UnfitError
        qkv, up, output, down = _joined(parts.qkv), _joined(parts.up), _matrix(parts.output), _matrix(parts.down)
        shapes = [tuple(matrix.weight.shape) for matrix in (qkv, output, down)]
        if shapes != [((query_heads + 2 * kv_heads) * size, width), (width, query_heads * size), (width, inner)]:
            raise UnfitError
        if up.weight.shape not in ((inner, width), (2 * inner, width)):
            raise UnfitError
        return CudaLayer(
            linear=self._linear,
            first_norm=parts.first_norm,
            qkv=qkv,
            query_heads=query_heads,
            kv_heads=kv_heads,
            head_size=size,
            head_scales=torch.stack([norm.weight for norm in norms]) if norms else None,
            head_eps=norms[0].eps if norms else 0.0,
            output=output,
            attention_norm=parts.attention_norm,
            second_norm=parts.second_norm,
            up=up,
            activation=parts.activation,
            down=down,
            mlp_norm=parts.mlp_norm,
        )

    def agrees(self, fused: Tensor, unfused: Tensor) -> bool:
        return bool((fused.float() - unfused).norm() <= TOLERANCE[self.dtype] * unfused.float().norm())

    def is_invariant(self, operation: Operation) -> bool:
        if operation.name == "softmax":
            return operation.is_over_last_dimension and operation.args[0].shape[-1] <= SOFTMAX_IN_ONE_WARP
        return operation.name in _ELEMENTWISE

    def kernel_for(self, operation: Operation) -> Callable[[], Tensor] | None:
        _, args, kwargs, _ = operation
        match operation.name, args:
            case "linear", (x, Tensor(ndim=2) as weight, *rest) if x.dtype == weight.dtype:
                return partial(linear, x, weight, rest[0] if rest else kwargs.get("bias"))
            case "matmul", (x, Tensor(ndim=2) as weight) if x.dtype == weight.dtype and not kwargs:
                return partial(linear, x, weight.T)
            case "sum" | "mean", (x, *rest) if x.is_floating_point() and operation.is_over_last_dimension:
                if kwargs.keys() <= {"dim", "keepdim"}:
                    shape = (*x.shape[:-1], 1) if kwargs.get("keepdim", any(rest[1:])) else x.shape[:-1]
                    return lambda: cuda_rows.row_sums(x, x.shape[-1] if operation.name == "mean" else 1).view(shape)
        return None


class _LinearForward:
    def __init__(self, module: nn.Module, linear: Callable[..., Tensor]) -> None:
        self._module, self._linear = module, linear

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, *_matrix(self._module))


def _matrix(module: Any) -> Matrix:
    return Matrix(module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias)


def _joined(modules: Sequence[Any]) -> Matrix:
    """Linear layers that take the same input, as one. Their own weights become views of it."""
    matrices = [_matrix(module) for module in modules]
    if len(matrices) == 1:
        return matrices[0]
    if any(isinstance(module, Conv1D) for module in modules) or len({m.weight.shape[1] for m in matrices}) > 1:
        raise UnfitError
    if len({getattr(each.weight, "scheme", None) for each in matrices}) > 1:
        raise UnfitError  # joining them would dequantize them
    with torch.inference_mode(False):
        weight = torch.cat([each.weight for each in matrices])
        is_quantized = isinstance(weight, QuantizedTensor)
        if any(isinstance(each.weight, QuantizedTensor) != is_quantized for each in matrices):
            raise UnfitError  # their schemes differ
        storage = "words" if is_quantized else "data"
        views = getattr(weight, storage).split([len(each.weight) for each in matrices])
        for module, rows in zip(modules, views, strict=True):
            setattr(module.weight, storage, rows)
    if all(each.bias is None for each in matrices):
        return Matrix(weight, None)
    return Matrix(weight, torch.cat([weight.new_zeros(len(w)) if bias is None else bias for w, bias in matrices]))


def _has_constant(operation: Operation) -> bool:
    """A factor or an offset that the fused layer lacks. One close to neutral would pass a comparison in 16 bits."""
    if operation.name not in ("add", "mul"):
        return False
    neutral = int(operation.name == "mul")
    operands = (*operation.args, *operation.kwargs.values())
    return any(each.ndim < 2 if isinstance(each, Tensor) else each != neutral for each in operands)


def _experts(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For transformers' fused experts: two grouped products."""
    groups = group_by_expert(top_k_index, len(module.down_proj))

    def project(name: str, rows: Tensor) -> Tensor:
        weights, biases = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return grouped_linear(rows.to(weights.dtype), weights.mT if module.is_transposed else weights, biases, groups)

    inner = activate_experts(module, project("gate_up_proj" if module.has_gate else "up_proj", x))
    return combine(normalize_experts(module, project("down_proj", inner), top_k_index), top_k_weights).to(x.dtype)


ExpertsInterface.register(EXPERTS, _experts)

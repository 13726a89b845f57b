"""The fuser for the Triton kernels. A fused layer rounds less often than the unfused one, so its bits differ."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from rayresume.kernels.cuda import rowwise as cuda_rows
from rayresume.kernels.cuda.experts import combine, group_by_expert
from rayresume.kernels.cuda.layer import CudaLayer, DenseMlp, HeadProjection, LatentProjection, Matrix
from rayresume.kernels.cuda.linear import grouped_linear, linear
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.fuser import DenseParts, LayerParts, UnfitError
from rayresume.model.fusion.norms import Activation
from rayresume.model.fusion.trace import Operation
from rayresume.model.transformers_private import (
    activate_experts,
    has_fused_experts,
    has_plain_gate,
    normalize_experts,
    projection_names,
)

EXPERTS = "rayresume"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the norm of a layer's output
SOFTMAX_IN_ONE_WARP = 1024  # values. Torch's kernel for longer rows depends on their alignment.
# A GPU runs the same code for every element.
_ELEMENTWISE = frozenset(
    {"cos", "erf", "exp", "gelu", "log", "log1p", "polar", "pow", "rsqrt", "sigmoid", "silu", "sin", "softplus", "tanh"}
    | {"mul", "view_as_complex", "view_as_real"}
)


class CudaFuser:
    """Unless `exact`, matrix products are a library's even where their bits depend on the batch."""

    angle_dtypes: Sequence[torch.dtype] = tuple(TOLERANCE)
    kernel_names: Collection[str] = frozenset({"linear", "matmul", "rmatmul", "sum", "mean"})
    normalize = staticmethod(cuda_rows.normalize)
    activate = staticmethod(cuda_rows.activate)

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.exact = exact
        self._linear = partial(linear, exact=exact)

    def attach(self, model: Any) -> None:
        if has_fused_experts(model):
            model.set_experts_implementation(EXPERTS)
        for module in model.modules():
            if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
                module.forward = _LinearForward(module, self._linear)

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module.forward, _LinearForward) and module.weight.dtype == self.dtype

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> CudaLayer:
        width = parts.first_norm.width
        output = _matrix(parts.output)
        if any(map(_has_constant, operations)) or len(output.weight) != width:
            raise UnfitError
        is_interleaved = any(operation.name == "sub" for operation in operations)
        return CudaLayer(
            linear=self._linear,
            first_norm=parts.first_norm,
            projection=self._latent_projection(parts, is_interleaved) if parts.is_latent else self._projection(parts),
            output=output,
            attention_norm=parts.attention_norm,
            second_norm=parts.second_norm,
            mlp=self._dense_mlp(parts.mlp, width) if isinstance(parts.mlp, DenseParts) else parts.mlp,
            mlp_norm=parts.mlp_norm,
        )

    def _projection(self, parts: LayerParts) -> HeadProjection:
        queries, keys, values = parts.heads
        query_heads, size = queries
        norms = parts.head_norms
        # The kernel has only RMS norms of single heads, with one eps.
        norms_fit = all(_is_rms_norm(norm, size) and norm.eps == norms[0].eps for norm in norms)
        if keys != values or keys.size != size or not norms_fit:
            raise UnfitError
        qkv = _joined(parts.qkv)
        qkv_fits = qkv.weight.shape == ((query_heads + 2 * keys.number) * size, parts.first_norm.width)
        if not qkv_fits or _matrix(parts.output).weight.shape[1] != query_heads * size:
            raise UnfitError
        return HeadProjection(
            linear=self._linear,
            qkv=qkv,
            query_heads=query_heads,
            kv_heads=keys.number,
            head_size=size,
            head_scales=torch.stack([norm.weight for norm in norms]) if norms else None,
            head_eps=norms[0].eps if norms else 0.0,
        )

    def _latent_projection(self, parts: LayerParts, is_interleaved: bool) -> LatentProjection:
        queries, keys, values = parts.heads
        *query_linears, key_linear = parts.qkv
        *query_norms, latent_norm = parts.head_norms
        query_widths = [len(_matrix(module).weight) for module in query_linears]
        fits = (
            keys.number == values.number == 1
            and 0 < keys.size - values.size < queries.size
            and len(_matrix(key_linear).weight) == keys.size
            and query_widths == [*(norm.width for norm in query_norms), queries.number * queries.size]
        )
        if not fits or not _is_rms_norm(latent_norm, values.size):
            raise UnfitError
        return LatentProjection(
            linear=self._linear,
            qkv=_joined([query_linears[0], key_linear]),
            query_norm=query_norms[0] if query_norms else None,
            query_up=_matrix(query_linears[1]) if query_norms else None,
            query_heads=queries.number,
            key_size=keys.size,
            latent_norm=latent_norm,
            is_interleaved=is_interleaved,
        )

    def _dense_mlp(self, parts: DenseParts, width: int) -> DenseMlp:
        up = _joined(parts.up)
        down = _matrix(parts.down)
        inner_width = down.weight.shape[1]
        if up.weight.shape not in ((inner_width, width), (2 * inner_width, width)) or len(down.weight) != width:
            raise UnfitError
        return DenseMlp(linear=self._linear, up=up, activation=parts.activation, down=down)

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
            case "matmul", (Tensor(ndim=2) as weight, Tensor(ndim=3) as x) if x.dtype == weight.dtype and not kwargs:
                return lambda: linear(x.mT, weight).mT
            case "sum" | "mean", (x, *rest) if x.is_floating_point() and operation.is_over_last_dimension:
                if kwargs.keys() <= {"dim", "keepdim"}:
                    keeps_dimension = kwargs.get("keepdim", any(rest[1:]))
                    shape = (*x.shape[:-1], 1) if keeps_dimension else x.shape[:-1]
                    divisor = x.shape[-1] if operation.name == "mean" else 1
                    return lambda: cuda_rows.row_sums(x, divisor).view(shape)
        return None


class _LinearForward:
    def __init__(self, module: nn.Module, linear: Callable[..., Tensor]) -> None:
        self._module = module
        self._linear = linear

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, *_matrix(self._module))


def _is_rms_norm(norm: NormWeights, width: int) -> bool:
    return norm.width == width and not norm.centered and norm.bias is None


def _matrix(module: Any) -> Matrix:
    return Matrix(module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias)


def _joined(modules: Sequence[Any]) -> Matrix:
    """Join linear layers that take the same input. Their own weights become views of the joint matrix."""
    matrices = [_matrix(module) for module in modules]
    if len(matrices) == 1:
        return matrices[0]
    weights = [matrix.weight for matrix in matrices]
    if any(isinstance(module, Conv1D) for module in modules) or len({weight.shape[1] for weight in weights}) > 1:
        raise UnfitError
    if len({getattr(weight, "scheme", None) for weight in weights}) > 1:
        raise UnfitError  # joining them would dequantize them
    with torch.inference_mode(False):
        joined = torch.cat(weights)
        is_quantized = isinstance(joined, QuantizedTensor)
        if is_quantized != isinstance(weights[0], QuantizedTensor):
            raise UnfitError  # their inputs are in different orders, so joining has dequantized them
        storage = "words" if is_quantized else "data"
        views = getattr(joined, storage).split([len(weight) for weight in weights])
        for module, view in zip(modules, views, strict=True):
            setattr(module.weight, storage, view)
    if all(matrix.bias is None for matrix in matrices):
        return Matrix(joined, None)
    biases = [joined.new_zeros(len(weight)) if bias is None else bias for weight, bias in matrices]
    return Matrix(joined, torch.cat(biases))


def _has_constant(operation: Operation) -> bool:
    """Whether it applies a factor or an offset, which the fused layer lacks.

    Comparing outputs is not enough: in 16 bits, a factor close to 1 would pass.
    """
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(operation.name)
    if neutral is None:
        return False
    operands = (*operation.args, *operation.kwargs.values())
    return any(operand.ndim < 2 if isinstance(operand, Tensor) else operand != neutral for operand in operands)


def _experts(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The `forward` of transformers' fused experts, as two grouped matrix products."""
    groups = group_by_expert(top_k_index, len(module.down_proj))

    def project(name: str, rows: Tensor) -> Tensor:
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        return grouped_linear(rows.to(weights.dtype), weights.mT if module.is_transposed else weights, biases, groups)

    up, down = projection_names(module)
    projected = project(up, x)
    if has_plain_gate(module) and isinstance(module.act_fn.forward, Activation):
        inner = cuda_rows.activate(module.act_fn.forward.kind, *projected.chunk(2, 1))
    else:
        inner = activate_experts(module, projected)
    return combine(normalize_experts(module, project(down, inner), top_k_index), top_k_weights).to(x.dtype)


ExpertsInterface.register(EXPERTS, _experts)

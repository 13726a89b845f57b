"""The fuser for the CPU's kernels. A fused layer gives the very same bits as the unfused one."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import accumulate, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from rayresume.kernels import rowwise
from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rowwise as cpu_rows
from rayresume.kernels.cpu.experts import GroupedLinear, combine, group_by_expert
from rayresume.kernels.cpu.layer import NO_NORM, CpuLayer, CpuMlp, Heads, Linear, NormArguments, Scratch
from rayresume.kernels.cpu.linear import PairedPanels, Panels
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.fuser import DenseParts, LayerParts, UnfitError
from rayresume.model.fusion.norms import Activation
from rayresume.model.fusion.trace import Operation
from rayresume.model.fusion.weights import PackedWeight, pack_weights, served, widen
from rayresume.model.transformers_private import (
    activate_experts,
    has_fused_experts,
    has_plain_gate,
    normalize_experts,
    projection_names,
)

_FUNCTIONS = {name: getattr(torch, name) for name in ("cos", "erf", "exp", "log", "log1p", "rsqrt", "sin", "tanh")}
_KERNELS = {"silu": rowwise.SILU, "sigmoid": rowwise.SIGMOID, "gelu": rowwise.GELU, "softplus": cpu_rows.SOFTPLUS}
EXPERTS = "rayresume_cpu"

_projections: WeakKeyDictionary[nn.Module, list[GroupedLinear]] = WeakKeyDictionary()  # of each module of experts


class CpuFuser:
    device = torch.device("cpu")
    dtype = torch.float32
    exact = True  # even if the user allows otherwise, as the exact kernels are also the fastest
    angle_dtypes: Sequence[torch.dtype] = (torch.float32,)
    kernel_names: Collection[str] = frozenset(_KERNELS)

    def __init__(self, arithmetic: torch.dtype = torch.float32) -> None:
        """`arithmetic` is the dtype that matrices multiply in. Everything between them is float32."""
        self._panels = PairedPanels if arithmetic is torch.bfloat16 else Panels
        self._scratch = Scratch()

    def attach(self, model: Any) -> None:
        pack_weights(model, self._panels)
        widen(model)
        if has_fused_experts(model):
            model.set_experts_implementation(EXPERTS)

    def is_linear(self, module: nn.Module) -> bool:
        is_plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        return is_plain and isinstance(module.weight, PackedWeight)

    def normalize(self, x: Tensor, norm: NormWeights) -> Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        count = x.numel() // norm.width
        threads = torch.get_num_threads()
        cpu_rows.normalize(_rows_at(x, norm.width), _rows_at(y, norm.width), count, 1, *_arguments(norm), threads)
        return y

    def activate(self, kind: int, x: Tensor) -> Tensor:
        return cpu_rows.activated(kind, x)

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> CpuLayer:
        if parts.is_latent:
            raise UnfitError
        width = parts.first_norm.width
        qkv, qkv_columns = _joined(parts.qkv, [heads.number * heads.size for heads in parts.heads])
        output, _ = _joined([parts.output], [width])
        if qkv.panels.depth != width:
            raise UnfitError
        heads = [
            Heads(shape.number, shape.size, column, _arguments(norm))
            for shape, column, norm in zip_longest(parts.heads, qkv_columns, parts.head_norms)
        ]
        norms = (parts.first_norm, parts.attention_norm, parts.second_norm, parts.mlp_norm)
        return CpuLayer(
            norms=[_arguments(norm) for norm in norms],
            qkv=qkv,
            heads=heads,
            output=output,
            mlp=_dense_mlp(parts.mlp, width) if isinstance(parts.mlp, DenseParts) else parts.mlp,
            scratch=self._scratch,
        )

    def agrees(self, fused: Tensor, unfused: Tensor) -> bool:
        return torch.equal(fused, unfused)

    def is_invariant(self, operation: Operation) -> bool:
        function, args, kwargs, _ = operation
        name = operation.name
        if served(function, args, kwargs):
            return True
        if name in ("mean", "sum", "softmax"):  # torch takes the last dimension a row at a time
            return operation.is_over_last_dimension
        if name == "pow" and not isinstance(args[1], Tensor):
            return args[1] in (2, 3) or (args[1] == -0.5 and _is_steady("rsqrt"))
        if name == "index_add":
            return "alpha" not in kwargs
        return name in _FUNCTIONS and _is_steady(name)

    def kernel_for(self, operation: Operation) -> Callable[[], Tensor] | None:
        function, args, kwargs, _ = operation
        kind = _KERNELS.get(function.__name__)
        if kind is None or len(args) != 1 or args[0].dtype is not torch.float32:
            return None
        if kwargs.get("inplace") or kwargs.keys() - {"inplace", "approximate"}:
            return None
        return partial(self.activate, rowwise.GELU_TANH if kwargs.get("approximate") == "tanh" else kind, args[0])


def _dense_mlp(parts: DenseParts, width: int) -> CpuMlp:
    inner_width = _panels(parts.down).depth
    is_gated = sum(_panels(module).width for module in parts.up) != inner_width
    up, halves = _joined(parts.up, [inner_width, inner_width] if is_gated else [inner_width])
    down, _ = _joined([parts.down], [width])
    if up.panels.depth != width:
        raise UnfitError
    return CpuMlp(up=up, halves=halves, activation=parts.activation, down=down)


def _experts(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The `forward` of transformers' fused experts, as two grouped matrix products."""
    if module not in _projections:
        _projections[module] = [_grouped(module, name) for name in projection_names(module)]
    up, down = _projections[module]
    groups = group_by_expert(top_k_index, len(module.down_proj))
    order = torch.from_numpy(groups.order)
    projected = up(x.index_select(0, order // top_k_index.shape[1]), groups)
    if has_plain_gate(module) and isinstance(module.act_fn.forward, Activation):
        inner = cpu_rows.activated(module.act_fn.forward.kind, *projected.chunk(2, 1))
    else:
        inner = activate_experts(module, projected)
    outputs = normalize_experts(module, down(inner, groups), top_k_index.take(order))
    return combine(outputs, top_k_weights, groups)


def _grouped(experts: Any, name: str) -> GroupedLinear:
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return GroupedLinear(getattr(experts, name).panels, biases)


def _rows_at(x: Tensor, width: int) -> tuple[int, int]:
    """Contiguous float32 rows as a kernel takes them: their address, and the bytes from one row to the next."""
    return x.data_ptr(), 4 * width


def _arguments(norm: NormWeights | None) -> NormArguments:
    """A norm as the kernel takes it. The addresses stay good, because the model's modules keep their weights."""
    if norm is None:
        return NO_NORM
    bias = 0 if norm.bias is None else norm.bias.data_ptr()
    return norm.width, norm.weight.data_ptr(), bias, norm.eps, norm.centered


def _panels(linear: Any) -> Panels:
    return linear.weight.panels[0]


def _joined(modules: Sequence[Any], widths: list[int]) -> tuple[Linear, list[int]]:
    """Join linear layers that take the same input. Their packed matrices must lie one after the other in memory.

    The joint output has parts of these `widths`, such as q, k and v. Also returns the column at which each begins.
    """
    in_memory_order = sorted(modules, key=lambda module: _panels(module).data.data_ptr())
    panels = [_panels(module) for module in in_memory_order]
    joined = panels[0].followed_by(panels[1:])
    if not joined:
        raise UnfitError

    module_widths = [_panels(module).width for module in modules]
    if module_widths == widths:  # each part has its own module, whose width is padded
        starts = list(accumulate((matrix.padded for matrix in panels), initial=0))
        columns = [starts[in_memory_order.index(module)] for module in modules]
    elif module_widths == [sum(widths)]:  # one module makes all parts
        columns = list(accumulate(widths[:-1], initial=0))
    else:
        raise UnfitError

    biases = []
    for module, matrix in zip(in_memory_order, panels, strict=True):
        biases.append(matrix.pad(torch.zeros(matrix.width) if module.bias is None else module.bias))
    return Linear(joined, torch.cat(biases)), columns


@cache
def _is_steady(name: str) -> bool:
    """Whether this build of torch gives a short tail the same bits as a whole vector."""
    x = torch.cat([noise(448).abs(), noise(448).abs() * 20])
    return torch.equal(_FUNCTIONS[name](x), torch.cat([_FUNCTIONS[name](part) for part in x.split(7)]))


ExpertsInterface.register(EXPERTS, _experts)

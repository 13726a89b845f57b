"""The fuser for the CPU's kernels. A fused layer gives the very same bits as the unfused one."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rayresume.kernels import rowwise
from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rowwise as cpu_rows
from rayresume.kernels.cpu.layer import NO_NORM, CpuLayer, Heads, Linear, NormArguments, Scratch
from rayresume.kernels.cpu.linear import PairedPanels, Panels
from rayresume.kernels.rowwise import NormWeights
from rayresume.model.fusion.fuser import DenseParts, LayerParts, UnfitError
from rayresume.model.fusion.trace import Operation
from rayresume.model.fusion.weights import PackedWeight, pack_weights, served, widen
from rayresume.model.transformers_private import has_fused_experts

_FUNCTIONS = {name: getattr(torch, name) for name in ("cos", "erf", "exp", "log", "log1p", "rsqrt", "sin", "tanh")}
_KERNELS = {"silu": rowwise.SILU, "sigmoid": rowwise.SIGMOID, "gelu": rowwise.GELU}


class CpuFuser:
    device = torch.device("cpu")
    dtype = torch.float32
    exact = True  # even if the user allows otherwise, as the exact kernels are also the fastest
    angle_dtypes: Sequence[torch.dtype] = (torch.float32,)

    def __init__(self, arithmetic: torch.dtype = torch.float32) -> None:
        """`arithmetic` is the dtype that matrices multiply in. Everything between them is float32."""
        self._panels = PairedPanels if arithmetic is torch.bfloat16 else Panels
        self._scratch = Scratch()

    def attach(self, model: Any) -> None:
        if has_fused_experts(model):
            model.set_experts_implementation("eager")  # which takes one expert at a time
        pack_weights(model, self._panels)
        widen(model)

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
        x = x.float().contiguous()
        y = torch.empty_like(x)
        if x.numel():
            width = x.shape[-1] if x.ndim else 1
            count = x.numel() // width
            cpu_rows.activate(
                kind, _rows_at(x, width), (0, 0), _rows_at(y, width), count, width, torch.get_num_threads()
            )
        return y

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> CpuLayer:
        mlp = parts.mlp
        if parts.is_latent or not isinstance(mlp, DenseParts):
            raise UnfitError
        width = parts.first_norm.width
        inner_width = _panels(mlp.down).depth
        is_gated = sum(_panels(module).width for module in mlp.up) != inner_width
        qkv, qkv_columns = _joined(parts.qkv, [heads.number * heads.size for heads in parts.heads])
        up, up_columns = _joined(mlp.up, [inner_width, inner_width] if is_gated else [inner_width])
        output, _ = _joined([parts.output], [width])
        down, _ = _joined([mlp.down], [width])
        if qkv.panels.depth != width or up.panels.depth != width:
            raise UnfitError
        heads = [
            Heads(shape.number, shape.size, column, _arguments(norm))
            for shape, column, norm in zip_longest(parts.heads, qkv_columns, parts.head_norms)
        ]
        norms = (parts.first_norm, parts.attention_norm, parts.second_norm, parts.mlp_norm)
        return CpuLayer(
            norms=[_arguments(norm) for norm in norms],
            linears=[qkv, output, up, down],
            heads=heads,
            halves=up_columns,
            activation=mlp.activation,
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
        if kwargs.get("inplace") or "out" in kwargs:
            return None
        return partial(self.activate, rowwise.GELU_TANH if kwargs.get("approximate") == "tanh" else kind, args[0])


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

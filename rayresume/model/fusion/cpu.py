"""The CPU's kernels, for the matcher. A fused layer gives the very same bits as the unfused one."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rayresume.kernels import rows
from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rows as cpu_rows
from rayresume.kernels.cpu.layer import NO_NORM, CpuLayer, Heads, Linear, NormArguments, Scratch
from rayresume.kernels.rows import NormWeights
from rayresume.model.fusion.backend import LayerParts, UnfitError
from rayresume.model.fusion.trace import Operation
from rayresume.model.fusion.weights import PackedWeight, pack_weights, served, widen

_FUNCTIONS = {name: getattr(torch, name) for name in ("cos", "erf", "exp", "log", "log1p", "rsqrt", "sin", "tanh")}
_KERNELS = {"silu": rows.SILU, "sigmoid": rows.SIGMOID, "gelu": rows.GELU}


class CpuBackend:
    device, dtype = torch.device("cpu"), torch.float32
    angle_dtypes: Sequence[torch.dtype] = (torch.float32,)

    def __init__(self) -> None:
        self._scratch = Scratch()

    def attach(self, model: Any) -> None:
        if any(hasattr(part, "is_transposed") for part in model.modules()):
            model.set_experts_implementation("eager")  # which takes one expert at a time
        pack_weights(model)
        widen(model)

    def is_linear(self, module: nn.Module) -> bool:
        is_plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        return is_plain and isinstance(module.weight, PackedWeight)

    def normalize(self, x: Tensor, norm: NormWeights) -> Tensor:
        x, stride = x.contiguous(), 4 * norm.width
        y = torch.empty_like(x)
        source, target = (x.data_ptr(), stride), (y.data_ptr(), stride)
        cpu_rows.normalize(source, target, x.numel() // norm.width, 1, *_arguments(norm), torch.get_num_threads())
        return y

    def activate(self, kind: int, x: Tensor) -> Tensor:
        x = x.float().contiguous()
        y = torch.empty_like(x)
        if x.numel():
            width = x.shape[-1] if x.ndim else 1
            source, target = (x.data_ptr(), 4 * width), (y.data_ptr(), 4 * width)
            cpu_rows.activate(kind, source, (0, 0), target, x.numel() // width, width, torch.get_num_threads())
        return y

    def fuse(self, parts: LayerParts, operations: Sequence[Operation]) -> CpuLayer:
        width, inner = parts.first_norm.width, parts.down.weight.panels[0].depth
        qkv, columns = _joined(parts.qkv, [number * size for number, size in parts.heads])
        gated = sum(module.weight.panels[0].width for module in parts.up) != inner
        up, halves = _joined(parts.up, [inner] * (1 + gated))
        if {qkv.panels.depth, up.panels.depth} != {width}:
            raise UnfitError
        head_norms = [*map(_arguments, parts.head_norms), NO_NORM, NO_NORM, NO_NORM]
        norms = parts.first_norm, parts.attention_norm, parts.second_norm, parts.mlp_norm
        return CpuLayer(
            norms=[_arguments(norm) if norm else NO_NORM for norm in norms],
            linears=[qkv, _joined([parts.output], [width])[0], up, _joined([parts.down], [width])[0]],
            heads=[Heads(*parts.heads[i], columns[i], head_norms[i]) for i in range(3)],
            halves=halves,
            activation=parts.activation,
            scratch=self._scratch,
        )

    def agrees(self, fused: Tensor, unfused: Tensor) -> bool:
        return torch.equal(fused, unfused)

    def is_invariant(self, operation: Operation) -> bool:
        (function, args, kwargs, _), name = operation, operation.name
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
        return partial(self.activate, rows.GELU_TANH if kwargs.get("approximate") == "tanh" else kind, args[0])


def _arguments(norm: NormWeights) -> NormArguments:
    """The addresses stay good, as the model's modules keep their weights."""
    return norm.width, norm.weight.data_ptr(), 0 if norm.bias is None else norm.bias.data_ptr(), norm.eps, norm.centered


def _joined(modules: Sequence[Any], widths: list[int]) -> tuple[Linear, list[int]]:
    """Linear layers that take the same input as one, and the columns at which its outputs of these widths begin."""
    parts = sorted(modules, key=lambda module: module.weight.panels[0].data.data_ptr())
    panels = [module.weight.panels[0] for module in parts]
    found, joined = [module.weight.panels[0].width for module in modules], panels[0].followed_by(panels[1:])
    if not joined or found not in (widths, [sum(widths)]):
        raise UnfitError
    biases = [p.pad(torch.zeros(p.width) if m.bias is None else m.bias) for m, p in zip(parts, panels, strict=True)]
    if found == widths:
        columns = [sum(p.padded for p in panels[: parts.index(module)]) for module in modules]
    else:
        columns = [sum(widths[:i]) for i in range(len(widths))]
    return Linear(joined, torch.cat(biases)), columns


@cache
def _is_steady(name: str) -> bool:
    """Whether this build of torch gives a short tail the same bits as a whole vector."""
    x = torch.cat([noise(448).abs(), noise(448).abs() * 20])
    return torch.equal(_FUNCTIONS[name](x), torch.cat([_FUNCTIONS[name](part) for part in x.split(7)]))

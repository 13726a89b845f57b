"""Packs a model's matrices, and leaves stand-ins through which its own code reaches the linear kernel."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rayresume.kernels.cpu.linear import FORMS, Arena, Panels
from rayresume.kernels.cpu.quantized_linear import QuantizedPanels
from rayresume.kernels.quantized_tensor import QuantizedTensor, changed_in_place
from rayresume.model.split.matrices import is_transposed


class PackedWeight:
    """Acts as a float32 matrix, or a stack of them. Any use that the kernel doesn't serve gets a widened copy."""

    dtype = torch.float32
    device = torch.device("cpu")
    requires_grad = False

    def __init__(self, panels: list[Panels], shape: torch.Size, transposed: bool) -> None:
        self.panels = panels  # one for each matrix
        self.shape = shape
        self.ndim = len(shape)
        self.transposed = transposed  # lies as [depth, width]

    def widened(self) -> torch.Tensor:
        stack = torch.stack([panels.rows(torch.arange(panels.width)) for panels in self.panels])
        return (stack.mT if self.transposed else stack).reshape(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "PackedWeight | torch.Tensor":
        empty = torch.empty(0, dtype=self.dtype)
        return self if empty.to(*args, **kwargs) is empty else self.widened().to(*args, **kwargs)

    type = to

    def float(self) -> "PackedWeight":
        return self

    def __getitem__(self, index: Any) -> "PackedWeight | torch.Tensor":
        if self.ndim == 3 and (isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)):
            return PackedWeight([self.panels[index]], self.shape[1:], self.transposed)
        return self.widened()[index]

    def __matmul__(self, x: Any) -> torch.Tensor:
        if self.ndim == 2 and not self.transposed and isinstance(x, torch.Tensor) and x.ndim > 1:  # as in Mamba
            return self.panels[0].linear(x.mT).mT
        return self.widened() @ _widen(x)

    def __rmatmul__(self, x: Any) -> torch.Tensor:
        return x @ self.widened()

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            raise changed_in_place(name)
        if name == "T" and self.ndim == 2:  # as in Falcon's `x @ weight.T`
            return PackedWeight(self.panels, self.shape[::-1], not self.transposed)
        return getattr(self.widened(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = served(function, args, kwargs or {})
        if kernel:
            return kernel()
        return function(*_widen(args), **{name: _widen(value) for name, value in (kwargs or {}).items()})


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return value.widened() if isinstance(value, PackedWeight) else value


def _define(name: str) -> None:
    """Give `PackedWeight` an arithmetic operator, which works on a widened copy."""
    apply = getattr(operator, name)
    setattr(PackedWeight, f"__{name}__", lambda self, other: apply(self.widened(), _widen(other)))
    setattr(PackedWeight, f"__r{name}__", lambda self, other: apply(other, self.widened()))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _define(_name)


def served(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], torch.Tensor] | None:
    """The kernel call that stands for this torch call, if there is one."""
    match getattr(function, "__name__", ""), args:
        case "linear", (torch.Tensor() as x, PackedWeight(ndim=2, transposed=False) as weight, *rest):
            bias = rest[0] if rest else kwargs.get("bias")
        case "addmm", (torch.Tensor(ndim=1) as bias, x, PackedWeight(ndim=2, transposed=True) as weight) if not kwargs:
            pass
        case "matmul" | "__matmul__", (x, PackedWeight(ndim=2, transposed=True) as weight) if not kwargs:
            bias = None
        case "embedding", (x, PackedWeight(ndim=2, transposed=False) as weight) if function is functional.embedding:
            return None if kwargs.get("max_norm") else lambda: weight.panels[0].rows(x)
        case _:
            return None
    return lambda: weight.panels[0].linear(x, bias)


def pack_weights(model: nn.Module, plain: type[Panels] = Panels) -> None:
    """Pack every matrix once, however many modules share it, and free it before the next.

    `plain` is the packing of those that are not quantized.
    """

    def kind(weight: torch.Tensor) -> type[Panels]:
        return QuantizedPanels if isinstance(weight, QuantizedTensor) else plain

    owners: dict[Any, list[tuple[nn.Module, str]]] = defaultdict(list)  # of each matrix, with their name for it
    packed_size = 0
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not _packable(module, name, weight):
                continue
            key = (weight.data_ptr(), weight.shape, weight.stride(), is_transposed(module))
            if key not in owners:
                packed_size += sum(map(kind(weight).size_of, _matrices(module, weight)))
            owners[key].append((module, name))

    arena = Arena(packed_size)
    storages = [weight.untyped_storage().data_ptr() for weight in model.parameters()]
    for group in owners.values():
        module, name = group[0]
        weight = getattr(module, name)
        has_own_storage = storages.count(weight.untyped_storage().data_ptr()) == 1
        matrices = _matrices(module, weight)
        panels = [kind(weight).pack(matrix, arena, consume=has_own_storage) for matrix in matrices]
        packed = PackedWeight(panels, weight.shape, is_transposed(module))
        # The packed bytes become a parameter, so that they are still counted among the model's.
        length = sum(len(matrix.data) for matrix in panels)
        data = nn.Parameter(panels[0].data.as_strided((length,), (1,)), requires_grad=False)
        for module, name in group:
            delattr(module, name)
            setattr(module, name, packed)
            module.register_parameter(f"packed_{name}", data)


def widen(model: nn.Module) -> None:
    """Convert the weights that were not packed to float32."""
    model.float()
    # transformers reads a model's dtype off its first floating-point parameter, and packing may have left none.
    for part in model.modules():
        if hasattr(type(part), "dtype") and not any(p.is_floating_point() for p in part.parameters()):
            part.register_parameter("dtype_witness", nn.Parameter(torch.empty(0), requires_grad=False))


def _packable(module: nn.Module, name: str, weight: torch.Tensor) -> bool:
    is_known = type(weight) in (nn.Parameter, QuantizedTensor) and weight.dtype in FORMS
    if not (is_known and weight.is_cpu and weight.numel()):
        return False
    if isinstance(weight, QuantizedTensor) and weight.transposed != is_transposed(module):
        return False
    if hasattr(module, "is_transposed"):  # transformers' fused experts
        return weight.ndim == 3
    return weight.ndim == 2 and name == "weight" and "Norm" not in type(module).__name__


def _matrices(module: nn.Module, weight: torch.Tensor) -> list[torch.Tensor]:
    """The matrices in a weight, each as `[width, depth]`. Experts have several."""
    weight = weight.detach().mT if is_transposed(module) else weight.detach()
    return [weight[i] for i in range(len(weight))] if weight.ndim == 3 else [weight]

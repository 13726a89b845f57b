"""A quantized matrix, or a stack of them, that passes for a floating-point tensor.

So transformers renames, merges, shards and ties it like any weight, and it stays packed throughout. An operation that
has no packed form gets a dequantized copy, which lives no longer than its result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rayresume.errors import ModelError
from rayresume.kernels.quantized import BLOCK, Scheme, dequantize, pack, quantize, unpack

# By device type, the kernel that multiplies by a packed matrix. A backend that has one puts it here.
# It may return None, and then the matrix is dequantized.
LINEAR_KERNELS: dict[str, Callable[[Tensor, "QuantizedTensor", Tensor | None], Tensor | None]] = {}

# The axes of a matrix in its packed form
DEPTH = -1
WIDTH = -2


class QuantizedTensor(Tensor):
    words: Tensor  # [..., width, words], as `quantized.py` lays them out
    scheme: Scheme
    depth: int
    order: Tensor | None  # [..., depth]: the input that each code multiplies, if they are not in turn
    transposed: bool  # its shape ends in [depth, width]

    def __new__(
        cls,
        words: Tensor,
        scheme: Scheme,
        depth: int,
        order: Tensor | None = None,
        transposed: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTensor":
        *lead, width, _ = words.shape
        shape = (*lead, depth, width) if transposed else (*lead, width, depth)
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=words.device)
        self.words = words
        self.scheme = scheme
        self.depth = depth
        self.order = order
        self.transposed = transposed
        return self

    @classmethod
    def of(cls, weight: Tensor, scheme: Scheme, transposed: bool = False) -> "QuantizedTensor":
        rows = weight.detach().mT if transposed else weight.detach()
        return cls(quantize(scheme, rows), scheme, rows.shape[-1], None, transposed, weight.dtype)

    def like(self, **changes: Any) -> "QuantizedTensor":
        """The same matrix, with some of its fields replaced."""
        fields = ("words", "scheme", "depth", "order", "transposed", "dtype")
        return QuantizedTensor(**{name: getattr(self, name) for name in fields} | changes)

    def dequantized(self) -> Tensor:
        values = in_order(dequantize(self.scheme, self.words, self.depth), self.order).to(self.dtype)
        return (values.mT if self.transposed else values).contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({list(self.shape)}, {self.scheme})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _packed(function, args, kwargs or {})
        if result is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # as a DTensor calls them
            return args[0].like()
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise changed_in_place(function.__name__)
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs or {}))
        return function(*args, **kwargs)


def changed_in_place(operation: str) -> ModelError:
    return ModelError(f"The model changes a weight in place, with {operation}, which a packed weight would not keep.")


def in_order(values: Tensor, order: Tensor | None) -> Tensor:
    """From the order of the codes to that of the inputs."""
    if order is None:
        return values
    return torch.empty_like(values).scatter_(-1, order[..., None, :].expand_as(values), values)


def _packed(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a torch call, if it can be had without dequantizing a whole matrix. Otherwise None."""
    name = getattr(function, "__name__", "")
    name = function.__self__.__name__ if name == "__get__" else name.partition(".")[0]
    match name, args:
        case "detach" | "alias" | "contiguous" | "data", (QuantizedTensor() as weight, *_):
            return weight.like()
        case "clone", (QuantizedTensor() as weight, *_):
            return weight.like(words=weight.words.clone())
        case "view_as", (QuantizedTensor() as weight, other) if other.shape == weight.shape:
            return weight.like()
        case "data_ptr" | "nbytes" | "untyped_storage", (QuantizedTensor() as weight,):
            return weight.words.nbytes if name == "nbytes" else getattr(weight.words, name)()
        case "to" | "float", (QuantizedTensor() as weight, *rest):
            wanted = function(torch.empty(0, dtype=weight.dtype, device=weight.device), *rest, **kwargs)
            order = None if weight.order is None else weight.order.to(wanted.device)
            return weight.like(words=weight.words.to(wanted.device), order=order, dtype=wanted.dtype)
        case "T" | "mT" | "t", (QuantizedTensor() as weight,) if name == "mT" or weight.ndim == 2:
            return weight.like(transposed=not weight.transposed)
        case "transpose", (QuantizedTensor() as weight, a, b):
            is_last = {a % weight.ndim, b % weight.ndim} == {weight.ndim - 2, weight.ndim - 1}
            return weight.like(transposed=not weight.transposed) if is_last else None
        case "__getitem__", (QuantizedTensor() as weight, index):
            return _index(weight, index if isinstance(index, tuple) else (index,))
        case "chunk", (QuantizedTensor() as weight, count, *rest):
            dim = (rest[0] if rest else kwargs.get("dim", 0)) % weight.ndim
            size = -(-weight.shape[dim] // count)
            return tuple(_slice(weight, dim, slice(i, i + size)) for i in range(0, weight.shape[dim], size))
        case "equal", (QuantizedTensor(order=None) as a, QuantizedTensor(order=None) as b):
            if (a.scheme, a.shape, a.transposed) == (b.scheme, b.shape, b.transposed):
                return torch.equal(a.words, b.words)
        case "cat" | "stack", (parts, *rest):
            return _join(function, parts, rest[0] if rest else kwargs.get("dim", 0))
        case "embedding", (index, QuantizedTensor(transposed=False, order=None) as table, *_):
            return dequantize(table.scheme, table.words[index], table.depth).to(table.dtype)
        case "linear", (x, QuantizedTensor(transposed=False) as weight, *rest) if weight.ndim == 2:
            return _multiply(x, weight, rest[0] if rest else kwargs.get("bias"))
        case "matmul" | "__matmul__", (x, QuantizedTensor(transposed=True) as weight) if weight.ndim == 2:
            return _multiply(x, weight.like(transposed=False), None)
    return None


def _multiply(x: Tensor, weight: QuantizedTensor, bias: Tensor | None) -> Tensor | None:
    kernel = LINEAR_KERNELS.get(x.device.type)
    return kernel(x, weight, bias) if kernel else None


def _index(weight: QuantizedTensor, index: tuple[Any, ...]) -> QuantizedTensor | None:
    def along_stack() -> QuantizedTensor:
        return weight.like(words=weight.words[index], order=None if weight.order is None else weight.order[index])

    match index:
        case (only,) if only is Ellipsis:
            return weight
        case (None,) if weight.ndim == 2:  # makes a stack of one matrix
            return along_stack()
        case (int() | Tensor(ndim=0),) if weight.ndim == 3:  # takes one matrix of a stack
            return along_stack()
        case _ if all(isinstance(part, slice) and part.step in (None, 1) for part in index):
            for dim, part in enumerate(index):
                weight = _slice(weight, dim, part)
            return weight
    return None


def _axis(weight: QuantizedTensor, dim: int) -> int:
    """The packed axis for a dimension of the tensor's shape: DEPTH, WIDTH, or -3 for a stack's first."""
    axis = dim % weight.ndim - weight.ndim
    if weight.transposed and axis in (DEPTH, WIDTH):
        return WIDTH if axis == DEPTH else DEPTH
    return axis


def _slice(weight: QuantizedTensor, dim: int, part: slice) -> QuantizedTensor:
    start, stop, _ = part.indices(weight.shape[dim])
    if stop - start == weight.shape[dim]:
        return weight
    axis = _axis(weight, dim)
    if axis != DEPTH:
        order = weight.order if weight.order is None or axis == WIDTH else weight.order[part]
        return weight.like(words=weight.words.narrow(axis, start, stop - start).clone(), order=order)

    # A cut through the inputs may fall inside a group that shares a scale. Then the groups become smaller.
    group = math.gcd(weight.scheme.group, start) if weight.scheme.group else 0
    scheme = replace(weight.scheme, group=group)
    if weight.order is not None or scheme.group % BLOCK:
        why = "its inputs are reordered (act-order)" if weight.order is not None else f"input {start} is inside a group"
        raise ModelError(f"A quantized matrix can't be split between tensor-parallel ranks, as {why}. Use more stages.")
    codes, scales, zeros = unpack(weight.scheme, weight.words, weight.depth)
    groups = torch.arange(start, stop, scheme.group) // weight.scheme.group if scheme.group else [0]
    words = pack(scheme, codes[..., part], scales[..., groups], None if zeros is None else zeros[..., groups])
    return weight.like(words=words, scheme=scheme, depth=stop - start)


def _join(function: Callable[..., Tensor], parts: Sequence[Any], dim: int) -> QuantizedTensor | None:
    """`torch.cat` or `torch.stack` of matrices that are packed alike."""
    if not all(isinstance(part, QuantizedTensor) for part in parts):
        return None
    if len({(part.scheme, part.depth, part.transposed, part.order is None) for part in parts}) > 1:
        return None
    first = parts[0]
    words = [part.words for part in parts]
    orders = [part.order for part in parts if part.order is not None]
    makes_a_stack = dim == 0 and first.ndim == (2 if function is torch.stack else 3)
    if makes_a_stack:
        return first.like(words=function(words), order=function(orders) if orders else None)
    if function is torch.cat and _axis(first, dim) == WIDTH and all(torch.equal(order, orders[0]) for order in orders):
        return first.like(words=torch.cat(words, WIDTH))
    return None

"""Reads the layouts that quantized checkpoints are published in. Each stores one matrix as several tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, INT8, Scheme, nibbles, pack, pack_bytes
from rayresume.kernels.quantized_tensor import QuantizedTensor

INTEGERS = {4: INT4, 8: INT8}
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its columns

Parts = Mapping[str, Any]  # a matrix's lazy tensors, by the ends of their keys


class ZeroPoints(Enum):
    """How GPTQ's are stored. Its first format takes one from each, in two ways that differ where one is 0."""

    AS_THEY_ARE = auto()
    EACH_LESS_ONE = auto()  # AutoGPTQ
    WORDS_LESS_ONES = auto()  # GPTQModel subtracts from the packed word, so a 0 borrows from its neighbour


class Conventions(NamedTuple):
    """What the config says that a matrix's tensors don't show."""

    sizes: Sequence[tuple[int, int]]  # the rows and the inputs that may share a scale
    zero_points: ZeroPoints
    has_symmetric: bool  # some or all of GPTQ's matrices are symmetric
    keeps_zeros: bool  # even where they are all in the middle, so that the matrix can be joined with others


class Layout(NamedTuple):
    """The first of `parts` marks a key as a matrix's, and `name` replaces it."""

    name: str
    parts: tuple[str, ...]
    shape: Callable[[Parts], Sequence[int]]  # [..., width, depth]
    read: Callable[[Parts, Conventions], QuantizedTensor]
    lies_as_in_model: bool = False  # so it is [..., depth, width] if the model's module has it so


class UnreadableError(Exception):
    """Its tensors are not what the layout has. The text follows the matrix's name."""


def _read_bytes(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """A byte for each weight, with a scale for the tensor, for each row, or for each block of a grid."""
    weight, scales = parts[""][...], next(iter(parts.values()))[...]
    if weight.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise UnreadableError(f"is of {weight.dtype}, and only float8_e4m3fn and int8 are read")
    is_float, depth = weight.is_floating_point(), weight.shape[-1]
    scales = _each_row(
        scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales, weight, conventions
    )
    zeros = _each_row(parts["_zero_point"][...].float(), weight, conventions) if "_zero_point" in parts else None
    codes = weight.view(torch.uint8) if is_float else weight.view(torch.uint8) ^ 128
    return _matrix(FP8 if is_float else INT8, codes, depth, scales, zeros, parts.get("_g_idx"), conventions)


def _read_packed(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """compressed-tensors' words run along the depth, and those of its zero points along the width."""
    words, (*_, width, depth) = parts["_packed"][...], parts["_shape"][...].tolist()
    bits = next((bits for bits in INTEGERS if words.shape[-1] == math.ceil(depth * bits / 32)), None)
    if bits is None or words.dtype != torch.int32:
        raise UnreadableError("has neither 4 nor 8 bits for each weight")
    codes, zeros = _codes(words, bits)[..., :depth], parts["_zero_point"][...] if "_zero_point" in parts else None
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _codes(zeros.mT, bits)[..., :width].mT.float() - (1 << bits - 1)
    scales, zeros = (
        _each_row(parts["_scale"][...], codes, conventions),
        zeros if zeros is None else _each_row(zeros, codes, conventions),
    )
    return _matrix(INTEGERS[bits], codes, depth, scales, zeros, parts.get("_g_idx"), conventions)


def _read_divided(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """GPTQModel's FP8 is divided by its `weight_scale_inv`. Everybody else's is multiplied by it."""
    scales = parts["_scale_inv"][...].float().reciprocal()
    return _read_bytes({"_scale": scales, "": parts[""]}, conventions)


def _read_gptq(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """Modules may differ in their bits, which the size of the packed zero points tells."""
    words = parts["qzeros"][...]
    scales = parts["scales"][...].T
    bits, spare = divmod(8 * words.itemsize * words.shape[1], len(scales))
    if spare or bits not in INTEGERS:
        raise UnreadableError("has neither 4 nor 8 bits for each weight")
    codes = _codes(parts["qweight"][...].T, bits)
    zeros = _gptq_zeros(words, bits, conventions).T.float() - (1 << bits - 1)
    kept = zeros if zeros.any() or conventions.keeps_zeros else None
    return _matrix(INTEGERS[bits], codes, codes.shape[1], scales, kept, parts.get("g_idx"), conventions)


def _gptq_zeros(words: Tensor, bits: int, conventions: Conventions) -> Tensor:
    stored = _codes(words, bits)
    middle = 1 << bits - 1
    top = (1 << bits) - 1
    # A symmetric matrix's zero points are in the middle. Some files store them in the format that they don't name.
    if conventions.has_symmetric and any((stored == value).all() for value in (middle - 1, middle)):
        return torch.full_like(stored, middle)
    if conventions.zero_points is ZeroPoints.AS_THEY_ARE:
        return stored
    if conventions.zero_points is ZeroPoints.WORDS_LESS_ONES:
        ones = torch.full((words.itemsize,), 0x11 if bits == 4 else 0x01, dtype=torch.uint8).view(words.dtype)
        return _codes(words + ones, bits)
    # AutoGPTQ's packer fills the rest of the word with ones after a zero point of 0.
    is_top = (stored == top).unflatten(1, (words.shape[1], -1))
    if (is_top[..., :-1] & ~is_top[..., 1:]).any():
        raise UnreadableError(
            "has a zero point of 0, which tools store in different ways, and the config names no tool"
        )
    return (stored + 1) & top


def _read_awq(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    codes, zeros = (
        _codes(parts[name][...], 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for name in ("qweight", "qzeros")
    )
    return _matrix(INT4, codes, codes.shape[1], parts["scales"][...].T, zeros.float() - 8, None, conventions)


def _read_mxfp4(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """The codes lie as ours do, and a scale is a power of two."""
    pairs, scales = parts["_blocks"][...].flatten(-2), parts["_scales"][...].view(torch.float8_e8m0fnu).bfloat16()
    scheme, depth = Scheme(FP4, BLOCK, half_scales=True), 2 * pairs.shape[-1]
    return QuantizedTensor(pack_bytes(scheme, depth, pairs, scales), scheme, depth)


def _codes(words: Tensor, bits: int) -> Tensor:
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else nibbles(octets)


def _span(length: int, count: int, stated: Sequence[int]) -> int:
    """How many of `length` share each of `count` scales."""
    fitting = [size for size in (length, 1, *stated) if size and math.ceil(length / size) == count]
    if not fitting:
        raise UnreadableError(f"has {count} scales along {length} weights, which no size in the config explains")
    return fitting[0]


def _each_row(values: Tensor, weight: Tensor, conventions: Conventions) -> Tensor:
    values = values.bfloat16() if values.dtype == torch.float8_e8m0fnu else values
    values = values.reshape(*values.shape, *[1] * (weight.ndim - values.ndim))
    rows = _span(weight.shape[-2], values.shape[-2], [rows for rows, _ in conventions.sizes])
    return values.repeat_interleave(rows, -2)[..., : weight.shape[-2], :]


def _matrix(
    encoding: int,
    codes: Tensor,
    depth: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Any,
    conventions: Conventions,
) -> QuantizedTensor:
    """`groups` is a `g_idx`: each input's group, if they are not simply consecutive."""
    size, order = _span(depth, scales.shape[-1], [inputs for _, inputs in conventions.sizes]), None
    if size < depth and (size % BLOCK or size.bit_count() > 1):
        raise UnreadableError(f"has groups of {size}, and only powers of two from {BLOCK} on are read")
    if groups is not None and size < depth:
        in_turn, order = groups[...].long().sort(stable=True)
        if not torch.equal(in_turn, torch.arange(depth) // size):
            raise UnreadableError(f"has a g_idx whose groups are not all of {size} inputs")
        codes, order = (codes, None) if torch.equal(order, torch.arange(depth)) else (codes[..., order], order)
    if encoding == FP8 and zeros is not None and zeros.any():
        raise UnreadableError("has zero points for floats")
    zeros = None if encoding == FP8 else zeros
    scheme = Scheme(encoding, size if size < depth else 0, scales.dtype == torch.bfloat16, zeros is not None)
    return QuantizedTensor(pack(scheme, codes, scales, zeros), scheme, depth, order)


def _shape_of_bytes(parts: Parts) -> Sequence[int]:
    return parts[""].shape


BYTES = (
    Layout("", ("_scale_inv", ""), _shape_of_bytes, _read_bytes, lies_as_in_model=True),
    Layout("", ("_scale", "", "_zero_point", "_g_idx"), _shape_of_bytes, _read_bytes, lies_as_in_model=True),
)
DIVIDED = Layout("", ("_scale_inv", ""), _shape_of_bytes, _read_divided)
PACKED = Layout(
    "",
    ("_packed", "_scale", "_shape", "_zero_point", "_g_idx"),
    lambda parts: parts["_shape"][...].tolist(),
    _read_packed,
)
AWQ = Layout(
    "weight",
    ("qweight", "scales", "qzeros"),
    lambda parts: (parts["scales"].shape[1], parts["qweight"].shape[0]),
    _read_awq,
)
GPTQ = Layout(
    "weight",
    ("qweight", "scales", "qzeros", "g_idx"),
    lambda parts: (width := parts["scales"].shape[1], parts["qweight"].shape[0] * width // parts["qzeros"].shape[1]),
    _read_gptq,
)
MXFP4 = Layout(
    "",
    ("_blocks", "_scales"),
    lambda parts: (*parts["_scales"].shape[:-1], BLOCK * parts["_scales"].shape[-1]),
    _read_mxfp4,
)

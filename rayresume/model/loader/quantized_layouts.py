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

Parts = Mapping[str, Any]  # One matrix's lazy tensors, by the suffixes of their keys.


class ZeroPoints(Enum):
    """How GPTQ's zero points are stored. Its first format subtracts 1 from each, in two ways that differ for a 0."""

    AS_THEY_ARE = auto()
    EACH_LESS_ONE = auto()  # AutoGPTQ
    WORDS_LESS_ONES = auto()  # GPTQModel subtracts from the packed word, so a 0 borrows from its neighbour


class Conventions(NamedTuple):
    """What the config says that a matrix's tensors don't show."""

    sizes: Sequence[tuple[int, int]]  # the rows and the inputs that may share a scale
    zero_points: ZeroPoints
    has_symmetric: bool  # some or all of GPTQ's matrices are symmetric
    keeps_zeros: bool  # Keep zero points that are all in the middle, so that the matrix can be joined with others.
    rounds_inputs: bool  # Its 8-bit matrices were made for 8-bit inputs.


class Layout(NamedTuple):
    """One way of storing a matrix as several tensors, whose keys have the same stem."""

    name: str  # the suffix that follows the stem in a plain checkpoint's key
    parts: tuple[str, ...]  # the suffixes of the tensors' keys. A key with the first one marks a matrix.
    shape: Callable[[Parts], Sequence[int]]  # [..., width, depth]
    read: Callable[[Parts, Conventions], QuantizedTensor]
    lies_as_in_model: bool = False  # If so, it is stored as [..., depth, width] where the model's module has it so.


class UnreadableError(Exception):
    """A matrix's tensors don't fit its layout. The message is shown after the matrix's name."""


def _read_bytes(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """A byte for each weight, with a scale for the tensor, for each row, or for each block of a grid."""
    weight = parts[""][...]
    scales = next(iter(parts.values()))[...]  # The scales are the first part, whatever its suffix.
    if weight.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise UnreadableError(f"is of {weight.dtype}, and only float8_e4m3fn and int8 are read")
    if scales.dtype == torch.uint8:  # Each is the exponent of a power of two.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = _each_row(scales, weight, conventions)
    zeros = None
    if "_zero_point" in parts:
        zeros = _each_row(parts["_zero_point"][...].float(), weight, conventions)

    codes = weight.view(torch.uint8)
    encoding = FP8 if weight.is_floating_point() else INT8
    if encoding == INT8:
        codes = codes ^ 128  # Our codes are unsigned, with 128 for zero.
    return _matrix(encoding, codes, weight.shape[-1], scales, zeros, parts.get("_g_idx"), conventions)


def _read_packed(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """compressed-tensors packs the codes into words along the depth, and the zero points along the width."""
    words = parts["_packed"][...]
    *_, width, depth = parts["_shape"][...].tolist()
    bits = next((bits for bits in INTEGERS if words.shape[-1] == math.ceil(depth * bits / 32)), None)
    if bits is None or words.dtype != torch.int32:
        raise UnreadableError("has neither 4 nor 8 bits for each weight")
    codes = _codes(words, bits)[..., :depth]
    scales = _each_row(parts["_scale"][...], codes, conventions)
    zeros = None
    if "_zero_point" in parts:
        zeros = parts["_zero_point"][...]
        if zeros.dtype == torch.int32:
            zeros = _codes(zeros.mT, bits)[..., :width].mT.float() - _middle(bits)
        zeros = _each_row(zeros, codes, conventions)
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
    zeros = _gptq_zeros(words, bits, conventions).T.float() - _middle(bits)
    kept = zeros if zeros.any() or conventions.keeps_zeros else None
    return _matrix(INTEGERS[bits], codes, codes.shape[1], scales, kept, parts.get("g_idx"), conventions)


def _gptq_zeros(words: Tensor, bits: int, conventions: Conventions) -> Tensor:
    """GPTQ's zero points, unpacked, and with the 1 added back that its first format subtracts."""
    stored = _codes(words, bits)
    middle = _middle(bits)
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
    """AWQ packs eight columns into each word, in an order of its own."""

    def unpack(name: str) -> Tensor:
        by_word = _codes(parts[name][...], 4).unflatten(1, (-1, 8))
        return by_word[..., AWQ_ORDER].flatten(1).T

    codes = unpack("qweight")
    zeros = unpack("qzeros").float() - _middle(4)
    scales = parts["scales"][...].T
    return _matrix(INT4, codes, codes.shape[1], scales, zeros, None, conventions)


def _read_mxfp4(parts: Parts, conventions: Conventions) -> QuantizedTensor:
    """MXFP4 has two codes in each byte, in the same order as ours. Each scale is a power of two."""
    pairs = parts["_blocks"][...].flatten(-2)
    scales = parts["_scales"][...].view(torch.float8_e8m0fnu).bfloat16()
    scheme = Scheme(FP4, BLOCK, half_scales=True)
    depth = 2 * pairs.shape[-1]
    return QuantizedTensor(pack_bytes(scheme, depth, pairs, scales), scheme, depth)


def _middle(bits: int) -> int:
    """The code that stands for zero in a symmetric matrix."""
    return 1 << (bits - 1)


def _codes(words: Tensor, bits: int) -> Tensor:
    """Unpack words along their last dimension, into one byte for each code."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else nibbles(octets)


def _span(length: int, count: int, stated: Sequence[int]) -> int:
    """How many weights share a scale, if `length` weights have `count` scales: all, one, or a size that is `stated`."""
    for size in (length, 1, *stated):
        if size and math.ceil(length / size) == count:
            return size
    raise UnreadableError(f"has {count} scales along {length} weights, which no size in the config explains")


def _each_row(values: Tensor, weight: Tensor, conventions: Conventions) -> Tensor:
    """Repeat scales or zero points that several rows share, so that each row of `weight` has its own."""
    if values.dtype == torch.float8_e8m0fnu:
        values = values.bfloat16()
    missing_dimensions = [1] * (weight.ndim - values.ndim)
    values = values.reshape(*values.shape, *missing_dimensions)
    width = weight.shape[-2]
    rows_sharing = _span(width, values.shape[-2], [rows for rows, _ in conventions.sizes])
    return values.repeat_interleave(rows_sharing, -2)[..., :width, :]


def _matrix(
    encoding: int,
    codes: Tensor,
    depth: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Any,
    conventions: Conventions,
) -> QuantizedTensor:
    """Pack a matrix in our own layout. `groups` is the checkpoint's `g_idx`, if any, which gives each input's group."""
    group_size = _span(depth, scales.shape[-1], [inputs for _, inputs in conventions.sizes])
    has_groups = group_size < depth
    if has_groups and (group_size % BLOCK or group_size.bit_count() > 1):
        raise UnreadableError(f"has groups of {group_size}, and only powers of two from {BLOCK} on are read")

    order = None
    if has_groups and groups is not None:
        order = _order_by_group(groups[...], depth, group_size)
    if order is not None:
        codes = codes[..., order]

    if encoding == FP8 and zeros is not None:
        if zeros.any():
            raise UnreadableError("has zero points for floats")
        zeros = None
    scheme = Scheme(
        encoding,
        group=group_size if has_groups else 0,
        half_scales=scales.dtype == torch.bfloat16,
        has_zeros=zeros is not None,
        rounds_inputs=conventions.rounds_inputs and encoding in (INT8, FP8),
    )
    return QuantizedTensor(pack(scheme, codes, scales, zeros), scheme, depth, order)


def _order_by_group(groups: Tensor, depth: int, group_size: int) -> Tensor | None:
    """The order of the inputs that makes each group consecutive. None if they are in that order already."""
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, torch.arange(depth) // group_size):
        raise UnreadableError(f"has a g_idx whose groups are not all of {group_size} inputs")
    return None if torch.equal(order, torch.arange(depth)) else order


def _shape_of_bytes(parts: Parts) -> Sequence[int]:
    return parts[""].shape


def _shape_of_packed(parts: Parts) -> Sequence[int]:
    return parts["_shape"][...].tolist()


def _shape_of_awq(parts: Parts) -> Sequence[int]:
    return parts["scales"].shape[1], parts["qweight"].shape[0]


def _shape_of_gptq(parts: Parts) -> Sequence[int]:
    """The zero points are packed along the width, which shows how many codes a word holds."""
    width = parts["scales"].shape[1]
    depth = parts["qweight"].shape[0] * width // parts["qzeros"].shape[1]
    return width, depth


def _shape_of_mxfp4(parts: Parts) -> Sequence[int]:
    *leading, num_blocks = parts["_scales"].shape
    return *leading, BLOCK * num_blocks


BYTES = (
    Layout(name="", parts=("_scale_inv", ""), shape=_shape_of_bytes, read=_read_bytes, lies_as_in_model=True),
    Layout(
        name="",
        parts=("_scale", "", "_zero_point", "_g_idx"),
        shape=_shape_of_bytes,
        read=_read_bytes,
        lies_as_in_model=True,
    ),
)
DIVIDED = Layout(name="", parts=("_scale_inv", ""), shape=_shape_of_bytes, read=_read_divided)
PACKED = Layout(
    name="", parts=("_packed", "_scale", "_shape", "_zero_point", "_g_idx"), shape=_shape_of_packed, read=_read_packed
)
AWQ = Layout(name="weight", parts=("qweight", "scales", "qzeros"), shape=_shape_of_awq, read=_read_awq)
GPTQ = Layout(name="weight", parts=("qweight", "scales", "qzeros", "g_idx"), shape=_shape_of_gptq, read=_read_gptq)
MXFP4 = Layout(name="", parts=("_blocks", "_scales"), shape=_shape_of_mxfp4, read=_read_mxfp4)

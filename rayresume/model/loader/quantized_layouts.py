"""Reads the layouts that quantized checkpoints are published in. Each stores one matrix as several tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, INT8, Scheme, nibbles, pack, pack_bytes
from rayresume.kernels.quantized_tensor import QuantizedTensor

INTEGERS = {4: INT4, 8: INT8}
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its columns

Parts = Mapping[str, Any]  # a matrix's lazy tensors, by the ends of their keys


class Layout(NamedTuple):
    """The first of `parts` marks a key as a matrix's, and `name` replaces it."""

    name: str
    parts: tuple[str, ...]
    shape: Callable[[Parts], Sequence[int]]  # [..., width, depth]
    read: Callable[[Parts, Mapping[str, Any]], QuantizedTensor]  # with the checkpoint's quantization config


class UnreadableError(Exception):
    """Its tensors are not what the layout has. The text follows the matrix's name."""


def _read_bytes(parts: Parts, config: Mapping[str, Any]) -> QuantizedTensor:
    """A byte for each weight, with a scale for the tensor, for each row, or for each block of a grid."""
    weight, scales = parts[""][...], next(iter(parts.values()))[...]
    if weight.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise UnreadableError(f"is of {weight.dtype}, and only float8_e4m3fn and int8 are read")
    is_float, depth = weight.is_floating_point(), weight.shape[-1]
    scales = _each_row(scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales, weight, config)
    zeros = _each_row(parts["_zero_point"][...].float(), weight, config) if "_zero_point" in parts else None
    codes = weight.view(torch.uint8) if is_float else weight.view(torch.uint8) ^ 128
    return _matrix(FP8 if is_float else INT8, codes, depth, scales, zeros, parts.get("_g_idx"), config)


def _read_packed(parts: Parts, config: Mapping[str, Any]) -> QuantizedTensor:
    """compressed-tensors' words run along the depth, and those of its zero points along the width."""
    words, (*_, width, depth) = parts["_packed"][...], parts["_shape"][...].tolist()
    bits = next((bits for bits in INTEGERS if words.shape[-1] == math.ceil(depth * bits / 32)), None)
    if bits is None or words.dtype != torch.int32:
        raise UnreadableError("has neither 4 nor 8 bits for each weight")
    codes, zeros = _codes(words, bits)[..., :depth], parts["_zero_point"][...] if "_zero_point" in parts else None
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _codes(zeros.mT, bits)[..., :width].mT.float() - (1 << bits - 1)
    scales, zeros = (
        _each_row(parts["_scale"][...], codes, config),
        zeros if zeros is None else _each_row(zeros, codes, config),
    )
    return _matrix(INTEGERS[bits], codes, depth, scales, zeros, parts.get("_g_idx"), config)


def _read_gptq(parts: Parts, config: Mapping[str, Any]) -> QuantizedTensor:
    """Its first format stores each zero point less one."""
    bits, is_first = config["bits"], "gptq_v2" not in (config.get("checkpoint_format"), config.get("format"))
    codes = _codes(parts["qweight"][...].T, bits)
    zeros = (_codes(parts["qzeros"][...], bits) + is_first & (1 << bits) - 1).T.float() - (1 << bits - 1)
    kept = zeros if zeros.any() or not config.get("sym", True) else None
    return _matrix(INTEGERS[bits], codes, codes.shape[1], parts["scales"][...].T, kept, parts.get("g_idx"), config)


def _read_awq(parts: Parts, config: Mapping[str, Any]) -> QuantizedTensor:
    codes, zeros = (
        _codes(parts[name][...], 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for name in ("qweight", "qzeros")
    )
    return _matrix(INT4, codes, codes.shape[1], parts["scales"][...].T, zeros.float() - 8, None, config)


def _read_mxfp4(parts: Parts, config: Mapping[str, Any]) -> QuantizedTensor:
    """The codes lie as ours do, and a scale is a power of two."""
    pairs, scales = parts["_blocks"][...].flatten(-2), parts["_scales"][...].view(torch.float8_e8m0fnu).bfloat16()
    scheme, depth = Scheme(FP4, BLOCK, half_scales=True), 2 * pairs.shape[-1]
    return QuantizedTensor(pack_bytes(scheme, depth, pairs, scales), scheme, depth)


def _codes(words: Tensor, bits: int) -> Tensor:
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else nibbles(octets)


def stated_sizes(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The rows and the inputs that share a scale, for each kind of matrix that the config describes."""
    groups = [each.get("weights") or {} for each in (config.get("config_groups") or {}).values()]
    sizes = (
        each.get("weight_block_size") or each.get("block_structure") or (1, each.get("group_size") or 0)
        for each in groups or [config]
    )
    pairs = (map(int, size.split("x")) if isinstance(size, str) else size for size in sizes)  # once "128x128"
    return [(rows, max(inputs, 0)) for rows, inputs in pairs]


def _span(length: int, count: int, stated: Sequence[int]) -> int:
    """How many of `length` share each of `count` scales."""
    fitting = [size for size in (length, 1, *stated) if size and math.ceil(length / size) == count]
    if not fitting:
        raise UnreadableError(f"has {count} scales along {length} weights, which no size in the config explains")
    return fitting[0]


def _each_row(values: Tensor, weight: Tensor, config: Mapping[str, Any]) -> Tensor:
    values = values.bfloat16() if values.dtype == torch.float8_e8m0fnu else values
    values = values.reshape(*values.shape, *[1] * (weight.ndim - values.ndim))
    rows = _span(weight.shape[-2], values.shape[-2], [rows for rows, _ in stated_sizes(config)])
    return values.repeat_interleave(rows, -2)[..., : weight.shape[-2], :]


def _matrix(
    encoding: int,
    codes: Tensor,
    depth: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Any,
    config: Mapping[str, Any],
) -> QuantizedTensor:
    """`groups` is a `g_idx`: each input's group, if they are not simply consecutive."""
    size, order = _span(depth, scales.shape[-1], [inputs for _, inputs in stated_sizes(config)]), None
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
    Layout("", ("_scale_inv", ""), _shape_of_bytes, _read_bytes),
    Layout("", ("_scale", "", "_zero_point", "_g_idx"), _shape_of_bytes, _read_bytes),
)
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

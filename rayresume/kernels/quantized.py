"""The one layout that all quantized matrices are kept in, whatever they were read from.

A row is a run of 32-bit words: its codes, low bits first, then a scale for each group of them, then a zero point for
each group if there are any. A weight is `(value of its code - zero point) * scale`. A row needs nothing from outside
itself, so matrices are cut, joined and stacked as plain words.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

INT8, INT4, FP8, FP4 = range(4)  # an integer is stored with 128 or 8 added; the floats are E4M3 and E2M1
BLOCK = 32  # codes that the kernels take at a time. A group is a power of two of blocks, or a whole row.
SLAB = 1 << 20  # weights that are held as floats at a time


class Sections(NamedTuple):
    """Where a row's parts begin, in words."""

    scales: int
    zeros: int
    end: int
    stride: int  # rows are aligned to 16 bytes, which a GPU's widest loads need


@dataclass(frozen=True)
class Scheme:
    encoding: int
    group: int = 0  # codes that share a scale; 0 for a whole row
    half_scales: bool = False  # scales and zero points are bfloat16, not float32
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.encoding in (INT4, FP4) else 8

    @property
    def group_shift(self) -> int:
        """What takes a block's number to its group's."""
        return (self.group // BLOCK).bit_length() - 1 if self.group else 30

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.half_scales else torch.float32

    def groups(self, depth: int) -> int:
        return -(-depth // self.group) if self.group else 1

    def sections(self, depth: int) -> Sections:
        codes, scales = -(-depth // BLOCK) * self.bits, -(-self.groups(depth) // (1 + self.half_scales))
        end = codes + scales * (1 + self.has_zeros)
        return Sections(codes, codes + scales, end, -(-end // 4) * 4)


ON_LOAD = {"int8": Scheme(INT8), "int4": Scheme(INT4, BLOCK, half_scales=True), "fp8": Scheme(FP8)}


def pack(scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The words for `codes`, a byte for each weight. `scales` and `zeros` broadcast to one for each group."""
    even = functional.pad(codes, (0, codes.shape[-1] % 2))
    octets = codes if scheme.bits == 8 else even[..., ::2] | even[..., 1::2] << 4
    return pack_bytes(scheme, codes.shape[-1], octets, scales, zeros)


def pack_bytes(scheme: Scheme, depth: int, octets: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The same, for codes that already share their bytes."""
    at = scheme.sections(depth)
    words = torch.zeros(*octets.shape[:-1], at.stride, dtype=torch.int32, device=octets.device)
    words.view(torch.uint8)[..., : octets.shape[-1]] = octets
    for start, values in ((at.scales, scales), (at.zeros, zeros)):
        if values is not None:
            words[..., start:].view(scheme.scale_dtype)[..., : scheme.groups(depth)] = values
    return words


def unpack(scheme: Scheme, words: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """What `pack` was given."""
    at, groups = scheme.sections(depth), scheme.groups(depth)
    codes = words[..., : at.scales].view(torch.uint8)
    scales = words[..., at.scales :].view(scheme.scale_dtype)[..., :groups]
    zeros = words[..., at.zeros :].view(scheme.scale_dtype)[..., :groups] if scheme.has_zeros else None
    return (codes if scheme.bits == 8 else nibbles(codes))[..., :depth], scales, zeros


def nibbles(pairs: Tensor) -> Tensor:
    """Two codes from each byte, the low one first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def dequantize(scheme: Scheme, words: Tensor, depth: int) -> Tensor:
    """The weights, as float32."""
    codes, scales, zeros = unpack(scheme, words, depth)
    if scheme.encoding in (INT8, INT4):
        values = codes.float() - (1 << scheme.bits - 1)
    else:  # each is a float16 with a shorter exponent, subnormals included
        shift, factor = (7, 2.0**8) if scheme.encoding == FP8 else (9, 2.0**14)
        sign, codes = 1 << scheme.bits - 1, codes.short()
        values = ((codes & sign) << 16 - scheme.bits | (codes & sign - 1) << shift).view(torch.float16).float() * factor
    values = _in_groups(scheme, values)
    if zeros is not None:
        values = values - zeros[..., None]
    return (values * scales[..., None]).flatten(-2)[..., :depth]


def quantize(scheme: Scheme, weight: Tensor) -> Tensor:
    """Round `[..., depth]` to the nearest codes. Each row's words depend on that row alone."""
    depth = weight.shape[-1]
    words = torch.empty(*weight.shape[:-1], scheme.sections(depth).stride, dtype=torch.int32, device=weight.device)
    for matrix, target in zip(weight, words, strict=True) if weight.ndim == 3 else [(weight, words)]:
        step = -(-SLAB // depth)
        for rows, part in zip(matrix.split(step), target.split(step), strict=True):
            codes, scales = _round(scheme, _in_groups(scheme, rows.float()))
            part.copy_(pack(scheme, codes.flatten(-2)[..., :depth], scales.squeeze(-1)))
    return words


def _round(scheme: Scheme, groups: Tensor) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if scheme.encoding == FP8:
        scales = torch.maximum(-low, high) / 448
        return (groups / scales).nan_to_num_(0).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales
    # The range is one longer below zero, so the scale's sign puts the weight of greatest size there.
    middle = 1 << scheme.bits - 1
    scales = (torch.where(high > -low, high, low) / -middle).to(scheme.scale_dtype)
    return (groups / scales).nan_to_num_(0).round_().clamp_(-middle, middle - 1).add_(middle).byte(), scales


def _in_groups(scheme: Scheme, values: Tensor) -> Tensor:
    size = scheme.group or values.shape[-1]
    return functional.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))

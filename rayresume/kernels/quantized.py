"""The one layout that all quantized matrices are kept in, whatever they were read from.

A row of a matrix has `depth` weights. Each is stored as a code of 4 or 8 bits, and consecutive codes form a group
that shares a scale. A weight is `(the value of its code - zero point) * scale`. A row is a run of 32-bit words:

    | the codes, low bits first | a scale for each group | a zero point for each group, if there are any | padding |

A row needs nothing from outside itself, so matrices are cut, joined and stacked as plain words.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The encodings. An integer's code is its value plus 128, or plus 8. The floats are E4M3 and E2M1.
INT8, INT4, FP8, FP4 = range(4)
BLOCK = 32  # The kernels take this many codes at a time. A group is a power of two of blocks, or a whole row.
SLAB = 1 << 20  # While a matrix is quantized, this many of its weights are held as floats at a time.
FP8_LARGEST = 448


class Sections(NamedTuple):
    """Where the parts of a row begin, in words. The codes begin at 0."""

    scales: int
    zeros: int
    end: int  # the padding
    stride: int  # the next row; rows are aligned to 16 bytes, which a GPU's widest loads need


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantized."""

    encoding: int
    group: int = 0  # the number of codes that share a scale, or 0 for a whole row
    half_scales: bool = False  # Scales and zero points are bfloat16, not float32.
    has_zeros: bool = False
    rounds_inputs: bool = False  # A GPU may round the inputs to 8 bits too, and multiply in those (W8A8).

    @property
    def bits(self) -> int:
        return 4 if self.encoding in (INT4, FP4) else 8

    @property
    def group_shift(self) -> int:
        """A block's group is `block >> group_shift`. With one group in a row, that is 0 for every block."""
        return (self.group // BLOCK).bit_length() - 1 if self.group else 30

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.half_scales else torch.float32

    def groups(self, depth: int) -> int:
        """The number of groups in a row."""
        return -(-depth // self.group) if self.group else 1

    def sections(self, depth: int) -> Sections:
        blocks = -(-depth // BLOCK)
        code_words = blocks * self.bits  # 32 codes of n bits fill n words.
        scales_per_word = 2 if self.half_scales else 1
        scale_words = -(-self.groups(depth) // scales_per_word)
        zeros = code_words + scale_words
        end = zeros + scale_words if self.has_zeros else zeros
        return Sections(scales=code_words, zeros=zeros, end=end, stride=-(-end // 4) * 4)


# The schemes that a float checkpoint can be quantized to as it is loaded.
ON_LOAD = {
    "int8": Scheme(INT8, rounds_inputs=True),
    "int4": Scheme(INT4, BLOCK, half_scales=True),
    "fp8": Scheme(FP8, rounds_inputs=True),
}


def pack(scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The words for `codes`, which has a byte for each weight. `scales` and `zeros` broadcast to one for each group."""
    depth = codes.shape[-1]
    if scheme.bits == 8:
        octets = codes
    else:
        paired = functional.pad(codes, (0, depth % 2))
        octets = paired[..., ::2] | (paired[..., 1::2] << 4)
    return pack_bytes(scheme, depth, octets, scales, zeros)


def pack_bytes(scheme: Scheme, depth: int, octets: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """As `pack`, but codes of 4 bits come two to a byte already."""
    sections = scheme.sections(depth)
    words = torch.zeros(*octets.shape[:-1], sections.stride, dtype=torch.int32, device=octets.device)
    words.view(torch.uint8)[..., : octets.shape[-1]] = octets
    _group_values(scheme, words, sections.scales, depth)[...] = scales
    if zeros is not None:
        _group_values(scheme, words, sections.zeros, depth)[...] = zeros
    return words


def unpack(scheme: Scheme, words: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales and the zero points that `pack` was given."""
    sections = scheme.sections(depth)
    octets = words[..., : sections.scales].view(torch.uint8)
    codes = octets if scheme.bits == 8 else nibbles(octets)
    scales = _group_values(scheme, words, sections.scales, depth)
    zeros = _group_values(scheme, words, sections.zeros, depth) if scheme.has_zeros else None
    return codes[..., :depth], scales, zeros


def _group_values(scheme: Scheme, words: Tensor, start: int, depth: int) -> Tensor:
    """A view of the scales or the zero points, which begin at word `start` of each row."""
    return words[..., start:].view(scheme.scale_dtype)[..., : scheme.groups(depth)]


def nibbles(pairs: Tensor) -> Tensor:
    """Two codes from each byte, the low one first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def dequantize(scheme: Scheme, words: Tensor, depth: int) -> Tensor:
    """The weights, as float32."""
    codes, scales, zeros = unpack(scheme, words, depth)
    values = _in_groups(scheme, _values_of(scheme, codes))
    if zeros is not None:
        values = values - zeros[..., None]
    return (values * scales[..., None]).flatten(-2)[..., :depth]


def _values_of(scheme: Scheme, codes: Tensor) -> Tensor:
    """The number that each code stands for, as float32."""
    top_bit = 1 << (scheme.bits - 1)
    if scheme.encoding in (INT8, INT4):
        return codes.float() - top_bit

    # FP8 and FP4 are like float16 with fewer bits, subnormals included. So a code's bits are moved to their places in a
    # float16, and a factor makes up for the larger bias of its exponent.
    shift = 7 if scheme.encoding == FP8 else 9
    factor = 2.0**8 if scheme.encoding == FP8 else 2.0**14
    codes = codes.short()
    halves = (codes & top_bit) << (16 - scheme.bits)  # the sign
    halves |= (codes & (top_bit - 1)) << shift  # the exponent and the mantissa
    return halves.view(torch.float16).float() * factor


def quantize(scheme: Scheme, weight: Tensor) -> Tensor:
    """Round a matrix, or a stack of them, to the nearest codes. Each row's words depend on that row alone."""
    depth = weight.shape[-1]
    words = torch.empty(*weight.shape[:-1], scheme.sections(depth).stride, dtype=torch.int32, device=weight.device)
    if weight.ndim == 3:
        for matrix, matrix_words in zip(weight, words, strict=True):
            _quantize_into(matrix_words, scheme, matrix)
    else:
        _quantize_into(words, scheme, weight)
    return words


def _quantize_into(words: Tensor, scheme: Scheme, matrix: Tensor) -> None:
    depth = matrix.shape[-1]
    slab_rows = -(-SLAB // depth)
    for slab, slab_words in zip(matrix.split(slab_rows), words.split(slab_rows), strict=True):
        codes, scales = _round(scheme, _in_groups(scheme, slab.float()))
        slab_words.copy_(pack(scheme, codes.flatten(-2)[..., :depth], scales.squeeze(-1)))


def _round(scheme: Scheme, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales for `[..., groups, size]`. A group of zeros divides 0 by 0, and gets values of 0."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    if scheme.encoding == FP8:
        scales = torch.maximum(-low, high) / FP8_LARGEST
        values = (groups / scales).nan_to_num_(0).clamp_(-FP8_LARGEST, FP8_LARGEST)
        return values.to(torch.float8_e4m3fn).view(torch.uint8), scales

    # The integers reach one further below zero than above it. So the scale gets the sign that puts the weight of
    # greatest magnitude at the lowest integer.
    middle = 1 << (scheme.bits - 1)
    extreme = torch.where(high > -low, high, low)
    scales = (extreme / -middle).to(scheme.scale_dtype)
    values = (groups / scales).nan_to_num_(0).round_().clamp_(-middle, middle - 1)
    return values.add_(middle).byte(), scales


def _in_groups(scheme: Scheme, values: Tensor) -> Tensor:
    """From `[..., depth]` to `[..., groups, size]`. The last group is padded with zeros."""
    size = scheme.group or values.shape[-1]
    padding = -values.shape[-1] % size
    return functional.pad(values, (0, padding)).unflatten(-1, (-1, size))

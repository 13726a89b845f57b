# mypy: allow-untyped-defs
"""The batch-invariant matrix product, for one matrix or for a matrix for each group of rows.

One program computes an output's whole sum, in steps of a fixed depth. Only the tile's shape follows the batch. The
weights are the left operand, so a lone row uses the same tensor-core instruction as a large batch.
Quantized weights are widened to the inputs' dtype in registers, a tile at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import quantized

DEPTH_BYTES = 128  # of a row, in each step of the sum
ROW_TILES_TOGETHER = 16  # that go through the weights side by side, and so share them in the L2 cache
FP8 = tl.constexpr(quantized.FP8)


class LinearTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# A small batch is bound by memory, so it takes many narrow tiles with many loads in flight.
TILES = (LinearTile(16, 64, 4, 8), LinearTile(64, 64, 4, 6), LinearTile(128, 128, 8, 3))


class Groups(NamedTuple):
    """Output rows `order[bounds[g]:bounds[g + 1]]` use matrix `g`."""

    order: Tensor
    bounds: Tensor


@triton.jit
def _find_group(bounds, tile, groups, GROUPS: tl.constexpr, ROWS: tl.constexpr):
    """A tile's group, and its range in `order`. No tile spans two groups."""
    each = tl.arange(0, GROUPS)
    starts, stops = tl.load(bounds + each, each < groups, other=0), tl.load(bounds + each + 1, each < groups, other=0)
    tiles = ((stops - starts + ROWS - 1) // ROWS).to(tl.int32)
    ends = tl.cumsum(tiles, 0)
    group = tl.sum((ends <= tile).to(tl.int32), 0)
    first = tl.sum(tl.where(each == group, starts + (tile - ends + tiles) * ROWS, 0), 0)
    return group, first.to(tl.int32), tl.sum(tl.where(each == group, stops, 0), 0).to(tl.int32)


@triton.jit
def _each_group(at, group, mask, HALF: tl.constexpr):
    """Scales or zero points. Two bfloat16 share a word."""
    word = tl.load(at + (group >> HALF), mask, other=0)
    if HALF:
        word = (word << ((1 - (group & 1)) * 16)) & -65536
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _dequantize(row, real, done, scales, zeros, shift, SCHEME: tl.constexpr, DEPTH: tl.constexpr):
    """`DEPTH` weights of each row of words, in registers. `scales` and `zeros` are where a row has them."""
    ENCODING: tl.constexpr = SCHEME[0]
    BITS: tl.constexpr = SCHEME[1]
    EACH: tl.constexpr = 32 // BITS
    word = done // EACH + tl.arange(0, DEPTH // EACH)[None, :]
    mask, group = real[:, None] & (word < scales), (word // BITS) >> shift
    codes = tl.load(row[:, None] + word, mask, other=0)[:, :, None] >> (tl.arange(0, EACH) * BITS)[None, None, :]
    sign: tl.constexpr = 1 << (BITS - 1)
    if ENCODING >= FP8:  # the floats, as float16, so that any card can
        half = ((codes & sign) << (16 - BITS)) | ((codes & (sign - 1)) << (7 if ENCODING == FP8 else 9))
        values = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (256.0 if ENCODING == FP8 else 16384.0)
    else:
        values = ((codes & (2 * sign - 1)) - sign).to(tl.float32)
    if SCHEME[3]:
        values -= _each_group(row[:, None] + zeros, group, mask, SCHEME[2])[:, :, None]
    values *= _each_group(row[:, None] + scales, group, mask, SCHEME[2])[:, :, None]
    return tl.reshape(values, (row.shape[0], DEPTH))


@triton.jit(do_not_specialize=["rows", "groups", "fan_out", "shift"])
def linear_kernel(
    x,
    x_row,
    weight,
    weight_group,
    weight_column,
    weight_depth,
    bias,
    out,
    rows,
    width,
    depth,
    order,
    bounds,
    groups,
    fan_out,
    inputs,
    scales,
    zeros,
    shift,
    SCHEME: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    group, first, stop = tl.zeros_like(tile), tile * ROWS, rows
    if order is not None:
        group, first, stop = _find_group(bounds, tile, groups, GROUPS, ROWS)
    if first >= stop:
        return
    place, column = first + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = place < stop, column < width
    source, target = place.to(tl.int64), place.to(tl.int64)
    if order is not None:
        target = tl.load(order + place, real_rows, other=0)
        source = target // fan_out
        weight += group.to(tl.int64) * weight_group

    along = tl.arange(0, DEPTH)
    x_at = x + source[None, :] * x_row + along[:, None]
    weight_at = weight + column.to(tl.int64)[:, None] * weight_column + along[None, :] * weight_depth
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for done in range(0, depth, DEPTH):
        inside = along < depth - done
        if SCHEME is None:
            left = tl.load(weight_at, real_columns[:, None] & inside[None, :], other=0.0)
        else:
            words = weight + column.to(tl.int64) * weight_column
            left = _dequantize(words, real_columns, done, scales, zeros, shift, SCHEME, DEPTH).to(x.dtype.element_ty)
        if inputs is not None:
            x_at = (
                x + source[None, :] * x_row + tl.load(inputs + group * depth + done + along, inside, other=0)[:, None]
            )
        right = tl.load(x_at, real_rows[None, :] & inside[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        x_at, weight_at = x_at + DEPTH, weight_at + DEPTH * weight_depth
    if bias is not None:
        total += tl.load(bias + group * width + column, real_columns).to(tl.float32)[:, None]
    tl.store(out + target[None, :] * width + column[:, None], total, real_rows[None, :] & real_columns[:, None])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. `weight` may have any strides, or be a `QuantizedTensor`."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    if out.numel():
        _launch(x.reshape(-1, x.shape[-1]), weight[None], bias, out, None)
    return out


def grouped_linear(x: Tensor, weights: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
    """With `weights` of `[groups, width, depth]`. If there are n outputs for each row of `x`, output i reads i // n."""
    out = x.new_empty(len(groups.order), weights.shape[1])
    if out.numel():
        _launch(x, weights, biases, out, groups)
    return out


def linear_per_head(x: Tensor, weights: Tensor) -> Tensor:
    """From `[rows, heads, depth]` to `[rows, heads, width]`, with a matrix for each head."""
    rows, heads, _ = x.shape
    order = torch.arange(rows * heads, device=x.device).view(rows, heads).T.flatten()
    groups = Groups(order, torch.arange(0, (heads + 1) * rows, rows, device=x.device))
    return grouped_linear(x.flatten(0, 1), weights, None, groups).view(rows, heads, -1)


def _launch(x: Tensor, weights: Tensor, biases: Tensor | None, out: Tensor, groups: Groups | None) -> None:
    count, width, depth = weights.shape
    if x.shape[1] != depth or x.dtype != weights.dtype:
        raise ValueError(f"{tuple(x.shape)} of {x.dtype} does not fit weights {width, depth} of {weights.dtype}")
    x, rows = x if x.stride(1) == 1 else x.contiguous(), out.numel() // width
    tiles = TILES if x.itemsize == 2 else TILES[:-1]  # float32 has no tensor cores, and needs more registers
    tile = next((tile for tile in tiles if rows <= tile.rows * count), tiles[-1])
    row_tiles = min(rows, triton.cdiv(rows, tile.rows) + count - 1)  # each group may end in a partial one
    together = min(row_tiles, ROW_TILES_TOGETHER)
    data, packing = (weights, (None,) * 5) if not hasattr(weights, "scheme") else _packing(weights)
    linear_kernel[together, triton.cdiv(width, tile.columns), triton.cdiv(row_tiles, together)](
        *(x, x.stride(0), data, *data.stride(), None if biases is None else biases.contiguous(), out),
        *(rows, width, depth, *(groups or (None, None)), count, rows // len(x), *packing),
        GROUPS=triton.next_power_of_2(count),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=DEPTH_BYTES // x.itemsize,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )


def _packing(weights: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """A quantized stack's words, and the kernel's arguments from `inputs` to `SCHEME`."""
    if weights.transposed:
        raise ValueError("A quantized matrix can only be summed along the rows that it was quantized in")
    scheme, at = weights.scheme, weights.scheme.sections(weights.depth)
    constants = scheme.encoding, scheme.bits, int(scheme.half_scales), int(scheme.has_zeros)
    return weights.words, (weights.order, at.scales, at.zeros, scheme.group_shift, constants)

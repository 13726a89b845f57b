# mypy: allow-untyped-defs
"""The batch-invariant matrix product `out = x @ weight.T + bias`, for one matrix or for one for each group of rows.

    x         [rows, depth]
    weight    [groups, width, depth]; a plain linear layer has one group, and experts have one each
    out       [rows, width]

cuBLAS chooses its algorithm by the size of the batch, and may split a sum among programs. So a row's bits depend on its
batch there. Here they do not:

- One program computes an output's whole sum, in order and in steps of a fixed depth. Only the numbers of rows and
  columns in its tile depend on the batch.
- The weights are the left operand, so a lone row uses the same tensor-core instruction as a large batch.

Quantized weights are widened to the inputs' dtype in registers, one step at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import quantized
from rayresume.kernels.cuda.rowwise import with_contiguous_rows

DEPTH_BYTES = 128  # Each step of the sum takes this many bytes of a row.
ROW_TILES_TOGETHER = 16  # This many row tiles go through the weights side by side, and so share them in the L2 cache.
FP8 = tl.constexpr(quantized.FP8)


class LinearTile(NamedTuple):
    """The outputs that one program computes, and the options to launch it with."""

    rows: int
    columns: int
    warps: int
    stages: int


# A small batch is bound by memory, so it takes many narrow tiles with many loads in flight.
TILES = (
    LinearTile(rows=16, columns=64, warps=4, stages=8),
    LinearTile(rows=64, columns=64, warps=4, stages=6),
    LinearTile(rows=128, columns=128, warps=8, stages=3),
)


class Groups(NamedTuple):
    """Output rows `order[bounds[g]:bounds[g + 1]]` use matrix `g`."""

    order: Tensor
    bounds: Tensor


@triton.jit
def _find_group(bounds, tile, groups, GROUPS: tl.constexpr, ROWS: tl.constexpr):
    """A row tile's group, its first place in `order`, and the place where its group stops.

    Each group has tiles of its own, and they are numbered through all groups. A tile past the last one gets 0 for both
    places. Triton can't index a vector, so a masked sum picks out the group's entry.
    """
    each_group = tl.arange(0, GROUPS)
    starts = tl.load(bounds + each_group, each_group < groups, other=0)
    stops = tl.load(bounds + each_group + 1, each_group < groups, other=0)
    tile_counts = ((stops - starts + ROWS - 1) // ROWS).to(tl.int32)
    tile_stops = tl.cumsum(tile_counts, 0)
    is_earlier = tile_stops <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    is_own = each_group == group
    tile_in_group = tile - tile_stops + tile_counts
    first = tl.sum(tl.where(is_own, starts + tile_in_group * ROWS, 0), 0).to(tl.int32)
    stop = tl.sum(tl.where(is_own, stops, 0), 0).to(tl.int32)
    return group, first, stop


@triton.jit
def _group_values(section, group, mask, HALF: tl.constexpr):
    """The scales or zero points of groups of codes, as float32. If HALF, two bfloat16 share a word."""
    word = tl.load(section + (group >> HALF), mask, other=0)
    if HALF:  # An even group's value moves to the upper half, and the lower half is cleared.
        word = (word << ((1 - (group & 1)) * 16)) & -65536
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _dequantize(row, is_real, done, scales, zeros, shift, SCHEME: tl.constexpr, DEPTH: tl.constexpr):
    """Weights `done..done + DEPTH` of each matrix row, as float32. It computes what `quantized.dequantize` does.

    `row` points to each row's words. Its scales and its zero points begin at the words `scales` and `zeros`.
    """
    ENCODING: tl.constexpr = SCHEME[0]
    BITS: tl.constexpr = SCHEME[1]
    HALF_SCALES: tl.constexpr = SCHEME[2]
    HAS_ZEROS: tl.constexpr = SCHEME[3]
    CODES_PER_WORD: tl.constexpr = 32 // BITS
    TOP_BIT: tl.constexpr = 1 << (BITS - 1)

    word = done // CODES_PER_WORD + tl.arange(0, DEPTH // CODES_PER_WORD)[None, :]
    mask = is_real[:, None] & (word < scales)
    group = (word // BITS) >> shift  # A block of 32 codes has BITS words.
    words = tl.load(row[:, None] + word, mask, other=0)
    # This is [rows, words, CODES_PER_WORD]. Each entry has its code in the low bits, and later codes above it.
    codes = words[:, :, None] >> (tl.arange(0, CODES_PER_WORD) * BITS)[None, None, :]

    if ENCODING >= FP8:  # FP8 and FP4 go by way of float16, which any card has.
        sign = (codes & TOP_BIT) << (16 - BITS)
        magnitude = (codes & (TOP_BIT - 1)) << (7 if ENCODING == FP8 else 9)
        halves = (sign | magnitude).to(tl.int16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * (256.0 if ENCODING == FP8 else 16384.0)
    else:
        values = ((codes & (2 * TOP_BIT - 1)) - TOP_BIT).to(tl.float32)
    if HAS_ZEROS:
        values -= _group_values(row[:, None] + zeros, group, mask, HALF_SCALES)[:, :, None]
    values *= _group_values(row[:, None] + scales, group, mask, HALF_SCALES)[:, :, None]
    return tl.reshape(values, (row.shape[0], DEPTH))


@triton.jit(do_not_specialize=["rows", "groups", "fan_out", "shift"])
def linear_kernel(
    x,
    x_row,  # the stride between rows
    weight,  # or the words of a quantized weight
    weight_group,  # This and the next two are its strides.
    weight_column,
    weight_depth,
    bias,  # [groups, width], or None
    out,
    rows,  # the number of output rows
    width,
    depth,
    order,  # This and `bounds` are a `Groups`, or None for a plain linear layer.
    bounds,
    groups,
    fan_out,  # Output row i reads input row i // fan_out.
    inputs,  # `QuantizedTensor.order`, or None. This and the next four are None unless the weight is quantized.
    scales,  # `Sections.scales`
    zeros,  # `Sections.zeros`
    shift,  # `Scheme.group_shift`
    SCHEME: tl.constexpr,  # (encoding, bits, half_scales, has_zeros)
    GROUPS: tl.constexpr,  # `groups`, rounded up to a power of two
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # the depth of one step
):
    """A program computes ROWS by COLUMNS outputs. Axis 1 of the grid is the column tile, and 0 and 2 the row tile."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    group = tl.zeros_like(tile)
    first = tile * ROWS
    stop = rows
    if order is not None:
        group, first, stop = _find_group(bounds, tile, groups, GROUPS, ROWS)
    if first >= stop:
        return

    # Find the tile's rows in `x` (source) and in `out` (target).
    place = first + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_real_row = place < stop
    is_real_column = column < width
    source = place.to(tl.int64)
    target = place.to(tl.int64)
    if order is not None:
        target = tl.load(order + place, is_real_row, other=0)
        source = target // fan_out
        weight += group.to(tl.int64) * weight_group

    # Each step is [COLUMNS, DEPTH] @ [DEPTH, ROWS], so the tile is computed transposed.
    along = tl.arange(0, DEPTH)
    x_at = x + source[None, :] * x_row + along[:, None]
    weight_at = weight + column.to(tl.int64)[:, None] * weight_column + along[None, :] * weight_depth
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for done in range(0, depth, DEPTH):
        is_inside = along < depth - done
        if SCHEME is None:
            left = tl.load(weight_at, is_real_column[:, None] & is_inside[None, :], other=0.0)
        else:
            words = weight + column.to(tl.int64) * weight_column
            left = _dequantize(words, is_real_column, done, scales, zeros, shift, SCHEME, DEPTH).to(x.dtype.element_ty)
        if inputs is not None:  # The codes are not in the order of the inputs.
            row_starts = x + source[None, :] * x_row
            x_at = row_starts + tl.load(inputs + group * depth + done + along, is_inside, other=0)[:, None]
        right = tl.load(x_at, is_real_row[None, :] & is_inside[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        x_at = x_at + DEPTH
        weight_at = weight_at + DEPTH * weight_depth

    if bias is not None:
        total += tl.load(bias + group * width + column, is_real_column).to(tl.float32)[:, None]
    tl.store(out + target[None, :] * width + column[:, None], total, is_real_row[None, :] & is_real_column[:, None])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. `weight` may have any strides, or be a `QuantizedTensor`."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    if out.numel():
        _launch(x.reshape(-1, x.shape[-1]), weight[None], bias, out, None)
    return out


def grouped_linear(x: Tensor, weights: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
    """Compute each output row with its group's matrix, from `weights` of `[groups, width, depth]`.

    `groups` may list n outputs for each row of `x`, as when a token goes to n experts. Then output i reads row i // n.
    """
    out = x.new_empty(len(groups.order), weights.shape[1])
    if out.numel():
        _launch(x, weights, biases, out, groups)
    return out


def linear_per_head(x: Tensor, weights: Tensor) -> Tensor:
    """From `[rows, heads, depth]` to `[rows, heads, width]`, with a matrix for each head."""
    rows, heads, _ = x.shape
    order = torch.arange(rows * heads, device=x.device).view(rows, heads).T.flatten()
    bounds = torch.arange(0, (heads + 1) * rows, rows, device=x.device)
    return grouped_linear(x.flatten(0, 1), weights, None, Groups(order, bounds)).view(rows, heads, -1)


def _launch(x: Tensor, weights: Tensor, biases: Tensor | None, out: Tensor, groups: Groups | None) -> None:
    group_count, width, depth = weights.shape
    if x.shape[1] != depth or x.dtype != weights.dtype:
        raise ValueError(f"{tuple(x.shape)} of {x.dtype} does not fit weights {width, depth} of {weights.dtype}")
    x = with_contiguous_rows(x)
    rows = out.numel() // width
    fan_out = rows // len(x)

    tile = _choose_tile(rows, group_count, x.itemsize)
    # Each group may end in a partial tile. The host does not know the groups' sizes, so it launches for the worst case.
    row_tiles = min(rows, triton.cdiv(rows, tile.rows) + group_count - 1)
    together = min(row_tiles, ROW_TILES_TOGETHER)
    grid = (together, triton.cdiv(width, tile.columns), triton.cdiv(row_tiles, together))

    if hasattr(weights, "scheme"):
        data, quantization = _quantized_arguments(weights)
    else:
        data = weights
        quantization = (None,) * 5
    order, bounds = groups or (None, None)
    linear_kernel[grid](
        x,
        x.stride(0),
        data,
        *data.stride(),
        None if biases is None else biases.contiguous(),
        out,
        rows,
        width,
        depth,
        order,
        bounds,
        group_count,
        fan_out,
        *quantization,
        GROUPS=triton.next_power_of_2(group_count),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=DEPTH_BYTES // x.itemsize,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )


def _choose_tile(rows: int, group_count: int, itemsize: int) -> LinearTile:
    """The smallest tile that holds the rows of an average group, or else the largest."""
    tiles = TILES if itemsize == 2 else TILES[:-1]  # Float32 has no tensor cores, and needs more registers.
    for tile in tiles:
        if rows <= tile.rows * group_count:
            return tile
    return tiles[-1]


def _quantized_arguments(weights: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """A quantized stack's words, and the kernel's arguments from `inputs` to `SCHEME`."""
    if weights.transposed:
        raise ValueError("A quantized matrix can only be summed along the rows that it was quantized in")
    scheme = weights.scheme
    sections = scheme.sections(weights.depth)
    constants = (scheme.encoding, scheme.bits, int(scheme.half_scales), int(scheme.has_zeros))
    return weights.words, (weights.order, sections.scales, sections.zeros, scheme.group_shift, constants)

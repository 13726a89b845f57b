# mypy: allow-untyped-defs
"""Rounds a linear layer's inputs to int8 or FP8. A scale belongs to one row, so the batch changes no bit."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import quantized
from rayresume.kernels.cuda import fp8
from rayresume.kernels.cuda.rowwise import row_options, with_contiguous_rows

VALUES = 4096  # the most that a program reads at a time
TINY = tl.constexpr(1e-30)  # A row of zeros counts as this large, so that nothing is divided by 0.


class Rounded(NamedTuple):
    codes: Tensor  # `[rows, depth]`, of int8 or FP8
    scales: Tensor  # `[blocks, rows]`, of float32. A block is the run of a row's inputs that share a scale.


@triton.jit
def _nearest_int8(x):
    """Adding 1.5 * 2**23 leaves the nearest integer in a float's low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def _power_of_two_above(x):
    """Floats lose nothing by such a scale. And it multiplies exactly, so a library may apply it in any order."""
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def round_kernel(
    x, x_row, codes, scales, rows, depth, block_size, IS_FP8: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The grid is (rows, groups of BLOCKS blocks). A program reads its blocks twice, COLUMNS inputs at a time."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    first_columns = block * block_size + tl.arange(0, COLUMNS)[None, :]

    tops = tl.full([BLOCKS, COLUMNS], TINY, tl.float32)
    for done in range(0, block_size, COLUMNS):
        column = first_columns + done
        values = tl.load(x + row * x_row + column, column < depth, other=0.0).to(tl.float32)
        # A NaN counts as infinite, so that it reaches the outputs through the scale.
        tops = tl.maximum(tops, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.max(tops, 1, keep_dims=True) * (1.0 / (fp8.LARGEST if IS_FP8 else 127.0))
    if IS_FP8:
        scale = _power_of_two_above(scale)
    tl.store(scales + block * rows + row, scale, block * block_size < depth)

    factor = 1.0 / scale
    for done in range(0, block_size, COLUMNS):
        column = first_columns + done
        values = tl.load(x + row * x_row + column, column < depth, other=0.0).to(tl.float32) * factor
        rounded = fp8.encode(values) if IS_FP8 else _nearest_int8(values)
        tl.store(codes + row * depth + column, rounded, column < depth)


def round_inputs(x: Tensor, encoding: int, block_size: int) -> Rounded:
    """`x` is `[rows, depth]`. `block_size` is a power of two, or 0 for a whole row."""
    x = with_contiguous_rows(x)
    rows, depth = x.shape
    size = block_size or depth
    block_count = triton.cdiv(depth, size)
    codes = x.new_empty(rows, depth, dtype=torch.uint8)
    scales = x.new_empty(block_count, rows, dtype=torch.float32)
    is_fp8 = encoding == quantized.FP8
    columns = min(VALUES, triton.next_power_of_2(size))
    blocks = min(VALUES // columns, triton.next_power_of_2(block_count))
    round_kernel[rows, triton.cdiv(block_count, blocks)](
        x, x.stride(0), codes, scales, rows, depth, size, is_fp8, blocks, columns, **row_options(blocks * columns)
    )
    return Rounded(codes.view(torch.float8_e4m3fn if is_fp8 else torch.int8), scales)

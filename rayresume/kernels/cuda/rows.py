# mypy: allow-untyped-defs
"""What happens to a row between two linear layers. A program has one row to itself, and computes in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import rows as reference
from rayresume.kernels.rows import NormWeights

COLUMNS = 1024  # that one program activates
SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID, RELU = map(tl.constexpr, reference.ACTIVATIONS)


@triton.jit
def norm_kernel(x, delta, summed, out, weight, bias, eps, width, CENTERED: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = tl.load(x + at, inside, other=0.0)
    if delta is not None:
        row = (row.to(tl.float32) + tl.load(delta + at, inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(summed + at, row, inside)
    values = row.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 0) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps) * tl.load(weight + column, inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, inside, other=0.0)
    tl.store(out + at, values, inside)


def add_and_normalize(x: Tensor, delta: Tensor | None, norm: NormWeights) -> tuple[Tensor, Tensor]:
    """`x + delta`, and the norm of that."""
    x, delta = x.contiguous(), None if delta is None else delta.contiguous()
    summed, out = x if delta is None else torch.empty_like(x), torch.empty_like(x)
    block = triton.next_power_of_2(norm.width)
    if x.numel():
        norm_kernel[(x.numel() // norm.width,)](
            *(x, delta, summed, out, norm.weight, norm.bias, norm.eps, norm.width, norm.centered, block),
            **row_options(block),
        )
    return summed, out


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    return add_and_normalize(x, None, norm)[1]


@triton.jit
def sum_kernel(x, out, width, divisor, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for first in range(0, width, WIDTH):
        total += tl.load(x + row * width + first + column, first + column < width, other=0.0).to(tl.float32)
    tl.store(out + row, tl.sum(total, 0) / divisor)


def row_sums(x: Tensor, divisor: float = 1.0) -> Tensor:
    """Over the last dimension. Torch would divide a row among more threads when there are fewer rows."""
    out, block = x.new_empty(x.shape[:-1]), min(COLUMNS, triton.next_power_of_2(x.shape[-1]))
    if out.numel():
        sum_kernel[(out.numel(),)](x.contiguous(), out, x.shape[-1], float(divisor), block, **row_options(block))
    return out


@triton.jit
def activation_kernel(x, x_row, times, out, width, KIND: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(x + row * x_row + column, column < width, other=0.0).to(tl.float32)
    if KIND == SILU:
        value *= tl.sigmoid(value)
    elif KIND == GELU_TANH:
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif KIND == GELU:
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif KIND == QUICK_GELU:
        value *= tl.sigmoid(1.702 * value)
    elif KIND == SIGMOID:
        value = tl.sigmoid(value)
    else:
        value = tl.where(value < 0, 0.0, value)
    if times is not None:
        value *= tl.load(times + row * x_row + column, column < width, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, value, column < width)


def activate(kind: int, x: Tensor, times: Tensor | None = None) -> Tensor:
    """`times` multiplies the result. If it is given, both are columns of one matrix."""
    out, width = x.new_empty(x.shape), x.shape[-1] if x.ndim else 1
    if x.numel():
        x = x.reshape(-1, width) if x.stride()[-1:] == (1,) else x.contiguous().view(-1, width)
        block = min(COLUMNS, triton.next_power_of_2(width))
        activation_kernel[len(x), triton.cdiv(width, block)](
            x, x.stride(0), times, out, width, kind, block, **row_options(4 * block)
        )
    return out


@triton.jit
def rotary_kernel(x, x_row, out, scales, eps, query_heads, cos, sin, turned, size, SIZE: tl.constexpr):
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SIZE)
    inside, turns, half = column < size, column < turned, turned // 2
    partner = tl.where(column < half, column + half, column - half)
    at = x + row * x_row + head * size
    own = tl.load(at + column, inside, other=0.0).to(tl.float32)
    other = tl.load(at + partner, turns, other=0.0).to(tl.float32)
    if scales is not None:
        factor, scale = tl.rsqrt(tl.sum(own * own, 0) / size + eps), scales + tl.where(head < query_heads, 0, size)
        own *= factor * tl.load(scale + column, inside, other=0.0)
        other *= factor * tl.load(scale + partner, turns, other=0.0)
    if cos is not None:
        own *= tl.load(cos + row * turned + column, turns, other=1.0).to(tl.float32)
        other *= tl.load(sin + row * turned + column, turns, other=0.0).to(tl.float32)
        own += tl.where(column < half, -other, other)
    tl.store(out + (row * tl.num_programs(1) + head) * size + column, own, inside)


def normalize_and_rotate(
    x: Tensor, query_heads: int, scales: Tensor | None, eps: float, angles: tuple[Tensor, Tensor] | None
) -> Tensor:
    """`x` is `[rows, heads, size]`: the queries, then the keys. `scales` has the RMS norm's weights for each."""
    out, (rows, heads, size) = x.new_empty(x.shape), x.shape
    cos, sin = angles or (None, None)
    turned = 0 if cos is None else cos.shape[-1]
    rotary_kernel[rows, heads](
        *(x, x.stride(0), out, scales, eps, query_heads, cos, sin, turned, size, triton.next_power_of_2(size)),
        **row_options(size),
    )
    return out


def row_options(columns: int) -> dict[str, Any]:
    """To launch a kernel whose program has this many values."""
    return {"num_warps": min(16, max(1, columns // 512)), "enable_fp_fusion": False}

# mypy: allow-untyped-defs
"""What happens to a row between two linear layers: norms, activations, rotary embeddings and sums.

`kernels/rowwise.py` has the same functions in plain torch. A program works on one row only, and computes in float32.
Its shape depends on the row's width and never on the number of rows, so a row gets the same bits in any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import rowwise as reference
from rayresume.kernels.cuda.launch import heads_in_a_program, row_options, wait_for_inputs
from rayresume.kernels.cuda.rounding import Destination, Rounding, store_row
from rayresume.kernels.rowwise import NormWeights

COLUMNS = 1024  # the most columns that a program activates, or that it sums in one step
SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID, RELU = map(tl.constexpr, reference.ACTIVATIONS)


@triton.jit
def norm_kernel(
    x,
    delta,
    summed,
    out,
    scales,
    weight,
    bias,
    eps,
    width,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program normalizes one row. With `delta`, it first adds that to the row, and writes the sum to `summed`."""
    wait_for_inputs()
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * width + column
    is_inside = column < width
    row = tl.load(x + at, is_inside, other=0.0)
    if delta is not None:  # The sum is rounded to the row's dtype, as it would be by a separate addition.
        row = (row.to(tl.float32) + tl.load(delta + at, is_inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(summed + at, row, is_inside)
    values = row.to(tl.float32)
    if CENTERED:
        mean = tl.sum(values, 0) / width
        values = tl.where(is_inside, values - mean, 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    values *= factor * tl.load(weight + column, is_inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, is_inside, other=0.0)
    store_row(values.to(row.dtype), out, scales, 0, width, BLOCK)


def add_and_normalize(
    x: Tensor, delta: Tensor | None, norm: NormWeights, rounding: Rounding | None = None
) -> tuple[Tensor, Any]:
    """`x + delta`, and the norm of that sum. With `rounding`, the norm is `Rounded`."""
    x = x.contiguous()
    summed = x
    if delta is not None:
        delta = delta.contiguous()
        summed = torch.empty_like(x)
    normed, out, scales, block = Destination.like(x, rounding)
    width = norm.width
    columns = triton.next_power_of_2(width)
    if x.numel():
        weights = (norm.weight, norm.bias, norm.eps)
        norm_kernel[(x.numel() // width,)](
            x, delta, summed, out, scales, *weights, width, norm.centered, block, columns, **row_options(columns)
        )
    return summed, normed


def normalize(x: Tensor, norm: NormWeights, rounding: Rounding | None = None) -> Any:
    return add_and_normalize(x, None, norm, rounding)[1]


@triton.jit
def add_kernel(x, delta, out, width, COLUMNS: tl.constexpr):
    """The grid is (rows, blocks of COLUMNS)."""
    wait_for_inputs()
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * width + column
    total = tl.load(x + at, column < width).to(tl.float32) + tl.load(delta + at, column < width).to(tl.float32)
    tl.store(out + at, total, column < width)


def add(x: Tensor, delta: Tensor) -> Tensor:
    """The sum of two `[rows, width]`. Torch's own kernel would keep its neighbours from overlapping."""
    out = x.new_empty(x.shape)
    rows, width = x.shape
    grid = (rows, triton.cdiv(width, COLUMNS))
    add_kernel[grid](x.contiguous(), delta.contiguous(), out, width, COLUMNS, **row_options(2 * COLUMNS))
    return out


@triton.jit
def sum_kernel(x, out, width, divisor, WIDTH: tl.constexpr):
    """A program sums one row, as WIDTH partial sums that are added up at the end."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for first in range(0, width, WIDTH):
        total += tl.load(x + row * width + first + column, first + column < width, other=0.0).to(tl.float32)
    tl.store(out + row, tl.sum(total, 0) / divisor)


def row_sums(x: Tensor, divisor: float = 1.0) -> Tensor:
    """`x.sum(-1) / divisor`. Torch divides a row among more threads when there are fewer rows, which changes bits."""
    out = x.new_empty(x.shape[:-1])
    width = x.shape[-1]
    block = min(COLUMNS, triton.next_power_of_2(width))
    if out.numel():
        sum_kernel[(out.numel(),)](x.contiguous(), out, width, float(divisor), block, **row_options(block))
    return out


@triton.jit
def activation(value, KIND: tl.constexpr):
    if KIND == SILU:
        value *= tl.sigmoid(value)
    elif KIND == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u), and the first constant is sqrt(8 / pi).
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif KIND == GELU:
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif KIND == QUICK_GELU:
        value *= tl.sigmoid(1.702 * value)
    elif KIND == SIGMOID:
        value = tl.sigmoid(value)
    else:  # RELU
        value = tl.where(value < 0, 0.0, value)
    return value


@triton.jit
def activation_kernel(
    x, x_row, times, out, scales, width, KIND: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    """The grid is (rows, blocks of COLUMNS). `x_row` is the stride between the rows of both `x` and `times`."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(x + row * x_row + column, column < width, other=0.0).to(tl.float32)
    value = activation(value, KIND)
    if times is not None:
        value *= tl.load(times + row * x_row + column, column < width, other=0.0).to(tl.float32)
    store_row(value.to(x.dtype.element_ty), out, scales, tl.program_id(1) * COLUMNS, width, BLOCK)


def activate(kind: int, x: Tensor, times: Tensor | None = None, *, rounding: Rounding | None = None) -> Any:
    """`activation(x)`, or `activation(x) * times`. In the second case, `x` and `times` are columns of one matrix.

    With `rounding`, the result is `Rounded`.
    """
    result, out, scales, block = Destination.like(x, rounding)
    width = x.shape[-1] if x.ndim else 1
    if x.numel():
        has_contiguous_rows = x.stride()[-1:] == (1,)
        x = x.reshape(-1, width) if has_contiguous_rows else x.contiguous().view(-1, width)
        columns = max(block, min(COLUMNS, triton.next_power_of_2(width)))
        activation_kernel[len(x), triton.cdiv(width, columns)](
            x, x.stride(0), times, out, scales, width, kind, block, columns, **row_options(2 * columns)
        )
    return result


@triton.jit
def rotary_kernel(
    x,
    x_row,
    out,
    scales,
    eps,
    heads,
    query_heads,
    cos,
    sin,
    TURNED: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
):
    """The grid is (rows, groups of HEADS heads). A program normalizes each head, and rotates its first TURNED columns.

    Column i is paired with column i + TURNED / 2. `own` has each column's value, and `other` has its partner's.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    is_inside = (head < heads) & (column < SIZE)
    is_turned = column < TURNED
    HALF: tl.constexpr = TURNED // 2
    partner = tl.where(column < HALF, column + HALF, column - HALF)
    at = x + row * x_row + head * SIZE
    own = tl.load(at + column, is_inside, other=0.0).to(tl.float32)
    other = tl.load(at + partner, is_inside & is_turned, other=0.0).to(tl.float32)
    if scales is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        weights = scales + tl.where(head < query_heads, 0, SIZE)
        own *= factor * tl.load(weights + column, is_inside, other=0.0)
        other *= factor * tl.load(weights + partner, is_inside & is_turned, other=0.0)
    if cos is not None:
        own *= tl.load(cos + row * TURNED + column, is_turned, other=1.0).to(tl.float32)
        other *= tl.load(sin + row * TURNED + column, is_turned, other=0.0).to(tl.float32)
        own += tl.where(column < HALF, -other, other)
    tl.store(out + (row * heads + head) * SIZE + column, own, is_inside)


def normalize_and_rotate(
    x: Tensor, query_heads: int, scales: Tensor | None, eps: float, angles: tuple[Tensor, Tensor] | None
) -> Tensor:
    """An RMS norm of each head if there are `scales`, and then the rotary embedding if there are `angles`.

    `x` is `[rows, heads, size]`, with the query heads first and then the key heads. `scales` is `[2, size]`: the norm's
    weights for the queries, and for the keys. `angles` are the cosines and the sines for each row.
    """
    out = x.new_empty(x.shape)
    rows, heads, size = x.shape
    cos, sin = angles or (None, None)
    turned = 0 if cos is None else cos.shape[-1]
    together = heads_in_a_program(heads, size)
    options = row_options(2 * together * triton.next_power_of_2(size))
    rotary_kernel[rows, triton.cdiv(heads, together)](
        x, x.stride(0), out, scales, eps, heads, query_heads, cos, sin, turned, size, together, **options
    )
    return out


@triton.jit
def latent_kernel(
    x,
    x_row,
    out,
    weight,
    eps,
    heads,
    cos,
    sin,
    INTERLEAVED: tl.constexpr,
    TURNED: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
):
    """The grid is as in `rotary_kernel`. Here a head's last TURNED columns rotate, and those before may have a norm."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    source = x + row * x_row + head * SIZE
    target = out + (row * heads + head) * SIZE

    PLAIN: tl.constexpr = SIZE - TURNED
    column = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
    is_inside = (head < heads) & (column < PLAIN)
    plain = tl.load(source + column, is_inside, other=0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(plain * plain, 1, keep_dims=True) / PLAIN + eps)
        plain *= factor * tl.load(weight + column, column < PLAIN, other=0.0)
    tl.store(target + column, plain, is_inside)

    # Interleaved pairs are neighbours, and have one angle. Either way, they are written half a rotation apart.
    HALF: tl.constexpr = TURNED // 2
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    is_pair = (head < heads) & (pair < HALF)
    first_at = source + PLAIN + (2 * pair if INTERLEAVED else pair)
    first = tl.load(first_at, is_pair, other=0.0).to(tl.float32)
    second = tl.load(first_at + (1 if INTERLEAVED else HALF), is_pair, other=0.0).to(tl.float32)
    first_cos, first_sin = _angle(cos, sin, row * TURNED + pair, pair < HALF)
    second_cos, second_sin = _angle(cos, sin, row * TURNED + pair + (0 if INTERLEAVED else HALF), pair < HALF)
    tl.store(target + PLAIN + pair, first * first_cos - second * first_sin, is_pair)
    tl.store(target + PLAIN + HALF + pair, second * second_cos + first * second_sin, is_pair)


@triton.jit
def _angle(cos, sin, at, mask):
    return tl.load(cos + at, mask, other=0.0).to(tl.float32), tl.load(sin + at, mask, other=0.0).to(tl.float32)


def rotate_latent(x: Tensor, norm: NormWeights | None, angles: tuple[Tensor, Tensor], is_interleaved: bool) -> Tensor:
    """Latent attention's queries or keys, `[rows, heads, size]`. `norm` is an RMS norm of what does not rotate."""
    out = x.new_empty(x.shape)
    rows, heads, size = x.shape
    turned = angles[0].shape[-1]
    if norm and norm.width != size - turned:
        raise ValueError(f"A norm of {norm.width} and {turned} angles do not make a head of {size}")
    weight = norm.weight if norm else None
    eps = norm.eps if norm else 0.0
    together = heads_in_a_program(heads, size)
    options = row_options(together * triton.next_power_of_2(size))
    latent_kernel[rows, triton.cdiv(heads, together)](
        x, x.stride(0), out, weight, eps, heads, *angles, is_interleaved, turned, size, together, **options
    )
    return out

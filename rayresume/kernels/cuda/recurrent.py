# mypy: allow-untyped-defs
"""The operators of `kernels/recurrent.py`. A program takes some columns of one span's state through all its rows.

No size of a program depends on the batch, and a state is float32 in the pool as in registers. So a row has the same
bits in any batch, and however its sequence is cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels import recurrent
from rayresume.kernels.cuda.launch import options, wait_for_inputs
from rayresume.kernels.cuda.rowwise import activate, activation
from rayresume.kernels.recurrent import (
    Convolution,
    DeltaInputs,
    RecurrentKernels,
    SelectiveInputs,
    SelectiveWeights,
    with_dense_rows,
)

CONVOLVED_ROWS = 8  # at a time
CONVOLVED_CHANNELS = 128
STATE_VALUES = 2048  # that a scan's program keeps in registers
L2_EPS = tl.constexpr(recurrent.L2_EPS)
NO_ACTIVATION = tl.constexpr(recurrent.NO_ACTIVATION)


@triton.jit
def _span(spans, field_stride):
    """The `StateSpans` of this program's span."""
    field = spans + tl.program_id(0)
    return (
        tl.load(field),
        tl.load(field + field_stride),
        tl.load(field + 2 * field_stride),
        tl.load(field + 3 * field_stride),
    )


@triton.jit
def _inputs_at(x, x_row, state_end, channels, index, mask, position):
    """The rows `index` of a span, where `x` is its first. Those before that are in the state."""
    own = tl.load(x + index * x_row, mask & (index >= 0), other=0.0).to(tl.float32)
    earlier = tl.load(state_end + index * channels, mask & (index < 0) & (index >= -position), other=0.0)
    return tl.where(index >= 0, own, earlier)


@triton.jit
def convolve_kernel(
    x, x_row, weight, bias, spans, field_stride, states, out, channels,
    TAPS: tl.constexpr, KEPT: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The grid is (spans, blocks of CHANNELS). KEPT is a power of two that is at least TAPS."""
    wait_for_inputs()
    first_row, length, slot, position = _span(spans, field_stride)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    is_channel = channel < channels
    x += first_row * x_row + channel
    state_end = states + (slot + 1) * (TAPS - 1) * channels + channel

    for start in range(0, length, ROWS):
        index = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        mask = is_channel & (index < length)
        value = tl.zeros([ROWS, CHANNELS], tl.float32) + tl.load(bias + channel, is_channel, other=0.0)
        for tap in tl.static_range(TAPS):
            inputs = _inputs_at(x, x_row, state_end, channels, index + tap + 1 - TAPS, mask, position)
            value += inputs * tl.load(weight + tap * channels + channel, is_channel, other=0.0)
        if KIND != NO_ACTIVATION:
            value = activation(value, KIND)
        tl.store(out + (first_row + index) * channels + channel, value, mask)

    earlier = tl.arange(0, KEPT)[:, None] - KEPT
    mask = is_channel & (earlier > -TAPS)
    latest = _inputs_at(x, x_row, state_end, channels, length + earlier, mask, position)
    tl.debug_barrier()  # Every thread has read the old state.
    tl.store(state_end + earlier * channels, latest, mask)


@triton.jit
def _unit(pointers, mask):
    vector = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return vector * tl.rsqrt(tl.sum(vector * vector) + L2_EPS)


@triton.jit
def delta_rule_kernel(
    q, q_row, k, k_row, v, v_row, log_decay, decay_row, beta, beta_row, spans, field_stride, states, out,
    heads, heads_per_key, key_size, value_size, state_columns, scale,
    DECAYS_EACH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (spans, heads, blocks of COLUMNS)."""
    wait_for_inputs()
    first_row, length, slot, position = _span(spans, field_stride)
    head = tl.program_id(1)
    dimension = tl.arange(0, KEYS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_dimension = dimension < key_size
    is_column = column < value_size
    is_cell = is_dimension[:, None] & is_column[None, :]
    cells = states + ((slot * heads + head) * key_size + dimension[:, None]) * state_columns + column[None, :]
    state = tl.where(position > 0, tl.load(cells, is_cell, other=0.0), 0.0)

    key_columns = head // heads_per_key * key_size + dimension
    for index in range(length):
        row = first_row + index
        query = _unit(q + row * q_row + key_columns, is_dimension) * scale
        key = _unit(k + row * k_row + key_columns, is_dimension)[:, None]
        value = tl.load(v + row * v_row + head * value_size + column, is_column, other=0.0).to(tl.float32)
        if DECAYS_EACH:
            log = tl.load(log_decay + row * decay_row + head * key_size + dimension, is_dimension, other=0.0)[:, None]
        else:
            log = tl.load(log_decay + row * decay_row + head)
        state *= tl.exp(log.to(tl.float32))
        delta = (value - tl.sum(state * key, 0)) * tl.load(beta + row * beta_row + head).to(tl.float32)
        state += key * delta[None, :]
        tl.store(out + (row * heads + head) * value_size + column, tl.sum(state * query[:, None], 0), is_column)
    tl.store(cells, state, is_cell)


@triton.jit
def _softplus(x):
    """`log(1 + u)` loses its digits where u is small, so there this takes the start of its series."""
    u = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(u < 0.01, u * (1 - u * (0.5 - u / 3)), tl.log(1 + u))


@triton.jit
def selective_scan_kernel(
    x, x_row, dt, dt_row, b, b_row, c, c_row, a, skip, dt_bias, least, most, spans, field_stride, states, out,
    groups, size, group_channels, state_columns,
    DECAYS_EACH: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (spans, groups, blocks of COLUMNS)."""
    wait_for_inputs()
    first_row, length, slot, position = _span(spans, field_stride)
    group = tl.program_id(1)
    dimension = tl.arange(0, SIZE)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    channel = group * group_channels + column
    is_dimension = dimension < size
    is_column = column < group_channels
    is_cell = is_dimension & is_column[None, :]
    cells = states + ((slot * groups + group) * size + dimension) * state_columns + column[None, :]
    state = tl.where(position > 0, tl.load(cells, is_cell, other=0.0), 0.0)
    if DECAYS_EACH:
        rate = tl.load(a + dimension * groups * group_channels + channel[None, :], is_cell, other=0.0)
    else:
        rate = tl.load(a + channel, is_column, other=0.0)[None, :]
    bias = tl.load(dt_bias + channel, is_column, other=0.0)
    passed = tl.load(skip + channel, is_column, other=0.0)

    for index in range(length):
        row = first_row + index
        value = tl.load(x + row * x_row + channel, is_column, other=0.0).to(tl.float32)
        step = _softplus(tl.load(dt + row * dt_row + channel, is_column, other=0.0).to(tl.float32) + bias)
        step = tl.minimum(tl.maximum(step, least), most)
        write = tl.load(b + row * b_row + group * size + dimension, is_dimension, other=0.0).to(tl.float32)
        read = tl.load(c + row * c_row + group * size + dimension, is_dimension, other=0.0).to(tl.float32)
        state = state * tl.exp(rate * step[None, :]) + write * (step * value)[None, :]
        tl.store(out + row * groups * group_channels + channel, tl.sum(state * read, 0) + value * passed, is_column)
    tl.store(cells, state, is_cell)


def _with_strides(*tensors: Tensor) -> list[Tensor | int]:
    """Each tensor, and then the stride between its rows."""
    return [item for tensor in map(with_dense_rows, tensors) for item in (tensor, tensor.stride(0))]


def _state_block(rows: int, columns: int) -> tuple[int, int]:
    """The rows and the columns of a state that one program has."""
    padded_rows = triton.next_power_of_2(rows)
    return padded_rows, min(max(STATE_VALUES // padded_rows, 8), triton.next_power_of_2(columns))


def convolve(x: Tensor, convolution: Convolution, spans: Tensor, states: Tensor) -> Tensor:
    weight, bias, kind = convolution
    taps, channels = weight.shape
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    convolve_kernel[spans.shape[1], triton.cdiv(channels, CONVOLVED_CHANNELS)](
        *_with_strides(x), weight, bias, *_with_strides(spans), states, out, channels,
        taps, triton.next_power_of_2(taps), kind, CONVOLVED_ROWS, CONVOLVED_CHANNELS, **options(warps=4),
    )  # fmt: skip
    return out


def delta_rule(inputs: DeltaInputs, spans: Tensor, states: Tensor) -> Tensor:
    _, key_heads, key_size = inputs.k.shape
    _, heads, value_size = inputs.v.shape
    out = torch.empty(inputs.v.shape, dtype=inputs.v.dtype, device=states.device)
    keys, columns = _state_block(key_size, value_size)
    delta_rule_kernel[spans.shape[1], heads, triton.cdiv(value_size, columns)](
        *_with_strides(*inputs, spans), states, out,
        heads, heads // key_heads, key_size, value_size, states.shape[-1], key_size**-0.5,
        inputs.log_decay.shape[2] > 1, keys, columns, maxnreg=255, **options(warps=2),
    )  # fmt: skip
    return out


def selective_scan(inputs: SelectiveInputs, weights: SelectiveWeights, spans: Tensor, states: Tensor) -> Tensor:
    _, groups, size = inputs.b.shape
    group_channels = inputs.x.shape[1] // groups
    out = torch.empty(inputs.x.shape, dtype=inputs.x.dtype, device=states.device)
    padded_size, columns = _state_block(size, min(group_channels, 64))
    selective_scan_kernel[spans.shape[1], groups, triton.cdiv(group_channels, columns)](
        *_with_strides(*inputs), weights.a, weights.skip, weights.dt_bias, *weights.dt_limits,
        *_with_strides(spans), states, out, groups, size, group_channels, states.shape[-1],
        len(weights.a) > 1, padded_size, columns, maxnreg=255, **options(warps=2),
    )  # fmt: skip
    return out


KERNELS = RecurrentKernels(convolve, delta_rule, selective_scan, activate)

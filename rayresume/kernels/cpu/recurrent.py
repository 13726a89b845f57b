# mypy: allow-untyped-defs
"""The operators of `kernels/recurrent.py`. A matrix is (address, bytes between rows).

In a scan's state, each column changes with no regard to the others. So a state lies as panels of 16 columns,
`[panels, rows, 16]`, and one step through a panel is one pass over consecutive vectors.
"""

import numpy as np
import torch
from torch import Tensor

from rayresume.kernels.cpu.native import inner, kernel
from rayresume.kernels.cpu.rowwise import SMALL, SOFTPLUS, activated, activation
from rayresume.kernels.cpu.simd import LANES, exp, floats, fma, if_below, larger, load, splat, store, total
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.recurrent import (
    L2_EPS,
    NO_ACTIVATION,
    Convolution,
    DeltaInputs,
    RecurrentKernels,
    SelectiveInputs,
    SelectiveWeights,
    StateSpans,
    with_dense_rows,
)

VECTOR = 4 * LANES  # bytes
PARTS_PER_THREAD = 4  # Spans differ in length, and more parts even out the threads.


@inner
def _span_at(spans, index):
    return StateSpans(row=spans[0, index], length=spans[1, index], slot=spans[2, index], position=spans[3, index])


@inner
def _at(matrix, row, column):
    address, row_bytes = matrix
    return address + row * row_bytes + 4 * column


@inner
def _clear(address, count):
    for i in range(0, count, LANES):
        store(address + 4 * i, count - i, splat(0.0))


@inner
def _parts(work, threads):
    """Into how many parts to cut a task that touches `work` floats."""
    return PARTS_PER_THREAD * threads if work > SMALL and threads > 1 else 1


@inner
def _input_at(x, state, span, index):
    """The address of a span's row `index`. The rows before its first are in the state."""
    return _at(x, span.row + index, 0) if index >= 0 else _at(state, index, 0)


@inner
def _convolve_channels(part, parts, job):
    x, weight, bias, kind, taps, channels, spans, states, y = job
    low, high = share((channels + LANES - 1) // LANES, part, parts)
    first = LANES * low
    stop = min(LANES * high, channels)
    for index in range(spans.shape[1]):
        span = _span_at(spans, index)
        state = (_at(states, span.slot, (taps - 1) * channels), 4 * channels)  # It ends at this address.
        if span.position == 0:
            for earlier in range(1 - taps, 0):
                _clear(_at(state, earlier, first), stop - first)

        for row in range(span.length):
            for i in range(first, stop, LANES):
                value = load(bias + 4 * i, stop - i)
                for tap in range(taps):
                    source = _input_at(x, state, span, row + tap + 1 - taps)
                    value = fma(
                        load(source + 4 * i, stop - i), load(weight + 4 * (tap * channels + i), stop - i), value
                    )
                if kind != NO_ACTIVATION:
                    value = activation(kind, value)
                store(_at(y, span.row + row, i), stop - i, value)

        for earlier in range(1 - taps, 0):
            source = _input_at(x, state, span, span.length + earlier)
            for i in range(first, stop, LANES):
                store(_at(state, earlier, i), stop - i, load(source + 4 * i, stop - i))


@kernel
def _convolve(x, weight, bias, kind, taps, channels, spans, states, y, rows, threads):
    job = (x, weight, bias, kind, taps, channels, spans, states, y)
    parallel(bind(_convolve_channels, job), threads if rows * channels > SMALL else 1, threads)


@inner
def _unit(source, size, factor, target):
    """Scale a vector to the length `factor`."""
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load(source + 4 * i, size - i)
        squares = fma(value, value, squares)
    scale = factor / np.sqrt(total(squares) + np.float32(L2_EPS))
    for i in range(0, size, LANES):
        store(target + 4 * i, size - i, load(source + 4 * i, size - i) * scale)


@inner
def _delta_step(state, size, query, key, decay, value, beta):
    """Take one token through a panel of the state. Returns its outputs."""
    remembered = splat(0.0)
    for i in range(size):
        decayed = load(state + VECTOR * i, LANES) * decay[i]
        remembered = fma(decayed, key[i], remembered)
    delta = (value - remembered) * beta
    output = splat(0.0)
    for i in range(size):
        updated = fma(delta, key[i], load(state + VECTOR * i, LANES) * decay[i])
        store(state + VECTOR * i, LANES, updated)
        output = fma(updated, query[i], output)
    return output


@inner
def _delta_heads(part, parts, job):
    q, k, v, log_decay, beta, sizes, spans, states, y = job
    key_heads, key_size, heads, value_size, decays = sizes
    head_floats = key_size * LANES * ((value_size + LANES - 1) // LANES)
    scratch = np.empty(3 * key_size, np.float32)
    query = np.int64(scratch.ctypes.data)
    key = query + 4 * key_size
    decay = key + 4 * key_size

    # Consecutive units have the same head, so that a long span is shared among the parts.
    low, high = share(heads * spans.shape[1], part, parts)
    for unit in range(low, high):
        head, index = divmod(unit, spans.shape[1])
        span = _span_at(spans, index)
        state = _at(states, span.slot, head * head_floats)
        if span.position == 0:
            _clear(state, head_floats)
        key_column = head // (heads // key_heads) * key_size
        for row in range(span.row, span.row + span.length):
            _unit(_at(q, row, key_column), key_size, np.float32(key_size**-0.5), query)
            _unit(_at(k, row, key_column), key_size, np.float32(1), key)
            logs = _at(log_decay, row, head * decays)
            for i in range(0, key_size, LANES):
                log = splat(floats(logs)[0]) if decays == 1 else load(logs + 4 * i, key_size - i)
                store(decay + 4 * i, key_size - i, exp(log))
            strength = floats(_at(beta, row, head))[0]
            for i in range(0, value_size, LANES):
                column = head * value_size + i
                value = load(_at(v, row, column), value_size - i)
                panel = state + 4 * i * key_size
                output = _delta_step(panel, key_size, floats(query), floats(key), floats(decay), value, strength)
                store(_at(y, row, column), value_size - i, output)
    scratch[0] = 0  # This keeps the array alive until here.


@kernel
def _delta_rule(q, k, v, log_decay, beta, sizes, spans, states, y, rows, threads):
    _, key_size, heads, value_size, _ = sizes
    parts = _parts(rows * heads * key_size * value_size, threads)
    parallel(bind(_delta_heads, (q, k, v, log_decay, beta, sizes, spans, states, y)), parts, threads)


@inner
def _selective_panels(part, parts, job):
    x, dt, b, c, a, skip, dt_bias, limits, sizes, spans, states, y = job
    groups, size, group_channels, a_rows = sizes
    least, most = limits
    group_panels = (group_channels + LANES - 1) // LANES
    low, high = share(groups * group_panels, part, parts)
    for index in range(spans.shape[1]):
        span = _span_at(spans, index)
        for panel in range(low, high):
            group, own_panel = divmod(panel, group_panels)
            channel = group * group_channels + LANES * own_panel
            count = group_channels - LANES * own_panel
            state = _at(states, span.slot, panel * size * LANES)
            if span.position == 0:
                _clear(state, size * LANES)
            for row in range(span.row, span.row + span.length):
                step = activation(SOFTPLUS, load(_at(dt, row, channel), count) + load(dt_bias + 4 * channel, count))
                step = larger(least, if_below(most, step, most, step))
                value = load(_at(x, row, channel), count)
                write = floats(_at(b, row, group * size))
                read = floats(_at(c, row, group * size))
                output = value * load(skip + 4 * channel, count)
                decay = splat(1.0)
                for i in range(size):
                    if i < a_rows:
                        decay = exp(step * load(_at(a, i, channel), count))
                    updated = fma(step * value, write[i], load(state + VECTOR * i, LANES) * decay)
                    store(state + VECTOR * i, LANES, updated)
                    output = fma(updated, read[i], output)
                store(_at(y, row, channel), count, output)


@kernel
def _selective_scan(x, dt, b, c, a, skip, dt_bias, limits, sizes, spans, states, y, rows, threads):
    groups, size, group_channels, _ = sizes
    job = (x, dt, b, c, a, skip, dt_bias, limits, sizes, spans, states, y)
    parallel(bind(_selective_panels, job), _parts(rows * groups * size * group_channels, threads), threads)


def _matrix(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), 4 * x.stride(0)


def _checked(spans: Tensor, states: Tensor, y: Tensor) -> tuple[object, ...]:
    """The last arguments of each kernel, which checks nothing itself."""
    table = spans.numpy()
    fields = StateSpans._make(table)
    if fields.slot.min() < 0 or fields.slot.max() >= len(states) or fields.length.sum() != len(y):
        raise IndexError("the spans do not fit these states and rows")
    return table, _matrix(states), _matrix(y), len(y), torch.get_num_threads()


def convolve(x: Tensor, convolution: Convolution, spans: Tensor, states: Tensor) -> Tensor:
    x = with_dense_rows(x.float())
    y = torch.empty(x.shape, dtype=torch.float32)
    weight, bias, kind = convolution
    _convolve(_matrix(x), weight.data_ptr(), bias.data_ptr(), kind, *weight.shape, *_checked(spans, states, y))
    return y


def delta_rule(inputs: DeltaInputs, spans: Tensor, states: Tensor) -> Tensor:
    tensors = [with_dense_rows(tensor.float()) for tensor in inputs]
    y = torch.empty(inputs.v.shape, dtype=torch.float32)
    sizes = (*inputs.k.shape[1:], *inputs.v.shape[1:], inputs.log_decay.shape[2])
    _delta_rule(*map(_matrix, tensors), sizes, *_checked(spans, states, y))
    return y


def selective_scan(inputs: SelectiveInputs, weights: SelectiveWeights, spans: Tensor, states: Tensor) -> Tensor:
    tensors = [with_dense_rows(tensor.float()) for tensor in inputs]
    y = torch.empty(inputs.x.shape, dtype=torch.float32)
    _, groups, size = inputs.b.shape
    sizes = (groups, size, y.shape[1] // groups, len(weights.a))
    constants = (_matrix(weights.a), weights.skip.data_ptr(), weights.dt_bias.data_ptr(), weights.dt_limits)
    _selective_scan(*map(_matrix, tensors), *constants, sizes, *_checked(spans, states, y))
    return y


KERNELS = RecurrentKernels(convolve, delta_rule, selective_scan, activated)

# mypy: allow-untyped-defs
"""What happens to a row between two linear layers: norms, activations, rotary embeddings and residual sums.

`kernels/rowwise.py` has the same functions in plain torch. Here a matrix is (address, bytes between rows).

Torch's own activations use other code for the tail of a tensor, and for the tail of each thread's share. So their bits
depend on where a row lies in the batch. These kernels run the same instructions on every value.
"""

import numpy as np
import torch

from rayresume.kernels.cpu.native import inner, kernel
from rayresume.kernels.cpu.simd import LANES, exp, fma, if_below, larger, load, splat, store, total, where_lane_below
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.rowwise import ACTIVATIONS, GELU, GELU_TANH, QUICK_GELU, RELU, SIGMOID

SMALL = 1 << 14  # This many floats, or fewer, are not worth a second thread.
SOFTPLUS = len(ACTIVATIONS)  # one more kind. Torch's own has the same bits in any batch on a GPU, but not here.


@inner
def _normalize(part, parts, job):
    """A sum is 16 partial sums, which are added up at the end. Its order depends on the width alone."""
    x, y, rows, heads, width, weight, bias, eps, centered = job
    x_address, x_row_bytes = x
    y_address, y_row_bytes = y
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for head in range(heads):
            source = x_address + row * x_row_bytes + 4 * head * width
            target = y_address + row * y_row_bytes + 4 * head * width

            mean = np.float32(0)
            if centered:
                sums = splat(0.0)
                for i in range(0, width, LANES):
                    sums = sums + load(source + 4 * i, width - i)
                mean = total(sums) / np.float32(width)

            squares = splat(0.0)
            for i in range(0, width, LANES):
                deviation = load(source + 4 * i, width - i) - mean
                # The lanes past the end must add nothing.
                deviation = where_lane_below(width - i, deviation, 0.0)
                squares = fma(deviation, deviation, squares)
            variance = total(squares) / np.float32(width)
            scale = np.float32(1) / np.sqrt(variance + np.float32(eps))

            for i in range(0, width, LANES):
                deviation = load(source + 4 * i, width - i) - mean
                value = deviation * scale * load(weight + 4 * i, width - i)
                if bias:
                    value = value + load(bias + 4 * i, width - i)
                store(target + 4 * i, width - i, value)


@kernel
def normalize(x, y, rows, heads, width, weight, bias, eps, centered, threads):
    """RMS norm, or layer norm if `centered`, over the last dimension of `[rows, heads, width]`. `bias` may be 0."""
    job = (x, y, rows, heads, width, weight, bias, eps, centered)
    parts = threads if rows * heads * width > SMALL else 1
    parallel(bind(_normalize, job), parts, threads)


@inner
def _softplus(x):
    """`log(1 + exp(x))` is `max(x, 0) + log(1 + u)`, with u below 1. That logarithm is `2 * atanh(u / (2 + u))`."""
    u = exp(0.0 - larger(0.0 - x, x))
    s = u / (2.0 + u)
    series = splat(2 / 15)
    for power in (13, 11, 9, 7, 5, 3, 1):
        series = fma(series, s * s, 2 / power)
    return fma(series, s, larger(0.0, x))


@inner
def activation(kind, x):
    if kind == SOFTPLUS:
        return _softplus(x)
    if kind == RELU:
        return larger(0.0, x)
    if kind == GELU:  # The error function is formula 7.1.26 of Abramowitz and Stegun.
        magnitude = larger(0.0 - x, x)
        t = 1.0 / fma(magnitude, 0.3275911 / np.sqrt(2.0), 1.0)
        p = fma(t, 1.061405429, -1.453152027)
        p = fma(p, t, 1.421413741)
        p = fma(p, t, -0.284496736)
        p = fma(p, t, 0.254829592)
        tail = 0.5 * p * t * exp(-0.5 * x * x)  # the normal distribution's mass above |x|
        return x * if_below(x, 0.0, tail, 1.0 - tail)

    # The other kinds all have the form `numerator / (1 + exp(x * slope))`.
    if kind == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        slope = fma(x * x, -0.044715 * np.sqrt(8 / np.pi), -np.sqrt(8 / np.pi))
    else:
        slope = splat(-1.702 if kind == QUICK_GELU else -1.0)
    numerator = splat(1.0) if kind == SIGMOID else x
    return numerator / (1.0 + exp(x * slope))


@inner
def _activate(part, parts, job):
    kind, x, times, y, rows, width = job
    x_address, x_row_bytes = x
    times_address, times_row_bytes = times
    y_address, y_row_bytes = y
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for i in range(0, width, LANES):
            value = activation(kind, load(x_address + row * x_row_bytes + 4 * i, width - i))
            if times_address:
                value = value * load(times_address + row * times_row_bytes + 4 * i, width - i)
            store(y_address + row * y_row_bytes + 4 * i, width - i, value)


@kernel
def activate(kind, x, times, y, rows, width, threads):
    """`y = activation(x) * times`. If the address of `times` is 0, then `y = activation(x)`."""
    job = (kind, x, times, y, rows, width)
    parts = threads if rows * width > SMALL else 1
    parallel(bind(_activate, job), parts, threads)


def activated(kind: int, x: torch.Tensor, times: torch.Tensor | None = None) -> torch.Tensor:
    """`activate` for tensors. If there is a `times`, it and `x` are columns of one float32 matrix."""
    y = torch.empty(x.shape, dtype=torch.float32)
    if not x.numel():
        return y
    width = x.shape[-1] if x.ndim else 1
    if times is None:
        x = x.float().contiguous()
    row_bytes = 4 * (width if times is None else x.stride(0))
    factors = (0 if times is None else times.data_ptr(), row_bytes)
    rows = x.numel() // width
    activate(kind, (x.data_ptr(), row_bytes), factors, (y.data_ptr(), 4 * width), rows, width, torch.get_num_threads())
    return y


@inner
def _rotate(part, parts, job):
    x, rows, heads, size, cos, sin, width = job
    x_address, x_row_bytes = x
    half = width // 2
    first_row, stop_row = share(rows, part, parts)
    for row in range(first_row, stop_row):
        for head in range(heads):
            for i in range(0, half, LANES):
                at = x_address + row * x_row_bytes + 4 * (head * size + i)
                angle = 4 * (row * width + i)
                count = half - i
                low = load(at, count)
                high = load(at + 4 * half, count)
                store(at, count, low * load(cos + angle, count) - high * load(sin + angle, count))
                angle += 4 * half
                store(at + 4 * half, count, high * load(cos + angle, count) + low * load(sin + angle, count))


@kernel
def rotate(x, rows, heads, size, cos, sin, width, threads):
    """Rotary embedding of `[rows, heads, size]` in place. It turns the first `width` floats of each head.

    Float i is paired with float i + width / 2. `cos` and `sin` are the addresses of `[rows, width]`. There is no fused
    multiply-add, so the result rounds as transformers' `x * cos + rotate_half(x) * sin` does.
    """
    parts = threads if rows * heads * width > SMALL else 1
    parallel(bind(_rotate, (x, rows, heads, size, cos, sin, width)), parts, threads)


@inner
def _add(part, parts, job):
    a, b, y, rows, width = job
    a_address, a_row_bytes = a
    b_address, b_row_bytes = b
    y_address, y_row_bytes = y
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for i in range(0, width, LANES):
            left = load(a_address + row * a_row_bytes + 4 * i, width - i)
            right = load(b_address + row * b_row_bytes + 4 * i, width - i)
            store(y_address + row * y_row_bytes + 4 * i, width - i, left + right)


@kernel
def add(a, b, y, rows, width, threads):
    """`y = a + b`."""
    parallel(bind(_add, (a, b, y, rows, width)), threads if rows * width > SMALL else 1, threads)

# mypy: allow-untyped-defs
"""What happens to a row between two linear layers: norms, activations, rotary embeddings and residual sums.

Operands are (address, bytes a row). Torch's own activations use other code for the tail of a tensor and of each
thread's share, so their bits depend on where a row lies; these don't.
"""

import numpy as np

from rayresume.kernels.cpu.native import inner, kernel
from rayresume.kernels.cpu.simd import LANES, exp, first, fma, if_below, larger, load, splat, store, total
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.rows import GELU, GELU_TANH, QUICK_GELU, RELU, SIGMOID

SMALL = 1 << 14  # floats that are not worth a second thread


@inner
def _normalize(part, parts, job):
    x, y, rows, heads, width, weight, bias, eps, centered = job
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for head in range(heads):
            source, target = x[0] + row * x[1] + 4 * head * width, y[0] + row * y[1] + 4 * head * width
            mean, sums, squares = np.float32(0), splat(0.0), splat(0.0)
            if centered:
                for i in range(0, width, LANES):
                    sums = sums + load(source + 4 * i, width - i)
                mean = total(sums) / np.float32(width)
            for i in range(0, width, LANES):
                value = first(width - i, load(source + 4 * i, width - i) - mean, 0.0)
                squares = fma(value, value, squares)
            scale = np.float32(1) / np.sqrt(total(squares) / np.float32(width) + np.float32(eps))
            for i in range(0, width, LANES):
                value = (load(source + 4 * i, width - i) - mean) * scale * load(weight + 4 * i, width - i)
                store(target + 4 * i, width - i, value + load(bias + 4 * i, width - i) if bias else value)


@kernel
def normalize(x, y, rows, heads, width, weight, bias, eps, centered, threads):
    """RMS norm, or layer norm if `centered`, of each of a row's `heads` runs of `width`. `bias` may be 0."""
    job = (x, y, rows, heads, width, weight, bias, eps, centered)
    parallel(bind(_normalize, job), threads if rows * heads * width > SMALL else 1, threads)


@inner
def _activation(kind, x):
    if kind == RELU:
        return larger(0.0, x)
    if kind == GELU:  # Abramowitz and Stegun 7.1.26
        t = 1.0 / fma(larger(0.0 - x, x), 0.3275911 / np.sqrt(2.0), 1.0)
        p = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        tail = 0.5 * p * t * exp(-0.5 * x * x)
        return x * if_below(x, 0.0, tail, 1.0 - tail)
    if kind == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        slope = fma(x * x, -0.044715 * np.sqrt(8 / np.pi), -np.sqrt(8 / np.pi))
    else:
        slope = splat(-1.702 if kind == QUICK_GELU else -1.0)
    return (splat(1.0) if kind == SIGMOID else x) / (1.0 + exp(x * slope))


@inner
def _activate(part, parts, job):
    kind, x, times, y, rows, width = job
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for i in range(0, width, LANES):
            value = _activation(kind, load(x[0] + row * x[1] + 4 * i, width - i))
            if times[0]:
                value = value * load(times[0] + row * times[1] + 4 * i, width - i)
            store(y[0] + row * y[1] + 4 * i, width - i, value)


@kernel
def activate(kind, x, times, y, rows, width, threads):
    """`y = activation(x) * times`, where `times` may be at address 0."""
    parallel(bind(_activate, (kind, x, times, y, rows, width)), threads if rows * width > SMALL else 1, threads)


@kernel
def rotate(x, rows, heads, size, cos, sin, width):
    """In place, turn the first `width` of each head's `size` floats, pairing one half with the other.

    `cos` and `sin` are the addresses of `[rows, width]`. Rounds as `x * cos + rotate_half(x) * sin` does.
    """
    half = width // 2
    for row in range(rows):
        for head in range(heads):
            for i in range(0, half, LANES):
                at, angle, n = x[0] + row * x[1] + 4 * (head * size + i), 4 * (row * width + i), half - i
                a, b = load(at, n), load(at + 4 * half, n)
                store(at, n, a * load(cos + angle, n) - b * load(sin + angle, n))
                angle += 4 * half
                store(at + 4 * half, n, b * load(cos + angle, n) + a * load(sin + angle, n))


@kernel
def add(a, b, y, rows, width):
    for row in range(rows):
        for i in range(0, width, LANES):
            value = load(a[0] + row * a[1] + 4 * i, width - i) + load(b[0] + row * b[1] + 4 * i, width - i)
            store(y[0] + row * y[1] + 4 * i, width - i, value)

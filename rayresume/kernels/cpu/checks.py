"""Compares each CPU kernel with plain torch on this machine. An obstacle says why the kernels can't be used.

The kernels are imported inside the checks, so that a Numba that fails to load is one more obstacle.
"""

from functools import cache

import torch

from rayresume.kernels import rowwise
from rayresume.kernels.checks import attention_agrees, describe_failure, noise, quantized_noise, recurrent_agrees
from rayresume.kernels.paged import AttentionKernel
from rayresume.kernels.quantized import Scheme


@cache
def obstacle() -> str | None:
    """Why the CPU kernels can't be used, or None once they are loaded and have passed."""
    try:
        from rayresume.kernels.cpu import native, thread_pool

        if native.OBSTACLE:
            return native.OBSTACLE
        thread_pool.start_helpers()
        if _linear_agrees() and _rows_agree() and _attention_agrees(torch.float32):
            return None
        return "they disagree with torch"
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


@cache
def quantized_obstacle(scheme: Scheme) -> str | None:
    try:
        return None if _quantized_agrees(scheme) else "the quantized one disagrees with torch"
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


@cache
def recurrent_obstacle() -> str | None:
    try:
        from rayresume.kernels.cpu.recurrent import KERNELS

        agrees = recurrent_agrees(KERNELS, torch.float32, torch.device("cpu"))
        return None if agrees else "the recurrent ones disagree with torch"
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


@cache
def takes_cache(cache_dtype: torch.dtype) -> bool:
    """Whether the attention kernel is right with such a cache. Call it only if there is no obstacle."""
    return cache_dtype is torch.float32 or _attention_agrees(cache_dtype)


def attention_kernel() -> AttentionKernel:
    from rayresume.kernels.cpu.attention import attend
    from rayresume.kernels.cpu.kv_cache import allocate

    return AttentionKernel(allocate, attend, exact=True)


def _attention_agrees(cache_dtype: torch.dtype) -> bool:
    is_paired = cache_dtype is torch.bfloat16
    return attention_agrees(
        attention_kernel(),
        key_size=10 if is_paired else 9,
        value_size=20,
        dtype=torch.float32,
        cache_dtype=cache_dtype,
        device=torch.device("cpu"),
    )


def _quantized_agrees(scheme: Scheme) -> bool:
    from rayresume.kernels.cpu.quantized_linear import QuantizedPanels

    x = noise(7, 208)
    weight = quantized_noise(scheme, 83, 208)
    panels = QuantizedPanels.pack(weight)
    expected = x @ weight.dequantized().T
    together = panels.linear(x)
    alone = torch.cat([panels.linear(row) for row in x.split(1)])
    is_close = (together - expected).norm() < 0.01 * expected.norm()  # the kernel rounds its inputs to 8 bits
    return torch.equal(together, alone) and bool(is_close)


def _linear_agrees() -> bool:
    from rayresume.kernels.cpu.linear import FORMS, PairedPanels, Panels

    x = noise(7, 53)
    bias = noise(83)
    cases = [(Panels, dtype, x) for dtype in FORMS] + [(PairedPanels, torch.bfloat16, x.bfloat16().float())]
    for kind, dtype, multiplied in cases:
        weight = noise(83, 53, seed=1).to(dtype)
        panels = kind.pack(weight)
        if not torch.equal(panels.rows(torch.arange(83)), weight.float()):
            return False
        together = panels.linear(x, bias)
        alone = torch.cat([panels.linear(row, bias) for row in x.split(1)])
        expected = multiplied @ weight.float().T + bias
        if not (torch.equal(together, alone) and torch.allclose(alone, expected, atol=1e-4)):
            return False
    return True


def _rows_agree() -> bool:
    """Check a norm, a rotary embedding, a gated activation and a residual sum, one after the other."""
    from rayresume.kernels.cpu import rowwise as cpu_rows

    count = 3
    width = 38
    x = noise(count, width)
    weight = noise(width)
    cos = noise(count, width, seed=1)
    sin = noise(count, width, seed=2)

    y = torch.empty_like(x)
    source = (x.data_ptr(), 4 * width)  # an address, and the bytes from one row to the next
    target = (y.data_ptr(), 4 * width)
    cpu_rows.normalize(source, target, count, 1, width, weight.data_ptr(), 0, 1e-5, False, 1)
    cpu_rows.rotate(target, count, 1, width, cos.data_ptr(), sin.data_ptr(), width, 1)
    cpu_rows.activate(rowwise.SILU, target, source, target, count, width, 1)
    cpu_rows.add(target, source, target, count, width, 1)

    normed = torch.rms_norm(x, (width,), weight, 1e-5)
    turned = rowwise.rotate(normed[:, None], cos, sin)[:, 0]
    return torch.allclose(y, torch.nn.functional.silu(turned) * x + x, atol=1e-4)

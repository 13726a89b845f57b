"""Before a kernel is trusted, it is compared with plain torch on this very machine.

Numba is imported on demand, as a GPU stage has no use for it. `cuda/checks.py` has the GPU's checks.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch

from rayresume.core.options import Window
from rayresume.kernels import reference
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized import FP8, Scheme, pack
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.rows import SILU

logger = logging.getLogger("rayresume")

Attend = Callable[
    [torch.Tensor, torch.Tensor, AttentionMetadata, torch.Tensor, torch.Tensor, torch.Tensor, AttentionOptions],
    torch.Tensor,
]
Allocate = Callable[[int, int, int, int, torch.dtype, torch.device], tuple[torch.Tensor, torch.Tensor]]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """The same numbers in every process, drawn without touching torch's global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def quantized_noise(scheme: Scheme, width: int, depth: int, seed: int = 0) -> QuantizedTensor:
    """Every code, under scales that bring the largest weights to about 0.1."""
    codes = (noise(width, depth, seed=seed) * 1000).long().remainder(1 << scheme.bits).byte()
    codes[(codes & 127 == 127) & (scheme.encoding == FP8)] = 0  # which are not numbers
    scales, zeros = noise(2, width, scheme.groups(depth), seed=seed + 1)
    scales = (1 + scales / 8) / 10 / (448 if scheme.encoding == FP8 else 1 << scheme.bits - 1)
    return QuantizedTensor(pack(scheme, codes, scales, zeros.round() if scheme.has_zeros else None), scheme, depth)


@cache
def cpu_quantized_obstacle(scheme: Scheme) -> str | None:
    try:
        from rayresume.kernels.cpu.quantized_linear import QuantizedPanels

        x, weight = noise(7, 208), quantized_noise(scheme, 83, 208)
        panels, expected = QuantizedPanels.pack(weight), x @ weight.dequantized().T
        together, alone = panels.linear(x), torch.cat([panels.linear(row) for row in x.split(1)])
        is_close = (together - expected).norm() < 0.01 * expected.norm()  # inputs are rounded to 8 bits
        return None if torch.equal(together, alone) and is_close else "the quantized one disagrees with torch"
    except Exception as error:  # as below
        return describe_failure(error)


@cache
def cpu_obstacle() -> str | None:
    """Why the CPU kernels can't be used, or None once they are loaded and have passed."""
    try:
        from rayresume.kernels.cpu import attention as cpu_attention
        from rayresume.kernels.cpu import native, thread_pool

        if native.OBSTACLE:
            return native.OBSTACLE
        thread_pool.start_helpers()
        sizes = (2, 9, 20, torch.float32, torch.device("cpu"))
        if _linear_agrees() and _rows_agree() and attention_agrees(cpu_attention.attend, reference.allocate, *sizes):
            return None
        return "they disagree with torch"
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


def describe_failure(error: Exception) -> str:
    logger.debug("A kernel failed to load", exc_info=error)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def attention_agrees(
    attend: Attend,
    allocate: Allocate,
    kv_heads: int,
    key_size: int,
    value_size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """On a prefill, a decode beside another prefill, and decodes alone; plainly, in a window and with every option.

    The last decodes are far enough on to be split over keys.
    """
    heads, tables = 3 * kv_heads, [[4, 0, 2, *range(5, 20)], [1]]
    sinks = noise(heads).to(device)
    for rule, window in (
        (AttentionOptions(key_size**-0.5), None),
        (AttentionOptions(key_size**-0.5), Window(21, sink=3)),
        (AttentionOptions(key_size**-0.5, window=20, chunk=30, softcap=3.0, sinks=sinks), None),
    ):
        ours, theirs = (
            each(20, kv_heads, key_size, value_size, dtype, device) for each in (allocate, reference.allocate)
        )
        for seed, tensor in [*enumerate(ours), *enumerate(theirs)]:
            tensor.copy_(noise(*tensor.shape, seed=seed))
        for starts, stops in (([0], [40]), ([40, 0], [41, 3]), ([259, 3], [260, 4])):
            batch = AttentionMetadata(starts, stops, tables[: len(stops)], device, windows=[window] * len(stops))
            shapes = ((heads, key_size), (kv_heads, key_size), (kv_heads, value_size))
            q, k, v = (noise(batch.size, *shape, seed=i).to(device, dtype) for i, shape in enumerate(shapes))
            got, expected = attend(*ours, batch, q, k, v, rule), reference.attend(*theirs, batch, q, k, v, rule)
            if not torch.allclose(got, expected, rtol=0, atol=TOLERANCE[dtype]):
                return False
    return True


def _linear_agrees() -> bool:
    from rayresume.kernels.cpu.linear import FORMS, Panels

    x, bias = noise(7, 53), noise(83)
    for dtype in FORMS:
        weight = noise(83, 53, seed=1).to(dtype)
        panels = Panels.pack(weight)
        if not torch.equal(panels.rows(torch.arange(83)), weight.float()):
            return False
        together, alone = panels.linear(x, bias), torch.cat([panels.linear(row, bias) for row in x.split(1)])
        if not (torch.equal(together, alone) and torch.allclose(alone, x @ weight.float().T + bias, atol=1e-4)):
            return False
    return True


def _rows_agree() -> bool:
    from rayresume.kernels.cpu import rows as cpu_rows

    x, weight, cos, sin = noise(3, 38), noise(38), noise(3, 38, seed=1), noise(3, 38, seed=2)
    y = torch.empty_like(x)
    source, target = (x.data_ptr(), 4 * 38), (y.data_ptr(), 4 * 38)
    cpu_rows.normalize(source, target, 3, 1, 38, weight.data_ptr(), 0, 1e-5, False, 1)
    cpu_rows.rotate(target, 3, 1, 38, cos.data_ptr(), sin.data_ptr(), 38)
    cpu_rows.activate(SILU, target, source, target, 3, 38, 1)
    cpu_rows.add(target, source, target, 3, 38)
    normed = torch.rms_norm(x, (38,), weight, 1e-5)
    turned = normed * cos + torch.cat([-normed[:, 19:], normed[:, :19]], 1) * sin
    return torch.allclose(y, torch.nn.functional.silu(turned) * x + x, atol=1e-4)

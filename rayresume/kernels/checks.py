"""What the checks of all kernels share. Before a kernel is trusted, it is compared with plain torch on this machine.

The checks themselves are in `cpu/checks.py` and `cuda/checks.py`. Each returns an "obstacle": the reason why the
kernel can't be used, or None if it can.
"""

import logging

import torch

from rayresume.core.options import Window
from rayresume.kernels import reference
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import AttentionKernel
from rayresume.kernels.quantized import FP8, FP8_LARGEST, Scheme, pack
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.reference import AttentionOptions

logger = logging.getLogger("rayresume")

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

# The attention check runs two sequences, which have these block tables.
_NUM_BLOCKS = 20
_BLOCK_TABLES = [[4, 0, 2, *range(5, _NUM_BLOCKS)], [1]]
# Its steps, as the starts and the stops of their spans.
_STEPS = (
    ([0], [40]),  # a prefill
    ([40, 0], [41, 3]),  # a decode beside a prefill
    ([259, 3], [260, 4]),  # two decodes, of which one is far enough on to be split over its keys
)


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """The same random numbers in every process, drawn without touching torch's global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def quantized_noise(scheme: Scheme, width: int, depth: int, seed: int = 0) -> QuantizedTensor:
    """A random matrix that uses every code. Its scales bring the largest weights to about 0.1."""
    codes = (noise(width, depth, seed=seed) * 1000).long().remainder(1 << scheme.bits).byte()
    largest_code = 1 << (scheme.bits - 1)
    if scheme.encoding == FP8:
        codes[codes & 127 == 127] = 0  # these codes are NaN
        largest_code = FP8_LARGEST
    scales, zeros = noise(2, width, scheme.groups(depth), seed=seed + 1)
    scales = (1 + scales / 8) / 10 / largest_code
    words = pack(scheme, codes, scales, zeros.round() if scheme.has_zeros else None)
    return QuantizedTensor(words, scheme, depth)


def describe_failure(error: Exception) -> str:
    logger.debug("A kernel failed to load", exc_info=error)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def attention_agrees(
    kernel: AttentionKernel,
    key_size: int,
    value_size: int,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """Compare an attention kernel with the reference: plainly, under a sink window, and with every option."""
    tolerance = max(TOLERANCE[dtype], TOLERANCE.get(cache_dtype, 0))  # The products may be in the cache's dtype.
    kv_heads = 2
    heads = 3 * kv_heads
    plain = AttentionOptions(scale=key_size**-0.5)
    every_option = plain._replace(window=20, chunk=30, softcap=3.0, sinks=noise(heads).to(device))

    def cache_of_noise(allocated: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        for seed, tensor in enumerate(allocated):
            tensor.copy_(noise(*tensor.shape, seed=seed))
        return allocated

    for options, window in ((plain, None), (plain, Window(21, sink=3)), (every_option, None)):
        sizes = (_NUM_BLOCKS, kv_heads, key_size, value_size, cache_dtype, device)
        kernel_cache = cache_of_noise(kernel.allocate(*sizes))
        reference_cache = cache_of_noise(reference.allocate(*sizes))
        for starts, stops in _STEPS:
            count = len(stops)
            metadata = AttentionMetadata(starts, stops, _BLOCK_TABLES[:count], device, windows=[window] * count)
            q = noise(metadata.size, heads, key_size, seed=0).to(device, dtype)
            k = noise(metadata.size, kv_heads, key_size, seed=1).to(device, dtype)
            v = noise(metadata.size, kv_heads, value_size, seed=2).to(device, dtype)
            got = kernel.attend(*kernel_cache, metadata, q, k, v, options)
            expected = reference.attend(*reference_cache, metadata, q, k, v, options)
            if not torch.allclose(got, expected, rtol=0, atol=tolerance):
                return False
    return True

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
from rayresume.kernels.recurrent import (
    REFERENCE,
    Convolution,
    DeltaInputs,
    RecurrentKernels,
    SelectiveInputs,
    SelectiveWeights,
)
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.rowwise import SILU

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
# The steps of the recurrent check, as the fields of `StateSpans`: two prefills, and then a decode beside a chunk.
_STATE_STEPS = ([[0, 3], [3, 2], [2, 0], [0, 0]], [[0, 1], [1, 4], [0, 2], [2, 3]])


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


def recurrent_agrees(kernels: RecurrentKernels, dtype: torch.dtype, device: torch.device) -> bool:
    """Compare each operator with the reference, over two steps. The sizes are no multiples of a vector's."""
    rows = 5
    channels = 40

    def given(*shape: int, seed: int) -> torch.Tensor:
        return noise(rows, *shape, seed=seed).to(device, dtype)

    def weights(*shape: int, seed: int) -> torch.Tensor:
        return noise(*shape, seed=seed).to(device) / 2

    def agrees(name: str, state_shape: tuple[int, ...], *arguments: object) -> bool:
        pools = torch.ones(2, 3, *state_shape, device=device)
        for step in _STATE_STEPS:
            spans = torch.tensor(step, device=device)
            got = getattr(kernels, name)(*arguments, spans, pools[0]).float()
            expected = getattr(REFERENCE, name)(*arguments, spans, pools[1]).float()
            if not (got - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max():
                return False
        return True

    x = given(channels, seed=0)
    convolution = Convolution(weights(4, channels, seed=1), weights(channels, seed=2), SILU)
    results = [agrees("convolve", convolution.state_shape, x, convolution)]
    for decays in (1, 6):
        log_decay = -given(2, decays, seed=3).abs()
        beta = given(2, seed=4).sigmoid()
        delta = DeltaInputs(given(1, 6, seed=5), given(1, 6, seed=6), x.view(rows, 2, -1), log_decay, beta)
        results.append(agrees("delta_rule", delta.state_shape, delta))
        inputs = SelectiveInputs(x, given(channels, seed=7), given(2, 6, seed=8), given(2, 6, seed=9))
        a = -weights(decays, channels, seed=10).exp()
        constants = SelectiveWeights(a, weights(channels, seed=11), weights(channels, seed=12), (0.3, 1.5))
        results.append(agrees("selective_scan", inputs.state_shape, inputs, constants))
    return all(results)

"""Each Triton kernel is compared with plain torch on this very device. An obstacle says why one can't be used.

The kernels are imported inside the checks, so that a machine without Triton is one more obstacle.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from rayresume.kernels import rowwise
from rayresume.kernels.checks import (
    TOLERANCE,
    attention_agrees,
    describe_failure,
    noise,
    quantized_noise,
    recurrent_agrees,
)
from rayresume.kernels.paged import AttentionKernel
from rayresume.kernels.quantized import Scheme
from rayresume.kernels.rowwise import NormWeights

ROUNDED_TOLERANCE = 0.05  # of the outputs' norm. Rounding to FP8 moves an input by about 0.03.


@cache
def attention_obstacle(
    key_size: int, value_size: int, dtype: torch.dtype, cache_dtype: torch.dtype, device: torch.device
) -> str | None:
    def agrees() -> bool:
        return attention_agrees(attention_kernel(), key_size, value_size, dtype, cache_dtype, device)

    return _obstacle("attention", agrees)


def attention_kernel() -> AttentionKernel:
    from rayresume.kernels.cuda.attention import attend
    from rayresume.kernels.cuda.kv_cache import allocate

    return AttentionKernel(allocate, attend, exact=True, reads_values_in_keys=True)


@cache
def layer_obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    return (
        _obstacle("linear", _linear_agrees, dtype, device)
        or _obstacle("experts", _experts_agree, dtype, device)
        or _obstacle("row", _rows_agree, dtype, device)
    )


@cache
def recurrent_obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    def agrees() -> bool:
        from rayresume.kernels.cuda.recurrent import KERNELS

        return recurrent_agrees(KERNELS, dtype, device)

    return _obstacle("recurrent", agrees)


@cache
def quantized_obstacle(scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    def agrees() -> bool:
        from rayresume.kernels.cuda.linear import linear

        x = _rounded(5, 208, seed=0, dtype=dtype)
        weight = quantized_noise(scheme, 48, 208).like(dtype=dtype)
        got = linear(x.to(device, dtype), weight.to(device))
        expected = x @ weight.dequantized().float().T
        if scheme.rounds_inputs:
            return bool((got.cpu() - expected).norm() < ROUNDED_TOLERANCE * expected.norm())
        return _is_close(got, expected)

    return _obstacle("quantized", agrees)


@cache
def sampling_obstacle(device: torch.device) -> str | None:
    return _obstacle("sampling", _sampling_agrees, device)


def _obstacle(name: str, agrees: Callable[..., bool], *args: object) -> str | None:
    try:
        return None if agrees(*args) else f"the {name} kernel disagrees with torch"
    except (torch.AcceleratorError, torch.OutOfMemoryError):
        raise  # The device is at fault, so plain torch would fail too.
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


def _is_close(got: Tensor, expected: Tensor) -> bool:
    return torch.allclose(got.cpu().float(), expected, TOLERANCE[got.dtype], TOLERANCE[got.dtype])


def _rounded(*shape: int, seed: int, dtype: torch.dtype) -> Tensor:
    """Float32 noise with values that `dtype` holds exactly."""
    return noise(*shape, seed=seed).to(dtype).float()


def _linear_agrees(dtype: torch.dtype, device: torch.device) -> bool:
    """A stage later checks that every other size of batch gives the same bits."""
    from rayresume.kernels.cuda.linear import linear

    x = _rounded(19, 208, seed=0, dtype=dtype) / 4
    weight = _rounded(144, 208, seed=1, dtype=dtype) / 4
    bias = _rounded(144, seed=2, dtype=dtype) / 4
    got = linear(x.to(device, dtype), weight.to(device, dtype), bias.to(device, dtype))
    return _is_close(got, x @ weight.T + bias)


def _experts_agree(dtype: torch.dtype, device: torch.device) -> bool:
    from rayresume.kernels.cuda.experts import combine, group_by_expert
    from rayresume.kernels.cuda.linear import grouped_linear

    x = _rounded(19, 48, seed=0, dtype=dtype) / 4
    weights = _rounded(4, 32, 48, seed=1, dtype=dtype) / 4
    choices = torch.tensor([[3, row % 2] for row in range(19)])
    shares = noise(19, 2, seed=2)
    groups = group_by_expert(choices.to(device), len(weights))
    outputs = grouped_linear(x.to(device, dtype), weights.to(device, dtype), None, groups)
    got = combine(outputs, shares.to(device))
    return _is_close(got, torch.einsum("rd,rkwd,rk->rw", x, weights[choices], shares))


def _rows_agree(dtype: torch.dtype, device: torch.device) -> bool:
    from rayresume.kernels.cuda import rowwise as cuda_rows

    x, delta, angles = (_rounded(2, 48, seed=seed, dtype=dtype) for seed in range(3))
    device_x, device_delta, device_angles = (tensor.to(device, dtype) for tensor in (x, delta, angles))
    pairs = []  # what a kernel gave, and what torch gives

    for kind in rowwise.ACTIVATIONS:
        pairs.append((cuda_rows.activate(kind, device_x, device_delta), rowwise.activate(kind, x) * delta))

    rms_norm = NormWeights(noise(48), bias=None, eps=1e-5, centered=False)
    layer_norm = NormWeights(noise(48), bias=noise(48, seed=1), eps=1e-5, centered=True)
    for norm in (rms_norm, layer_norm):
        added, normed = cuda_rows.add_and_normalize(device_x, device_delta, norm.to(device))
        pairs.append((added, x + delta))
        pairs.append((normed, rowwise.normalize(x + delta, norm)))

    scales = noise(2, 24)
    heads = x.view(2, 2, 24)
    cos_and_sin = (device_angles[:, :16].contiguous(), device_angles[:, -16:].contiguous())
    turned = cuda_rows.normalize_and_rotate(device_x.view(heads.shape), 1, scales.to(device), 1e-5, cos_and_sin)
    normed = functional.rms_norm(heads, (24,), eps=1e-5) * scales
    pairs.append((turned, rowwise.rotate(normed, angles[:, :16], angles[:, -16:])))

    pairs.append((cuda_rows.row_sums(device_x), x.sum(1)))
    return all(_is_close(got, expected) for got, expected in pairs)


def _sampling_agrees(device: torch.device) -> bool:
    from rayresume.kernels.cuda.sampling import COLUMNS, sample

    # Five tokens have any probability. They lie in two of the kernel's passes over the vocabulary.
    first = COLUMNS - 3
    probabilities = torch.tensor([0.1, 0.0, 0.4, 0.2, 0.3], device=device)
    logits = functional.pad(probabilities, (first, 14)).log().repeat(6, 1)
    logits[5, 1] = torch.nan
    cases = [  # (temperature, top_k, top_p, min_p, the random number), and the token
        ((0, 0, 1, 0, 0), first + 2),
        ((1, 0, 1, 0, 0.05), first),
        ((1, 3, 1, 0, 0.05), first + 2),
        ((1, 0, 0.6, 0, 0.6), first + 4),
        ((1, 0, 1, 0.45, 0.5), first + 3),
        ((1, 0, 1, 0, 0.05), -1),  # the row with a NaN
    ]
    settings = torch.tensor([setting for setting, _ in cases], dtype=torch.float64, device=device).T.contiguous()
    expected = [token for _, token in cases]
    return sample(logits, settings).tolist() == sample(logits.half(), settings).tolist() == expected

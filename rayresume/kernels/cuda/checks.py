"""Each Triton kernel is compared with plain torch on this very device. An obstacle says why one can't be used.

The kernels are imported inside the checks, so that a machine without Triton is one more obstacle.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from rayresume.kernels import rows
from rayresume.kernels.checks import TOLERANCE, attention_agrees, describe_failure, noise, quantized_noise
from rayresume.kernels.quantized import Scheme
from rayresume.kernels.rows import NormWeights


@cache
def attention_obstacle(key_size: int, value_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    def agrees() -> bool:
        from rayresume.kernels.cuda.attention import allocate, attend

        return attention_agrees(attend, allocate, 2, key_size, value_size, dtype, device)

    return _obstacle("attention", agrees)


@cache
def layer_obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    checks = {"linear": _linear_agrees, "experts": _experts_agree, "row": _rows_agree}
    return next(filter(None, (_obstacle(name, check, dtype, device) for name, check in checks.items())), None)


@cache
def quantized_obstacle(scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    def agrees() -> bool:
        from rayresume.kernels.cuda.linear import linear

        x, weight = _rounded(5, 208, seed=0, dtype=dtype), quantized_noise(scheme, 48, 208).like(dtype=dtype)
        return _is_close(linear(x.to(device, dtype), weight.to(device)), x @ weight.dequantized().float().T)

    return _obstacle("quantized", agrees)


@cache
def sampling_obstacle(device: torch.device) -> str | None:
    return _obstacle("sampling", _sampling_agrees, device)


def _obstacle(name: str, agrees: Callable[..., bool], *args: object) -> str | None:
    try:
        return None if agrees(*args) else f"the {name} kernel disagrees with torch"
    except (torch.AcceleratorError, torch.OutOfMemoryError):
        raise  # the device's fault, which torch could not serve around
    except Exception as error:  # a compiler fails in many ways, and torch can serve instead
        return describe_failure(error)


def _is_close(got: Tensor, expected: Tensor) -> bool:
    return torch.allclose(got.cpu().float(), expected, TOLERANCE[got.dtype], TOLERANCE[got.dtype])


def _rounded(*shape: int, seed: int, dtype: torch.dtype) -> Tensor:
    return noise(*shape, seed=seed).to(dtype).float()


def _linear_agrees(dtype: torch.dtype, device: torch.device) -> bool:
    from rayresume.kernels.cuda.linear import TILES, linear

    shapes = (TILES[-1].rows + 3, 208), (144, 208), (144,)
    x, weight, bias = (_rounded(*shape, seed=i, dtype=dtype) / 4 for i, shape in enumerate(shapes))
    return all(
        _is_close(linear(*(each.to(device, dtype) for each in (part, weight, bias))), part @ weight.T + bias)
        for part in [x, *(x[: tile.rows - 1] for tile in TILES[:-1])]
    )


def _experts_agree(dtype: torch.dtype, device: torch.device) -> bool:
    from rayresume.kernels.cuda.experts import combine, group_by_expert
    from rayresume.kernels.cuda.linear import grouped_linear

    x, weights = _rounded(19, 48, seed=0, dtype=dtype) / 4, _rounded(4, 32, 48, seed=1, dtype=dtype) / 4
    choices, shares = torch.tensor([[3, row % 2] for row in range(19)]), noise(19, 2, seed=2)
    groups = group_by_expert(choices.to(device), len(weights))
    got = combine(grouped_linear(x.to(device, dtype), weights.to(device, dtype), None, groups), shares.to(device))
    return _is_close(got, torch.einsum("rd,rkwd,rk->rw", x, weights[choices], shares))


def _rows_agree(dtype: torch.dtype, device: torch.device) -> bool:
    from rayresume.kernels.cuda import rows as cuda_rows

    x, delta, angles = (_rounded(2, 48, seed=seed, dtype=dtype) for seed in range(3))
    own_x, own_delta, own_angles = (each.to(device, dtype) for each in (x, delta, angles))
    pairs = [(cuda_rows.activate(kind, own_x, own_delta), rows.activate(kind, x) * delta) for kind in rows.ACTIVATIONS]
    for norm in (NormWeights(noise(48), None, 1e-5, False), NormWeights(noise(48), noise(48, seed=1), 1e-5, True)):
        expected = (x + delta, rows.normalize(x + delta, norm))
        pairs += zip(cuda_rows.add_and_normalize(own_x, own_delta, norm.to(device)), expected, strict=True)
    scales, heads = noise(2, 24), x.view(2, 2, 24)
    own_turns = own_angles[:, :16].contiguous(), own_angles[:, -16:].contiguous()
    turned = cuda_rows.normalize_and_rotate(own_x.view(heads.shape), 1, scales.to(device), 1e-5, own_turns)
    normed = functional.rms_norm(heads, (24,), eps=1e-5) * scales
    pairs += [(turned, rows.rotate(normed, angles[:, :16], angles[:, -16:])), (cuda_rows.row_sums(own_x), x.sum(1))]
    return all(_is_close(*pair) for pair in pairs)


def _sampling_agrees(device: torch.device) -> bool:
    from rayresume.kernels.cuda.sampling import COLUMNS, sample

    first = COLUMNS - 3  # so that the five tokens lie in two of the kernel's passes
    logits = functional.pad(torch.tensor([0.1, 0.0, 0.4, 0.2, 0.3], device=device), (first, 14)).log().repeat(6, 1)
    logits[5, 1] = torch.nan
    cases = [(0, 0, 1, 0, 0), (1, 0, 1, 0, 0.05), (1, 3, 1, 0, 0.05), (1, 0, 0.6, 0, 0.6), (1, 0, 1, 0.45, 0.5)]
    settings = torch.tensor([*cases, cases[1]], dtype=torch.float64, device=device).T.contiguous()
    expected = [*(first + token for token in (2, 0, 2, 4, 3)), -1]
    return sample(logits, settings).tolist() == sample(logits.half(), settings).tolist() == expected

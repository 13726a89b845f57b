from functools import partial

import pytest
import torch
from torch.nn import functional

from rayresume.kernels import rowwise as reference
from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import rowwise as cpu_rows

ACTIVATIONS = {
    reference.SILU: functional.silu,
    reference.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    reference.GELU: functional.gelu,
    reference.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    reference.SIGMOID: torch.sigmoid,
    reference.RELU: torch.relu,
}


def at(x):
    return x.data_ptr(), 4 * x.stride(0)


def activate(kind, x, times=None, threads=1):
    y = torch.empty(x.shape)
    cpu_rows.activate(kind, at(x), (0, 0) if times is None else at(times), at(y), *x.shape, threads)
    return y


@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_activations_match_float64(kind):
    x = torch.cat([torch.linspace(-100, 100, 20001), noise(1000), torch.tensor([-1e10, 1e10, 1e-30, torch.nan])])[None]
    wanted = ACTIVATIONS[kind](x.double())
    torch.testing.assert_close(activate(kind, x).double(), wanted, rtol=3e-7, atol=3e-7, equal_nan=True)
    torch.testing.assert_close(activate(kind, x, x), activate(kind, x) * x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_an_activation_has_the_same_bits_in_a_tail(kind):
    x = noise(1, 37 * 1024) * 3
    assert torch.equal(activate(kind, x.view(-1, 37), threads=3).view(1, -1), activate(kind, x))


@pytest.mark.parametrize("width", [1, 7, 16, 83])
@pytest.mark.parametrize("centered", [False, True])
def test_norms_of_heads_match_float64_and_leave_the_rest(width, centered):
    x, weight, bias = noise(130, 2 * width + 3) + 1, noise(width, seed=1), noise(width, seed=2)
    heads = x[:, :-3].double().view(-1, 2, width)
    plain = functional.layer_norm(heads, [width], eps=1e-3) if centered else torch.rms_norm(heads, [width], eps=1e-3)
    wanted = torch.cat([(plain * weight + bias * centered).flatten(1), x[:, -3:]], 1)
    cpu_rows.normalize(at(x), at(x), 130, 2, width, weight.data_ptr(), bias.data_ptr() * centered, 1e-3, centered, 2)
    torch.testing.assert_close(x.double(), wanted, rtol=0, atol=3e-6)


@pytest.mark.parametrize(("size", "width"), [(64, 64), (38, 38), (21, 6)])
def test_rotation_has_torchs_bits(size, width):
    x, cos, sin = noise(5, 3, size), noise(5, 1, width, seed=1), noise(5, 1, width, seed=2)
    a, b = x[..., :width].chunk(2, -1)
    wanted = torch.cat([x[..., :width] * cos + torch.cat([-b, a], -1) * sin, x[..., width:]], -1)
    cpu_rows.rotate(at(x), 5, 3, size, cos.data_ptr(), sin.data_ptr(), width, 1)
    assert torch.equal(x, wanted)


def test_a_sum_stops_at_the_end_of_each_row():
    a, b, y = noise(3, 19), noise(3, 32, seed=1), torch.zeros(3, 20)
    cpu_rows.add(at(a), at(b), at(y), 3, 19, 1)
    assert torch.equal(y, functional.pad(a + b[:, :19], (0, 1)))

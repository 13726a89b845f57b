import os
import subprocess
import sys

import pytest
import torch

from rayresume.errors import ModelError
from rayresume.kernels.checks import noise, quantized_noise
from rayresume.kernels.cpu import checks, native
from rayresume.kernels.cpu.quantized_linear import QuantizedPanels
from rayresume.kernels.quantized import FP8, INT4, ON_LOAD, Scheme, pack
from rayresume.kernels.quantized_tensor import QuantizedTensor
from tests.quantized import SCHEMES


@pytest.fixture(autouse=True)
def kernels():
    assert checks.obstacle() is None


def rounded_inputs(x):
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    size = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * (torch.tensor(127.0) / size)).round().double() * size / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("is_reordered", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_product_is_right_and_gives_a_row_the_same_bits_in_any_batch(scheme, is_reordered):
    x, bias, in_turn = noise(45, 331), noise(211), quantized_noise(scheme, 211, 331)
    order = noise(331).argsort() if is_reordered else torch.arange(331)
    weight = in_turn.like(order=order) if is_reordered else in_turn
    panels, inputs = QuantizedPanels.pack(weight), x[:, order]
    whole, inputs = panels.linear(x, bias), inputs.double() if scheme.encoding == FP8 else rounded_inputs(inputs)
    torch.testing.assert_close(whole.double(), inputs @ in_turn.dequantized().double().T + bias, atol=1e-5, rtol=0)
    for count in (0, 1, 2, 3, 4, 5, 7, 14):
        assert torch.equal(panels.linear(x[3 : 3 + count], bias), whole[3 : 3 + count])
    assert torch.equal(panels.rows(torch.tensor([210, 0])), weight.dequantized()[[210, 0]])
    assert torch.equal(weight.dequantized()[:, order], in_turn.dequantized())


def test_a_row_of_zeros_gives_the_bias_and_one_that_is_not_finite_shows_and_stays_alone():
    x, bias = noise(4, 64), noise(16)
    x[0], x[1, 40], x[2, 3] = 0, torch.nan, torch.inf
    y = QuantizedPanels.pack(quantized_noise(ON_LOAD["int8"], 16, 64)).linear(x, bias)
    assert torch.equal(y[0], bias) and y[1:3].isnan().all() and y[3].isfinite().all()


def test_the_start_up_check_notices_a_wrong_kernel(monkeypatch):
    right = QuantizedPanels.linear
    monkeypatch.setattr(QuantizedPanels, "linear", lambda *args: right(*args) * 1.05)
    assert "disagrees" in checks.quantized_obstacle.__wrapped__(ON_LOAD["int8"])


@pytest.mark.slow
@pytest.mark.skipif(not native.WIDE, reason="this CPU already runs the portable instructions")
def test_a_cpu_with_only_avx2_gets_the_same_bits(tmp_path):
    code = (
        "from tests.kernels.test_quantized import *; assert checks.obstacle() is None; print(native.VNNI, native.WIDE);"
        "print([QuantizedPanels.pack(quantized_noise(s, 83, 171)).linear(noise(7, 171)).tolist() for s in SCHEMES])"
    )
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    own, plain = (subprocess.check_output([sys.executable, "-c", code], env=os.environ | each) for each in ({}, avx2))
    assert plain.splitlines() == [b"False False", own.splitlines()[1]]


def test_every_fp8_code_has_torchs_value():
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]], dtype=torch.uint8)
    weight = QuantizedTensor(pack(Scheme(FP8), codes, torch.ones(1, 1)), Scheme(FP8), 254)
    assert torch.equal(weight.dequantized(), expected := codes.view(torch.float8_e4m3fn).float())
    assert torch.equal(QuantizedPanels.pack(weight).linear(torch.eye(254)).T, expected)


@pytest.mark.parametrize(("name", "error"), [("int8", 0.008), ("int4", 0.1), ("fp8", 0.03)])
def test_rounding_is_near_and_takes_rows_of_zeros(name, error):
    weight = noise(3, 50, 200)
    weight[1, 7] = 0
    rounded = QuantizedTensor.of(weight, ON_LOAD[name]).dequantized()
    assert 0 < (rounded - weight).norm() < error * weight.norm() and not rounded[1, 7].any()


@pytest.mark.parametrize(
    "operation",
    [
        lambda w: w[1][3:9, 96:170],
        lambda w: w[1:].mT[:, 64:, :7],
        lambda w: torch.cat([w, w], 1),
        lambda w: torch.cat([w.transpose(1, 2)] * 2, dim=-1),
        lambda w: torch.stack([w[2], w[0]]),
        lambda w: w.chunk(2, dim=1)[1],
        lambda w: w[torch.tensor(1)].T.contiguous().to(torch.bfloat16),
        lambda w: torch.nn.Parameter(w, requires_grad=False).detach().clone(),
    ],
)
def test_a_weight_stays_packed_as_it_is_cut_and_joined(operation):
    weights = torch.stack([quantized_noise(Scheme(INT4, 64, has_zeros=True), 20, 171, seed) for seed in range(3)])
    assert torch.equal(operation(weights).dequantized(), operation(weights.dequantized()))


def test_any_other_operation_sees_the_values_and_an_impossible_cut_is_refused():
    weight = quantized_noise(ON_LOAD["int4"], 20, 96)
    assert torch.equal((weight * 2).flip(0), weight.dequantized().flip(0) * 2)
    with pytest.raises(ModelError, match="input 48 is inside a group"):
        weight[:, 48:]
    with pytest.raises(ModelError, match="act-order"):
        weight.like(order=torch.arange(96))[:, 32:]

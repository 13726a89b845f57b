"""The recurrent kernels of a CPU. tests/model/test_hybrids.py compares whole models with transformers."""

import pytest
import torch

from rayresume.kernels.checks import noise, recurrent_agrees
from rayresume.kernels.cpu.recurrent import KERNELS
from rayresume.kernels.cpu.rowwise import SOFTPLUS, activated
from rayresume.kernels.recurrent import NO_ACTIVATION, Convolution

CPU = torch.device("cpu")


def test_they_agree_with_torch():
    assert recurrent_agrees(KERNELS, torch.float32, CPU)


@pytest.mark.parametrize("name", ["convolve", "delta_rule", "selective_scan"])
def test_the_check_notices_a_kernel_that_forgets_its_state(name):
    def forgetful(*arguments):
        *others, states = arguments
        return getattr(KERNELS, name)(*others, states.clone())

    assert not recurrent_agrees(KERNELS._replace(**{name: forgetful}), torch.float32, CPU)


def test_softplus_keeps_its_digits_at_both_ends():
    x = torch.linspace(-80, 100, 5001)
    expected = torch.nn.functional.softplus(x.double(), threshold=200).float()
    torch.testing.assert_close(activated(SOFTPLUS, x), expected, rtol=1e-6, atol=0)


def test_a_slot_outside_the_pool_is_refused():
    convolution = Convolution(noise(4, 8), noise(8), NO_ACTIVATION)
    with pytest.raises(IndexError):
        KERNELS.convolve(noise(1, 8), convolution, torch.tensor([[0], [1], [2], [0]]), torch.zeros(2, 3, 8))

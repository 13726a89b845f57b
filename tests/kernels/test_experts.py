import pytest
import torch

from rayresume.kernels.checks import noise, quantized_noise
from rayresume.kernels.cpu.experts import GroupedLinear, combine, group_by_expert
from rayresume.kernels.cpu.linear import PairedPanels, Panels
from rayresume.kernels.cpu.quantized_linear import QuantizedPanels
from rayresume.kernels.quantized import ON_LOAD
from tests.kernels.threads import threads

EXPERTS, WIDTH, DEPTH, ROWS = 12, 45, 160, 200
PACKINGS = {
    "bfloat16 weights": lambda seed: Panels.pack(noise(WIDTH, DEPTH, seed=seed).bfloat16()),
    "bfloat16 arithmetic": lambda seed: PairedPanels.pack(noise(WIDTH, DEPTH, seed=seed)),
    "int4": lambda seed: QuantizedPanels.pack(quantized_noise(ON_LOAD["int4"], WIDTH, DEPTH, seed)),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_row_gets_the_weighted_sum_of_its_own_experts_in_any_batch(packing):
    matrices = [PACKINGS[packing](seed) for seed in range(EXPERTS)]
    biases, x = noise(EXPERTS, WIDTH), noise(ROWS, DEPTH, seed=1)
    shares, choices = noise(ROWS, EXPERTS - 1, seed=2).topk(3)  # The last expert gets no row.
    grouped = GroupedLinear(matrices, biases)

    def mixture(rows):
        groups = group_by_expert(choices[rows], EXPERTS)
        return combine(grouped(x[rows][groups.order // 3], groups), shares[rows], groups)

    with threads(2):
        whole = mixture(slice(None))
        assert torch.equal(mixture(slice(7, 8)), whole[7:8])
    by_expert = torch.stack([matrix.linear(x, bias) for matrix, bias in zip(matrices, biases, strict=True)], 1)
    chosen = by_expert.gather(1, choices[..., None].expand(-1, -1, WIDTH))
    torch.testing.assert_close(whole, (chosen * shares[..., None]).sum(1), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("choice", [-1, EXPERTS])
def test_an_expert_that_does_not_exist_is_refused(choice):
    with pytest.raises(IndexError, match="does not exist"):
        group_by_expert(torch.tensor([[0, choice]]), EXPERTS)

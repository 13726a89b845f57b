"""bfloat16 arithmetic on the CPU."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import attention, kv_cache, native
from rayresume.kernels.cpu.linear import Arena, PairedPanels, Panels
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions
from tests.kernels.cases import CASES, computed, expected
from tests.kernels.threads import threads

every_shape = pytest.mark.parametrize(("width", "depth"), [(1, 1), (1, 6), (15, 7), (161, 334), (70, 4099)])
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
attended = partial(computed, attention.attend, allocate=kv_cache.allocate, cache_dtype=torch.bfloat16)


def hard_to_round():
    """Ties, their neighbours, and the ends of the range."""
    upper = torch.arange(0x0100, 0x7F7F, 37, dtype=torch.int32) << 16
    bits = (upper[:, None] + torch.tensor([0, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).flatten()
    return torch.cat([bits.view(torch.float32), -bits.view(torch.float32), torch.tensor([torch.inf, 3.4e38])])


@every_shape
def test_a_product_is_one_chain_of_rounded_factors_with_the_upper_of_each_pair_first(width, depth):
    weight, bias, x = noise(width, depth, seed=1), noise(width, seed=2), noise(9, depth)
    wanted = bias.expand(9, -1)
    for k in sorted(range(depth), key=lambda k: k ^ 1):
        wanted = wanted + x[:, k, None].bfloat16().float() * weight[:, k].bfloat16().float()  # The product is exact.
    unaligned = torch.cat([torch.zeros(1), weight.flatten()]).bfloat16()[1:].view(width, depth)
    for layout in (weight, weight.bfloat16(), weight.bfloat16().T.contiguous().T, unaligned):
        assert torch.equal(PairedPanels.pack(layout).linear(x, bias), wanted)


@every_shape
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(width, depth):
    panels, x = PairedPanels.pack(noise(width, depth, seed=1)), noise(61, depth)
    alone = torch.cat([panels.linear(row) for row in x.split(1)])
    for count in (1, 2, 3):
        with threads(count):
            for rows in (2, 3, 4, 5, 6, 7, 13, 61):
                assert torch.equal(torch.cat([panels.linear(part) for part in x.split(rows)]), alone)


def test_inputs_and_the_cache_are_rounded_as_torch_rounds():
    x = hard_to_round()
    identity = PairedPanels.pack(torch.ones(1, 1))
    assert torch.equal(identity.linear(x[:, None])[:, 0], x.bfloat16().float())
    assert identity.linear(torch.tensor([-1], dtype=torch.int32).view(torch.float32)).isnan().all()

    cache = kv_cache.allocate(1, 1, 2, len(x), torch.bfloat16, torch.device("cpu"))
    zeros = torch.zeros(1, 1, 2)
    got = attention.attend(*cache, AttentionMetadata([0], [1], [[0]]), zeros, zeros, x[None, None], AttentionOptions(1))
    assert torch.equal(got.flatten(), x.bfloat16().float())  # A lone position takes its own value.


def test_neighbours_join_and_rows_are_read_back():
    weights, x = [noise(width, 9, seed=width).bfloat16() for width in (20, 3)], noise(4, 9)
    arena = Arena(sum(map(PairedPanels.size_of, weights)) + 1000)
    first, second = (PairedPanels.pack(weight, arena) for weight in weights)
    assert torch.equal(first.followed_by([second]).linear(x)[:, 32:35], second.linear(x))
    assert second.followed_by([Panels.pack(weights[1], arena)]) is None
    assert torch.equal(first.rows(torch.tensor([19, 0])), weights[0][[19, 0]].float())


@every_case
def test_attention_is_as_near_the_definition_as_its_rounding_allows(case):
    error = attended(case, 0).double() - expected(case)
    assert 1e-4 < error.norm() / expected(case).norm() < 5e-3


@every_case
def test_attention_depends_on_neither_chunks_neighbours_blocks_nor_threads(case):
    decoded = attended(case, 0, steps=[1])
    for count in (1, 2, 3):
        with threads(count):
            assert torch.equal(attended(case, count), decoded)


def results():
    product = PairedPanels.pack(noise(70, 333, seed=1)).linear(noise(13, 333))
    return [product, *(attended(case, 0) for case in CASES.values())]


@pytest.mark.slow
@pytest.mark.skipif(not native.BF16, reason="this CPU has no bfloat16 instructions to compare with")
def test_a_cpu_without_the_instructions_gives_the_same_bits(tmp_path):
    script = (
        "import sys, torch; from tests.kernels.test_bfloat16 import native, results;"
        "assert not native.WIDE; torch.save(results(), sys.argv[1])"
    )
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": tmp_path}
    subprocess.run([sys.executable, "-c", script, tmp_path / "results"], env=os.environ | avx2, check=True)
    assert all(map(torch.equal, torch.load(tmp_path / "results"), results()))

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import linear as cpu_linear
from rayresume.kernels.cpu import product
from rayresume.kernels.cpu.linear import FORMS, Arena, Panels
from tests.kernels.threads import threads

every_form = pytest.mark.parametrize("dtype", FORMS)
# The last is cut into blocks of depth and slabs of rows.
every_shape = pytest.mark.parametrize(("width", "depth"), [(1, 1), (15, 7), (16, 64), (161, 333), (70, 4099)])


@every_form
@every_shape
def test_it_matches_float64(dtype, width, depth):
    weight, bias, x = noise(width, depth, seed=1).to(dtype), noise(width, seed=2), noise(2, 31, depth)
    for layout in (weight, weight.T.contiguous().T):
        panels, wanted = Panels.pack(layout), x.double() @ weight.double().T
        torch.testing.assert_close(panels.linear(x).double(), wanted, rtol=0, atol=3e-7 * depth + 1e-6)
        torch.testing.assert_close(panels.linear(x, bias).double(), wanted + bias, rtol=0, atol=3e-7 * depth + 1e-6)


@every_form
@every_shape
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(dtype, width, depth):
    panels, bias, x = Panels.pack(noise(width, depth, seed=1).to(dtype)), noise(width, seed=2), noise(61, depth)
    with threads(1):
        alone = torch.cat([panels.linear(row, bias) for row in x.split(1)])
    for count in (1, 2, 3):
        with threads(count):
            for rows in (2, 3, 4, 5, 6, 7, 13, 61):
                assert torch.equal(torch.cat([panels.linear(part, bias) for part in x.split(rows)]), alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_weight_is_widened_exactly(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    weight = every[every.isfinite()][:, None]
    assert torch.equal(Panels.pack(weight).linear(torch.ones(1)), weight[:, 0].float())


@every_form
def test_rows_are_read_back_from_the_packed_form(dtype):
    weight, index = noise(37, 21).to(dtype), torch.tensor([[36, 0, 8], [7, 17, 17]])
    panels = Panels.pack(weight)
    assert torch.equal(panels.rows(index), weight[index].float())
    for outside in (37, -1):  # the first lies in the padding
        with pytest.raises(IndexError):
            panels.rows(torch.tensor([outside]))


def test_neighbours_in_an_arena_join_without_a_copy():
    weights, x = [noise(width, 9, seed=width).bfloat16() for width in (20, 16, 3)], noise(4, 9)
    arena = Arena(sum(map(Panels.size_of, weights)))
    a, b, c = (Panels.pack(weight, arena) for weight in weights)
    joined = a.followed_by([b, c])
    assert joined.data.data_ptr() == a.data.data_ptr()
    assert torch.equal(joined.linear(x)[:, 32:51], torch.cat([b.linear(x), c.linear(x)], 1))
    assert a.followed_by([c]) is None


def test_a_consumed_weight_is_packed_in_slabs(monkeypatch):
    monkeypatch.setattr(cpu_linear, "SLAB", 20_000)
    weight = noise(1001, 77).half()
    assert torch.equal(Panels.pack(weight.clone(), consume=True).data, Panels.pack(weight).data)


def test_inputs_of_another_shape_are_refused_and_empty_ones_are_not():
    panels = Panels.pack(noise(5, 8))
    assert panels.linear(torch.empty(0, 8)).shape == (0, 5)
    with pytest.raises(ValueError, match="does not fit"):
        panels.linear(noise(2, 7))
    with pytest.raises(ValueError, match="does not fit"):
        panels.linear(noise(2, 8), noise(4))


def test_callers_on_several_threads_share_the_helpers_safely():
    panels, inputs = Panels.pack(noise(512, 256)), [noise(3, 256, seed=seed) for seed in range(3)]

    def repeat(x, wanted):
        return all(torch.equal(panels.linear(x), wanted) for _ in range(500))

    with threads(2), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeat, inputs, [panels.linear(x) for x in inputs]))


@pytest.mark.skipif(not psutil.LINUX or len(os.sched_getaffinity(0)) < 2, reason="reads a helper's state from /proc")
def test_idle_helpers_go_to_sleep():
    with threads(2):
        Panels.pack(noise(512, 256)).linear(noise(64, 256))
    helpers = [psutil.Process(t.native_id) for t in threading.enumerate() if t.name == "rayresume-kernels"]
    assert helpers
    deadline = time.monotonic() + 60
    while any(helper.status() != psutil.STATUS_SLEEPING for helper in helpers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_the_tiles_of_other_machines_give_the_same_bits(tmp_path):
    """AVX-512's tile shapes on a machine without it, and AVX2's on one with it."""
    script = (
        "from rayresume.kernels.cpu import native; native.WIDE = not native.WIDE;"
        f"from rayresume.kernels.cpu import product; assert product.ROWS != {product.ROWS};"
        "import pytest; raise SystemExit(pytest.main())"
    )
    tests = [__file__, __file__.replace("linear", "attention"), "-k", "matches or any_threads or neither"]
    subprocess.run([sys.executable, "-c", script, *tests], env=os.environ | {"NUMBA_CACHE_DIR": tmp_path}, check=True)

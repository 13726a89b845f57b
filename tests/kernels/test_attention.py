import psutil
import pytest
import torch
from torch._subclasses import FakeTensorMode

from rayresume.kernels import checks, quantized_tensor, reference
from rayresume.kernels.cpu import attention as cpu_attention
from rayresume.kernels.cuda import checks as cuda_checks
from rayresume.kernels.cuda.backend import TritonBackend
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import KVPool, KVShape
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.selection import backend_for
from tests.kernels.cases import CASES, FP8, as_fp8, computed, every_finite_half, expected, with_rounded_cache
from tests.kernels.threads import threads

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def new_pool(blocks, dtype=torch.float32, device="cpu", backend=backend_for):
    device = torch.device(device)
    shape = KVShape(2, 8, 8)
    return KVPool(backend(device).attention(shape, dtype, dtype), blocks, shape, dtype, device)


def one_span(rows, dtype=torch.float32, device="cpu"):
    return [checks.noise(rows, heads, 8, seed=seed).to(device, dtype) for seed, heads in enumerate((4, 2, 2))]


@every_case
@pytest.mark.parametrize("attend", [reference.attend, cpu_attention.attend], ids=["torch", "numba"])
def test_it_matches_the_definition(attend, case):
    torch.testing.assert_close(computed(attend, case, 0).double(), expected(case), rtol=0, atol=5e-6)


@every_case
def test_bits_depend_on_neither_chunks_neighbours_blocks_nor_threads(case):
    with threads(1):
        decoded = computed(cpu_attention.attend, case, 0, steps=[1])
    for count in (1, 2, 3):
        with threads(count):
            assert torch.equal(computed(cpu_attention.attend, case, count), decoded)


@every_case
def test_an_fp8_cache_gives_the_bits_of_a_float32_one_that_holds_the_rounded_values(case):
    rounded = computed(with_rounded_cache(cpu_attention.attend), case, 0, steps=[1])
    assert torch.equal(computed(cpu_attention.attend, case, 1, cache_dtype=FP8), rounded)
    torch.testing.assert_close(computed(reference.attend, case, 0, cache_dtype=FP8), rounded, rtol=0, atol=1e-5)


def test_a_cpu_rounds_every_float16_to_fp8_as_torch_does():
    values = every_finite_half().float().view(-1, 1, 16)
    keys, cached = reference.allocate(len(values), 1, 16, 16, FP8, torch.device("cpu"))
    batch = AttentionMetadata([0] * len(values), [1] * len(values), [[block] for block in range(len(values))])
    got = cpu_attention.attend(keys, cached, batch, values * 0, values, values, AttentionOptions(1))
    assert torch.equal(got, as_fp8(values))  # a lone position takes its own value


def test_torch_attends_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(reference, "GATHERED", 64)
    case = CASES["grouped"]
    torch.testing.assert_close(computed(reference.attend, case, 1).double(), expected(case), rtol=0, atol=5e-6)


def test_a_copied_block_continues_like_its_source():
    pool = new_pool(2)
    assert pool.kernel.exact
    pool.attend(AttentionMetadata([0], [5], [[0]]), *one_span(5), AttentionOptions(1))
    pool.copy_blocks(torch.tensor([0]), torch.tensor([1]))
    source, copy = (
        pool.attend(AttentionMetadata([5], [6], [[block]]), *one_span(1), AttentionOptions(1)) for block in (0, 1)
    )
    assert torch.equal(source, copy)


def test_blocks_take_no_memory_until_written():
    new_pool(1)
    before = psutil.Process().memory_info().rss
    pool = new_pool(1 << 19)  # 1 GiB
    pool.attend(AttentionMetadata([0], [5], [[70_000]]), *one_span(5), AttentionOptions(1))
    assert psutil.Process().memory_info().rss - before < 50e6


def test_what_would_write_out_of_bounds_is_refused():
    pool = new_pool(2)
    with pytest.raises(ValueError, match="outside a pool"):
        pool.attend(AttentionMetadata([0], [5], [[2]]), *one_span(5), AttentionOptions(1))
    with pytest.raises(ValueError, match="do not fit 5 rows"):
        pool.attend(AttentionMetadata([0], [5], [[0]]), *one_span(4), AttentionOptions(1))
    with pytest.raises(ValueError, match="do not fit in 1 blocks"):
        AttentionMetadata([0], [17], [[0]])
    with pytest.raises(ValueError, match="outside a pool"):
        pool.attend(AttentionMetadata([0], [5], [[-1]]), *one_span(5), AttentionOptions(1))


def test_torch_attention_stays_on_its_device_and_never_reads_it_back():
    """Fake tensors have no values to read, and refuse to mix devices."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        pool = new_pool(4, torch.bfloat16, "meta")
        batch, sinks = AttentionMetadata([0, 20], [3, 21], [[0], [3, 1]], "meta"), torch.empty(4, device="meta")
        q, k, v = (torch.empty(4, heads, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2, 2))
        out = pool.attend(batch, q, k, v, AttentionOptions(1, window=4, chunk=8, softcap=2.0, sinks=sinks))
        with pytest.raises(RuntimeError, match="device"):
            pool.attend(batch, q, k, v, AttentionOptions(1, sinks=torch.empty(4)))
    assert (out.device.type, out.dtype, out.shape) == ("meta", torch.bfloat16, (4, 4, 8))


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (reference.attend, None),
        (lambda *args: reference.attend(*args) * 1.01, "kernel disagrees with torch"),
        (lambda *args: reference.attend(*args[:-1], args[-1]._replace(window=None)), "kernel disagrees with torch"),
        (lambda *args: 1 / 0, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_gpu_pool_falls_back_and_says_why(monkeypatch, attend, reason):
    cuda_attention = pytest.importorskip("rayresume.kernels.cuda.attention")
    monkeypatch.setattr(quantized_tensor, "LINEAR_KERNELS", {})  # which the backend adds to
    monkeypatch.setattr(cuda_attention, "attend", attend)
    monkeypatch.setattr(cuda_checks, "attention_obstacle", cuda_checks.attention_obstacle.__wrapped__)
    pool = new_pool(1, backend=TritonBackend)
    assert [reason in note for note in pool.kernel.notes] == ([True] if reason else [])
    got = pool.attend(AttentionMetadata([0], [1], [[0]]), *one_span(1), AttentionOptions(1))
    assert torch.equal(got, one_span(1)[2].repeat_interleave(2, 1))  # a lone position takes its own value

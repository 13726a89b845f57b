"""Each kernel's values, and that a row's bits depend on neither its batch nor the way it is computed."""

import math
from unittest import mock

import pytest
import torch
import transformers

from rayresume.kernels.checks import TOLERANCE, noise, quantized_noise
from rayresume.kernels.cuda import attention, checks, sampling
from rayresume.kernels.cuda.experts import group_by_expert
from rayresume.kernels.cuda.linear import grouped_linear, linear, linear_per_head
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.selection import backend_for
from rayresume.sample.draws import NUM_KERNEL_SETTINGS
from tests.gpu.recording import recorded
from tests.kernels.cases import CASES, Case, computed, expected
from tests.quantized import SCHEMES


def close(got, wanted):
    tolerance = TOLERANCE[got.dtype]
    torch.testing.assert_close(got.cpu().double(), wanted.cpu().double(), rtol=tolerance, atol=tolerance)


def test_the_start_up_checks_pass(device, dtype):
    assert len(sampling.SETTINGS) == NUM_KERNEL_SETTINGS
    assert checks.layer_obstacle(dtype, device) is checks.sampling_obstacle(device) is None
    assert checks.attention_obstacle(16, 16, dtype, device) is None


@pytest.mark.parametrize("kernel", ["linear.linear", "rowwise.row_sums", "experts.combine"])
def test_a_start_up_check_notices_a_wrong_kernel(device, dtype, monkeypatch, kernel):
    module, name = kernel.split(".")
    module = getattr(__import__("rayresume.kernels.cuda", fromlist=[module]), module)
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: right(*args) * 1.1)
    assert "disagrees with torch" in checks.layer_obstacle.__wrapped__(dtype, device)


@pytest.mark.parametrize(("width", "depth", "transposed"), [(77, 203, False), (64, 128, True)])
def test_a_product_gives_a_row_the_same_bits_in_any_batch(device, dtype, width, depth, transposed):
    x, weight, bias = (noise(*shape).to(device, dtype) / 4 for shape in [(150, depth), (width, depth), (width,)])
    weight = weight.T.contiguous().T if transposed else weight
    whole = linear(x, weight, bias)
    close(whole, x.double() @ weight.double().T + bias)
    for rows in (slice(149, 150), slice(3, 12), slice(100, 140)):
        assert torch.equal(linear(x[rows], weight, bias), whole[rows])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_quantized_weights_give_the_bits_of_their_dequantized_values(device, dtype, scheme):
    weights = torch.stack([quantized_noise(scheme, 40, 171, seed) for seed in range(3)]).to(device, dtype)
    x, bias = noise(20, 171).to(device, dtype), noise(40).to(device, dtype)
    assert torch.equal(linear(x, weights[1], bias), linear(x, weights[1].dequantized(), bias))
    assert checks.quantized_obstacle(scheme, dtype, device) is None
    backend_for(device)  # which gives quantized tensors their kernel
    with mock.patch.object(QuantizedTensor, "dequantized", side_effect=AssertionError):
        alone = torch.nn.functional.linear(x[3:4], weights[1])
    assert torch.equal(alone, linear(x, weights[1])[3:4])

    weights = weights.like(order=noise(3, 171).argsort().to(device))
    groups = group_by_expert(torch.tensor([[row % 3] for row in range(20)], device=device), 3)
    close(grouped_linear(x, weights, None, groups), grouped_linear(x, weights.dequantized(), None, groups))


def test_an_expert_gives_a_row_the_bits_of_a_plain_product_and_never_waits(device, dtype):
    x, weights, biases = (noise(*shape).to(device, dtype) / 4 for shape in [(90, 40), (5, 24, 40), (5, 24)])
    choices = torch.tensor([[4, 1 + row % 2] for row in range(90)], device=device)  # 0 and 3 get nothing
    for rows in (90, 1):
        with recorded() as recording:
            got = grouped_linear(x[:rows], weights, biases, group_by_expert(choices[:rows], 5)).view(rows, 2, 24)
        every = torch.stack([linear(x[:rows], *each) for each in zip(weights, biases, strict=True)], 1)
        assert torch.equal(got, every.take_along_dim(choices[:rows, :, None], 1)) and not recording.waits
    close(
        linear_per_head(x.view(18, 5, 40), weights),
        torch.einsum("rhd,hwd->rhw", x.view(18, 5, 40).float(), weights.float()),
    )


LATENT = Case(18, 1, 320, 136, (70,), {})


@pytest.mark.parametrize("case", [*CASES.values(), LATENT], ids=[*CASES, "latent"])
def test_attention_gives_the_same_bits_in_a_prefill_and_split_over_keys(device, dtype, case, monkeypatch):
    if device.type == "cpu":  # the interpreter is slow, so partitions are small
        monkeypatch.setattr(attention, "PARTITION", 64)
    short = 200 if case.window else 70  # so that a whole partition lies between the sink and the window
    case = case._replace(lengths=(short, 3) if device.type == "cpu" else (600, 3))
    whole = computed(attention.attend, case, 0, dtype, device, [1000], attention.allocate)
    close(whole, expected(case, dtype))
    with recorded() as recording:
        # After one long chunk, the last positions are decoded.
        assert torch.equal(computed(attention.attend, case, 0, dtype, device, None, attention.allocate), whole)
    assert "merge_kernel" in dict(recording.launches)


def drawn(logits, points, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    settings = torch.tensor([[temperature, top_k, top_p, min_p, point] for point in points], dtype=torch.float64)
    return sampling.sample(logits.expand(len(points), -1), settings.T.contiguous().to(logits.device)).tolist()


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 7}, {"top_p": 0.6, "temperature": 0.7}, {"top_k": 20, "top_p": 0.8, "min_p": 0.2}]
)
def test_a_draw_inverts_the_distribution_that_transformers_filters_leave(device, options, monkeypatch):
    monkeypatch.setattr(sampling, "COLUMNS", 64)
    scores = logits = noise(1, 150) * 2
    logits[0, 5] = -math.inf
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name in (name for name in warpers if name in options):
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(options[name])(None, scores)
    points = [1e-9, 0.13, 0.37, 0.62, 0.88, 1 - 1e-6]
    wanted = torch.searchsorted(scores[0].double().softmax(0).cumsum(0), torch.tensor(points, dtype=torch.float64))
    assert drawn(logits.to(device), points, **options) == wanted.tolist()


def test_ties_extremes_and_logits_that_are_not_finite(device, dtype):
    tied = torch.tensor([[1.0, 3.0, 3.0, 0.0]], device=device, dtype=dtype)
    assert drawn(tied, [0.9], temperature=0) == [1]
    assert drawn(tied, [0.1, 0.9], top_k=1) == drawn(tied, [0.1, 0.9], temperature=1e-20) == [1, 2]
    assert drawn(tied, [0.1, 0.99], temperature=1e20, top_k=3) == [0, 2]
    assert drawn(tied, [0.99], top_p=0.0) == drawn(tied, [0.99], min_p=1.0) == [2]
    for value in (math.nan, math.inf):
        assert drawn(tied.index_fill(1, torch.tensor([3], device=device), value), [0.5]) == [-1]
    assert drawn(tied - math.inf, [0.5]) == [-1]


def test_attention_reads_no_block_that_has_left_the_window(device, dtype):
    q, k, v = (noise(50, 1, 16).to(device, dtype) * scale for scale in (1, 0.5, 2))
    pool, rule = attention.allocate(5, 1, 16, 16, dtype, device), AttentionOptions(0.25, window=10)
    whole = attention.attend(*pool, AttentionMetadata([0], [50], [[0, 1, 2, 3]], device), q, k, v, rule)
    for each in pool:
        each[4] = torch.nan
    last = attention.attend(*pool, AttentionMetadata([49], [50], [[4, 4, 2, 3]], device), q[49:], k[49:], v[49:], rule)
    assert torch.equal(last, whole[49:])

"""Each kernel's values, and that a row's bits depend on neither its batch nor the way it is computed."""

import math
import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from rayresume.core.options import Window
from rayresume.kernels import reference
from rayresume.kernels.checks import TOLERANCE, noise, quantized_noise
from rayresume.kernels.cuda import attention, card, checks, kv_cache, rowwise, sampling, tuning
from rayresume.kernels.cuda.experts import group_by_expert
from rayresume.kernels.cuda.linear import grouped_linear, linear, linear_per_head, operands_of, with_tile
from rayresume.kernels.cuda.rounding import Rounding, rounded
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized import FP8, INT8, ON_LOAD, Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.rowwise import SIGMOID, NormWeights
from rayresume.kernels.selection import backend_for
from rayresume.sample.draws import NUM_KERNEL_SETTINGS
from tests.gpu.recording import recorded
from tests.kernels import cases
from tests.kernels.cases import CASES, Case, as_fp8, computed, every_finite_half, expected, with_rounded_cache
from tests.quantized import SCHEMES


def close(got, wanted):
    tolerance = TOLERANCE[got.dtype]
    torch.testing.assert_close(got.cpu().double(), wanted.cpu().double(), rtol=tolerance, atol=tolerance)


def test_the_start_up_checks_pass(device, dtype):
    assert len(sampling.SETTINGS) == NUM_KERNEL_SETTINGS
    assert checks.layer_obstacle(dtype, device) is checks.sampling_obstacle(device) is None
    assert checks.attention_obstacle(16, 16, dtype, dtype, device) is None
    assert checks.recurrent_obstacle(dtype, device) is None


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
    scheme = replace(scheme, rounds_inputs=False)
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


W8A8 = [ON_LOAD["int8"], ON_LOAD["fp8"], Scheme(FP8, 128, rounds_inputs=True), Scheme(INT8, 256, True, False, True)]


def rounded_by_torch(x, scheme):
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(
        1, (-1, 128) if scheme.group else (1, -1)
    )
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) * (1 / (448 if scheme.encoding == FP8 else 127))
    scales = scales.log2().ceil().exp2() if scheme.encoding == FP8 else scales
    codes = blocks * (1 / scales)
    codes = as_fp8(codes) if scheme.encoding == FP8 else codes.round()
    return (codes * scales).flatten(1)[:, : x.shape[1]]


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("scheme", W8A8, ids=str)
def test_an_8_bit_product_rounds_each_row_by_itself(device, dtype, scheme):
    weights = torch.stack([quantized_noise(scheme, 40, 300, seed) for seed in range(3)]).to(device, dtype)
    if operands_of(card.card_of(device), weights) is tuning.Operands.WIDENED:
        pytest.skip("this card has no such instruction")
    x = (noise(70, 300) * torch.logspace(-2, 1, 70)[:, None]).to(device, dtype)
    x[5] = 0
    bias = noise(40).to(device, dtype)
    whole = linear(x, weights[1], bias)
    close(whole, rounded_by_torch(x, scheme) @ weights[1].float().dequantized().T + bias)
    assert not torch.equal(whole, linear(x, weights[1].dequantized(), bias))
    for rows in (slice(69, 70), slice(3, 25)):
        assert torch.equal(linear(x[rows], weights[1], bias), whole[rows])

    groups = group_by_expert(torch.tensor([[2 * (row % 2), 1] for row in range(9)], device=device), 3)
    assert torch.equal(grouped_linear(x[:9], weights, bias.expand(3, -1), groups)[1::2], whole[:9])
    x[0, 7] = torch.nan
    assert linear(x[:2], weights[1]).isfinite().tolist() == [[False] * 40, [True] * 40]


@pytest.mark.parametrize("rounding", [Rounding(FP8, 0), Rounding(FP8, 128), Rounding(INT8, 0)], ids=str)
def test_a_norm_and_an_activation_round_their_outputs_as_a_separate_kernel_does(device, dtype, rounding):
    x = noise(3, 1100).to(device, dtype) - 3
    norm = NormWeights(noise(1100), noise(1100, seed=1), 1e-5, centered=False).to(device)
    for kernel in (partial(rowwise.normalize, x, norm), partial(rowwise.activate, SIGMOID, x)):
        fused = kernel(rounding=rounding)
        separate = rounded(kernel(), rounding)
        assert torch.equal(fused.scales, separate.scales)
        assert torch.equal(fused.codes.float(), separate.codes.float())


def test_a_card_without_fp8_arithmetic_widens_the_weights(device, dtype):
    weight = quantized_noise(ON_LOAD["fp8"], 40, 171).to(device, dtype)
    x = noise(5, 171).to(device, dtype)
    with mock.patch("rayresume.kernels.cuda.linear.card_of", lambda _: card.Card(80, 4)):
        assert torch.equal(linear(x, weight), linear(x, weight.dequantized()))


def test_every_float16_is_rounded_to_fp8_as_torch_does(device):
    x = every_finite_half().clamp(-447, 447).view(2, -1).to(device)
    codes, scales = rounded(x, Rounding(FP8, 0))
    assert scales.tolist() == [[1, 1]] and torch.equal(codes.float(), as_fp8(x.float()))


@pytest.mark.parametrize("scheme", [None, ON_LOAD["int4"], *W8A8[:3]], ids=str)
def test_every_tile_gives_the_same_bits(device, dtype, scheme):
    weight = (quantized_noise(scheme, 40, 300) if scheme else noise(40, 300)).to(device, dtype)
    x = noise(20, 300).to(device, dtype)
    here = card.card_of(device)
    tiles = tuning.linear_tiles(here, operands_of(here, weight))
    first, *others = (with_tile(tile, x, weight, None) for tile in tiles if not tuning.changes_instruction(here, tile))
    assert others and all(torch.equal(each, first) for each in others)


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
    whole = computed(attention.attend, case, 0, dtype, device, [1000], kv_cache.allocate)
    close(whole, expected(case, dtype))
    with recorded() as recording:
        # After one long chunk, the last positions are decoded.
        assert torch.equal(computed(attention.attend, case, 0, dtype, device, None, kv_cache.allocate), whole)
    assert "merge_kernel" in dict(recording.launches)


def test_attention_is_right_on_the_tiles_of_a_card_with_warp_groups(device, dtype, monkeypatch):
    monkeypatch.setattr(card, "STAND_IN", card.Card(90, 4))
    case = Case(8, 1, 16, 16, (150, 3), {})
    whole = computed(attention.attend, case, 0, dtype, device, [1000], kv_cache.allocate)
    close(whole, expected(case, dtype))
    assert torch.equal(computed(attention.attend, case, 0, dtype, device, None, kv_cache.allocate), whole)


@pytest.mark.parametrize("has_instructions", [True, False])
def test_an_fp8_cache_gives_the_bits_of_a_plain_one_that_holds_the_rounded_values(device, has_instructions):
    dtype = torch.float16  # in which it multiplies
    case = CASES["odd sizes"]._replace(lengths=(70, 3))
    plain = computed(with_rounded_cache(attention.attend), case, 0, dtype, device, [1000], kv_cache.allocate)
    with mock.patch.object(card.Card, "has_fp8", has_instructions and card.card_of(device).has_fp8):
        got = computed(attention.attend, case, 0, dtype, device, None, kv_cache.allocate, cases.FP8)
    assert torch.equal(got, plain)


@pytest.mark.parametrize("seed", range(6))
def test_a_split_reads_what_a_whole_program_does_under_any_windows(device, dtype, seed, monkeypatch):
    monkeypatch.setattr(attention, "PARTITION", 128)
    rng = random.Random(seed)
    stops = [rng.randint(1, 700) for _ in range(2)]
    windows = [Window(rng.choice([1, 60, 300]), rng.choice([0, 4, 130, 260])) for _ in stops]
    rule = AttentionOptions(0.25, window=rng.choice([None, 200, 500]), chunk=rng.choice([None, 450]))
    batch = AttentionMetadata([stop - 1 for stop in stops], stops, [range(44), range(44, 88)], device, (), windows)
    pool = kv_cache.allocate(88, 1, 16, 16, dtype, device)
    for number, each in enumerate(pool):
        each.copy_(noise(*each.shape, seed=number))
    q, k, v = noise(3, 2, 1, 16).to(device, dtype)
    # A partition that is merged but was never written would bring a NaN.
    q.new_empty = lambda *size, **kind: q.new_zeros(*size, **kind) + torch.nan
    split = attention.attend(*pool, batch, q, k, v, rule)
    close(split, reference.attend(*pool, batch, q, k, v, rule))
    monkeypatch.setattr(attention, "MOST_PARTIAL_BYTES", 0)
    assert torch.equal(attention.attend(*pool, batch, q, k, v, rule), split)


@pytest.mark.parametrize("capability", [89, 90])
def test_rows_in_a_bundle_have_the_bits_that_they_have_alone(device, dtype, capability, monkeypatch):
    monkeypatch.setattr(card, "STAND_IN", card.Card(capability, 2))
    rule = AttentionOptions(0.3, softcap=2.0, sinks=noise(6).to(device) if capability == 90 else None)
    spans = 6 if device.type == "cpu" else 400  # too many to be split
    with recorded() as recording:
        batch, together, alone = cases.together_and_alone(
            attention.attend, kv_cache.allocate, rule, random.Random(1), spans, (1,), dtype, device=device
        )
    launches = [name for name, _ in recording.launches if name == "attend_kernel"]
    assert batch.decode_sharing and len(launches) == 2 + spans
    assert torch.equal(together, alone)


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
    pool, rule = kv_cache.allocate(5, 1, 16, 16, dtype, device), AttentionOptions(0.25, window=10)
    whole = attention.attend(*pool, AttentionMetadata([0], [50], [[0, 1, 2, 3]], device), q, k, v, rule)
    for each in pool:
        each[4] = torch.nan
    last = attention.attend(*pool, AttentionMetadata([49], [50], [[4, 4, 2, 3]], device), q[49:], k[49:], v[49:], rule)
    assert torch.equal(last, whole[49:])

"""Whole stages on the GPU's path: fused layers, exact bits, and graphs that decode or fail."""

from unittest import mock

import pytest
import torch

from rayresume.core.options import Options
from rayresume.core.planning.sizing import Sizing
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span
from rayresume.kernels.cuda import attention, checks
from rayresume.kernels.cuda.graphs import GraphPool
from rayresume.model.fusion import cuda
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker.doctor import examine
from rayresume.worker.inspection import describe, open_speculator
from rayresume.worker.runner import cuda_graphs as decode
from tests.chain import load_stages, masked_logits, stock_model
from tests.gpu.recording import recorded
from tests.gpu.stages import TOKENS, assert_as_good_as_stock, assert_near_stock, decoding, logits_of
from tests.quantized import rounded_copy
from tests.speculators import fitted_heads, model_with_mtp, save_heads
from tests.tiny import LONGROPE, tiny_model

FUSED = ("llama", "qwen3", "gemma2", "gpt2", "mixtral", "qwen3_moe")
SLOW = ("qwen3", "gemma2", "gpt2", "deepseek_v3", "gpt_oss", "qwen3_moe")
EXACT = ("llama", "mixtral", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW))


pytestmark = pytest.mark.usefixtures("with_no_card")


@pytest.mark.parametrize("model_type", EXACT)
def test_a_replayed_graph_gives_the_bits_of_a_prefill_and_stock_logits(load, model_type, tmp_path, dtype):
    stages = load(model_type, [1])
    assert [stage.explicit_model is not None for stage in stages] == [model_type in FUSED] * 2
    whole = stages.logits([span_of(0, TOKENS[0], 0, 19), span_of(1, TOKENS[1], 0, 5)]).float().cpu()
    assert_as_good_as_stock(whole[:19], tmp_path, dtype)

    # One graph, replayed on other sequences and positions, of which one begins a block.
    for pieces, rows in (([(0, 15), (1, 2)], [15, 21]), ([(1, 4), (0, 16)], [23, 16])):
        got = stages.run([decoding(*piece, output_logits=True) for piece in pieces])
        assert torch.equal(logits_of(got), whole[rows])
    assert [(stage.info.exact, stage.info.notes, stage.has_graphs) for stage in stages] == [(True, (), True)] * 2


@pytest.mark.parametrize("kind", ["medusa", pytest.param("mtp", marks=pytest.mark.slow)])
def test_drafts_and_a_sink_window_run_in_a_graph_as_they_do_eagerly(kind, tmp_path, device, dtype):
    if kind == "mtp":
        model, speculator = model_with_mtp(tmp_path, "glm4_moe"), kind
    else:
        model = tiny_model(tmp_path, "llama", num_hidden_layers=1, eos_token_id=None)
        speculator = save_heads(tmp_path / "heads", fitted_heads(model, TOKENS[0]))
    config = {"dtype": str(dtype).removeprefix("torch."), "max_sequences": 4, "max_model_len": 512}
    (stage,) = stages = load_stages(
        model, device=str(device), speculator=open_speculator(open_source(model), speculator), **config
    )
    tokens = [token % 8 for token in TOKENS[0]]
    options = Options(seed=0, output_logits=True, max_attention_window_size=6, sink_token_length=2)
    stages.run([Span(0, SequenceInfo(options, PromptLayout(1)), tokens, 0, 15)])
    tokens[16:] = (
        stages.run([Span(0, SequenceInfo(options, PromptLayout(1)), tokens, 15, 16, samples=1)])[0].tokens[0],
        1,
        2,
    )
    checking = Span(0, SequenceInfo(options, PromptLayout(1)), tokens, 15, 19, samples=4)
    stage.drafter.policy.choose = lambda *_: stage.drafter.speculator.depth
    (replayed,), captured = stages.run([checking]), [shape.rows for shape in stage._graphs.shapes] == [16, 1, 4]
    stage._graphs = None
    assert captured and [replayed] == stages.run([checking]) and len(replayed.tokens) > 1 and replayed.drafts
    stock = masked_logits(model, tokens, 6, 2)[15]
    assert (logits_of([replayed])[0] - stock).abs().max() < 0.05 * stock.abs().max()


@pytest.mark.parametrize(
    "model_type",
    ["lfm2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_text", "jamba", "mamba2"))],
)
def test_a_hybrid_decodes_in_a_graph_with_the_bits_of_a_prefill(load, model_type, tmp_path, dtype):
    (stage,) = stages = load(model_type, num_hidden_layers=4)
    whole = stages.logits([span_of(0, TOKENS[0], 0, 7)]).float().cpu()
    stages.logits([span_of(key, TOKENS[key], 0, 5 - key) for key in range(3)])
    got = [stages.run([decoding(key, at - key, output_logits=True) for key in range(3)])[0] for at in (5, 6)]
    assert torch.equal(logits_of(got), whole[5:])
    expected = stock_logits(stock_model(tmp_path), TOKENS[0][:7])
    assert (whole - expected).norm() <= 0.05 * expected.norm()
    assert (stage.has_graphs, stage.info.exact, stage.info.notes) == (True, True, ())


@pytest.mark.parametrize("model_type", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_an_encoder_decoder_gives_the_same_bits_in_any_batch(model_type, tmp_path, device):
    depths = {"num_layers": 1, "num_decoder_layers": 1} if model_type == "t5" else {}
    stages = load_stages(tiny_model(tmp_path, model_type, **depths), device=str(device), dtype="float32")

    def piece(key, start, stop):
        return span_of(key, TOKENS[0], start, stop, prompt_length=15, encoder_length=14)

    whole = stages.logits([piece(0, 0, 17)]).cpu()
    torch.testing.assert_close(whole, stock_logits(stock_model(tmp_path), TOKENS[0][:17], 14), atol=2e-3, rtol=0)
    stages.logits([piece(1, 0, 15)])
    assert torch.equal(stages.logits([piece(1, 15, 16), piece(0, 16, 17)]).cpu(), whole[1:])
    assert stages[0].info.exact


def test_inexact_kernels_say_so_and_are_right(load, tmp_path, dtype):
    (stage,) = stages = load("llama", exact=False)
    stages.logits([span_of(0, TOKENS[0], 0, 18)])
    with recorded() as recording:
        stages.logits([span_of(1, TOKENS[1], 0, 2)])
    assert_as_good_as_stock(logits_of(stages.run([decoding(0, 18, output_logits=True)])), tmp_path, dtype)
    assert (stage.info.exact, stage.info.notes) == (False, ()) and "linear_kernel" not in dict(recording.launches)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_layer_takes_at_most_12_launches(load, model_type, monkeypatch):
    monkeypatch.setattr(attention, "PARTITION", 64)

    def launches(layers):
        stages = load(model_type, num_hidden_layers=layers)
        with recorded() as recording:
            stages.logits([span_of(0, TOKENS[0] * 4, 70, 71)])
        assert "merge_kernel" in dict(recording.launches)
        return len(recording.launches)

    assert launches(2) - launches(1) <= 12


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_p": 0.9}])
def test_a_decode_step_waits_once_and_chooses_what_an_eager_step_does(load, options):
    stages = load("llama", num_hidden_layers=1)
    prefills = [decoding(key, 8, **options) for key in range(3)]
    for span in prefills:
        span.start = 0
    expected = stages.run(prefills)
    stages.run([decoding(key, 7, **options) for key in range(3)])  # captures
    with recorded() as recording:
        assert stages.run([decoding(key, 8, **options) for key in range(3)]) == expected
    assert recording.waits == ["tolist"]


def baked(module, args, output, calls=iter(range(1000))):  # noqa: B008
    return output + next(calls)


@pytest.mark.parametrize(
    ("overrides", "hook", "reason"),
    [
        ({}, baked, "a replay differs"),
        ({}, lambda module, args, output: output if output.isfinite().all() else None, "without CUDA graphs"),
        (
            {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 8}},
            lambda *_: None,
            "rotary frequencies",
        ),
    ],
    ids=["a value baked in", "a wait", "longrope"],
)
def test_a_step_that_a_graph_cannot_repeat_runs_eagerly_with_a_warning(load, overrides, hook, reason):
    (stage,) = stages = load("llama", num_hidden_layers=1, **overrides)
    stages.logits([span_of(0, TOKENS[0], 0, 3)])
    stage.model.model.embed_tokens.register_forward_hook(hook)
    assert len(stages.run([decoding(0, 3)])[0].tokens) == 1
    assert not stage.has_graphs and reason in stage.info.notes[-1]


def test_a_capture_that_runs_out_of_memory_is_tried_again_later(load, monkeypatch):
    (stage,) = stages = load("llama", num_hidden_layers=1)
    stages.logits([span_of(0, TOKENS[0], 0, 3)])
    monkeypatch.setattr(decode, "FIRST_WAIT", 1)
    with mock.patch.object(GraphPool, "capture", side_effect=torch.OutOfMemoryError) as failing:
        eager = [stages.run([decoding(0, 3)]) for _ in range(2)]
    assert failing.call_count == 1 and not stage._graphs.shapes
    assert eager == [stages.run([decoding(0, 3)])] * 2
    assert stage._graphs.shapes and not stage.info.notes


def test_a_device_whose_bits_follow_the_batch_is_not_called_exact(load, monkeypatch):
    right = cuda.linear
    monkeypatch.setattr(cuda, "linear", lambda x, *args, **how: right(x, *args, **how) * (1 + (x.shape[-2] == 1) / 100))
    (stage,) = load("llama", num_hidden_layers=1)
    assert not stage.info.exact and "depend on its batch" in stage.info.notes[-1]


def test_without_its_kernels_a_stage_warns_and_is_right(load, monkeypatch, tmp_path, dtype):
    for check in ("layer_obstacle", "attention_obstacle"):
        monkeypatch.setattr(checks, check, lambda *_: "no compiler")
    (stage,) = stages = load("llama")
    assert (
        not (stage.info.exact or stage.has_graphs)
        and ["no compiler" in note for note in stage.info.notes] == [True] * 2
    )
    assert_as_good_as_stock(stages.logits([span_of(0, TOKENS[0], 0, 19)]), tmp_path, dtype)


def test_a_factor_too_close_to_1_for_16_bits_to_show_prevents_fusing(load):
    for factor, fused in ((1.0, True), (1.001, False)):
        (stage,) = load("granite", num_hidden_layers=1, residual_multiplier=factor)
        assert isinstance(stage.parts[0].modules[0].forward, FusedForward) == fused


@pytest.mark.slow
def test_the_doctor_finds_nothing_wrong(device):
    report = examine()[-1]
    assert {check.name for check in report.checks if check.ok} >= {"attention kernel", "batch invariance", "graphs"}
    assert all(check.ok for check in report.checks), report


@pytest.mark.parametrize(
    ("model_type", "quantization"),
    [
        ("llama", "int4"),
        ("llama", "fp8"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("gpt2", "fp8"), ("gpt_oss", "int8")]),
    ],
)
def test_a_quantized_stage_is_fused_exact_and_replayed(load, model_type, quantization, tmp_path, dtype):
    (stage,) = stages = load(model_type, quantization=quantization, num_hidden_layers=1, tie_word_embeddings=True)
    assert not stage.info.notes, stage.info.notes[0]
    assert isinstance(stage.parts[0].modules[0].forward, FusedForward) == (model_type in FUSED)
    whole = stages.logits([span_of(0, TOKENS[0], 0, 19)]).float().cpu()
    rounded = rounded_copy(tmp_path, quantization, tmp_path / "rounded", dtype)
    if quantization == "int4":
        assert_as_good_as_stock(whole, rounded, dtype)
    else:  # the inputs are rounded too
        assert_near_stock(whole, rounded, 0.1 if quantization == "fp8" else 0.03)
    assert torch.equal(logits_of(stages.run([decoding(0, 15, output_logits=True)])), whole[[15]])
    assert stage.info.exact and stage.has_graphs
    planned = Sizing(describe(open_source(tmp_path), quantization=quantization), 512, stage.info.dtype)
    assert stage.info.weight_bytes == pytest.approx(planned.weight_bytes(range(1)), rel=0.05)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_an_fp8_cache_is_exact_and_as_small_as_planned(load, model_type, tmp_path):
    (stage,) = stages = load(model_type, kv_cache_dtype="fp8", num_hidden_layers=1)
    whole = stages.logits([span_of(0, TOKENS[0], 0, 19)]).float().cpu()
    assert_near_stock(whole, tmp_path, 0.1)
    assert torch.equal(logits_of(stages.run([decoding(0, 15, output_logits=True)])), whole[[15]])
    planned = Sizing(describe(open_source(tmp_path)), 512, stage.info.dtype, kv_cache_dtype="fp8")
    assert stage.info.exact and stage.info.block_bytes == 16 * planned.kv_bytes(range(1))


@pytest.mark.parametrize(
    "overrides", [{}, pytest.param({"q_lora_rank": None, "rope_interleave": False}, marks=pytest.mark.slow)]
)
def test_a_layer_with_latent_attention_is_fused_and_keeps_its_latent_once(load, overrides, tmp_path, dtype):
    (stage,) = stages = load("deepseek_v3", num_hidden_layers=1, **overrides)
    assert isinstance(stage.parts[0].modules[0].forward, FusedForward)
    assert_as_good_as_stock(stages.logits([span_of(0, TOKENS[0], 0, 19)]), tmp_path, dtype)
    config = stage.model.config
    assert stage.info.block_bytes == 16 * dtype.itemsize * (config.kv_lora_rank + config.qk_rope_head_dim)

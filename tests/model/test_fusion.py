import copy
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.activations import ACT2FN

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu import checks
from rayresume.kernels.cpu import layer as cpu_layer
from rayresume.kernels.cpu.layer import CpuLayer
from rayresume.kernels.selection import backend_for
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.fusion.norms import Activation, Norm
from rayresume.model.fusion.optimize import ModelOptimizer
from rayresume.model.verify.tiny import randomize
from tests.chain import greedy, load_stages
from tests.kernels.threads import threads
from tests.tiny import tiny_config, tiny_model

ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 18}
FUSED = {
    "llama": ODD | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "vocab_size": 251},
    "qwen3": ODD,  # norms on heads
    "gemma2": ODD,  # norms after attention and the MLP, scaled by 1 + weight
    "phi3": {"partial_rotary_factor": 0.5},  # projections that come fused
    "gpt2": {"n_embd": 54, "n_head": 3},
    "qwen2_moe": {},  # experts, a router, and a sigmoid called as a function
    "qwen3_moe": {"moe_intermediate_size": 20},
}
UNFUSED = {
    "granite": {"residual_multiplier": 0.7},  # the modules of a Llama, but other arithmetic
    "helium": {},  # rotates neighbours
    "olmo": {"clip_qkv": 1e6},  # no parameter is left unpacked
    "gpt_oss": {},  # transposed experts
}
Optimized = namedtuple("Optimized", "exact notes")
IDS = torch.arange(3, 10)[None]


def attention(module, q, k, v, mask, scaling=None, **_):
    q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))  # torch's bits depend on the layout
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


AttentionInterface.register("test_fusion", attention)


def optimize(module, keep=(), probe=None):
    """Returns whether the module is exact, and the warnings."""
    optimizer = ModelOptimizer(module, backend_for(torch.device("cpu")), keep=keep)
    optimizer.attach_kernels()
    if probe:
        optimizer.fuse(probe)
    return Optimized(optimizer.exact, optimizer.notes)


def pair(model_type, dtype=torch.bfloat16, prepare=lambda model: None, keep=(), **overrides):
    """An optimized model, what `optimize` said, and the stock model in float32."""
    config = tiny_config(model_type, num_hidden_layers=2, **overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="test_fusion").eval().requires_grad_(False)
    randomize(model, 0)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    stock = copy.deepcopy(model).float()
    prepare(model)
    return model, optimize(model, keep, lambda: logits(model, IDS[:, :3])), stock


@torch.inference_mode()
def logits(model, ids=IDS):
    return model(ids, use_cache=False).logits


def blocks(model):
    return [module for module in model.modules() if isinstance(module.forward, FusedForward)]


def optimized_alone(module, width=37):
    return optimize(module.eval(), probe=lambda: module(noise(3, width)))


@pytest.fixture
def runs(monkeypatch):
    """An item for each run of a fused layer."""
    seen, run = [], CpuLayer.after_attention
    monkeypatch.setattr(CpuLayer, "after_attention", lambda *args: seen.append(1) or run(*args))
    return seen


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("model_type", FUSED)
def test_fused_layers_match_stock_and_give_the_bits_of_unfused_ones(model_type, runs):
    model, optimized, stock = pair(model_type, **FUSED[model_type])
    assert optimized == (True, ())
    runs.clear()
    fused = logits(model)
    assert len(runs) == 2
    torch.testing.assert_close(fused, logits(stock), rtol=1e-4, atol=1e-4)
    for layer in blocks(model):
        del layer.forward
    assert torch.equal(logits(model), fused)


@pytest.mark.parametrize("model_type", UNFUSED)
def test_other_layers_run_their_own_code_on_the_kernels(model_type):
    model, optimized, stock = pair(model_type, torch.float16, **UNFUSED[model_type])
    assert not blocks(model)
    assert optimized == (True, ())
    assert model.dtype == torch.float32
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)
    assert sum(p.nbytes for p in model.parameters()) < 0.6 * sum(p.nbytes for p in stock.parameters())


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_stages_run_their_layers_fused(model_type, runs, tmp_path):
    stages = load_stages(tiny_model(tmp_path, model_type), [1])
    runs.clear()
    greedy(stages, [5, 6, 7] * 30, 1)  # too many rows for all layers to go in one call
    assert len(runs) == 4


def test_a_step_that_the_check_would_not_trigger_still_prevents_fusing():
    def clamp_the_mlp(model):
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x, forward=mlp.forward: forward(x).clamp(max=1e6)

    model, optimized, _ = pair("llama", prepare=clamp_the_mlp)
    assert optimized.exact
    assert blocks(model) == [model.model.layers[1]]


def test_a_fused_layer_that_is_wrong_is_not_used(monkeypatch):
    monkeypatch.setattr(cpu_layer, "_addresses", lambda angles: (0, 0, 0))  # so it rotates nothing
    monkeypatch.setattr(checks, "obstacle", lambda: None)
    model, _, stock = pair("llama")
    assert not blocks(model)
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)


def test_kept_modules_are_still_called():
    name, calls = "model.layers.0.mlp.up_proj", []
    model, _, _ = pair("llama", keep=[name])
    model.get_submodule(name).register_forward_hook(lambda *args: calls.append(1))
    logits(model)
    assert calls == [1]
    assert blocks(model) == [model.model.layers[1]]


@torch.inference_mode()
def test_a_fused_layer_hands_over_calls_that_it_was_not_checked_for(runs):
    model, _, stock = pair("llama")
    assert blocks(model)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))  # with a cache
    model.set_attn_implementation("eager")
    runs.clear()
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)
    assert not runs
    model.set_attn_implementation("test_fusion")
    two = torch.cat([IDS, IDS + 9])
    torch.testing.assert_close(logits(model, two), logits(stock, two), rtol=1e-4, atol=1e-4)


def test_a_tied_head_is_held_once():
    model, _, _ = pair("llama", tie_word_embeddings=True)
    assert model.lm_head.packed_weight is model.model.embed_tokens.packed_weight


def test_a_packed_weight_acts_as_a_float32_tensor():
    layer, x = nn.Linear(5, 3).bfloat16(), noise(2, 5)
    plain = layer.weight.detach().float()
    optimize(layer)
    weight = layer.weight
    assert (weight.dtype, weight.shape, weight.size(1)) == (torch.float32, (3, 5), 5)
    for use in (
        lambda w: w @ x[0],
        lambda w: w.T + 1,
        lambda w: 2 * w[1:],
        lambda w: torch.cat([w, w]),
        lambda w: w.half(),
    ):
        assert torch.equal(use(weight), use(plain))
    assert torch.equal(weight @ x.T, functional.linear(x, weight).T)
    assert torch.equal(x @ weight.T, functional.linear(x, weight))  # both on the kernel


@pytest.mark.parametrize(
    "name", ["silu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "gelu_10"]
)
def test_activations_are_known_by_their_values(name):
    module, x = ACT2FN[name], noise(5, 37) * 8
    optimized_alone(module)
    assert isinstance(module.forward, Activation) == (name != "gelu_10")  # which is clipped
    torch.testing.assert_close(module(x), ACT2FN[name](x), rtol=1e-5, atol=2e-6)


def test_a_norm_of_another_kind_is_left_alone():
    class OutsideTheRoot(nn.LayerNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    known, other = nn.LayerNorm(37), OutsideTheRoot(37)
    assert optimized_alone(known).exact and optimized_alone(other).exact
    assert isinstance(known.forward, Norm) and not isinstance(other.forward, Norm)


@pytest.mark.parametrize("function", [torch.sigmoid, functional.silu, functional.gelu, torch.tanh, torch.cos])
def test_exact_means_the_same_bits_in_any_batch(function):
    module, x = nn.Sequential(nn.Linear(37, 37), Applies(function)), noise(1000, 37) * 3
    assert optimized_alone(module).exact
    with torch.inference_mode(), threads(2):
        assert torch.equal(module(x), torch.cat([module(row) for row in x.split(1)]))


@pytest.mark.parametrize(
    ("name", "function"),
    [("mish", functional.mish), ("matmul", lambda x: x @ torch.ones(37, 2)), ("sum", lambda x: x - x.sum(0))],
)
def test_an_operation_that_may_depend_on_the_batch_is_named(name, function):
    exact, (note,) = optimized_alone(Applies(function))
    assert not exact and name in note


def test_nothing_is_called_exact_without_a_probe():
    assert not optimize(nn.Linear(3, 3)).exact


def test_without_the_kernels_it_falls_back_and_says_so(monkeypatch):
    monkeypatch.setattr("rayresume.kernels.cpu.native.OBSTACLE", "this CPU is too old")
    monkeypatch.setattr(checks, "obstacle", checks.obstacle.__wrapped__)
    model, (exact, (note,)), stock = pair("llama")
    assert not exact and "this CPU is too old" in note
    assert torch.equal(logits(model), logits(stock))


PEAK = """
import pathlib, torch
from rayresume.kernels.selection import backend_for
from rayresume.model.fusion.optimize import ModelOptimizer

def optimize(module, device):
    ModelOptimizer(module, backend_for(torch.device(device))).attach_kernels()

def peak():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

optimize(torch.nn.Linear(1, 1), "cpu")
model, idle = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(3)), peak()
for layer, rows in zip(model, (20_000, 20_000, 80_000)):
    layer.weight.data = torch.ones(rows, 1024, dtype=torch.bfloat16)
optimize(model, "cpu")
assert model[2](torch.ones(1024)).eq(1024).all()
print((peak() - idle) / (120_000 * 2048))
"""


@pytest.mark.slow
def test_packing_holds_little_twice():
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", PEAK])) < 1.25

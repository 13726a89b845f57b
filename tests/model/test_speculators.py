"""The guesses themselves: Medusa's against its definition, and prediction layers' against stock `use_mtp`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.generation.candidate_generator import MTPCandidateGenerator

from rayresume.core.options import Options
from rayresume.core.planning.sizing import Sizing
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span
from rayresume.errors import ModelError
from rayresume.kernels.checks import noise
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import describe, open_speculator
from rayresume.worker.spec_decode.speculators import CpuChainedHeads, Medusa
from tests import speculators
from tests.chain import load_stages, stock_model
from tests.quantized import as_fp8, edit_tensors
from tests.speculators import HEADS, LAYERS, fitted_heads, model_with_mtp, save_heads, through_blocks
from tests.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("steady_depth")

PROMPT = [(5 * at + at // 3) % 8 for at in range(21)]
CONTEXT = SequenceInfo(Options(seed=0), PromptLayout(len(PROMPT)))


@pytest.fixture(scope="module")
def heads(llama):
    return fitted_heads(llama, PROMPT)


def with_speculator(model, speculator, cuts=(2,), **config):
    return load_stages(model, cuts, speculator=open_speculator(open_source(model), speculator), **config)


def renamed(tensors, block, output):
    def name(key):
        return re.sub(r"^(\d)\.\d\.weight", output, re.sub(r"^(\d)\.(\d)\.linear", block, key))

    return {name(key): tensor for key, tensor in tensors.items()}


def as_vllm(tensors):
    return renamed(tensors, r"blocks.\1.layers.\2", r"lm_heads.\1.weight")


EVEN = torch.arange(254, -1, -2)
LAYOUTS = {
    "the authors'": ("medusa_lm_head.pt", lambda tensors: tensors),
    "beside a model": ("pytorch_model.bin", lambda t: {f"medusa_head.{k}": t[k] for k in t} | {"lm_head.weight": EVEN}),
    "TensorRT-LLM's": ("model.safetensors", lambda tensors: {f"medusa_heads.{key}": tensors[key] for key in tensors}),
    "with the model's output": ("medusa_lm_head.safetensors", lambda t: {k: t[k] for k in t if "linear" in k}),
    "vLLM's": ("model.safetensors", as_vllm),
    "with one output": ("model.safetensors", lambda t: as_vllm(t) | {"lm_heads.0.weight": t["1.2.weight"].clone()}),
    "with a token map": ("model.safetensors", lambda tensors: as_vllm(tensors) | {"token_map": EVEN}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_medusa_heads_guess_as_they_are_defined(llama, heads, layout, tmp_path):
    (file, convert), stock, prompt = LAYOUTS[layout], stock_model(llama), PROMPT[::-1]
    hidden, expected = stock.model(torch.tensor([prompt])).last_hidden_state[0, -1], []
    for head in range(HEADS):
        output = stock.lm_head.weight if layout == "with the model's output" else heads[f"{head}.{LAYERS}.weight"]
        output = heads["1.2.weight"] if layout == "with one output" else output
        tokens = EVEN if layout == "with a token map" else torch.arange(256)
        expected.append(int(tokens[(output @ through_blocks(heads, head, hidden))[tokens].argmax()]))
    stages = with_speculator(
        llama, save_heads(tmp_path, convert(heads), file, original_lm_head=layout == "with one output")
    )
    assert stages.run([Span(0, CONTEXT, prompt, 0, len(prompt), samples=1, scored=5)])[0].drafts == expected
    assert stages[0].drafter is None


def test_chained_heads_are_told_the_token_before(llama, heads, tmp_path):
    stock, prompt, maps = stock_model(llama), PROMPT[::-1], noise(HEADS, 64, 64)
    hidden = stock.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    expected = [int(stock.lm_head(hidden).argmax())]
    for head in range(HEADS):
        hidden = through_blocks(heads, head, hidden + maps[head] @ stock.model.embed_tokens.weight[expected[-1]])
        expected.append(int((heads[f"{head}.{LAYERS}.weight"] @ hidden).argmax()))
    tensors = as_vllm(heads) | {f"blocks.{head}.embedding.weight": maps[head].clone() for head in range(HEADS)}
    stages = with_speculator(llama, save_heads(tmp_path, tensors))
    (sample,) = stages.run([Span(0, CONTEXT, prompt, 0, len(prompt), samples=1)])
    assert [*sample.tokens, *sample.drafts] == expected
    fast, rows = stages[1].drafter.speculator, ([], [], noise(5, 64), {4: 9, 0: 7, 2: 200}, HEADS)
    assert type(fast) is CpuChainedHeads and fast.propose(*rows) == Medusa.propose(fast, *rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {key: tensor[..., :32].contiguous() for key, tensor in t.items()}, "heads for another model"),
        (lambda t: t | {"1.2.weight": torch.zeros(300, 64)}, r"1.2.weight has the shape \[300, 64\]"),
        (lambda t: {key: t[key] for key in t if key != "1.1.linear.weight"}, "lacks some of the tensors"),
        (lambda t: {key: t[key] for key in t if key != "2.2.weight"}, "lacks some of the tensors"),
        (lambda t: {key: tensor.to(torch.float8_e4m3fn) for key, tensor in t.items()}, "quantized heads"),
        (lambda t: {"fc.weight": torch.zeros(64, 128)}, "has no Medusa heads"),
        (lambda t: t | {"token_map": EVEN + 2}, "tokens that the model lacks"),
    ],
)
def test_heads_that_do_not_fit_are_refused(llama, heads, tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        with_speculator(llama, save_heads(tmp_path, change(heads)))


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("mamba", "recurrent state"),
        ("llama", "no multi-token prediction layers"),
        ("glm4_moe_lite", "doesn't describe its prediction layers"),
        ("deepseek_v3", "their weights were left out"),
    ],
)
def test_a_model_that_cannot_draft_says_why(model_type, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        with_speculator(
            tiny_model(tmp_path, model_type, **{"num_mtp_layers": 1} if "lite" in model_type else {}), "mtp"
        )


def stock_guesses(model, monkeypatch, count):
    """The tokens, and by the length of the sequence that they follow, the drafts."""
    stock, guesses, get_candidates = stock_model(model), {}, MTPCandidateGenerator.get_candidates
    stock._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4\.", r"model\.layers\.5\."]  # the real one says 61

    def noting(self, input_ids, *args, **kwargs):
        ids, logits = get_candidates(self, input_ids, *args, **kwargs)
        guesses[input_ids.shape[1]] = ids[0, input_ids.shape[1] :].tolist()
        return ids, logits

    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", noting)
    ids = torch.tensor([PROMPT])
    tokens = stock.generate(ids, attention_mask=torch.ones_like(ids), use_mtp=True, max_new_tokens=count)[0].tolist()
    return tokens, {length: drafts for length, drafts in guesses.items() if drafts}


@pytest.mark.parametrize(("model_type", "num_layers"), [("deepseek_v3", 1), ("glm4_moe", 2)])
def test_prediction_layers_guess_what_stock_ones_do(model_type, num_layers, tmp_path, monkeypatch):
    model = model_with_mtp(tmp_path, model_type, num_layers)
    expected_tokens, expected = stock_guesses(model, monkeypatch, 28)
    stages, tokens, start, drafts, guesses = with_speculator(model, "mtp"), list(PROMPT), 9, [], {}
    stages.run([Span(0, CONTEXT, tokens, 0, start)])
    while len(tokens) < max(expected):
        span = Span(0, CONTEXT, tokens + drafts, start, len(tokens) + len(drafts), samples=1 + len(drafts))
        (sample,) = stages.run([span])
        tokens += sample.tokens
        start, drafts = len(tokens) - 1, guesses.setdefault(len(tokens), sample.drafts)
    assert tokens == expected_tokens[: len(tokens)] and len({*map(tuple, guesses.values())}) > 2
    if num_layers == 1:
        assert guesses == expected
    else:  # stock mends a later layer's cache after a wrong guess
        assert guesses[len(PROMPT) + 1] == expected[len(PROMPT) + 1]
        assert all(guesses[length][0] == expected[length][0] for length in guesses.keys() & expected.keys())

    planned = Sizing(describe(open_source(model), speculator="mtp"), 512, share=0)
    assert stages[1].info.weight_bytes == pytest.approx(planned.weight_bytes(range(2, 4)), rel=0.25)
    assert stages[1].info.block_bytes == 16 * planned.kv_bytes(range(2, 4))


def test_plan_counts_the_heads(llama, heads, tmp_path):
    speculator = open_speculator(open_source(llama), save_heads(tmp_path, heads))
    planned = [
        Sizing(describe(open_source(llama), speculator=each), 512).weight_bytes(range(2, 4))
        for each in (None, speculator)
    ]
    held = [load_stages(llama, [2], speculator=each)[1].info.weight_bytes for each in (None, speculator)]
    assert planned[1] - planned[0] == pytest.approx(held[1] - held[0], rel=0.02) and held[1] > held[0]


def test_quantized_prediction_layers_stay_so(tmp_path):
    plain = model_with_mtp(tmp_path / "plain", "glm4_moe", intermediate_size=64, moe_intermediate_size=32)
    quantized = as_fp8(Path(shutil.copytree(plain, tmp_path / "fp8")))

    def with_the_same_values(tensors):
        stored = load_file(quantized / "model.safetensors")
        for key in [key for key in tensors if f"{key}_scale_inv" in stored]:
            tensors[key] = stored[key].float() * stored[f"{key}_scale_inv"].kron(torch.ones(32, 32))

    edit_tensors(plain, with_the_same_values)
    wide, narrow = (with_speculator(model, "mtp") for model in (plain, quantized))
    sizes = [sum(each.nbytes for each in stages[1].drafter.speculator.module.parameters()) for stages in (wide, narrow)]
    assert sizes[1] < 0.5 * sizes[0]
    assert speculators.guesses(narrow) == speculators.guesses(wide) != [[0]] * 6

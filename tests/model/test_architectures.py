import json
import random
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import CacheKind, SequenceInfo, Span, WorkerConfig
from rayresume.errors import ModelError, UsageError
from rayresume.model.loader.source import open_source
from rayresume.model.split.architecture import trace_architecture
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.comparison import Comparison, compare, stock_logits
from rayresume.model.verify.support import table
from rayresume.worker import inspection
from rayresume.worker.assembly import assemble
from rayresume.worker.inspection import describe
from rayresume.worker.loading import load
from tests import sweep
from tests.chain import greedy, load_stages, stock_model
from tests.tiny import LONGROPE, REPRESENTATIVE, tiny_model

TOKENS = [random.Random(seed).choices(range(3, 200), k=30) for seed in range(2)]
# Each needs something of its own: sinks, chunks, shared keys, the embedding everywhere, positions, no cache, towers.
UNUSUAL = {name: {} for name in ("gpt_oss", "llama4_text", "gemma4_text", "zamba", "bamba", "rwkv", "bert")}
UNUSUAL |= {"gemma3": {"towers": True}, "qwen3_5": {"towers": True}}


def assert_matches_stock(folder, stages):
    got = torch.cat([stages.logits([span_of(0, TOKENS[0], *each)]) for each in [(0, 9), (9, 10), (10, 30)]])
    torch.testing.assert_close(got, stock_logits(stock_model(folder), TOKENS[0]), atol=5e-4, rtol=0)


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("model_type", REPRESENTATIVE | UNUSUAL)
def test_the_table_is_true(tmp_path, model_type):
    source = open_source(tiny_model(tmp_path, model_type, **(REPRESENTATIVE | UNUSUAL)[model_type]))
    listed, architecture = table()[model_type, False], trace_architecture(source.config())
    assert listed.splits
    same_bits = Comparison(stock_model(tmp_path), architecture, source.tensors(), assemble).run(
        architecture.cuts, listed
    )
    assert same_bits or not listed.exact


def test_the_table_is_wide_and_its_page_is_current():
    splitting = [each for key in sweep.CAUSAL if (each := table().get(key)) and each.splits]
    assert sum(bool(each.paged or each.general) for each in splitting) >= 170
    assert sum(each.paged for each in splitting) >= 110
    assert sweep.PAGE.read_text() == sweep.render_page(table())


def test_the_comparison_notices_a_wrong_stage(tmp_path):
    source = open_source(tiny_model(tmp_path, "mistral"))
    config = source.config()
    config.sliding_window += 1
    support = compare(stock_model(tmp_path), trace_architecture(config), source.tensors(), assemble)
    assert not support.paged and not support.general
    assert "differ at position 5" in support.reason


def test_each_stage_of_a_hybrid_says_what_it_remembers(tmp_path):
    recurrent, attending, _ = stages = load_stages(tiny_model(tmp_path, "jamba"), [1, 2])
    assert (recurrent.info.cache_kind, attending.info.cache_kind) == (CacheKind.STATE, CacheKind.POSITIONS)
    assert recurrent.info.slot_bytes > 0 == attending.info.slot_bytes
    assert all(stage.info.exact for stage in stages)
    assert_matches_stock(tmp_path, stages)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"])
def test_a_hybrid_decodes_as_one_batch_with_stock_tokens(tmp_path, model_type):
    stages, prompts = (
        load_stages(tiny_model(tmp_path, model_type), [2]),
        [TOKENS[0][:9], TOKENS[1][:9], TOKENS[1][9:14]],
    )
    sequences, context, calls = (
        [list(prompt) for prompt in prompts],
        SequenceInfo(Options(), PromptLayout(1)),
        Counter(),
    )
    for step in range(6):
        spans = [Span(key, context, x, len(x) - 1 if step else 0, len(x), samples=1) for key, x in enumerate(sequences)]
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.update([module])):
            calls.clear()
            for tokens, answer in zip(sequences, stages.run(spans), strict=True):
                tokens += answer.tokens
    assert {count for module, count in calls.items() if isinstance(module, torch.nn.Linear)} == {1}
    stock = stock_model(tmp_path)
    for prompt, tokens in zip(prompts, sequences, strict=True):
        assert [tokens] == stock.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None).tolist()


def test_a_feature_that_paged_attention_lacks_falls_back_and_says_so(tmp_path):
    assert table()["falcon", False].paged
    stages = load_stages(tiny_model(tmp_path, "falcon", alibi=True), [2])
    assert all("one sequence at a time" in " ".join(stage.info.notes) for stage in stages)
    assert_matches_stock(tmp_path, stages)


def test_loading_leaves_the_modules_that_all_models_share_alone(tmp_path):
    load_stages(tiny_model(tmp_path, "xlm"))
    assert "forward" not in vars(transformers.activations.gelu)


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [("bert", {"is_decoder": False}, "is_decoder=False"), ("llama", {"is_causal": False}, "later positions")],
)
def test_an_encoder_is_refused(tmp_path, model_type, overrides, reason):
    with pytest.raises(ModelError, match=reason):
        load_stages(tiny_model(tmp_path, model_type, **overrides))


def test_layers_that_share_keys_stay_together(tmp_path):
    source = open_source(tiny_model(tmp_path, "gemma4_text"))
    assert describe(source).cuts == (0, 1, 2)
    with pytest.raises(UsageError, match="starts and stops"):
        load(source, WorkerConfig(range(4, 6)))


def test_max_model_len_may_go_as_far_as_yarn_scales(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    model = tiny_model(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=64, eos_token_id=None)
    shape, prompt = describe(open_source(model)), [7 * at % 256 for at in range(240)]
    assert (shape.length_limit(None), shape.length_limit(256)) == (64, 256)
    with pytest.raises(UsageError, match="more than the model's 256"):
        shape.length_limit(257)
    expected = stock_model(model).generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
    assert greedy(load_stages(model, [2], max_model_len=256), prompt, 16) == expected[0, 240:].tolist()


def test_a_latent_cache_stays_compressed(tmp_path):
    (stage,) = load_stages(
        tiny_model(tmp_path, "deepseek_v3", num_attention_heads=8, num_key_value_heads=8), kv_cache_bytes=2**20
    )
    latent, rotary = 16, 8
    assert stage.info.num_blocks == 2**20 // (4 * (2 * latent + rotary) * 16 * 4)
    assert_matches_stock(tmp_path, Chain([stage]))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12}),
    ],
)
def test_rotary_frequencies_depend_on_the_sequence_alone(tmp_path, model_type, overrides):
    stages = load_stages(tiny_model(tmp_path, model_type, **overrides), [2])
    expected, prompts = [], (5, 20)  # one crosses the limit as it generates, and one starts beyond it
    for tokens, prompt in zip(TOKENS, prompts, strict=True):
        stock, cache, rows = stock_model(tmp_path), None, []
        for start, stop in [(0, prompt), *((at, at + 1) for at in range(prompt, 30))]:
            output = stock(torch.tensor([tokens[start:stop]]), cache=cache)
            cache = output.cache
            rows.append(output.logits[0].detach())
        expected.append(torch.cat(rows))

    def spans(*pieces):
        return [span_of(key, TOKENS[key], start, stop, prompts[key]) for key, start, stop in pieces]

    for batch in (spans((1, 0, 8), (0, 0, 3)), spans((0, 3, 11), (1, 8, 27)), spans((1, 27, 30), (0, 11, 30))):
        wanted = torch.cat([expected[span.key][span.start : span.stop] for span in batch])
        got = stages.logits(batch)
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    assert torch.equal(stages.logits(spans((0, 0, 30)))[11:], got[3:])


def test_the_text_part_of_a_multimodal_checkpoint_loads_alone(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "gemma3", towers=True))
    stored = load_file(tmp_path / "model.safetensors")
    text = sum(tensor.nbytes for key, tensor in stored.items() if "language_model" in key)
    assert stage.info.weight_bytes == pytest.approx(text, rel=0.05)
    assert text < 0.8 * sum(tensor.nbytes for tensor in stored.values())


def test_a_shape_counts_what_the_checkpoint_holds(tmp_path):
    found = describe(open_source(tiny_model(tmp_path, "mixtral", dtype="bfloat16"), weights=False))
    stored = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    assert found.embedding_parameters + found.head_parameters + sum(each.parameters for each in found.layers) == stored
    layer = found.layers[0]
    assert layer.parameters - layer.active_parameters == 2 * 3 * 64 * 96  # two of the four experts
    assert (layer.kv_values, found.boundary_values, found.parameter_bytes) == (2 * 2 * 16, 64, 2)
    assert (found.max_length, found.vocab_size, found.tied, found.cuts) == (512, 256, False, None)


@pytest.mark.parametrize(
    ("model_type", "reason"), [("xlnet", "unsupported architecture"), ("vit", "not generate text")]
)
def test_an_unsupported_architecture_is_refused(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=reason):
        describe(open_source(tmp_path, weights=False))


def test_an_architecture_outside_the_table_is_checked_on_a_small_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "table", dict)
    transformers.Qwen2Config(num_hidden_layers=3, vocab_size=150_001).save_pretrained(tmp_path)  # 2 billion weights
    architecture, support = inspection.inspect_model(open_source(tmp_path, weights=False))
    assert support.paged and support.splits
    assert architecture.config.hidden_size == 4096


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, output: {})
"""


@pytest.mark.parametrize(("change", "right"), [("output * 2", True), ("output.flip(1)", False)])
def test_remote_code_is_checked_too(tmp_path, monkeypatch, change, right):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny_model(tmp_path / f"own_{right}", "llama")
    (folder / "own.py").write_text(REMOTE.format(change))
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    source = open_source(folder, trust_remote_code=True)
    if not right:
        with pytest.raises(ModelError, match="logits differ"):
            describe(source)
        return
    stages = Chain(load(source, WorkerConfig(layers)) for layers in (range(2), range(2, 4)))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, use_kernels=False)
    got = stages.logits([span_of(0, TOKENS[0], 0, 30)])
    torch.testing.assert_close(got, stock_logits(stock, TOKENS[0]), atol=1e-4, rtol=0)

"""Quantized stages against stock transformers, which is given the dequantized weights."""

import hashlib
import json
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rayresume.core.options import Options
from rayresume.core.planning.sizing import Sizing
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import OutputKind, SequenceInfo, Span
from rayresume.errors import ModelError, UsageError
from rayresume.kernels.quantized import ON_LOAD, unpack
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.fusion.weights import PackedWeight
from rayresume.model.loader import weights
from rayresume.model.loader.adapters import describe_adapter
from rayresume.model.loader.quantized import planned_schemes, published
from rayresume.model.loader.quantized_keys import KEYS
from rayresume.model.loader.quantized_matrices import LazyMatrix, gather_matrices
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker.inspection import describe, inspect_model
from tests.chain import load_stages, stock_model
from tests.decoding import save_adapter
from tests.quantized import (
    PUBLISHED,
    as_fp8,
    block_scales,
    dequantized_by_stock,
    edit_config,
    edit_tensors,
    fp8_checkpoint,
    published_copy,
    rounded_copy,
)
from tests.tiny import tiny_model

TOKENS = [(7 * at + 3) % 13 + 3 for at in range(24)]
CONFIGS = json.loads((PUBLISHED / "configs.json").read_text())
LAYOUTS = sorted(each.parent.name for each in PUBLISHED.glob("*/digests.json"))


def logits_of(stages, pieces=((0, 9), (9, 10), (10, 24))):
    return torch.cat([stages.logits([span_of(0, TOKENS, *each)]) for each in pieces])


def assert_like_stock(got, folder, is_fp8):
    """Integer kernels round their inputs to 8 bits, which costs up to twice what bfloat16 costs transformers."""
    expected, narrow = (stock_logits(stock_model(folder, each), TOKENS) for each in (torch.float32, torch.bfloat16))
    if is_fp8:
        torch.testing.assert_close(got, expected, atol=5e-4, rtol=0)
    else:
        assert (got - expected).norm(dim=1).median() < 3 * (narrow - expected).norm(dim=1).median()


def assert_planned(folder, stages, quantization=None):
    sizing = Sizing(describe(open_source(folder), quantization=quantization), 512, share=0)
    planned = [sizing.weight_bytes(stage.loaded.worker_config.layers) for stage in stages]
    # A CPU drops the padding of each row, which shows in rows so short as these.
    assert all(
        0.7 * each <= stage.info.weight_bytes <= 1.05 * each for each, stage in zip(planned, stages, strict=True)
    )


@pytest.mark.parametrize(
    ("model_type", "quantization", "overrides"),
    [
        *(("llama", each, {"tie_word_embeddings": True}) for each in ("int8", "int4", "fp8")),
        ("gpt2", "int8", {}),
        ("mixtral", "int4", {}),
        ("gpt_oss", "fp8", {}),
        ("deepseek_v3", "fp8", {}),
        ("jamba", "fp8", {}),
    ],
)
def test_quantizing_on_load_gives_the_rounded_model_with_the_same_bits_for_any_split(
    tmp_path, model_type, quantization, overrides
):
    folder = tiny_model(tmp_path / "plain", model_type, **overrides)
    whole, split = (load_stages(folder, cuts, quantization=quantization) for cuts in ([], [1, 3]))
    got = logits_of(split)
    assert_like_stock(got, rounded_copy(folder, quantization, tmp_path / "rounded"), quantization == "fp8")
    assert not torch.allclose(got, stock_logits(stock_model(folder), TOKENS), atol=1e-3)
    if model_type != "jamba":  # whose own scan is not bit-exact
        assert all(stage.info.exact for stage in split) and torch.equal(got, logits_of(whole, [(0, 24)]))
    if model_type in ("llama", "gpt2"):
        assert isinstance(split[1].parts[0].modules[0].forward, FusedForward)
    if model_type in ("llama", "mixtral"):
        assert_planned(folder, [*whole, *split], quantization)


def test_only_one_matrix_at_a_time_is_held_unquantized(tmp_path, monkeypatch):
    alive = weakref.WeakSet()
    counts = []
    read = weights.Shard.read

    def counting(shard, key, index):
        tensor = read(shard, key, index)
        if "proj" in key:
            alive.add(tensor.untyped_storage())
            counts.append(len(alive))
        return tensor

    monkeypatch.setattr(weights.Shard, "read", counting)
    load_stages(tiny_model(tmp_path, "llama"), quantization="int8")
    assert len(counts) == 28 and max(counts) <= 2


def test_another_arithmetic_keeps_the_weights_packed_and_says_that_it_is_slow(tmp_path):
    folder = tiny_model(tmp_path / "plain", "mixtral")
    stages = load_stages(folder, quantization="int8", dtype="float16")
    assert_like_stock(logits_of(stages).float(), rounded_copy(folder, "int8", tmp_path / "rounded"), False)
    assert isinstance(stages[0].model.model.layers[0].mlp.experts.down_proj, QuantizedTensor)
    assert "fast on a CPU only in float32" in stages[0].info.notes[0]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_adapter_adds_to_quantized_weights(tmp_path):
    folder = tiny_model(tmp_path / "plain", "llama")
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj", "lm_head"])
    save_adapter(folder, tmp_path / "lora", config)
    adapters = {"a": describe_adapter(tmp_path / "lora")}
    stages = load_stages(folder, [2], quantization="fp8", adapters=adapters)
    got = stages.run(
        [
            Span(
                0,
                SequenceInfo(Options(adapter="a"), PromptLayout(24), output_kind=OutputKind.LOGITS),
                TOKENS,
                0,
                24,
                0,
                24,
            )
        ]
    )[0].logits

    rounded = stock_model(rounded_copy(folder, "fp8", tmp_path / "rounded"))
    head = rounded.lm_head.weight.clone()
    alone = stock_logits(rounded, TOKENS)
    adapted = peft.PeftModel.from_pretrained(rounded, tmp_path / "lora")
    adapted.get_output_embeddings().base_layer.weight.data = head  # peft put back its plain copy
    expected = stock_logits(adapted, TOKENS)
    torch.testing.assert_close(torch.from_numpy(got), expected, atol=5e-4, rtol=0)
    assert not torch.allclose(expected, alone, atol=1e-2)


def matrices_of(folder):
    source = open_source(folder)
    architecture = inspect_model(source)[0]
    gathered = gather_matrices(architecture, published(architecture), source.tensors())
    return {key: each for key, each in gathered.items() if isinstance(each, LazyMatrix)}


def digests_of(folder):
    values = {key: each[...].dequantized() + 0 for key, each in matrices_of(folder).items()}
    return {key: hashlib.sha256(each.numpy()).hexdigest() for key, each in values.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_is_read_as_its_makers_read_it(layout, tmp_path):
    lazy = matrices_of(PUBLISHED / layout)
    values = {key: each[...].dequantized() for key, each in lazy.items()}
    assert digests_of(PUBLISHED / layout) == json.loads((PUBLISHED / layout / "digests.json").read_text())
    is_w8a8 = layout in ("w8a8", "fp8-block", "fp8-channel", "fp8-tensor")
    assert {each[...].scheme.rounds_inputs for each in lazy.values()} == {is_w8a8}
    assert all(lazy[key].get_shape() == list(each.shape) for key, each in values.items())

    plain = published_copy(layout, tmp_path)
    edit_config(plain, quantization_config=None)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    stages = load_stages(PUBLISHED / layout, [1])
    assert_like_stock(logits_of(stages), plain, layout.startswith("fp8"))
    assert all(stage.info.exact and not stage.info.notes for stage in stages)
    assert isinstance(stages[0].parts[0].modules[0].forward, FusedForward)
    assert_planned(PUBLISHED / layout, stages)


def test_a_stage_reads_only_its_own_tensors(monkeypatch):
    keys = []
    read = weights.Shard.read
    monkeypatch.setattr(weights.Shard, "read", lambda shard, key, index: keys.append(key) or read(shard, key, index))
    load_stages(PUBLISHED / "gptq", [1])
    assert sorted(keys) == sorted(key for key in load_file(PUBLISHED / "gptq/model.safetensors") if "bias" not in key)


@pytest.mark.parametrize("model_type", ["olmo", "mixtral"])  # OLMo's layers end in a Linear
def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path, model_type):
    folder = fp8_checkpoint(tmp_path / "fp8", model_type)
    stages = load_stages(folder, [1, 3])
    assert_like_stock(logits_of(stages), dequantized_by_stock(folder, tmp_path / "plain"), True)
    assert_planned(folder, stages)


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    quantized, plain = (tiny_model(tmp_path / name, "gpt_oss", intermediate_size=64) for name in ("quantized", "plain"))
    values = {}
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, depth, width = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, width, depth // 32, 16), generator=generator).byte()
            scales = torch.randint(120, 123, blocks.shape[:3], generator=generator).byte()
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(quantized, quantize)
    edit_config(quantized, quantization_config={"quant_method": "mxfp4"})
    edit_tensors(plain, lambda tensors: tensors.update(values))
    assert {
        key: torch.equal(each[...].dequantized(), values[key]) for key, each in matrices_of(quantized).items()
    } == dict.fromkeys(values, True)
    stages = load_stages(quantized, [1, 3])
    assert_like_stock(logits_of(stages), plain, False)
    assert_planned(quantized, stages)


NVFP4 = {"format": "nvfp4-pack-quantized", "weights": {"type": "float", "num_bits": 4, "group_size": 16}}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "novel"}, "quantized with 'novel'"),
        ({"group_size": 64, "bits": 4}, "no quant_method"),
        ({"quant_method": "gptq", "bits": 3}, "gptq checkpoint can't be loaded"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "AWQ in the gemv layout"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": NVFP4}}, "nvfp4-pack-quantized"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config="),
        ({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16="),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"new": 0}}}}, "a.weights.new=0"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "gptq and rotation='hadamard'"),
        ({"quant_method": "gptq", "bits": 3, "rotation": "random"}, "gptq and rotation='random'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"new": False}}}, r"dynamic\.\.\*\.new=False"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 3}}}, "gptq checkpoint can't be loaded"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "the pattern"),
        ({"quant_method": "gptq", "bits": 4, "format": "gptq", "checkpoint_format": "gptq_v2"}, "gptq and gptq_v2"),
        ({"quant_method": "awq", "bits": 8}, "awq and bits=8"),
        ({"quant_method": "awq", "version": "gemm", "backend": "llm-awq"}, "llm-awq layout"),
        ({"quant_method": "fp8", "weight_scale_semantics": "other"}, "weight_scale_semantics='other'"),
        *(({"quant_method": method, "new": 1}, f"{method} and new=1") for method in KEYS),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, config, reason):
    edit_config(tiny_model(tmp_path, "llama"), quantization_config=config)
    with pytest.raises(ModelError, match=reason):
        load_stages(tmp_path)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_configs_that_ordinary_tools_write_are_understood(tmp_path, name):
    edit_config(tiny_model(tmp_path, "llama"), quantization_config=CONFIGS[name])
    assert published(inspect_model(open_source(tmp_path))[0])


def edit_quantization(folder, **fields):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | fields)


@pytest.mark.parametrize(("form", "byte"), [("gptq", 0x88), ("gptq_v2", 0x88), ("gptq_v2", 0x77)])
def test_symmetric_zero_points_are_in_the_middle_whichever_format_stores_them(tmp_path, form, byte):
    def store(tensors):
        for key in tensors:
            if key.endswith("qzeros"):
                tensors[key].view(torch.uint8).fill_(byte)

    folder = published_copy("gptq", tmp_path)
    edit_tensors(folder, store)
    edit_quantization(folder, checkpoint_format=form)
    assert digests_of(folder) == json.loads((folder / "digests.json").read_text())


def test_zero_points_that_may_have_borrowed_are_refused_if_the_config_names_no_tool(tmp_path):
    folder = published_copy("gptq-borrowing", tmp_path)
    edit_quantization(folder, meta=None)
    with pytest.raises(ModelError, match="has a zero point of 0"):
        load_stages(folder)


def test_autogptqs_zero_points_of_0_borrow_nothing(tmp_path):
    """Its packer stores one as all ones, and so it does those after it in the word."""
    folder = published_copy("gptq-act-order", tmp_path)
    edit_tensors(folder, lambda tensors: tensors[UP + "qzeros"].fill_(-1))
    matrix = matrices_of(folder)[UP + "weight"][...]
    _, _, zeros = unpack(matrix.scheme, matrix.words, matrix.depth)
    assert zeros.unique().tolist() == [-8]  # counted from the middle


def test_the_plan_has_the_scheme_that_dynamic_gives_each_matrix():
    folder = PUBLISHED / "gptq-dynamic"
    planned = planned_schemes(inspect_model(open_source(folder))[0])
    loaded = {key: each[...] for key, each in matrices_of(folder).items()}
    assert {key: (planned[key].bits, planned[key].sections(each.depth)) for key, each in loaded.items()} == {
        key: (each.scheme.bits, each.scheme.sections(each.depth)) for key, each in loaded.items()
    }
    assert planned.keys() == loaded.keys()
    assert {each.bits for each in planned.values()} == {4, 8}


def test_dynamic_names_modules_as_the_checkpoint_does(tmp_path):
    dynamic = {r"+:model\.language_model\.layers\.1\.mlp\.experts\.\d+\.down_proj": {"bits": 8}}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic}
    edit_config(tiny_model(tmp_path, "qwen3_5_moe", towers=True), quantization_config=config)
    planned = planned_schemes(inspect_model(open_source(tmp_path))[0])
    assert [name for name, each in planned.items() if each.bits == 8] == ["model.layers.1.mlp.experts.down_proj"]


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("layout", "change", "reason"),
    [
        ("fp8-channel", lambda tensors: tensors.pop(UP + "weight_scale"), "float8_e4m3fn, but has no scales"),
        ("w8a8", lambda tensors: tensors.pop(UP + "weight_scale"), "int8, but has no scales"),
        ("awq", lambda tensors: tensors.pop(UP + "qzeros"), "lacks its qzeros"),
        ("gptq", lambda tensors: tensors[UP + "g_idx"].zero_(), "groups are not all of 32"),
        ("w4a16", lambda tensors: tensors.update({UP + "weight_scale": torch.ones(96, 3)}), "3 scales along 64"),
    ],
)
def test_a_matrix_whose_tensors_do_not_fit_is_named(tmp_path, layout, change, reason):
    folder = published_copy(layout, tmp_path)
    edit_tensors(folder, change)
    with pytest.raises(ModelError, match=f"{UP}weight .*{reason}"):
        load_stages(folder)


def test_experts_that_could_only_be_merged_by_widening_them_are_refused(tmp_path):
    gate = "model.layers.0.block_sparse_moe.experts.0.w1.weight_scale_inv"
    edit_tensors(fp8_checkpoint(tmp_path, "mixtral"), lambda tensors: tensors.update({gate: torch.ones(1)}))
    with pytest.raises(ModelError, match="can't stay quantized"):
        load_stages(tmp_path)


EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


def test_llama_4s_experts_load_in_fp8_if_they_lie_as_the_model_has_them(tmp_path):
    quantized, plain = (tiny_model(tmp_path / name, "llama4_text", intermediate_size=64) for name in ("fp8", "plain"))
    stored = load_file(as_fp8(quantized, r"experts\.\w+$") / "model.safetensors")
    values = {key: each.float() * block_scales(stored, key) for key, each in stored.items() if key.endswith(EXPERTS)}
    edit_tensors(plain, lambda tensors: tensors.update(values))
    assert len(values) == 8
    assert_like_stock(logits_of(load_stages(quantized, [1, 3])), plain, True)


def one_by_one(key, experts):
    stem, _, name = key.rpartition(".")
    parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return {
        f"{stem}.{index}.{part}.weight": matrix
        for index, expert in enumerate(experts)
        for part, matrix in zip(parts, expert.T.chunk(len(parts)), strict=True)
    }


@pytest.mark.parametrize(
    ("model_type", "stored_as", "reason"),
    [
        ("llama4_text", one_by_one, "lacks .*experts.* Its fp8 weights may be"),
        ("qwen3_vl_moe", lambda key, experts: {key: experts.mT}, "can't stay quantized"),
        ("gpt_oss", lambda key, experts: {key: experts}, "can't stay quantized"),
    ],
)
def test_fp8_experts_that_would_have_to_be_transposed_are_refused(tmp_path, model_type, stored_as, reason):
    def rearrange(tensors):
        for key in [key for key in tensors if key.endswith(EXPERTS)]:
            tensors |= stored_as(key, tensors.pop(key))

    edit_tensors(tiny_model(tmp_path, model_type, towers=True), rearrange)
    with pytest.raises(ModelError, match=reason):
        load_stages(as_fp8(tmp_path, r"experts\..*proj(\.weight)?$"))


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(UsageError, match="quantized already, with awq"):
        describe(open_source(PUBLISHED / "awq"), quantization="int8")


def test_codes_are_never_taken_for_weights(tmp_path):
    folder = published_copy("fp8-block", tmp_path)
    expected = logits_of(load_stages(folder))
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["block_structure"] = "16x32"
    edit_config(folder, quantization_config=None, compression_config=config)  # as its first releases wrote it
    assert torch.equal(logits_of(load_stages(folder)), expected)
    edit_config(folder, compression_config=None)
    with pytest.raises(ModelError, match="is quantized, but its config has no quantization_config"):
        load_stages(folder)


def test_awq_with_scaled_activations_is_refused(tmp_path):
    folder = published_copy("awq", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(96)}))
    with pytest.raises(ModelError, match="AWQ's scaled activations"):
        load_stages(folder)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_model_that_rescales_its_weights_in_place_is_right(tmp_path, quantization):
    folder = tiny_model(tmp_path / "plain", "rwkv", rescale_every=2)
    stages = load_stages(folder, [3], quantization=quantization)
    assert_like_stock(
        logits_of(stages), rounded_copy(folder, "fp8", tmp_path / "fp8") if quantization else folder, True
    )
    for weight in (stages[1].model.head.weight, QuantizedTensor.of(torch.ones(2, 32), ON_LOAD["int8"])):
        with pytest.raises(ModelError, match="changes a weight in place"):
            weight.div_(2)


def test_a_product_with_a_transposed_weight_widens_nothing(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "plain", "falcon")
    stages = load_stages(folder, quantization="fp8")
    monkeypatch.setattr(PackedWeight, "widened", lambda self: pytest.fail("widened"))
    assert_like_stock(logits_of(stages), rounded_copy(folder, "fp8", tmp_path / "rounded"), True)


def test_experts_that_stay_plain_bring_a_warning(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "llama4_text"), quantization="int8")
    assert "experts can't be quantized" in stage.info.notes[0]

import json
import pickle
from itertools import pairwise

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout, Segment, SegmentKind
from rayresume.core.runner import OutputKind, SequenceInfo, Span, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.loader.adapters import describe_adapter
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import Chain
from rayresume.worker.loading import load
from tests.decoding import save_adapter
from tests.quantized import edit_tensors
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = [5, 9, 14, 200, 31, 7, 99]
ADAPTERS = {
    "llama": {
        "attention": peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "v_proj"]),
        "everything": peft.LoraConfig(
            r=4,
            use_rslora=True,
            rank_pattern={"up_proj": 2},
            alpha_pattern={"layers.1.mlp.down_proj": 1},
            target_modules=["q_proj", "o_proj", "up_proj", "down_proj", "lm_head", "embed_tokens"],
        ),
        "late": peft.LoraConfig(r=8, target_modules=["gate_proj"], layers_to_transform=[3]),
        "table": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    },
    "gpt2": {
        "attention": peft.LoraConfig(r=3, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True),
        "table": peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8),
    },
    "qwen3_5_text": {"attention": peft.LoraConfig(r=3, target_modules=["in_proj_qkv", "out_proj"])},  # in a mixer
    "bloom": {"attention": peft.LoraConfig(r=3, target_modules=["query_key_value"])},
    "gpt_neo": {  # on the general runner
        "attention": peft.LoraConfig(r=3, target_modules=["q_proj"]),
        "table": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    },
}


def stages_of(folder, adapters, edges=(0, 1, 3, 4)):
    adapters = pickle.loads(pickle.dumps(adapters))
    return Chain(
        load(open_source(folder), WorkerConfig(range(start, stop), adapters=adapters, kv_cache_bytes=1 << 22))
        for start, stop in pairwise(edges)
    )


def logits_context(adapter, length, prefix, kind=SegmentKind.VIRTUAL):
    prompt = PromptLayout(length, (Segment(0, prefix, kind),))
    return SequenceInfo(Options(adapter=adapter), prompt, output_kind=OutputKind.LOGITS)


def logits_of(stages, adapters, names, chunk=99):
    """For each name, the logits of the prompt's last three positions, with all of them in one batch."""
    prefixes = [adapters[name].virtual_tokens if name else 0 for name in names]
    contexts = [logits_context(name, size + 7, size) for name, size in zip(names, prefixes, strict=True)]
    logits = [[] for _ in names]
    for start in range(0, max(prefixes) + 7, chunk):
        spans = [
            Span(
                key,
                context,
                [0] * context.prompt.text_start + PROMPT,
                start,
                stop,
                0,
                max(0, stop - max(start, end - 3)),
            )
            for key, context in enumerate(contexts)
            if start < (stop := min(start + chunk, end := context.prompt.length))
        ]
        for span, answer in zip(spans, stages.run(spans), strict=True):
            logits[span.key] += list(torch.from_numpy(answer.logits))
    return [torch.stack(rows) for rows in logits]


@pytest.mark.parametrize("family", ADAPTERS)
def test_mixed_adapters_match_peft_whatever_their_neighbours(tmp_path, family):
    folder = tiny_model(tmp_path / "model", family)
    with torch.inference_mode():
        expected = {None: AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -3:]}
    adapters = {}
    for name, config in ADAPTERS[family].items():
        reference = save_adapter(folder, tmp_path / name, config)
        expected[name] = reference(torch.tensor([PROMPT])).logits[0, -3:].detach()
        assert not torch.allclose(expected[name], expected[None], atol=1e-2)
        adapters[name] = describe_adapter(tmp_path / name)

    stages, names = stages_of(folder, adapters), [*adapters, None, "attention"]
    assert stages[0].info.exact == (family != "gpt_neo")
    for name, mixed in zip(names, logits_of(stages, adapters, names, chunk=3), strict=True):
        [alone] = logits_of(stages, adapters, [name])
        torch.testing.assert_close(mixed, expected[name], atol=2e-4, rtol=1e-3)
        torch.testing.assert_close(alone, mixed, atol=0 if stages[0].info.exact else 2e-4, rtol=0)


def test_an_encoder_decoder_takes_lora(tmp_path):
    folder = tiny_model(tmp_path / "model", "t5", decoder_start_token_id=0)
    config = peft.LoraConfig(r=2, target_modules=["q", "v", "wo"])
    reference = save_adapter(folder, tmp_path / "lora", config, AutoModelForSeq2SeqLM)
    expected = reference(input_ids=torch.tensor([PROMPT]), decoder_input_ids=torch.tensor([[0, 8]])).logits[0].detach()
    span = Span(0, logits_context("a", 9, 7, SegmentKind.ENCODER_INPUT), [*PROMPT, 0, 8], 0, 9, scored=2)
    flow = stages_of(folder, {"a": describe_adapter(tmp_path / "lora")}, (0, 2, 6, 8)).run([span])
    torch.testing.assert_close(torch.from_numpy(flow[0].logits), expected, atol=2e-4, rtol=1e-3)


def assert_like_peft(folder, adapter, reference):
    expected = reference(input_ids=torch.tensor([PROMPT])).logits[0, -3:].detach()
    adapters = {"a": describe_adapter(adapter)}
    adapted, plain = logits_of(stages_of(folder, adapters, (0, 2, 4)), adapters, ["a", None])
    torch.testing.assert_close(adapted, expected, atol=2e-4, rtol=1e-3)
    assert not torch.allclose(plain, expected, atol=1e-2)


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "mllama", "gemma3"])
def test_a_lora_that_was_trained_on_a_multimodal_model_adapts_its_text_part(tmp_path, family):
    folder = tiny_model(tmp_path / "model", family, towers=True)
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "o_proj", "qkv", "in_proj_z", "lm_head"],  # the image tower has some of these
        alpha_pattern={r"language_model\..*q_proj": 3},
    )
    reference = save_adapter(folder, tmp_path / "lora", config, AutoModelForImageTextToText)
    assert any(".vis" in key for key in open_source(tmp_path / "lora").tensors())
    assert_like_peft(folder, tmp_path / "lora", reference)


def test_a_lora_for_the_image_tower_alone_is_refused(tmp_path):
    folder = tiny_model(tmp_path / "model", "qwen3_5", towers=True)
    save_adapter(folder, tmp_path / "lora", peft.LoraConfig(target_modules=["qkv"]), AutoModelForImageTextToText)
    with pytest.raises(ModelError, match="adapts no module that text passes through"):
        stages_of(folder, {"a": describe_adapter(tmp_path / "lora")})


@pytest.mark.parametrize(
    ("is_tied", "targets"),
    [(True, ["embed_tokens"]), (True, ["lm_head", "q_proj"]), (True, ["q_proj"]), (False, ["embed_tokens", "lm_head"])],
)
def test_ensure_weight_tying_is_as_in_peft(tmp_path, is_tied, targets):
    folder = tiny_model(tmp_path / "model", "llama", tie_word_embeddings=is_tied)
    config = peft.LoraConfig(r=2, target_modules=targets, ensure_weight_tying=True)
    assert_like_peft(folder, tmp_path / "lora", save_adapter(folder, tmp_path / "lora", config))


def test_tied_matrices_that_have_come_apart_are_refused(tmp_path):
    folder = tiny_model(tmp_path / "model", "llama", tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True)
    save_adapter(folder, tmp_path / "lora", config)
    edit_tensors(
        tmp_path / "lora",
        lambda tensors: tensors["base_model.model.lm_head.lora_A.weight"].mul_(2),
        "adapter_model.safetensors",
    )
    with pytest.raises(ModelError, match="its head and its embedding differ"):
        stages_of(folder, {"a": describe_adapter(tmp_path / "lora")})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), "llama")


def test_a_stage_loads_only_its_part(llama, tmp_path):
    save_adapter(llama, tmp_path, ADAPTERS["llama"]["late"])
    plain, adapted = (stages_of(llama, each, (0, 3, 4)) for each in ({}, {"a": describe_adapter(tmp_path)}))
    extra = [after.info.weight_bytes - before.info.weight_bytes for before, after in zip(plain, adapted, strict=True)]
    assert extra[0] == 0 < extra[1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora=True"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]), "modules_to_save"),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "peft_type='PREFIX_TUNING'"),
    ],
)
def test_other_kinds_are_refused_by_name(llama, tmp_path, config, message):
    save_adapter(llama, tmp_path, config)
    with pytest.raises(ModelError, match=message):
        describe_adapter(tmp_path)


def test_a_model_is_no_adapter_and_a_digest_follows_content(llama, tmp_path):
    with pytest.raises(ModelError, match="not a PEFT adapter"):
        describe_adapter(llama)
    save_adapter(llama, tmp_path, ADAPTERS["llama"]["late"])
    before, path = describe_adapter(tmp_path).digest, tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    assert describe_adapter(tmp_path).digest != before


@pytest.mark.parametrize(
    ("family", "overrides", "name", "message"),
    [
        ("gpt2", {}, "attention", "has no module transformer"),
        ("llama", {"num_hidden_layers": 5}, "attention", "has no module model.layers.4"),
        ("llama", {"hidden_size": 32}, "attention", "don't map 64 features"),
        ("llama", {"hidden_size": 32}, "table", "its table has the shape"),
        ("llama", {"seed": 1}, "everything", "it replaces"),
    ],
)
def test_another_models_adapter_is_refused(llama, tmp_path, family, overrides, name, message):
    save_adapter(tiny_model(tmp_path / "other", family, **overrides), tmp_path / "adapter", ADAPTERS[family][name])
    with pytest.raises(ModelError, match=message):
        stages_of(llama, {"a": describe_adapter(tmp_path / "adapter")})

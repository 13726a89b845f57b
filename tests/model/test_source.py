import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayresume.errors import ModelError, UsageError
from rayresume.model.loader.source import open_source
from tests.checkpoints import save, shard_name, truncate, weights
from tests.tiny import tiny_model


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])  # tied weights; renamed and fused ones
def test_transformers_loads_the_same_model_from_lazy_tensors(tmp_path, model_type):
    stock = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, model_type))
    source = pickle.loads(pickle.dumps(open_source(tmp_path)))
    ours = type(stock).from_pretrained(None, config=source.config(), state_dict=source.tensors())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_opening_imports_neither_torch_nor_transformers(tmp_path):
    code = f"""
import sys
import rayresume.model.loader.hub, rayresume.model.loader.remote
from rayresume.model.loader.source import open_source
from rayresume.inputs.tokenizer import load_tokenizer
source = open_source({str(save(tmp_path, weights()))!r})
source.generation_config(), load_tokenizer(source)
assert not {{"torch", "transformers", "ray"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_copy_has_the_same_digest(tmp_path):
    original = save(tmp_path / "a", weights(), per_shard=2)
    copy = shutil.copytree(original, tmp_path / "b", copy_function=shutil.copy)
    (copy / "README.md").write_text("Notes are no part of a model.")
    assert open_source(original).digest == open_source(f"file://{copy}").digest


def test_the_digest_covers_every_tensor_the_config_and_the_tokenizer(tmp_path):
    digests = [open_source(save(tmp_path, weights())).digest]
    for key in weights():
        digests.append(open_source(save(tmp_path, weights() | {key: weights(seed=1)[key]})).digest)
    digests.append(open_source(save(tmp_path, weights(), rope_theta=5.0)).digest)
    for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        (tmp_path / file).write_text("{}")
        digests.append(open_source(tmp_path).digest)
    assert len(set(digests)) == len(digests)


def test_weights_overwritten_after_opening_are_refused(tmp_path):
    source = open_source(save(tmp_path, weights()))
    save(tmp_path, weights())
    assert torch.equal(source.tensors()["layers.0.weight"][...], weights()["layers.0.weight"])
    save(tmp_path, weights(seed=1))
    with pytest.raises(ModelError, match=r"model\.safetensors of .* has changed"):
        source.tensors()


def test_generation_config_falls_back_on_the_config(tmp_path):
    save(tmp_path, weights(), num_beams=4, pad_token_id=None, vocab_size=9, text_config={"eos_token_id": [1, 2]})
    assert open_source(tmp_path).generation_config() == {"num_beams": 4, "eos_token_id": [1, 2]}
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    assert open_source(tmp_path).generation_config() == {"top_k": 3}


def test_a_config_alone_opens_only_on_request(tmp_path):
    (save(tmp_path, weights(), vocab_size=77) / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"{tmp_path} has no weights"):
        open_source(tmp_path)
    assert open_source(tmp_path, weights=False).config().vocab_size == 77


def test_an_adapter_opens_like_a_model(tmp_path):
    (save(tmp_path, weights()) / "model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    source = open_source(tmp_path)
    assert source.read_json("adapter_config.json") == {"model_type": "llama"}
    assert source.tensors().keys() == weights().keys()
    with pytest.raises(ModelError, match="is an adapter"):
        source.config()


def write_index(folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json of .* is not valid JSON"),
        (lambda folder: (folder / shard_name(1)).unlink(), f"{shard_name(1)} of .* is missing"),
        (lambda folder: truncate(folder / shard_name(1), -1), f"{shard_name(1)} of .* is truncated"),
        (lambda folder: truncate(folder / shard_name(1), 20), f"{shard_name(1)} of .* is truncated"),
        (lambda folder: truncate(folder / shard_name(1), 0), f"{shard_name(1)} of .* is truncated"),
        (lambda folder: (folder / shard_name(1)).write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: (folder / shard_name(1)).write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda folder: (folder / shard_name(1)).write_bytes(b"\2" + bytes(7) + b"[]"), "damaged header"),
        (lambda folder: write_index(folder, "../other.safetensors"), "outside the model"),
    ],
)
def test_damage_is_named_on_opening(tmp_path, damage, message):
    damage(save(tmp_path / "model", weights(), per_shard=2))
    with pytest.raises(ModelError, match=message) as raised:
        open_source(str(tmp_path / "model"))
    assert str(tmp_path / "model") in str(raised.value)


def test_wrong_arguments(tmp_path):
    for model in (None, "", 7):
        with pytest.raises(ModelError, match="must be a Hub id, a folder or a URL"):
            open_source(model)
    with pytest.raises(ModelError, match="is a file"):
        open_source(save(tmp_path, weights()) / "config.json")
    with pytest.raises(UsageError, match="revision applies only"):
        open_source(tmp_path, revision="main")
    with pytest.raises(ModelError, match="Protocol not known"):
        open_source("nonsense://bucket/model")
    with pytest.raises(ModelError, match="model_type 'novel'"):
        open_source(save(tmp_path, weights(), model_type="novel")).config()


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save(tmp_path / "novel", weights(), model_type="novel", auto_map={"AutoConfig": "novel.Novel"})
    code = "import transformers\nclass Novel(transformers.PreTrainedConfig):\n    model_type = 'novel'\n"
    (folder / "novel.py").write_text(code)
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        open_source(folder).config()
    trusted = open_source(folder, trust_remote_code=True)
    assert type(trusted.config()).__name__ == "Novel"
    (folder / "novel.py").write_text(code + "    width = 2\n")
    assert open_source(folder, trust_remote_code=True).digest != trusted.digest

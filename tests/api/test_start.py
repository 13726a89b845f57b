"""What a start costs: the driver's imports, and what it remembers of a model."""

import json
import subprocess
import sys

import pytest

from rayresume.driver.processing import input_processor
from rayresume.driver.settings import parse_settings
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.source import open_source
from rayresume.storage import memo
from rayresume.worker.inspection import describe
from tests.tiny import talking_model, tiny_model

CHAT = """
import json, sys, ray, rayresume

with rayresume.Pipeline(sys.argv[1], progress=False) as pipe:
    (result,) = pipe.generate([[{"role": "user", "content": "Hi"}]], max_new_tokens=4, regex="[a-z]{9}")
    task = ray.remote(num_cpus=0, runtime_env={"env_vars": {"A": "1"}})(lambda: 1)
    assert ray.get(task.remote()) == 1  # The raylet did not wait for the agent that this needs.
print(json.dumps([result.token_ids, "torch" in sys.modules]))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYRESUME_CACHE", str(tmp_path / "cache"))


def test_only_the_first_driver_of_a_model_imports_torch(tmp_path):
    command = [sys.executable, "-c", CHAT, talking_model(tmp_path / "model")]
    tokens, has_torch = json.loads(subprocess.check_output(command))
    assert has_torch and len(tokens) == 4
    assert json.loads(subprocess.check_output(command)) == [tokens, False]


@pytest.mark.parametrize("model_type", ["llama", "t5", "mixtral"])
def test_a_remembered_shape_is_the_one_for_its_model_and_settings(tmp_path, model_type):
    source = open_source(tiny_model(tmp_path / "model", model_type))
    for quantization in [None, "int8"] * 2:
        settings = parse_settings({"quantization": quantization})
        assert input_processor(source, settings, None, {}).shape == describe(source, quantization=quantization)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_a_tokenizer_of_the_remembered_class_is_the_same(model):
    source = open_source(model, weights=False)
    by_auto = load_tokenizer(source).transformers
    by_class = load_tokenizer(source).transformers
    assert type(by_class) is type(by_auto) and by_class.chat_template == by_auto.chat_template
    assert by_class.backend_tokenizer.to_str() == by_auto.backend_tokenizer.to_str()
    assert by_class.special_tokens_map == by_auto.special_tokens_map


def test_an_answer_is_computed_again_after_damage_or_an_upgrade(tmp_path, monkeypatch):
    answers = iter(range(10))

    def ask():
        return memo.remembered(int, ("key",), lambda: next(answers))

    assert [ask(), ask()] == [0, 0]
    (file,) = (tmp_path / "cache").glob("*/*")
    file.write_text("{")
    assert [ask(), ask()] == [1, 1]
    monkeypatch.setattr(memo, "_code_digest", lambda: 32 * "0")
    assert [ask(), ask()] == [2, 2]
    monkeypatch.setenv("RAYRESUME_CACHE", str(file))  # It can't be written to, as it is no folder.
    assert [ask(), ask()] == [3, 4]

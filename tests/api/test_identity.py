"""A named run never gives the answers of another call, and never mixes two calls' tokens."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pydantic
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import SuppressTokensLogitsProcessor

import rayresume
from rayresume.core import rules
from rayresume.driver.code_identity import code_identity
from rayresume.errors import ModelError, UsageError
from rayresume.journal import ownership
from rayresume.worker import assembly
from tests.in_process import LocalDriver, losing, pipeline
from tests.tiny import talking_model, tiny_model

PROMPTS = [[1, 2, 3], [4, 5]]
OPTIONS = {"max_new_tokens": 30}


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model", "llama", eos_token_id=None)


def generate(model, run_dir, **keywords):
    with mock.patch("rayresume.entrypoints.pipeline.Driver", LocalDriver):
        return rayresume.generate(model, PROMPTS, run_dir=run_dir, progress=False, **OPTIONS, **keywords)


def interrupt(model, run_dir, **settings):
    with pipeline(model, **settings) as pipe:
        stream = pipe.stream(PROMPTS, run_dir, max_new_tokens=400)
        next(stream)
        stream.close()
    assert rayresume.open_run(run_dir).status()["state"] == "interrupted"


def resume(model, run_dir):
    with mock.patch("rayresume.entrypoints.pipeline.Driver", LocalDriver):
        return rayresume.generate(model, PROMPTS, run_dir=run_dir, progress=False, max_new_tokens=400)


# Code


def banning(tokens):
    def ban(input_ids, scores):
        scores[:, list(tokens)] = -torch.inf
        return scores

    return ban


class Biasing:
    def __init__(self, bias):
        self.bias = bias

    def __call__(self, input_ids, scores):
        return scores + self.bias


def scaled(factor, input_ids, scores):
    return scores * factor


def with_limit(function, limit):
    function.limit = limit
    return function


class Ticket(pydantic.BaseModel):
    topic: str


VARIANTS = {
    "a closure's list": lambda n: banning([n]),
    "a closure's set": lambda n: banning({n, 100}),
    "an object's tensor": lambda n: Biasing(torch.arange(256.0) * n),
    "an object's array": lambda n: Biasing(torch.full([256], n).numpy()),
    "a pattern's method": lambda n: partial(scaled, re.compile(str(n)).search),
    "a function's attribute": lambda n: with_limit(banning([]), n),
    "a dict in any order": lambda n: Biasing(dict.fromkeys({"a", "b", "c", "d", "e"}, n)),
    "a pydantic class": lambda n: Biasing([Ticket, n]),
    "a partial": lambda n: partial(scaled, n),
    "one of transformers'": lambda n: SuppressTokensLogitsProcessor([n]),
    "code": lambda n: [None, lambda ids, scores: -scores, lambda ids, scores: +scores][n],
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_a_processor_is_known_by_its_code_and_its_data(variant):
    assert code_identity(variant(1)) == code_identity(variant(1)) != code_identity(variant(2))


@pytest.mark.slow
def test_a_processor_has_one_identity_in_every_process(pytestconfig):
    program = "from tests.api.test_identity import *; print([code_identity(make(1)) for make in VARIANTS.values()])"
    other = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert other.stdout.strip() == str([code_identity(make(1)) for make in VARIANTS.values()]), other.stderr


def test_a_run_refuses_another_processor(model, tmp_path):
    first = generate(model, tmp_path / "run", logits_processor=[banning([1])])
    assert generate(model, tmp_path / "run", logits_processor=[banning([1])]) == first
    other = banning([2])
    with pytest.raises(UsageError, match="Changed: logits_processor") as refusal:
        generate(model, tmp_path / "run", logits_processor=[other])
    other.run_identity = re.search(r"run_identity to '(\w+)'", str(refusal.value))[1]
    assert generate(model, tmp_path / "run", logits_processor=[other]) == first


# Weights


def edit_the_middle(folder, file="model.safetensors"):
    """The model's digest samples only the ends of a tensor."""
    is_pickled = file.endswith(".bin")
    tensors = (torch.load if is_pickled else load_file)(folder / file)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.1.mlp.up_proj.weight"][40] += 1
    (torch.save if is_pickled else partial(save_file, metadata={"format": "pt"}))(tensors, folder / file)


def test_a_finished_run_refuses_edited_weights_and_takes_a_copy(model, tmp_path):
    first = generate(model, tmp_path / "run")
    copy = shutil.copytree(model, tmp_path / "copy")
    with mock.patch.object(LocalDriver, "start", side_effect=AssertionError("no stage is needed")):
        assert generate(copy, tmp_path / "run") == first
        edit_the_middle(model)
        with pytest.raises(UsageError, match=r"the weights in model\.safetensors"):
            generate(model, tmp_path / "run")


def test_an_interrupted_run_refuses_edited_weights_and_takes_a_copy(model, tmp_path):
    interrupt(model, tmp_path / "run")
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_the_middle(model)
    with pytest.raises(UsageError, match=r"the weights in model\.safetensors"):
        resume(model, tmp_path / "run")
    assert [len(result.token_ids) for result in resume(copy, tmp_path / "run")] == [400, 400]


def test_an_unnamed_run_of_other_weights_is_not_adopted(model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYRESUME_STORE", str(tmp_path / "store"))

    def runs():
        return list((tmp_path / "store").glob("*/*/provenance.json"))

    with pipeline(model) as pipe, pytest.raises(KeyboardInterrupt):
        stream = pipe.stream(PROMPTS, max_new_tokens=400)
        next(stream)
        stream.throw(KeyboardInterrupt)
    (left,) = runs()
    edit_the_middle(model)
    resume(model, None)
    assert runs() == [left]


def test_a_replacement_refuses_weights_that_were_edited_meanwhile(model):
    with pipeline(model) as pipe, pytest.raises(ModelError, match="has changed since the model was opened"):
        edit_the_middle(model)
        losing(pipe, 0, at=10)
        pipe.generate(PROMPTS, **OPTIONS)


def test_a_named_chat_template_is_part_of_the_identity(tmp_path):
    model = talking_model(tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    generate(model, tmp_path / "run")
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("Tools: {{ tools }}")
    with pytest.raises(UsageError, match="Changed: chat_templates"):
        generate(model, tmp_path / "run")


# Devices


@pytest.fixture
def auto_is_bfloat16():
    """As on a GPU."""
    arithmetic = assembly._arithmetic

    def on_a_card(architecture, config):
        return torch.bfloat16 if config.dtype == "auto" else arithmetic(architecture, config)

    return mock.patch.object(assembly, "_arithmetic", on_a_card)


def test_a_run_keeps_the_dtype_that_auto_came_to(model, tmp_path, auto_is_bfloat16):
    interrupt(model, tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "twin")
    with auto_is_bfloat16:
        with pipeline(model) as pipe, pytest.raises(UsageError, match="Pass dtype='float32'"):
            pipe.generate(PROMPTS, tmp_path / "run", max_new_tokens=400)
        resumed = resume(model, tmp_path / "run")
        with pipeline(model, dtype="float32") as pipe:
            assert pipe.generate(PROMPTS, tmp_path / "twin", max_new_tokens=400) == resumed
    assert resumed == resume(model, None)
    assert rayresume.open_run(tmp_path / "run").status()["exact"]


def stages_that_say(**info):
    load = LocalDriver.runner

    def changed(*args):
        runner = load(*args)
        runner.info = replace(runner.info, **info)
        return runner

    return mock.patch.object(LocalDriver, "runner", changed)


def test_a_run_that_goes_on_with_another_kind_of_device_is_not_exact(model, tmp_path, caplog):
    interrupt(model, tmp_path / "run")
    with stages_that_say(device="A100"):
        interrupt(model, tmp_path / "run")
    assert "began on CPU and goes on with A100" in caplog.text
    with pipeline(model) as pipe:
        for name in ("run", "fresh"):
            pipe.generate(PROMPTS, tmp_path / name, max_new_tokens=400)
            assert rayresume.open_run(tmp_path / name).status()["exact"] == (name == "fresh")


@pytest.mark.parametrize(
    ("was_exact", "device", "is_exact"), [(True, "CPU", True), (False, "CPU", False), (True, "A100", False)]
)
def test_a_run_with_no_provenance_is_exact_only_if_it_was_and_a_cpu_goes_on(
    model, tmp_path, was_exact, device, is_exact
):
    with stages_that_say(exact=was_exact):
        interrupt(model, tmp_path)
    (tmp_path / "provenance.json").unlink()
    with stages_that_say(device=device), pipeline(model) as pipe:
        pipe.generate(PROMPTS, tmp_path, max_new_tokens=400)
    assert rayresume.open_run(tmp_path).status()["exact"] == is_exact


def test_an_unnamed_run_of_the_first_rules_is_adopted_with_its_meaning(model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYRESUME_STORE", str(tmp_path / "store"))
    options = {"max_new_tokens": 400, "top_p": 0.9}
    with pipeline(model) as pipe:
        with monkeypatch.context() as old_release, pytest.raises(KeyboardInterrupt):
            for module in (rules, ownership):
                old_release.setattr(module, "CURRENT_RULES", rules.FIRST_RULES)
            stream = pipe.stream(PROMPTS, **options)
            next(stream)
            stream.throw(KeyboardInterrupt)
        assert list((tmp_path / "store").glob("*/*/run.json"))
        assert pipe.generate(PROMPTS, **options) == pipe.generate(PROMPTS, max_new_tokens=400)
    assert not list((tmp_path / "store").glob("*/*/run.json"))

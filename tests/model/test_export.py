"""Stages as `torch.export` programs."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayresume.errors import ModelError, UsageError
from rayresume.model.loader.source import open_source
from rayresume.worker.export import exportable
from rayresume.worker.export.program import export_stage
from tests.in_process import pipeline
from tests.tiny import REPRESENTATIVE, tiny_config, tiny_model

# Neither traced nor tried by the export's own check, but for the sizes 0 and 1.
CUTS = {4: (0, 9, 10, 23), 1: (0, 1, 8, 9)}

WITH_TORCH_ALONE = """
import sys
from itertools import pairwise

import torch

for folder in sys.argv[1:]:
    programs = [torch.export.load(f"{folder}/{index}.pt2") for index in range(2)]
    stages, logits = [program.module() for program in programs], []
    for ids, cuts in torch.load(f"{folder}/inputs.pt"):
        examples = [program.example_inputs[0][2] for program in programs]
        caches = [tuple(t.new_empty(len(ids), t.shape[1], 0, t.shape[3]) for t in cache) for cache in examples]
        outputs = []
        for start, stop in pairwise(cuts):
            output = None
            for index, stage in enumerate(stages):
                output, caches[index] = stage(ids[:, start:stop], output, caches[index])
            outputs.append(output)
        logits.append(torch.cat(outputs, 1))
    torch.save(logits, f"{folder}/logits.pt")
assert not {"rayresume", "transformers"} & sys.modules.keys()
"""


def inputs():
    generator = torch.Generator().manual_seed(7)
    return [(torch.randint(3, 256, (batch, cuts[-1]), generator=generator), cuts) for batch, cuts in CUTS.items()]


def save_stages(folder, model_type, settings=None, **overrides):
    """Returns the pipeline's logits and the stock model's, for each of the inputs."""
    model = tiny_model(folder, model_type, **overrides)
    torch.save(inputs(), folder / "inputs.pt")
    with pipeline(model, **settings or {}) as pipe, torch.no_grad():
        for index in range(2):
            torch.export.save(pipe.export_stage(index), folder / f"{index}.pt2")
        stock = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
        return [[each(input_ids=ids).logits for each in (pipe.as_transformers(), stock)] for ids, _ in inputs()]


def assert_saved_stages_give(expected, tolerance=2e-4):
    subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE, *expected], check=True, timeout=120)
    for folder, references in expected.items():
        for logits, both in zip(torch.load(folder / "logits.pt"), references, strict=True):
            for reference in both:
                atol = tolerance * reference.abs().max().item()
                torch.testing.assert_close(logits.float(), reference.float(), atol=atol, rtol=0)


@pytest.mark.slow
def test_saved_stages_give_the_pipelines_logits_with_torch_alone(tmp_path):
    kinds = ("gpt2", "mixtral")  # the second has all that Llama has
    assert_saved_stages_give({tmp_path / k: save_stages(tmp_path / k, k, num_hidden_layers=2) for k in kinds})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2", "opt", "gpt_oss", "deepseek_v3", "gemma4", "gpt_neo"])
def test_other_architectures(tmp_path, kind):
    assert_saved_stages_give({tmp_path: save_stages(tmp_path, kind, **REPRESENTATIVE.get(kind, {}))})


@pytest.mark.slow
def test_a_program_has_the_pipelines_dtype(tmp_path):
    assert_saved_stages_give({tmp_path: save_stages(tmp_path, "llama", {"dtype": "bfloat16"})}, tolerance=0.1)
    assert torch.load(tmp_path / "logits.pt")[0].dtype == torch.bfloat16


def test_a_program_that_is_wrong_at_an_untraced_size_is_refused(tmp_path, monkeypatch):
    forward = exportable.ExportableStage.forward

    def branching(self, input_ids, hidden, cache):
        output, cache = forward(self, input_ids, hidden, cache)
        return output * (torch.ones_like(input_ids).sum(1).clamp(max=2) / 2)[:, None, None], cache  # halves one token's

    monkeypatch.setattr(exportable.ExportableStage, "forward", branching)
    with pytest.raises(ModelError, match="differs from the stage by 50"):
        export_stage(open_source(tiny_model(tmp_path, "gpt2")), range(1, 2), "float32")


def test_code_that_cannot_be_traced_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(exportable.ExportableStage, "forward", lambda self, ids, hidden, cache: bool(ids.any()))
    with pytest.raises(ModelError, match="can't follow the code of 'gpt2'"):
        export_stage(open_source(tiny_model(tmp_path, "gpt2")), range(1), "float32")


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("t5", {}, "encoder-decoder"),
        ("mamba", {}, "recurrent"),
        ("hrm_text", {"prefix_lm": True}, "both ways"),
        ("qwen3_5_text", {}, "recurrent"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rotary"),
        ("llama", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, "quantized"),
    ],
)
def test_other_kinds_of_model_are_refused_before_loading(tmp_path, kind, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(kind).to_dict() | config))
    with pytest.raises(ModelError, match=f"can't be exported, because .*{reason}"):
        export_stage(open_source(tmp_path, weights=False), range(2), "float32")


def test_a_bad_index_and_quantization_are_refused(llama):
    with pipeline(llama, quantization="int8") as pipe:
        for index in (2, -1, "0", 0.0, True):
            with pytest.raises(UsageError, match="from 0 to 1"):
                pipe.export_stage(index)
        with pytest.raises(UsageError, match="without quantization="):
            pipe.export_stage(0)

"""A small step of a CPU stage is one kernel call, with the bits of the layers run one by one."""

import pytest
import torch

from rayresume.kernels.cpu.layer import CpuLayer
from rayresume.model.verify.chain import span_of
from rayresume.worker.runner import cpu_steps
from tests.chain import load_stages
from tests.tiny import tiny_model

TOKENS = [[(7 * at + 11 * key + 3) % 250 for at in range(100)] for key in range(2)]
MODELS = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"attn_logit_softcapping": 2.0},  # and windows
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},  # angles for each kind of layer
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},  # layers with none
}


@pytest.mark.parametrize("model_type", MODELS)
def test_small_steps_never_leave_the_kernel_and_give_the_bits_of_a_large_one(tmp_path, model_type, monkeypatch):
    stages = load_stages(tiny_model(tmp_path, model_type, **MODELS[model_type]), [1])
    assert len(TOKENS[0]) > cpu_steps.MOST_ROWS
    whole = stages.logits([span_of(0, TOKENS[0], 0, 100)])
    monkeypatch.setattr(CpuLayer, "before_attention", lambda *_: pytest.fail("a layer ran alone"))
    for start, stop in [(0, 30), (30, 31), (31, 60), (60, 90), (90, 100)]:
        got = stages.logits([span_of(2, TOKENS[1], start, stop), span_of(1, TOKENS[0], start, stop)])
        assert torch.equal(got[stop - start :], whole[start:stop])


def test_a_model_that_works_between_its_layers_runs_them_one_by_one(tmp_path, monkeypatch):
    (stage,) = load_stages(tiny_model(tmp_path, "llama"))
    layers = stage.parts[0].modules
    for layer in layers:
        layer.forward.defer = None
    layers[1].register_forward_hook(lambda module, args, output: output * 2)
    stage._defer_layers()
    assert [layer.forward.defer for layer in layers] == [None] * 4


def test_a_block_outside_the_pool_is_refused_before_any_write(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "llama"), kv_cache_bytes=1 << 20)
    span = span_of(0, TOKENS[0], 0, 3)
    span.blocks = [10**6]
    with pytest.raises(ValueError, match="outside a pool"):
        stage.run([span], None)

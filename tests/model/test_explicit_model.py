"""A stage whose layers all fuse runs as a plain list of them, with the bits of the model's own forward."""

from unittest import mock

import pytest
import torch

from rayresume.kernels.cpu import stack
from rayresume.kernels.cpu.layer import CpuLayer
from rayresume.model.fusion.cpu import CpuFuser
from rayresume.model.fusion.exactness import _WithKernels
from rayresume.model.verify.chain import span_of
from tests.chain import load_stages
from tests.tiny import REPRESENTATIVE, tiny_model

TOKENS = [[(7 * at + 11 * key + 3) % 250 for at in range(100)] for key in range(2)]
MODELS = {
    "llama": {},
    "gpt2": {},  # learned positions
    "gemma2": REPRESENTATIVE["gemma2"],  # windows, and soft caps on scores and on logits
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},  # angles for each kind of layer
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},  # layers with no angles
    "phi3": REPRESENTATIVE["phi3"],  # angles that depend on each sequence's length
}


def own_forward_logits(stages, spans):
    explicit = [stage.explicit_model for stage in stages]
    for stage in stages:
        stage.explicit_model = None
    logits = stages.logits(spans)
    for stage, model in zip(stages, explicit, strict=True):
        stage.explicit_model = model
    return logits


@pytest.mark.parametrize("model_type", MODELS)
def test_it_gives_the_bits_of_the_models_own_forward_and_never_calls_it(tmp_path, model_type, monkeypatch):
    stages = load_stages(tiny_model(tmp_path, model_type, **MODELS[model_type]), [1, 3])
    whole = own_forward_logits(stages, [span_of(0, TOKENS[0], 0, 100)])
    for stage in stages:
        monkeypatch.setattr(stage.model, "forward", lambda **_: pytest.fail("the model's own forward ran"))
    assert len(TOKENS[0]) > stack.MOST_ROWS
    assert torch.equal(stages.logits([span_of(0, TOKENS[0], 0, 100)]), whole)

    monkeypatch.setattr(CpuLayer, "before_attention", lambda *_: pytest.fail("a small step left the kernel"))
    for start, stop in [(0, 30), (30, 31), (31, 60), (60, 90), (90, 100)]:
        got = stages.logits([span_of(2, TOKENS[1], start, stop), span_of(1, TOKENS[0], start, stop)])
        assert torch.equal(got[stop - start :], whole[start:stop])


def test_a_step_that_needs_no_logits_skips_the_head(tmp_path):
    (stage,) = stages = load_stages(tiny_model(tmp_path, "llama"))
    span = span_of(0, TOKENS[0], 0, 9)
    span.scored = 0
    with mock.patch.object(stage.model.lm_head, "forward", side_effect=AssertionError):
        assert stage.explicit_model and stages.logits([span]).shape == (0, 0)


@pytest.mark.parametrize("scored", [0, 2])
def test_the_last_layer_finishes_only_the_rows_that_need_logits(tmp_path, scored, monkeypatch):
    stages = load_stages(tiny_model(tmp_path, "llama"))
    span = span_of(0, TOKENS[0], 0, 100)
    whole = own_forward_logits(stages, [span])
    finished = []
    finish = CpuLayer.after_attention
    monkeypatch.setattr(CpuLayer, "after_attention", lambda *args: finished.append(args[1].shape[1]) or finish(*args))
    span = span_of(1, TOKENS[0], 0, 90)
    span.scored = scored
    assert stages.logits([span]).flatten().tolist() == whole[90 - scored : 90].flatten().tolist()
    assert finished == [90] * 3 + ([scored] if scored else [])
    assert torch.equal(stages.logits([span_of(1, TOKENS[0], 90, 100)]), whole[90:])


def looping(between=lambda hidden: hidden, before=lambda hidden, ids: hidden):
    """A Llama's forward, with something done before the layers and after each."""

    def forward(model, input_ids, position_ids, **_):
        hidden = before(model.embed_tokens(input_ids), input_ids)
        angles = model.rotary_emb(hidden, position_ids)
        for layer in model.layers:
            arguments = {"attention_mask": None, "position_embeddings": angles, "position_ids": position_ids}
            hidden = between(layer(hidden, **arguments, cache=None, use_cache=False))
        return mock.Mock(last_hidden_state=model.norm(hidden))

    return forward


@pytest.mark.parametrize(
    ("forward", "is_explicit"),
    [
        (looping(), True),
        (looping(before=lambda hidden, ids: hidden * 3), True),
        # None of the following changes the result on the rows that are traced and compared.
        (looping(between=lambda hidden: hidden.clamp(max=1e6)), False),
        (looping(before=lambda hidden, ids: hidden * 2 if (ids == 99).any() else hidden), False),
        (looping(before=lambda hidden, ids: hidden.masked_fill_((ids == 99)[..., None], 0)), False),
        (looping(before=lambda hidden, ids: hidden * 2 if 99 in ids else hidden), False),
        (looping(before=lambda hidden, ids: hidden * 2 if len(ids[ids == 99]) else hidden), False),
        # These have the number of rows baked in.
        (looping(before=lambda hidden, ids: hidden + torch.arange(ids.shape[1])[:, None]), False),
        (looping(before=lambda hidden, ids: hidden * ids.shape[1]), False),
        (looping(before=lambda hidden, ids: hidden * 2 if ids.shape[1] == 1 else hidden), False),
    ],
    ids=["plain", "scaled", "between layers", "a branch", "in place", "in", "a mask", "a size", "a factor", "one row"],
)
@pytest.mark.parametrize("cuts", [[], [1]])
def test_a_forward_that_a_trace_cannot_repeat_stays_the_models_own(tmp_path, forward, is_explicit, cuts):
    stage, *_ = load_stages(tiny_model(tmp_path, "llama", num_hidden_layers=2), cuts)
    with mock.patch.object(type(stage.model.model), "forward", forward):
        assert (stage._make_explicit() is not None) == is_explicit


def test_a_forward_whose_operations_the_trace_cannot_see_stays_the_models_own(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "llama"))
    assert stage._make_explicit()
    stage.model.model.forward = _WithKernels(stage.model.model.forward, CpuFuser())
    assert stage._make_explicit() is None


def test_a_layer_with_a_hook_is_still_called(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "llama"))
    stage.parts[0].modules[1].register_forward_hook(lambda module, args, output: None)
    assert stage._make_explicit() is None


def test_a_block_outside_the_pool_is_refused_before_any_write(tmp_path):
    (stage,) = load_stages(tiny_model(tmp_path, "llama"), kv_cache_bytes=1 << 20)
    span = span_of(0, TOKENS[0], 0, 3)
    span.blocks = [10**6]
    with pytest.raises(ValueError, match="outside a pool"):
        stage.run([span], None)

"""A pass reuses the last one's description of the model, which must never hide a change."""

import itertools
import signal
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from rayresume import resumable
from rayresume.resumable import policy, saver, weights
from rayresume.resumable.module_part import ModulePart
from rayresume.resumable.snapshot import Snapshot
from tests.resuming.interrupting import assert_same, interrupt, kill, on_call, records, resume, run
from tests.resuming.networks import network, work
from tests.resuming.test_recognition import CHANGES
from tests.resuming.test_transformers import build, generate
from tests.tiny import tiny_config

LATE_CHANGES = CHANGES | {
    "new parameter": lambda model: setattr(model[0].body[0], "bias", nn.Parameter(torch.ones(2))),
    "no parameter": lambda model: setattr(model[0].body[0], "bias", None),
    "other memory": lambda model: setattr(model[0].body[0].bias, "data", torch.ones(2)),
    "new buffer": lambda model: setattr(model[0].body[1], "running_var", torch.full([2], 9.0)),
    "new dict": lambda model: setattr(model[0], "__dict__", vars(model[0]) | {"scale": 3.0}),
    "hook": lambda model: model[0].register_forward_hook(lambda module, args, output: -output),
}
del LATE_CHANGES["more parts"]


def passes(model, change=lambda _: None):
    outputs = [work(model, value) for value in (1, 2, 3)]
    change(model)
    return [*outputs, work(model, 4)]


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_change_between_passes_gets_no_stale_output(name, tmp_path):
    changing = partial(passes, change=LATE_CHANGES[name])
    run(network, passes, tmp_path, keep=True)
    actual, started = run(network, changing, tmp_path)
    assert started.count("") == 1
    assert_same(actual, run(network, changing)[0])


class Counting(nn.Module):
    """It changes nothing until its third pass."""

    def __init__(self):
        super().__init__()
        self.total, self.notes = 0, []

    def forward(self, value):
        if value == 2:
            self.total += 1
        if value == 4:
            self.notes.append([value])
        return self.total + len(self.notes)


def test_a_change_in_a_late_pass_is_restored(tmp_path):
    def counted(model):
        return model[1]([model[0](value) for value in range(7)]), model[0].total, model[0].notes

    assert resume(lambda: nn.ModuleList([Counting(), nn.Identity()]), counted, tmp_path, ("1", 0)) == ["1"]


@pytest.mark.parametrize("shared", [1, 2])
def test_reuse_does_not_alter_the_records(shared, tmp_path, monkeypatch):
    """Not even when an argument is also an attribute."""

    def model():
        module = nn.Identity()
        module.notes, module.scale = [], 1.0
        return module

    def calls(module):
        for step in range(6):
            module((step, module.notes if step == shared else []))
            module.notes += [[]] * (step == 3)

    run(model, calls, tmp_path, keep=True)
    before = Snapshot.before
    monkeypatch.setattr(Snapshot, "before", lambda *args, is_pass=False: before(*args))
    assert run(model, calls, tmp_path)[1] == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_edited_between_passes_gets_no_stale_output(mode, tmp_path, caplog):
    def decode(model, factor):
        cache = None
        for token in range(4):
            if token == 3:
                cache.layers[0].values.data.mul_(factor)
            output = model(torch.tensor([[token]]), past_key_values=cache)
            cache = output.past_key_values
        return output.logits

    run(build, partial(decode, factor=2), tmp_path, keep=True, mode=mode)
    actual, started = run(build, partial(decode, factor=1), tmp_path, mode=mode)
    assert started.count("") < 4
    assert "extends another tensor" not in caplog.text  # It was never filed under the unedited cache.
    assert_same(actual, run(build, partial(decode, factor=1), mode=mode)[0])


@pytest.fixture
def as_a_larger_model(monkeypatch):
    """With quick passes, however busy the machine is."""
    limits = {"SMALL_MODEL_ELEMENTS": 0, "SHARE_OF_TIME": 0}
    limits |= dict.fromkeys(("QUICK_STEP_SECONDS", "SLOW_CALL_SECONDS", "SLOW_PASS_SECONDS"), 600)
    for name, value in limits.items():
        monkeypatch.setattr(policy, name, value)
    monkeypatch.setattr(saver, "MAX_UNVERIFIED_SECONDS", 600)


@pytest.mark.parametrize("how", [interrupt, partial(kill, number=signal.SIGTERM)], ids=["exception", "SIGTERM"])
def test_a_larger_models_quick_passes_are_recorded_whole_and_all_skipped(how, tmp_path, as_a_larger_model):
    sample = partial(generate, do_sample=True, max_new_tokens=12)
    how(build, sample, tmp_path, stop_at=("transformer.h.2", 9))
    assert records(tmp_path) == ["0"] * 9
    tokens, started = run(build, sample, tmp_path)
    assert started.count("") == 3
    assert_same(tokens, run(build, sample)[0])


def test_the_model_is_not_described_anew_for_each_token(tmp_path, monkeypatch):
    def counts(tokens):
        seen.clear()
        run(build, partial(generate, max_new_tokens=tokens), tmp_path)
        return seen.copy()

    seen, visit, describe = [], weights.WeightsFingerprint._visit, Snapshot._module
    monkeypatch.setattr(policy.RecordingPolicy, "watches", lambda *_: False)
    monkeypatch.setattr(weights.WeightsFingerprint, "_visit", lambda *args: seen.append("weights") or visit(*args))
    monkeypatch.setattr(Snapshot, "_module", lambda *args: seen.append("state") or describe(*args))
    assert counts(4) == counts(8) != []


@pytest.mark.parametrize("search", [{"do_sample": True}, {"num_beams": 2}])
def test_the_checks_between_steps_are_put_off_unless_a_callback_runs_there(
    search, tmp_path, monkeypatch, as_a_larger_model
):
    def checks(tokens, **callbacks):
        seen.clear()
        run(build, partial(generate, max_new_tokens=tokens, min_new_tokens=tokens, **search, **callbacks), tmp_path)
        return len(seen)

    seen, intact = [], ModulePart.intact
    monkeypatch.setattr(ModulePart, "intact", lambda part: seen.append(part) or intact(part))
    assert checks(5) == checks(9) < checks(25)
    for callbacks in (
        {"logits_processor": [lambda _, scores: scores]},
        {"prefix_allowed_tokens_fn": lambda *_: [4, 5]},
    ):
        assert checks(9, **callbacks) == checks(5, **callbacks) + 2 * 4
    work = partial(generate, max_new_tokens=9, min_new_tokens=9, **search)
    assert resume(build, work, tmp_path, ("transformer.h.1", 7)).count("") == 2


@pytest.mark.parametrize("what", ["an attribute", "a config", "a weight"])
def test_a_change_while_the_checks_are_put_off_gets_no_stale_output(what, tmp_path, as_a_larger_model):
    def changing(model):
        def change():
            if next(steps) == 4:
                model.transformer.h[0].attn.scaling *= 9 if what == "an attribute" else 1
                model.config.output_hidden_states = what == "a config"
                model.transformer.ln_f.bias.data += what == "a weight"

        steps = itertools.count()
        on_call(model, change)  # as another thread might
        return generate(model, max_new_tokens=9, min_new_tokens=9)

    interrupt(build, changing, tmp_path, stop_at=("transformer.h.1", 7))
    assert len(records(tmp_path)) <= 2
    plain = partial(generate, max_new_tokens=9, min_new_tokens=9, output_logits=True, return_dict_in_generate=True)
    assert_same(run(build, plain, tmp_path)[0].logits, run(build, plain)[0].logits)


def test_a_model_that_changes_itself_late_in_a_generation_resumes_exactly(tmp_path, as_a_larger_model):
    def with_dynamic_rope():
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        return AutoModelForCausalLM.from_config(
            tiny_config("llama", max_position_embeddings=8, rope_parameters=rope)
        ).eval()

    def logits(model):
        options = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.tensor([[5, 6, 7]]), **options).logits

    resume(with_dynamic_rope, logits, tmp_path, ("model.layers.1", 9))


def test_steps_are_saved_when_the_block_ends_and_a_later_change_drops_only_the_last_few(tmp_path, as_a_larger_model):
    def twice(model):
        generate(model, max_new_tokens=22, min_new_tokens=22)
        model.generation_config.repetition_penalty = 1.3
        return generate(model, max_new_tokens=2, min_new_tokens=2)

    for folder, job in ((tmp_path / "once", partial(generate, max_new_tokens=9, min_new_tokens=9)), (tmp_path, twice)):
        with resumable(model := build(), folder, keep=True), torch.no_grad():
            job(model)
    assert len(records(tmp_path / "once")) == 9 and 22 - saver.MOST_PASSES_PUT_OFF < len(records(tmp_path)) < 22


def test_no_record_is_used_while_a_check_is_put_off(tmp_path, as_a_larger_model):
    def logits(model, change=False, count=8):
        def changing(*_):
            if change and next(steps) == 3:  # after the layers have run, so that the cache stays the same
                model.transformer.ln_f.bias.data += 1

        steps = itertools.count()
        on_call(model.lm_head, changing)
        options = {
            "max_new_tokens": count,
            "min_new_tokens": count,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return generate(model, **options).logits

    run(build, logits, tmp_path, keep=True)
    run(build, partial(logits, count=4), tmp_path)  # its clean exit removes the first steps' records
    assert len(records(tmp_path)) == 4
    changed = partial(logits, change=True)
    assert_same(run(build, changed, tmp_path)[0], run(build, changed)[0])

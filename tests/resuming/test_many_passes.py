"""A pass reuses the last one's description of the model, which must never hide a change."""

from functools import partial

import pytest
import torch
from torch import nn

from rayresume.resumable import policy, weights
from rayresume.resumable.snapshot import Snapshot
from tests.resuming.interrupting import assert_same, resume, run
from tests.resuming.networks import network, work
from tests.resuming.test_recognition import CHANGES
from tests.resuming.test_transformers import build, generate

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
        self.total = 0
        self.notes = []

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
        module.notes = []
        module.scale = 1.0
        return module

    def calls(module):
        for step in range(6):
            module((step, module.notes if step == shared else []))
            if step == 3:
                module.notes.append([])

    run(model, calls, tmp_path, keep=True)
    completed = Snapshot.completed
    monkeypatch.setattr(Snapshot, "completed", lambda *args, **_: completed(*args))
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


def test_the_model_is_not_described_anew_for_each_token(tmp_path, monkeypatch):
    def counts(tokens):
        seen.clear()
        run(build, partial(generate, max_new_tokens=tokens), tmp_path)
        return seen.copy()

    seen = []
    visit = weights.WeightsFingerprint._visit
    describe = Snapshot._module
    monkeypatch.setattr(policy.RecordingPolicy, "watches", lambda *_: False)
    monkeypatch.setattr(weights.WeightsFingerprint, "_visit", lambda *args: seen.append("weights") or visit(*args))
    monkeypatch.setattr(Snapshot, "_module", lambda *args: seen.append("state") or describe(*args))
    assert counts(4) == counts(8) != []

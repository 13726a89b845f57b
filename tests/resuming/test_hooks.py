"""A skipped call fires no hooks, so a call with an unknown one must run."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from rayresume import resumable
from tests.resuming.interrupting import assert_same, resume, run


def chain():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4))


def call(model):
    return model(torch.ones(4))


def test_a_hook_that_collects_activations_misses_none(tmp_path):
    def work(model):
        seen = []
        model[0][1].register_forward_hook(lambda module, args, output: seen.append(output))
        return call(model), seen

    assert resume(chain, work, tmp_path, ("1", 0)) == ["", "0", "0.1", "1"]


def test_a_hook_that_collects_a_modules_state_misses_none(tmp_path):
    def work(model):
        seen = []
        model[0][1].register_forward_hook(lambda module, *_: seen.append(module.in_features))
        return call(model), seen

    assert resume(chain, work, tmp_path, ("1", 0)) == ["", "0", "0.1", "1"]


PATCH = torch.full([4], 3.0)


class Patcher:
    def __init__(self):
        self.patches = {"all": PATCH}

    def __call__(self, *_):
        return self.patches.get("all")

    def hook(self, module, args, output):
        return self.patches["all"]


def drop_the_bias(module, args, output):
    module.bias = None


STEERING = {
    "scales": lambda module, args, output: output * 2,
    "in place": lambda *all: all[2].neg_(),
    "a global": lambda *_: PATCH,
    "a method": Patcher().hook,
    "an object": Patcher(),
    "a bound argument": partial(lambda patch, *_: patch.clone(), PATCH),
    "a bound keyword": partial(lambda *_, patch: patch.clone(), patch=PATCH),
    "sets an attribute": drop_the_bias,
    "calls setattr": lambda module, *_: setattr(module, "bias", None),
}


@pytest.mark.parametrize("name", STEERING)
def test_a_hook_added_since_gets_no_stale_output(name, tmp_path):
    def steered():
        model = chain()
        model[0][0].register_forward_hook(STEERING[name])
        return model

    def twice(model):
        return call(model), call(model)

    plain, _ = run(chain, twice, tmp_path, keep=True)
    expected, _ = run(steered, twice)
    assert not torch.equal(expected[1], plain[1])
    assert_same(run(steered, twice, tmp_path)[0], expected)


def test_a_hook_that_only_counts_misses_no_call(tmp_path):
    def work(model):
        seen = []
        model[0][0].register_forward_pre_hook(lambda *_: seen.append(1))
        return call(model), seen

    assert resume(chain, work, tmp_path, ("1", 0)) == ["", "0", "0.0", "1"]


def test_a_global_hook_misses_no_call(tmp_path):
    def work(model):
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            return call(model)

    assert resume(chain, work, tmp_path, ("1", 0)) == ["", "0", "0.0", "0.1", "1"]


class OwnPruning(prune.Identity):
    pass


@pytest.mark.parametrize(("method", "started"), [(prune.Identity, ["", "1"]), (OwnPruning, ["", "0", "0.0", "1"])])
def test_only_torchs_own_pruning_is_known(method, started, tmp_path):
    def work(model):
        method.apply(model[0][0], "weight")
        return call(model)

    assert resume(chain, work, tmp_path, ("1", 0)) == started


def ablating(model):
    """A hook that swaps a part's weight for as long as the model runs."""
    part = model[0][1]
    weight = model[0][1].weight
    model.register_forward_pre_hook(lambda *_: setattr(part, "weight", nn.Parameter(torch.zeros(4, 4))))
    model.register_forward_hook(lambda *_: setattr(part, "weight", weight), always_call=True)


@pytest.mark.parametrize("every", [0, 300])
@pytest.mark.parametrize("hooked", ["the first run", "the second"])
@torch.no_grad()
def test_a_record_is_not_used_across_a_hook_that_changes_a_weight(tmp_path, hooked, every):
    torch.manual_seed(0)
    first = chain()
    second = copy.deepcopy(first)
    ablating(first if hooked == "the first run" else second)
    expected = call(second)
    assert not torch.equal(call(first), expected)
    first[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), resumable(first, tmp_path, every=every):
        call(first)
    with resumable(second, tmp_path, every=every):
        assert list(tmp_path.glob("calls/*")) and torch.equal(call(second), expected)


def test_spectral_norm_runs_again_as_no_record_holds_its_hooks_settings(tmp_path):
    def build():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4))

    assert resume(build, call, tmp_path, ("1", 0)) == ["", "0", "1"]

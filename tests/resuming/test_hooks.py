"""A skipped call fires no hooks, so a call with an unknown one must run."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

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

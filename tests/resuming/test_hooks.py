"""A skipped call fires no hooks, so a call with one that matters must run."""

import logging
import time
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

from rayresume.resumable.hooks import sees_data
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


def test_a_hook_that_only_counts_does_not_get_in_the_way(tmp_path):
    def work(model):
        lengths = []
        model[0][0].register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[0]))
        return call(model)

    assert resume(chain, work, tmp_path, ("1", 0)) == ["", "1"]


class Meter:
    calls = 0

    def hook(self, module, args):
        self.calls += 1


def test_counters_timers_and_reports_are_harmless():
    counts, names, times = Counter(), {}, []

    def count(module, args):
        counts[names[module]] += 1
        if counts.total() == 5:
            raise KeyboardInterrupt

    harmless = [
        count,
        Meter().hook,
        lambda *_: times.append(time.monotonic()),
        lambda module, *_: logging.info("%s %s", module.__class__.__name__, module.layer_idx),
        partial(lambda name, module, args, output: print(name, type(module), output.shape), "layer"),
    ]
    assert [hook for hook in harmless if sees_data(hook)] == []

"""A record serves only the call that made it."""

import time
from functools import partial

import pytest
import torch
from torch import nn

from rayresume.resumable import weights
from tests.resuming.interrupting import assert_same, interrupt, on_call, resume, run
from tests.resuming.networks import LAST, REST, Residual, network, work


class Edited(Residual):
    def forward(self, x):
        return self.body(x) - x


Edited.__qualname__ = "Residual"

CHANGES = {
    "weight": lambda model: model[0].body[0].weight.data[1, 1, 1, 1].add_(1e-3),
    "buffer": lambda model: model[0].body[1].running_mean.add_(1),
    "attribute": lambda model: setattr(model[0], "scale", 0.25),
    "inner attribute": lambda model: setattr(model[0].body[1], "eps", 0.1),
    "mode": lambda model: model.train(),
    "kind of part": lambda model: model[0].body.__setitem__(2, nn.Tanh()),
    "more parts": lambda model: model[0].body.append(nn.Tanh()),
    "code": lambda model: setattr(model[0], "__class__", Edited),
    "patched forward": lambda model: setattr(model[0].body, "forward", lambda x: x * 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_module_gets_no_stale_output(name, tmp_path):
    def changed():
        model = network()
        CHANGES[name](model)
        return model

    old, _ = run(network, work, tmp_path, keep=True)
    interrupt(network, partial(work, value=2.0), tmp_path, stop_at=LAST)
    for job in (work, partial(work, value=2.0)):
        assert_same(run(changed, job, tmp_path)[0], run(changed, job)[0])
    assert not torch.equal(run(changed, work)[0], old)


def test_other_inputs_or_precision_get_no_stale_output_and_spare_the_records(tmp_path):
    interrupt(network, work, tmp_path, stop_at=LAST)
    other = partial(work, value=1.001)
    assert_same(run(network, other, tmp_path), run(network, other))
    assert run(network, work, tmp_path, keep=True)[1] == REST
    rounded = torch.autocast("cpu")(work)
    assert_same(run(network, rounded, tmp_path), run(network, rounded))


def test_weights_changed_inside_the_block(tmp_path):
    def twice(model, step):
        first = work(model)
        model[0].body[0].bias.data += step
        return first, work(model)

    run(network, partial(twice, step=1), tmp_path, keep=True, every=0)
    actual, started = run(network, partial(twice, step=2), tmp_path)
    assert_same(actual, run(network, partial(twice, step=2))[0])
    assert started.count("") == 1


@pytest.mark.parametrize(("room", "part"), [(2**30, (7, 500)), (0, slice(256, None))])
def test_large_weights_are_told_apart(room, part, tmp_path, monkeypatch):
    """By one element if the model is small enough to read in full, and otherwise by samples."""

    def build(factor):
        model = nn.Linear(1024, 512, bias=False)
        model.weight.data[part] *= factor
        return model

    monkeypatch.setattr(weights, "MOST_BYTES_IN_FULL", room)
    runs = [run(partial(build, factor), lambda m: m(torch.ones(1024)), tmp_path, keep=True) for factor in (1, 1, 1.001)]
    assert [started for _, started in runs] == [[""], [], [""]]


def test_weights_that_cannot_be_read_are_not_trusted(tmp_path, caplog):
    def build():
        model = network()
        model[1].elsewhere = nn.Parameter(torch.empty(1, device="meta"))
        return model

    assert resume(build, work, tmp_path, LAST) == ["", "1", *REST[1:]]
    assert "elsewhere of a Residual can't be read" in caplog.text


def test_a_call_that_drew_random_numbers_needs_the_same_seed(tmp_path):
    def seeded(seed, model):
        torch.manual_seed(seed)
        return work(model)

    def build():
        return nn.Sequential(nn.Tanh(), nn.Dropout(), nn.Flatten())

    interrupt(build, partial(seeded, 1), tmp_path, stop_at=("2", 0))
    actual, started = run(build, partial(seeded, 2), tmp_path)
    assert_same(actual, run(build, partial(seeded, 2))[0])
    assert started == ["", "1", "2"]


class Router(nn.Module):
    """Its heads differ in nothing but their weights."""

    def __init__(self, choice):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.choice = choice
        self.applying = Applying()
        self.stop = nn.Identity()

    def forward(self, x):
        head = self.heads[self.choice]
        return self.stop((head(x), self.applying(head, x)))


class Applying(nn.Module):
    def forward(self, head, x):
        return head(x)


def test_a_module_never_gets_the_record_of_its_twin(tmp_path):
    interrupt(partial(Router, 0), work, tmp_path, stop_at=("stop", 0))
    assert_same(run(partial(Router, 1), work, tmp_path), run(partial(Router, 1), work))


HELPERS = {
    "an object": "class Scale:\n def of(self, x): return x * FACTOR\nhelper = Scale()",
    "a class": "class Scale:\n @staticmethod\n def of(x): return x * FACTOR\nhelper = Scale",
    "a tuple": "class Scale(tuple):\n def of(self, x): return x * FACTOR\nhelper = Scale()",
}


class Helped(nn.Module):
    def __init__(self, source):
        super().__init__()
        names = {"__name__": "script"}
        exec(source, names)
        self.helper = names["helper"]

    def forward(self, x):
        return self.helper.of(x)


@pytest.mark.parametrize("name", HELPERS)
def test_an_edited_helper_gets_no_stale_output(name, tmp_path):
    builds = [partial(Helped, HELPERS[name].replace("FACTOR", factor)) for factor in "223"]
    assert [run(build, work, tmp_path, keep=True)[1] for build in builds] == [[""], [], [""]]


class Joining(nn.Module):
    def forward(self, first, *, second, **rest):
        return torch.stack([first, second, *rest.values()])


@pytest.mark.parametrize(("order", "started"), [("second a first b", []), ("first second b a", [""])])
def test_the_order_of_keywords_counts_only_where_it_can_be_seen(order, started, tmp_path):
    def call(order, model):
        return model(**{name: torch.tensor(ord(name[0])) for name in order.split()})

    run(Joining, partial(call, "first second a b"), tmp_path, keep=True)
    assert_same(run(Joining, partial(call, order), tmp_path), (run(Joining, partial(call, order))[0], started))


def large(row=None):
    """Its weight is sampled, and the samples miss row 5."""
    model = nn.ModuleList([nn.Linear(1024, 512), nn.Identity()])
    if row is not None:
        model[0].weight.data[row] = 0
    return model


def checkpoints(model):
    outputs = []
    for _ in range(3):
        outputs += [model[0](torch.ones(1024)), model[0](torch.zeros(1024))]
        model[0].bias.add_(1)
    return model[1](outputs)


def test_records_are_not_saved_once_it_is_too_late_to_read_their_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    interrupt(large, checkpoints, tmp_path, stop_at=("1", 0))
    assert_same(run(partial(large, 5), checkpoints, tmp_path), run(partial(large, 5), checkpoints))


@pytest.mark.parametrize("when", ["between passes", "during a pass"])
def test_a_weight_that_is_replaced_by_one_with_the_same_samples_gets_no_stale_output(when, tmp_path):
    def build():
        model = nn.Sequential(nn.Identity(), large()[0], nn.Identity())
        model[1].weight = nn.Parameter(model[1].weight.detach().clone())  # with no edits for torch to count
        return model

    def job(model, row):
        def replace():
            model[1].weight = nn.Parameter(model[1].weight.index_fill(0, torch.tensor(row), 0).clone())

        model(torch.zeros(1024))
        if when == "between passes":
            replace()
        else:
            model[0].register_forward_pre_hook(lambda *_: replace())
        return model(torch.ones(1024))

    interrupt(build, partial(job, row=5), tmp_path, stop_at=("2", 1), every=0)
    other = partial(job, row=6)
    assert_same(run(build, other, tmp_path, every=0)[0], run(build, other)[0])


def test_slow_passes_outlive_a_change_of_weights(tmp_path, monkeypatch):
    now = [0.0]

    def build():
        model = large()
        on_call(model[0], lambda: now.append(now[-1] + 60))
        return model

    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    assert resume(build, checkpoints, tmp_path, ("1", 0), every=3600) == ["1"]


@pytest.mark.parametrize("transposes", [[(False,), (True,)], [(False, True), (True, False)]], ids=["runs", "passes"])
def test_a_square_weight_is_told_from_its_transposed_view(transposes, tmp_path):
    def job(model, transposed):
        weight = model.weight.data
        outputs = []
        for each in transposed:
            model.weight.data = weight.T if each else weight
            outputs.append(model(torch.arange(4.0)))
        return outputs

    for transposed in transposes:
        linear = partial(nn.Linear, 4, 4)
        each = partial(job, transposed=transposed)
        assert_same(run(linear, each, tmp_path, keep=True, every=0)[0], run(linear, each)[0])

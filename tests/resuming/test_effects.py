"""What a skipped call must leave behind, and which calls can't be skipped."""

import collections
import dataclasses
import enum
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from rayresume import resumable
from rayresume.resumable import growth, saver
from tests.resuming.interrupting import assert_same, interrupt, records, resume, run

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    note: str = "n"


class Step(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        self.inner = nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, self.inner(torch.ones(3, 4)), *args)


def skipped(tmp_path, function, arguments=tuple, then=lambda *_: None, attributes=dict, **options):
    """Resume after one call of `function`, which must leave no trace of that. Says whether the call was skipped."""

    def build():
        return nn.ModuleDict({"step": Step(function, **attributes()), "stop": nn.Identity()})

    def work(model):
        args = arguments()
        output = model.step(*args)
        model.stop(0)
        return then(model.step, output, *args), output, args

    return "step" not in resume(build, work, tmp_path, ("stop", 0), **options)


def cyclic(y):
    items = [y]
    items.append(items)
    return items


OUTPUTS = {
    "nothing": lambda y: None,
    "containers": lambda y: (
        y,
        [y + 1, {"a": y + 2, (1, 2): {3}}],
        collections.OrderedDict(b=y),
        collections.Counter("aa"),
    ),
    "rare containers": lambda y: (
        collections.deque([y], 3),
        collections.defaultdict(list, a=[y]),
        SimpleNamespace(y=y),
    ),
    "named": lambda y: (Pair(y, 1), y.max(0), y.shape),
    "dataclass": lambda y: Frozen(y),
    "ModelOutput": lambda y: BaseModelOutput(last_hidden_state=y, attentions=(y + 1, None)),
    "scalars": lambda y: (1, True, -0.0, float("nan"), 2j, 2**70, "é", b"\0", np.float32(2), Colour.RED, ...),
    "settings": lambda y: (y.dtype, y.device, slice(1, None), range(3), frozenset("a"), Path("p"), nn.Linear),
    "dtypes": lambda y: [y.to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64)],
    "shapes": lambda y: (
        y.sum(),
        y[:0],
        y.T.clone(),
        (y + 1)[:, ::2],
        (y + 2)[1].expand(5, 4),
        (y + 3).unfold(1, 2, 1),
    ),
    "channels last": lambda y: y.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_kinds_of_output(name, tmp_path):
    assert skipped(tmp_path, lambda self, y, name: OUTPUTS[name](y), lambda: (name,))


def test_a_class_defined_inside_a_function(tmp_path):
    @dataclasses.dataclass
    class Local:
        y: torch.Tensor

    assert skipped(tmp_path, lambda self, y: Local(y))


@MODES
def test_aliases_stay_aliases(mode, tmp_path):
    def function(self, y, x):
        return y[1:], y.T, y, y, x[1], x, y.view(torch.int32)

    def then(step, output, x):
        assert output[2] is output[3] and output[5] is x
        output[0].add_(1)
        output[4].add_(1)

    assert skipped(tmp_path, function, lambda: (torch.zeros(4, 2)[1:],), then, mode=mode)


def test_a_cycle(tmp_path):
    interrupt(
        lambda: nn.Sequential(Step(lambda self, y, _: cyclic(y)), nn.Identity()),
        lambda m: m(0),
        tmp_path,
        stop_at=("1", 0),
    )
    output, started = run(
        lambda: nn.Sequential(Step(lambda self, y, _: cyclic(y)), nn.Identity()), lambda m: m(0), tmp_path
    )
    assert output[1] is output and started == ["", "1"]


@MODES
@pytest.mark.parametrize(
    "change", [lambda x, y: x.add_(y), lambda x, y: x.data.add_(y), lambda x, y: x.numpy().fill(7)]
)
def test_an_input_changed_in_place(change, mode, tmp_path):
    assert skipped(tmp_path, lambda self, y, x: change(x, y) is None, lambda: (torch.zeros(3, 4),), mode=mode)


def test_containers_changed_in_place(tmp_path):
    def function(self, y, items, table, holder):
        items.append(y)
        table["new"] = table.pop("old")
        holder.count += 1
        del holder.gone

    def arguments():
        return [1], {"old": torch.ones(2), "other": 1}, SimpleNamespace(count=0, gone=1)

    assert skipped(tmp_path, function, arguments)


@MODES
def test_the_modules_own_state(mode, tmp_path):
    def function(self, y):
        self.calls += 1
        self.last = y
        self.history.append(y.sum())
        return self.norm(y)

    def attributes():
        return {"calls": 0, "history": [], "norm": nn.BatchNorm1d(4), "lock": threading.Lock()}

    def then(step, output):
        return step.calls, step.last, step.history, step.state_dict()

    assert skipped(tmp_path, function, then=then, attributes=attributes, mode=mode)


def test_state_in_a_closure(tmp_path):
    def attributes():
        seen = []
        return {"note": lambda y: seen.append(y), "seen": lambda: seen}

    assert skipped(tmp_path, lambda self, y: self.note(y), then=lambda step, _: step.seen(), attributes=attributes)


def test_every_kind_of_random_generator(tmp_path):
    def draw(self, _):
        own = torch.rand(2, generator=self.own[0]), self.own[1].random(), self.own[2].random(), self.own[3].randn()
        return torch.randn(3), random.gauss(), np.random.randn(), own

    def attributes():
        torch_generator = torch.Generator().manual_seed(1)
        return {"own": [torch_generator, random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]}

    assert skipped(tmp_path, draw, then=draw, attributes=attributes)


@MODES
@pytest.mark.parametrize(("rows", "every", "kept"), [(3, 300, True), (2**17, 0, True), (2**17, 300, False)])
def test_an_output_changed_later_does_not_corrupt_its_record(rows, every, kept, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "COPY_BYTES_PER_SECOND", 0)  # However slow the machine.

    def work(model):
        output = model.step().mul_(2)
        return model.stop(output).sum()

    def build():
        return nn.ModuleDict({"step": Step(lambda self, y: y[:1].repeat(rows, 1)), "stop": nn.Identity()})

    assert ("step" not in resume(build, work, tmp_path, ("stop", 0), mode=mode, every=every)) is kept


def grow(self, y, x):
    self.inner.weight.data.add_(1)


def adopt(self, y, x):
    self.extra = nn.Identity()


def differentiate(self, y, x):
    with torch.enable_grad():
        return (y.requires_grad_() * 2).sum()


UNCAPTURABLE = {
    "a foreign object": lambda self, y, x: iter([y]),
    "an array": lambda self, y, x: y.numpy(),
    "a sparse tensor": lambda self, y, x: y.to_sparse(),
    "a function": lambda self, y, x: lambda: y,
    "a bound method": lambda self, y, x: [].append,
    "a view of a weight": lambda self, y, x: self.inner.weight.detach()[0],
    "a new shape": lambda self, y, x: x.unsqueeze_(0),
    "other memory": lambda self, y, x: x.set_(y),
    "a new hook": lambda self, y, x: self.inner.register_forward_hook(lambda *_: None) and None,
    "a new module": adopt,
    "gradients": differentiate,
    "too many bytes": lambda self, y, x: bytes(2**24),
}


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_a_call_whose_effects_cannot_be_captured_runs_again(name, tmp_path, caplog):
    def work(model):
        model.step(torch.zeros(3, 4))
        model.stop(0)

    def build():
        return nn.ModuleDict({"step": Step(lambda self, y, x: UNCAPTURABLE[name](self, y, x)), "stop": nn.Identity()})

    assert resume(build, work, tmp_path, ("stop", 0)) == ["step", "stop"]  # Its inner call is skipped all the same.
    assert "step can't be skipped" in caplog.text


@pytest.mark.parametrize("every", [0, 300])
def test_a_call_that_changes_weights_runs_again(every, tmp_path):
    then = lambda step, *_: step.state_dict()  # noqa: E731
    assert not skipped(tmp_path, grow, lambda: (0,), then, every=every)


def test_a_call_that_changes_a_weight_it_is_handed_runs_again(tmp_path):
    def build():
        return nn.ModuleList([Step(lambda self, y, weight: weight.data.add_(1) is None), nn.Linear(4, 4)])

    def work(model):
        return model[0](model[1].weight), model[1](torch.ones(4))

    assert "0" in resume(build, work, tmp_path, ("1", 0), every=0)


def test_a_call_that_is_handed_a_file_or_a_callback_runs_again(tmp_path):
    for argument in (io.StringIO, lambda: lambda: None):

        def work(model, argument=argument):
            model[0](argument())
            model[1](0)

        def build():
            return nn.ModuleList([Step(lambda *_: None), nn.Identity()])

        assert resume(build, work, tmp_path, ("1", 0)) == ["0", "1"]


ELSEWHERE = []


def test_a_call_to_a_module_outside_its_own_tree(tmp_path):
    def build():
        model = nn.ModuleDict({"step": Step(lambda self, y: ELSEWHERE[0](y)), "norm": nn.BatchNorm1d(4)})
        ELSEWHERE[:] = [model.norm]
        return model

    def work(model):
        return model.step(), model.norm(torch.eye(4)), model.state_dict()

    assert resume(build, work, tmp_path, ("norm", 1)) == ["step", "norm"]


def test_a_call_that_fans_out_to_threads(tmp_path):
    def function(self, y):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(torch.no_grad()(self.inner), y))

    assert skipped(tmp_path, function)


def test_a_call_that_raises_is_not_recorded(tmp_path):
    def work(model):
        with pytest.raises(ZeroDivisionError):
            model[0]()
        return model[1](torch.ones(1))

    def build():
        return nn.ModuleList([Step(lambda self, y: 1 / 0), nn.Identity()])

    interrupt(build, work, tmp_path, stop_at=("1", 0))
    assert records(tmp_path) == ["0.0"]
    assert run(build, work, tmp_path)[1] == ["0", "1"]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_traced_call_is_not_skipped(tmp_path):
    def work(model):
        model(torch.ones(4))
        return torch.jit.trace(model, torch.ones(4), check_trace=False)(torch.arange(4.0))

    build = partial(nn.Linear, 4, 4)
    run(build, lambda model: [model(torch.ones(4)) for _ in range(2)], tmp_path, keep=True)
    assert_same(run(build, work, tmp_path)[0], run(build, work)[0])


def test_a_call_with_tangents_is_not_skipped(tmp_path):
    def work(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(torch.ones(4), torch.ones(4)))).tangent

    run(nn.Tanh, lambda model: model(torch.ones(4)), tmp_path, keep=True)
    assert_same(run(nn.Tanh, work, tmp_path)[0], run(nn.Tanh, work)[0])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_runs_again(tmp_path, caplog):
    model = torch.jit.script(nn.Bilinear(4, 4, 1))
    with resumable(model, tmp_path, keep=True), torch.no_grad():
        model(input1=torch.ones(4), input2=torch.ones(4))
    assert records(tmp_path) == [] and "it contains TorchScript" in caplog.text


class Growing(nn.Module):
    """The keys seem only to grow, unless one looks at the middle head."""

    def forward(self, layer):
        layer.keys = torch.cat([layer.keys * torch.tensor([1, 5, 1]).view(3, 1, 1), torch.zeros(1, 3, 1, 2)], 2)


@pytest.mark.parametrize("holder", [DynamicLayer, SimpleNamespace])
def test_a_tensor_that_only_seems_to_extend_another_is_not_rebuilt_from_it(holder, tmp_path):
    def grow(model):
        layer = holder()
        layer.keys = torch.ones(1, 3, 4, 2)
        model[0](layer)
        return model[1](layer.keys)

    assert resume(lambda: nn.ModuleList([Growing(), nn.Identity()]), grow, tmp_path, ("1", 0)) == ["1"]


def test_a_record_that_is_wrong_about_a_tensors_growth_is_not_used(tmp_path, monkeypatch, caplog):
    """Version 1 may have taken it on slight evidence."""

    def grow(model):
        layer = SimpleNamespace(keys=torch.ones(1, 3, 4, 2))
        model[0](layer)
        return model[1](layer.keys)

    monkeypatch.setattr(growth, "_growth", lambda _, source, __: growth.Growth(source, 2, 4))
    assert resume(lambda: nn.ModuleList([Growing(), nn.Identity()]), grow, tmp_path, ("1", 0)) == ["0", "1"]
    assert "it extends another tensor" in caplog.text


def test_a_window_that_slides_over_equal_rows_is_not_taken_to_have_grown(tmp_path):
    class Appending(nn.Module):
        def forward(self, layer, rows):
            layer.update(*[torch.tensor(rows).view(1, 1, -1, 1)] * 2)

    def slide(model):
        layer = DynamicSlidingWindowLayer(6)
        for rows in ([5.0, 5.0, 7.0], [7.0, 8.0, 9.0]):
            model[0](layer, rows)
        return model[1](layer.values)

    assert resume(lambda: nn.ModuleList([Appending(), nn.Identity()]), slide, tmp_path, ("1", 0)) == ["1"]

"""Any module tree, interrupted anywhere and more than once: the same bits, and no finished call made again."""

import random
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.resuming.interrupting import Interrupted, assert_same, records, run

EVENTS = []
"""The calls that start and finish. Each is the path of ordinals that leads to it, so all runs agree on its name."""

LEAVES = {
    "linear": lambda: nn.Linear(4, 4),
    "dropout": lambda: nn.Dropout(0.3),
    "in place": lambda: nn.LeakyReLU(0.5, inplace=True),
    "running mean": lambda: nn.BatchNorm1d(4),
    "identity": nn.Identity,
}


@dataclass
class Boxed:
    value: torch.Tensor


PACKINGS = [
    (lambda x: x, lambda x: x),
    (lambda x: (None, x), lambda packed: packed[1]),
    (lambda x: {"x": [x.T]}, lambda packed: packed["x"][0].T),
    (Boxed, lambda packed: packed.value),
]


class Branch(nn.Module):
    def __init__(self, parts, plan, packing):
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.plan = plan
        self.packing = packing

    def forward(self, x, memory, path):
        for ordinal, (choice, glue) in enumerate(self.plan):
            y = call(self.parts[choice % len(self.parts)], x, memory, (*path, ordinal))
            if glue == "skip connection":
                y = x + y
            elif glue == "change the output":
                y.mul_(0.5)
            elif glue == "change the input":
                x.sub_(0.25)
            elif glue == "remember":
                memory.value = torch.cat([memory.value, y[:1]])
                y = y + memory.value.mean()
            elif glue == "noise":
                y = y + random.random() * torch.rand(4)
            x = y
        return PACKINGS[self.packing][0](x)


def call(module, x, memory, path):
    EVENTS.append(("start", path))
    y = PACKINGS[module.packing][1](module(x, memory, path)) if isinstance(module, Branch) else module(x)
    EVENTS.append(("finish", path))
    return y


def build(tree, made):
    if isinstance(tree, int):  # A shared module.
        return made[tree % len(made)]
    made.append(LEAVES[tree]() if isinstance(tree, str) else Branch([build(t, made) for t in tree[0]], *tree[1:]))
    return made[-1]


def branches(parts):
    glue = st.sampled_from(["none", "skip connection", "change the output", "change the input", "remember", "noise"])
    plan = st.lists(st.tuples(st.integers(0, 2), glue), min_size=2, max_size=3)
    return st.tuples(st.lists(parts, min_size=1, max_size=3), plan, st.integers(0, len(PACKINGS) - 1))


leaves = st.sampled_from(sorted(LEAVES)) | st.integers(0, 9)


@settings(max_examples=40)
@given(
    tree=branches(branches(leaves | branches(leaves)) | leaves),
    stops=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    every=st.sampled_from([0, 300]),
    mode=st.sampled_from([torch.no_grad, torch.inference_mode]),
)
def test_random_trees(tree, stops, every, mode):
    def model():
        EVENTS.clear()
        return build(tree, [nn.Tanh()])

    def work(model):
        x = torch.randn(3, 4)
        memory = Boxed(torch.zeros(1, 4))
        return call(model, x, memory, ()), x, memory, model.state_dict(), torch.rand(1), random.random()

    expected, all_calls = run(model, work, mode=mode)
    paths = [path for event, path in EVENTS if event == "start"]
    finished = set()

    def left():
        return [path for path in paths if not any(path[:n] in finished for n in range(len(path) + 1))]

    with tempfile.TemporaryDirectory() as folder:
        for stop in stops:
            with suppress(Interrupted):
                run(model, work, folder, stop_at=stop % len(left()), every=every, mode=mode)
                raise AssertionError("the interruption did not fire")
            finished |= {path for event, path in EVENTS if event == "finish"}
            uppermost = [path for path in finished if not any(path[:n] in finished for n in range(len(path)))]
            assert records(Path(folder)) == sorted(".".join(map(str, (0, *path))) for path in uppermost)
        actual, started = run(model, work, folder, every=every, mode=mode)
        assert_same(actual, expected)
        assert started == [all_calls[paths.index(path)] for path in left()]
        assert list(Path(folder).iterdir()) == []

"""An edit to code that `forward` reaches makes its call another call."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from rayresume.resumable.reach import reachable_code_digest
from tests.resuming.interrupting import assert_same, run

SCRIPT = """
import functools
import torch
import edited_tools
from edited_tools import Shifter

OFFSET = 101
calls = 0

def inner(x):
    return x + 102

@torch.no_grad()
def outer(x):
    return inner(x) + OFFSET

@functools.cache
def cached():
    return 103

def listed(x):
    return x + 104

def bound(x, by):
    return x + by

def held(x):
    return outer_of_held(x)

def outer_of_held(x):
    return x + 105

def unused(x):
    return x + 201

STEPS = {"a": listed, "b": functools.partial(bound, by=106)}

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.function = held

    def forward(self, x):
        global calls
        from edited_late import late

        calls += 1  # 202
        x = sum(step(x) for step in STEPS.values())
        return late(Shifter().shift(edited_tools.scale(outer(self.function(x))))) + cached()
"""
TOOLS = """
def scale(x):
    return x * 107

class Shifter:
    def shift(self, x):
        return x + 108
"""
FILES = {"edited_script": SCRIPT, "edited_tools": TOOLS, "edited_late": "def late(x):\n    return x + 109\n"}


@pytest.fixture
def builder(tmp_path, monkeypatch):
    """Gives what builds the model in a new run of the script, in which one number was edited."""

    def forget():
        for name in FILES:
            sys.modules.pop(name, None)

    def edited(number):
        def build():
            forget()
            for name, text in FILES.items():
                (tmp_path / f"{name}.py").write_text(text.replace(str(number), "999"))
            importlib.invalidate_caches()
            return nn.Sequential(nn.Tanh(), importlib.import_module("edited_script").Layer())

        return build

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield edited
    forget()


def work(model):
    return model(torch.ones(2))


@pytest.mark.parametrize("number", range(101, 110))
def test_an_edited_helper_is_computed_again(builder, tmp_path, number):
    old, _ = run(builder(None), work, tmp_path / "records", keep=True)
    new, _ = run(builder(number), work, tmp_path / "records")
    assert_same(new, run(builder(number), work)[0])
    assert not torch.equal(new, old)


@pytest.mark.parametrize("number", [201, 202], ids=["an unused function", "a comment"])
def test_another_edit_spares_the_records(builder, tmp_path, number):
    old, _ = run(builder(None), work, tmp_path / "records", keep=True)
    assert_same(run(builder(number), work, tmp_path / "records"), (old, []))


def test_the_digest_is_the_same_after_a_call_and_in_another_process(builder):
    model = builder(None)()
    before = reachable_code_digest(model[1])
    work(model)
    script = (
        "from edited_script import Layer; from rayresume.resumable.reach import reachable_code_digest;"
        "print(reachable_code_digest(Layer()))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert before == reachable_code_digest(model[1]) == other.strip()

"""Interrupt a piece of work at a chosen module call, and see which calls a later run makes."""

import multiprocessing
import os
import random
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rayresume import resumable
from rayresume.resumable import hooks

hooks.KNOWN_MODULES += (__name__,)  # The hooks made here show which calls run, so they must not make them run.


class Interrupted(Exception):
    pass


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def throw():
    raise Interrupted


def send(number):
    return lambda: os.kill(os.getpid(), number)


def on_call(module, action):
    """Act whenever the module really runs, without keeping it from being skipped."""

    def hook(*_):
        action()

    module.register_forward_pre_hook(hook)


@contextmanager
def watching(model, stop_at=None, fault=throw):
    """Give the names of the calls that start. `stop_at` is a count of calls, or a name and a count of its calls."""
    started = []

    def note(name):
        if stop_at in (len(started), (name, started.count(name))):
            fault()
        started.append(name)

    handles = [
        module.register_forward_pre_hook(lambda *_, name=name: note(name)) for name, module in model.named_modules()
    ]
    try:
        yield started
    finally:
        for handle in handles:
            handle.remove()


def run(build, work, directory=None, *, stop_at=None, fault=throw, mode=torch.no_grad, **options):
    """What one run of a script would do: build the model, seed, and work. Gives the result and the calls made."""
    seed()
    model = build()
    seed()
    with watching(model, stop_at, fault) as started, mode():
        if directory is None:
            return work(model), started
        with resumable(model, directory, **options):
            return work(model), started


def interrupt(*args, **kwargs):
    with pytest.raises(Interrupted):
        run(*args, **kwargs)


def in_a_child(function):
    """A real process, without the cost of its imports. Gives its exit code."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


def kill(*args, number=signal.SIGKILL, **kwargs):
    def script():
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        run(*args, fault=send(number), **kwargs)

    assert in_a_child(script) == -number


def resume(build, work, directory, stop_at, *, how=interrupt, mode=torch.no_grad, **options):
    """Interrupt, run again, and compare with stock torch. Gives the calls that the second run made."""
    expected, _ = run(build, work, mode=mode)
    how(build, work, directory, stop_at=stop_at, mode=mode, **options)
    actual, started = run(build, work, directory, mode=mode, **options)
    assert_same(actual, expected)
    return started


def assert_same(actual, expected):
    """The same types, layouts and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
        assert bits(actual) == bits(expected)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif getattr(expected, "__dict__", None) and not isinstance(expected, type) and type(expected).__hash__ is not None:
        assert actual is expected or assert_same(vars(actual), vars(expected)) is None
    else:
        assert repr(actual) == repr(expected)


def bits(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8).tolist()


def records(directory):
    """The saved calls' addresses, without the outermost call's digest."""
    return sorted(path.stem.partition("-")[2] for path in directory.glob("calls/*.safetensors"))

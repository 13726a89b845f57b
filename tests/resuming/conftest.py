import os

import pytest
import torch

from rayresume.resumable import policy, saver


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads don't survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """A killed process loses nothing without it, and these tests write thousands of records. See test_store.py."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def as_a_larger_model(monkeypatch):
    """With quick passes, however busy the machine is."""
    limits = {"SMALL_MODEL_ELEMENTS": 0, "SHARE_OF_TIME": 0}
    limits |= dict.fromkeys(("QUICK_STEP_SECONDS", "SLOW_CALL_SECONDS", "SLOW_PASS_SECONDS"), 600)
    for name, value in limits.items():
        monkeypatch.setattr(policy, name, value)
    monkeypatch.setattr(saver, "MAX_UNVERIFIED_SECONDS", 600)
    monkeypatch.setattr(saver, "MOST_PASSES_PUT_OFF", 8)

"""Folders that releases have written are resumed from. Keep them as they are."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from rayresume.resumable import code
from tests.resuming.interrupting import assert_same, records, run
from tests.resuming.networks import Decoder, decode


def released_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True), nn.LSTM(4, 2))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view(parameter.shape) / 16 - 0.25
    return nn.ModuleList([model, nn.Identity()])


def released_work(model):
    return model[1](model[0](torch.arange(12.0).view(3, 4))), model.state_dict(), torch.rand(1)


def test_records_of_version_1_are_still_resumed_from(tmp_path):
    """The folder was written by `interrupt(released_model, released_work, FOLDER, stop_at=("0.4", 0))`."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    actual, started = run(released_model, released_work, tmp_path)
    assert started == ["0", "0.4", "1"]
    torch.testing.assert_close(actual, run(released_model, released_work)[0])  # Another CPU may round otherwise.


@pytest.mark.parametrize("folder", ["version_1_decoding", "version_2_decoding"])
@pytest.mark.parametrize("missing", [0, 1], ids=["whole", "with a gap"])
def test_decoding_steps_of_each_version_are_resumed_from(folder, missing, tmp_path, monkeypatch, as_a_larger_model):
    """Written by `interrupt(Decoder, decode, FOLDER, stop_at=("", 4))`, with the same patches."""
    monkeypatch.setattr(code, "_LIBRARIES", (*code._LIBRARIES, "tests"))  # Bytecode differs between Pythons.
    monkeypatch.setattr(transformers, "__version__", "5.27.1")
    shutil.copytree(Path(__file__).with_name(folder), tmp_path, dirs_exist_ok=True)
    run(Decoder, partial(decode, steps=2 * missing), tmp_path)  # Its clean exit removes the records that it has used.
    actual, started = run(Decoder, decode, tmp_path)
    assert started.count("") == 2 + 2 * missing and records(tmp_path) == []
    assert_same(actual, run(Decoder, decode)[0])

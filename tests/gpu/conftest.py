"""These tests run on a card with `pytest -m gpu`, and with none as `TRITON_INTERPRET=1 pytest tests/gpu`."""

import os
from pathlib import Path

import pytest
import torch

from rayresume.kernels.cuda import checks
from rayresume.kernels.cuda.graphs import GraphPool
from rayresume.kernels.environment import uses_triton
from rayresume.worker.runner import invariance
from tests.chain import load_stages
from tests.gpu import interpreter
from tests.gpu.recording import capture
from tests.tiny import REPRESENTATIVE, tiny_model


@pytest.fixture(
    scope="session",
    autouse=True,
    params=["cpu" if uses_triton("cpu") else pytest.param("cuda:0", marks=pytest.mark.gpu)],
)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def dtype(device):
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture(scope="session", autouse=True)
def patched_interpreter(device, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "cpu":
            interpreter.patch()
            for folder in (pytestconfig.rootpath, Path(__file__).with_name("site")):
                patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def with_no_card(device, monkeypatch):
    """The interpreter is slow, and has no graphs of its own."""
    if device.type == "cpu":
        monkeypatch.setattr(GraphPool, "capture", capture)
        monkeypatch.setattr(invariance, "LENGTH", 2)
        monkeypatch.setattr(checks, "attention_obstacle", lambda *_: None)


@pytest.fixture
def load(tmp_path, device, dtype):
    def load(model_type, cuts=(), exact=True, quantization=None, kv_cache_dtype="auto", **overrides):
        tiny_model(tmp_path, model_type, **{"num_hidden_layers": 2} | REPRESENTATIVE.get(model_type, {}) | overrides)
        name = str(dtype).removeprefix("torch.")
        config = {"exact": exact, "quantization": quantization, "max_sequences": 4, "max_model_len": 512}
        return load_stages(tmp_path, cuts, device=str(device), dtype=name, kv_cache_dtype=kv_cache_dtype, **config)

    return load

"""These tests run on a card with `pytest -m gpu`, and with none as `TRITON_INTERPRET=1 pytest tests/gpu`."""

import os
from pathlib import Path

import pytest
import torch

from rayresume.kernels.environment import uses_triton
from tests.gpu import interpreter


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

"""These tests run on a card with `pytest -m gpu`, and with none as `TRITON_INTERPRET=1 pytest tests/gpu`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from triton.runtime import interpreter

from rayresume.kernels.environment import uses_triton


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
def quicker_interpreter():
    """It spends half its time patching the language again at each inner call, and on checks that it then ignores."""
    builder, patch_language = interpreter.interpreter_builder, cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield

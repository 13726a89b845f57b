"""Two changes to Triton's interpreter: it multiplies as a tensor core does, and it is quicker."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from triton.runtime import interpreter

FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()


def dot(builder, a, b, accumulator, *_):
    """As on a card, a sum takes 16 products at a time, whatever the tile and the depth of a step."""
    left, right = (_values(operand) for operand in (a, b))
    parts = np.matmul(left.reshape(len(left), -1, 16).swapaxes(0, 1), right.reshape(-1, 16, right.shape[1]))
    total = accumulator.data
    for part in parts.astype(total.dtype):
        total = total + part
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


def _values(operand):
    return FP8_VALUES[operand.data.view(np.uint8)] if operand.dtype.is_fp8() else operand.data.astype(np.float64)


def patch():
    # It spends half its time patching the language again at each inner call, and on checks that it then ignores.
    builder, patch_language = interpreter.interpreter_builder, cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__, type(builder).create_dot = call, dot
    builder.options = replace(builder.options, sanitize_overflow=False)

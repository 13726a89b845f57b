"""Two changes to Triton's interpreter: it multiplies as a tensor core does, and it is quicker."""

from dataclasses import replace
from functools import cache

import numpy as np
from triton.runtime import interpreter


def dot(builder, a, b, accumulator, *_):
    """On a card, an output's bits don't depend on its tile. In float32, those of numpy's BLAS do, on some CPUs."""
    product = np.matmul(a.data, b.data, dtype=np.float64).astype(accumulator.data.dtype)
    return interpreter.TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def patch():
    # It spends half its time patching the language again at each inner call, and on checks that it then ignores.
    builder, patch_language = interpreter.interpreter_builder, cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__, type(builder).create_dot = call, dot
    builder.options = replace(builder.options, sanitize_overflow=False)

"""Recognizes the steps of one `generate()` between which only transformers' own code runs."""

import sys
from types import FrameType
from typing import Any

from rayresume.resumable.code import in_library

# The modules whose frames lie between a loop and `own_loop`.
_CALLING = ("rayresume.resumable.", "torch.nn.modules.module")
_LOOPS = ("_sample", "_beam_search")  # transformers' decoding loops


def own_loop() -> object | None:
    """An object that identifies the `generate()` call whose loop is calling the model.

    Returns None if the caller is not such a loop, or if the loop has a callback that is not library code.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_CALLING):
        frame = frame.f_back
    if not frame or frame.f_globals.get("__name__") != "transformers.generation.utils":
        return None
    if frame.f_code.co_name not in _LOOPS:
        return None
    variables = frame.f_locals
    if "logits_processor" not in variables or "stopping_criteria" not in variables:
        return None
    callbacks = [*variables["logits_processor"], *variables["stopping_criteria"]]
    if variables.get("streamer"):
        callbacks.append(variables["streamer"])
    if not all(map(_is_library_code, callbacks)):
        return None
    return variables["logits_processor"]  # Each `generate()` makes a new list of them.


def _is_library_code(callback: Any) -> bool:
    """Whether a callback is of a library's class, and holds no function that could be the user's."""
    return in_library(type(callback)) and not any(map(callable, vars(callback).values()))

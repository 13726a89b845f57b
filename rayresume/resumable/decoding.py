"""Recognizes the steps of one `generate()` between which only transformers' own code runs."""

import sys
from types import FrameType
from typing import Any

from rayresume.resumable.code import in_library

_CALLING = ("rayresume.resumable.", "torch.nn.modules.module")
_LOOPS = ("_sample", "_beam_search")


def own_loop() -> object | None:
    """Something that stands for the loop that is calling the model. None unless it is such a loop."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_CALLING):
        frame = frame.f_back
    if not frame or frame.f_globals.get("__name__") != "transformers.generation.utils":
        return None
    names = frame.f_locals if frame.f_code.co_name in _LOOPS else {}
    if "logits_processor" not in names or "stopping_criteria" not in names:
        return None
    callbacks = [*names["logits_processor"], *names["stopping_criteria"], *filter(None, [names.get("streamer")])]
    return names["logits_processor"] if all(map(_is_library_code, callbacks)) else None  # each call makes a new list


def _is_library_code(callback: Any) -> bool:
    return in_library(type(callback)) and not any(map(callable, vars(callback).values()))

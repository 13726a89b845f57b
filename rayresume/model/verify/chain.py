"""Stages chained in one process, with no runtime."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rayresume.core.options import Options
from rayresume.core.runner import SequenceInfo, Span


def span_of(key: int, tokens: Sequence[int], start: int, stop: int, prompt_length: int = 1, prefix: int = 0) -> Span:
    """A span that wants the logits of all its positions, but for an encoder's."""
    context = SequenceInfo(Options(), prompt_length, prefix)
    return Span(key, context, list(tokens), start, stop, scored=stop - max(start, prefix))


def logits(stages: Sequence[Any], spans: Sequence[Span], rows: Any = None) -> Tensor:
    for stage in stages:
        rows = stage.forward(spans, rows)
    return rows

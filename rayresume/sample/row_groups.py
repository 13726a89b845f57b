"""Takes rows of the logits in groups that can be worked on as one tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

CPU_VALUES = 1 << 18  # this many logits stay within a CPU's cache
MIN_CPU_ROWS = 8
GPU_ROWS = 256  # this bounds a GPU's scratch memory

T = TypeVar("T")


def row_groups(logits: Tensor, items: Sequence[T], kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
    """Small groups of items that are all of one kind. Each item stands for one row of `logits`."""
    size = GPU_ROWS
    if logits.is_cpu:
        vocab_size = max(1, logits.shape[1])
        size = max(MIN_CPU_ROWS, CPU_VALUES // vocab_size)
    by_kind = defaultdict(list)
    for item in items:
        by_kind[kind(item)].append(item)
    for alike in by_kind.values():
        for start in range(0, len(alike), size):
            yield alike[start : start + size]


def copy_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """A float32 copy, which may be changed in place."""
    return logits.index_select(0, torch.tensor(rows, device=logits.device)).float()

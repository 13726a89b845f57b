"""Tensors that start with the end of the one they replaced, as a KV cache's do.

A record holds only what such a tensor adds. Otherwise each generated token's would hold the whole cache.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from rayresume.resumable import tensors
from rayresume.resumable.nodes import SnapshotNode
from rayresume.resumable.snapshot import Snapshot

_LONGEST_SLIDE = 8  # A sliding window may have dropped up to this many of the old positions.
# Tensors are compared as integers of the same size, so that equal means the same bits.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Growth(NamedTuple):
    """A tensor starts with the last `length` slices, along `dim`, of the tensor whose node is `source`."""

    source: int
    dim: int
    length: int


def find(
    before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode], allocated: Container[int]
) -> dict[int, Growth]:
    """The tensors that grew from another, by index.

    The candidates are the newly `allocated` tensors that took another's place in an attribute of a `changed` node.
    """
    grown = {}
    for owner, node in changed.items():
        old_attributes = before.nodes[owner].attributes
        for name, value in node.attributes.items():
            match old_attributes.get(name), value:
                case ("@", source), ("@", index) if index in allocated and source in before.digests:
                    if before.digests[source] != after.digests[source]:
                        continue  # The call has also changed the old tensor.
                    growth = _growth(after, source, index)
                    if growth:
                        grown[index] = growth
    return grown


def new_elements(tensor: torch.Tensor, growth: Any) -> torch.Tensor:
    """A view of the part of a tensor that a record must hold. `growth` is a `Growth`, its stored form, or None."""
    if growth:
        _, dim, length = growth
        tensor = tensor.narrow(dim, length, tensor.shape[dim] - length)
    return tensors.compact(tensor.detach())


def _growth(after: Snapshot, source: int, index: int) -> Growth | None:
    """How the tensor at `index` grew from the one at `source`, or None if it didn't."""
    old_node = after.nodes[source]
    new_node = after.nodes[index]
    was = old_node.form
    now = new_node.form
    has_same_dtype = old_node.name == new_node.name
    if not has_same_dtype or was.device != now.device or len(was.shape) != len(now.shape) or 0 in now.strides:
        return None

    resized = [dim for dim, size in enumerate(was.shape) if size != now.shape[dim]]
    # A full sliding window keeps its shape. A cache has its positions in the last dimension but one.
    dim = resized[0] if resized else len(was.shape) - 2
    old = after.objects[source]
    new = after.objects[index]
    if len(resized) > 1 or dim < 0 or old.itemsize not in _INTEGERS:
        return None

    longest = min(was.shape[dim], now.shape[dim])
    shortest = max(1, longest - _LONGEST_SLIDE)
    integers = _INTEGERS[old.itemsize]
    for length in range(longest, shortest - 1, -1):
        end_of_old = old.view(integers).narrow(dim, -length, length)
        start_of_new = new.view(integers).narrow(dim, 0, length)
        if torch.equal(end_of_old, start_of_new):
            return Growth(source, dim, length)
    return None

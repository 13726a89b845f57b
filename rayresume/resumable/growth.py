"""Tensors that start with the end of the one they replaced, as a KV cache's do.

A record holds only what such a tensor adds. Otherwise each generated token's would hold the whole cache.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from rayresume.resumable import tensors
from rayresume.resumable.nodes import SnapshotNode
from rayresume.resumable.snapshot import Snapshot

_LONGEST_SLIDE = 8
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Growth(NamedTuple):
    """A tensor starts with the last `length` of the node `source`, along `dim`."""

    source: int
    dim: int
    length: int


def find(
    before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode], allocated: Container[int]
) -> dict[int, Growth]:
    """Among the newly `allocated` tensors that took another's place in an attribute of a `changed` node."""
    found = {}
    for owner, node in changed.items():
        old = before.nodes[owner].attributes
        for name, value in node.attributes.items():
            match old.get(name), value:
                case ("@", source), ("@", index) if index in allocated and source in before.digests:
                    if before.digests[source] == after.digests[source] and (growth := _growth(after, source, index)):
                        found[index] = growth
    return found


def new_elements(tensor: torch.Tensor, growth: Any) -> torch.Tensor:
    if growth:
        _, dim, length = growth
        tensor = tensor.narrow(dim, length, tensor.shape[dim] - length)
    return tensors.compact(tensor.detach())


def _growth(after: Snapshot, source: int, index: int) -> Growth | None:
    old, new = after.objects[source], after.objects[index]
    (_, old_type, was, *_), (_, new_type, now, *_) = after.nodes[source], after.nodes[index]
    if (old_type, was.device, len(was.shape)) != (new_type, now.device, len(now.shape)) or 0 in now.strides:
        return None
    dims = [dim for dim, size in enumerate(was.shape) if size != now.shape[dim]] or [len(was.shape) - 2]
    if len(dims) > 1 or (dim := dims[0]) < 0 or old.itemsize not in _INTEGERS:
        return None
    longest = min(was.shape[dim], now.shape[dim])
    integers = _INTEGERS[old.itemsize]
    for length in range(longest, max(0, longest - _LONGEST_SLIDE - 1), -1):
        if torch.equal(old.view(integers).narrow(dim, -length, length), new.view(integers).narrow(dim, 0, length)):
            return Growth(source, dim, length)
    return None

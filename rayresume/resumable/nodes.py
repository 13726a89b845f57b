"""How a snapshot describes one object."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from rayresume.resumable import tensors

BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "_hf_hook", "_old_forward"}
"""The attributes of a module that its node leaves out."""


class SnapshotNode(NamedTuple):
    kind: str
    """"tensor", "object", "module", "generator", or "fixed" for what can be recognized but not rebuilt or changed."""
    name: str
    form: Any
    """What no replay can change: a tensor's `Layout`, a module's path and children, a deque's bound."""
    items: Any
    attributes: dict[str, Any]


class TensorLayout(NamedTuple):
    device: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base: int
    """The first node that is a view of the same allocation."""
    offset: int
    """In bytes, from that node's first element."""


class ReleasedTensor:
    """Stands for a tensor that a snapshot lets die during the call, with all that is needed of it afterwards."""

    __slots__ = ("ends", "entry", "node", "reference")

    def __init__(self, tensor: torch.Tensor, node: SnapshotNode, entry: tuple[int, str] | None) -> None:
        """`entry` is the one that it had in the `DigestCache`."""
        self.reference, self.node, self.entry, self.ends = weakref.ref(tensor), node, entry, tensors.ends(tensor)

"""How a snapshot describes one object."""

from typing import Any, NamedTuple

from torch import nn

BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "_hf_hook", "_old_forward"}
"""The attributes of a module that its node leaves out."""


class SnapshotNode(NamedTuple):
    """One object. Records store a node as a list of these fields, in this order."""

    kind: str
    """One of tensor, object, module, generator and fixed. A fixed object is recognized, but not rebuilt or changed."""
    name: str
    """A tensor's dtype. For anything else, the name or the digest of its class."""
    form: Any
    """What no replay can change: a tensor's `TensorLayout`, a module's path and children, a deque's bound."""
    items: Any
    """A container's items, a module's buffers, or a generator's state."""
    attributes: dict[str, Any]


class TensorLayout(NamedTuple):
    """Where a tensor's elements lie in memory."""

    device: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base: int
    """The first node that is a view of the same allocation."""
    offset: int
    """The distance in bytes from that node's first element to this tensor's."""

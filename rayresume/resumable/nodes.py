"""How a snapshot describes one object."""

from typing import Any, NamedTuple

from torch import nn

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

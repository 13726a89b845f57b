"""The part of a snapshot that the called module leads to. It seldom changes, so the next snapshots reuse it."""

from collections import OrderedDict
from types import FunctionType
from typing import Any

from torch import nn

from rayresume.resumable.code import in_library
from rayresume.resumable.nodes import BOOKKEEPING, SnapshotNode
from rayresume.resumable.unchanged import ContentsWatch, ModuleWatch
from rayresume.resumable.weights import WeightsFingerprint

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks")


class ModulePart:
    def __init__(
        self,
        weights: WeightsFingerprint,
        start: int,
        objects: list[Any],
        nodes: list[SnapshotNode],
        modules: set[int],
        classes: set[str],
        helpers: set[str],
    ) -> None:
        """The nodes from index `start` on, with the modules, classes and helpers that describing them reached."""
        self.start, self.objects, self.nodes, self.modules, self.classes = start, objects, nodes, modules, classes
        self.helpers = helpers
        self.indices = {id(each): index for index, each in enumerate(objects, start)}
        simple = {index: each for index, each in enumerate(objects) if isinstance(each, nn.Module) and _is_simple(each)}
        plain = {index: each for index, each in enumerate(objects) if _is_plain(nodes[index])}
        self.settled = {start + index: nodes[index] for index in (*simple, *plain)}
        """The nodes that are right while this `holds`. The others are described afresh each time."""
        self.hooks = [key for each in simple.values() for key in (*each._forward_pre_hooks, *each._forward_hooks)]
        """The ids of the settled modules' hooks."""
        self.texts: dict[int, str] = {}
        """The JSON of each run of settled nodes, by its first index."""
        self.is_library_code = all(map(_is_library_code, objects))
        self.is_assumed = False
        """Whether it `holds` with no check, which is then owed."""
        self._weights = weights
        self._watches = (
            ModuleWatch(list(simple.values()), _TABLES, lambda each: vars(each).keys() - BOOKKEEPING),
            ContentsWatch(list(plain.values())),
        )

    def holds(self, weights: WeightsFingerprint) -> bool:
        return weights is self._weights and (self.is_assumed or self.intact())

    def intact(self) -> bool:
        return all(watch.intact() for watch in self._watches)


def _is_library_code(value: Any) -> bool:
    return in_library(value if isinstance(value, FunctionType) else type(value)) or not callable(value)


def _is_plain(node: SnapshotNode) -> bool:
    """Whether its node follows from its class and from which objects it holds."""
    return node.kind == "object" or (node.kind == "fixed" and node.name.endswith("GenerationConfig"))


def _is_simple(module: nn.Module) -> bool:
    """Whether its node follows from its class and from which objects its attributes and `_TABLES` hold."""
    state = vars(module)
    plain_tables = all(type(state[table]) in (dict, OrderedDict) for table in _TABLES)
    return plain_tables and "_hf_hook" not in state

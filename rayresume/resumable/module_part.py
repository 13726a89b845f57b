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
    """The nodes that one pass's module led to, and watches that show quickly whether they are still right."""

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
        self.start = start
        self.objects = objects
        self.nodes = nodes
        self.modules = modules
        self.classes = classes
        self.helpers = helpers
        self.indices = {id(value): index for index, value in enumerate(objects, start)}
        self.settled: dict[int, SnapshotNode] = {}
        """The nodes that are right while this part `holds`, by index. The others are described afresh each time."""
        simple_modules = []
        plain_objects = []
        for index, (value, node) in enumerate(zip(objects, nodes, strict=True), start):
            if isinstance(value, nn.Module) and _is_simple(value):
                simple_modules.append(value)
                self.settled[index] = node
            elif _is_plain(node):
                plain_objects.append(value)
                self.settled[index] = node
        self.hooks: list[int] = []
        """The ids of the settled modules' hooks."""
        for module in simple_modules:
            self.hooks += module._forward_pre_hooks
            self.hooks += module._forward_hooks
        self.texts: dict[int, str] = {}
        """The JSON of each run of settled nodes, by its first index."""
        self.is_library_code = all(map(_is_library_code, objects))
        self.is_assumed = False
        """Whether `holds` skips its check. The saver sets this, and makes the check later."""
        self._weights = weights
        self._watches = (
            ModuleWatch(simple_modules, _TABLES, attributes=lambda module: vars(module).keys() - BOOKKEEPING),
            ContentsWatch(plain_objects),
        )

    def holds(self, weights: WeightsFingerprint) -> bool:
        """Whether the settled nodes may be reused in a snapshot with these weights."""
        return weights is self._weights and (self.is_assumed or self.intact())

    def intact(self) -> bool:
        return all(watch.intact() for watch in self._watches)


def _is_library_code(value: Any) -> bool:
    """Whether an object is a library's, or else can't be called."""
    definition = value if isinstance(value, FunctionType) else type(value)
    return in_library(definition) or not callable(value)


def _is_plain(node: SnapshotNode) -> bool:
    """Whether an object's node depends only on its class and on which objects it holds."""
    return node.kind == "object" or (node.kind == "fixed" and node.name.endswith("GenerationConfig"))


def _is_simple(module: nn.Module) -> bool:
    """Whether a module's node depends only on its class and on which objects its attributes and `_TABLES` hold."""
    state = vars(module)
    plain_tables = all(type(state[table]) in (dict, OrderedDict) for table in _TABLES)
    return plain_tables and "_hf_hook" not in state

"""A description of everything that a call can reach: its arguments, its module's state, and their aliasing.

Its digest recognizes a call. The difference between the ones before and after a call is what the call did.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import groupby
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from rayresume.resumable import code, randomness, tensors
from rayresume.resumable.graph import ObjectGraph
from rayresume.resumable.kv_rows import KVRows, KVTracker
from rayresume.resumable.module_part import ModulePart
from rayresume.resumable.reach import reachable_code_digest
from rayresume.resumable.tensors import to_json
from rayresume.resumable.tokenizer import TokenizerDigests
from rayresume.resumable.weights import WeightsFingerprint

_KEYED_BY_ADDRESS = {"_ACTIVE_KERNEL_FUNCS"}  # Context variables that differ in every process, and collect nothing.


class Invocation(NamedTuple):
    """A call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class SnapshotContext:
    """What all the snapshots of one block share."""

    weights: WeightsFingerprint = field(default_factory=WeightsFingerprint)
    digest_cache: tensors.DigestCache = field(default_factory=tensors.DigestCache)
    kv_tracker: KVTracker = field(default_factory=KVTracker)
    tokenizers: TokenizerDigests = field(default_factory=TokenizerDigests)
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    class_digest: Callable[[type], str] = field(default_factory=lambda: cache(code.class_digest))
    """Cached for this block only: a notebook may patch a class between two blocks."""
    helpers_digest: Callable[[Any], str] = field(default_factory=lambda: lru_cache(4096)(reachable_code_digest))
    last_part: ModulePart | None = None
    """The part that the latest pass's module led to."""
    last_random: dict[str, Any] = field(default_factory=dict)
    """The states of Python's and NumPy's generators after the latest call.

    They are slow to read, and `generate` doesn't use them, so a step takes them from here.
    """


class Snapshot(ObjectGraph):
    """`of_arguments` begins the snapshot before a call, `completed` finishes it, and `after` makes the one after.

    The nodes are in this order: the arguments, what context variables collect, and then what the module leads to.
    """

    def __init__(self, context: SnapshotContext) -> None:
        super().__init__(
            weights=context.weights,
            class_digest=context.class_digest,
            helpers_digest=context.helpers_digest,
            tokenizers=context.tokenizers,
        )
        self.context = context
        self.digests: dict[int, str] = {}
        """The digests of the tensors that have been `read`, by index."""
        self.random: dict[str, Any] = {}
        """The states of the global generators, by name."""
        self.argument_nodes = 0
        """How many of the first nodes describe the arguments."""
        self.kv: KVRows | None = None
        """The keys and values of `kv_layers`, if there are any."""
        self.shares_kv = False
        """Whether those keys and values share memory with any tensor. They have no nodes that could describe that."""
        self._part: ModulePart | None = None

    @classmethod
    def of_arguments(cls, context: SnapshotContext, call: Invocation, by_rows: bool = False) -> Snapshot:
        """Describe a call's arguments, which is enough for a `pass_digest`.

        With `by_rows`, the arguments' KV caches are left to `kv_rows`, as far as it can describe them.
        """
        self = cls(context)
        self._finds_kv_layers = by_rows
        self._add((call.args, *code.in_stable_order(type(call.module), call.kwargs)))
        self._finds_kv_layers = False
        self.argument_nodes = len(self.nodes)
        if self.kv_layers:
            self.kv = context.kv_tracker.describe(list(self.kv_layers.values()))
        if any(isinstance(value, FunctionType) and not code.in_library(value) for value in self.objects):
            self._mark_unsupported("it is handed a function")
        return self

    def completed(self, call: Invocation, is_pass: bool = False, is_step: bool = False) -> Snapshot:
        """Add the rest of what the call starts from. The result is usually this same snapshot.

        `is_step` says that only `generate` has run since the last pass.
        """
        context = self.context
        self.random = randomness.global_states(known=context.last_random if is_step else {})
        context.last_random = {}
        self._add(self._collectors())
        self.cached_nodes.update(range(self.argument_nodes, len(self.nodes)))
        if not is_pass:
            self._add(call.module)
        elif not self._add_reusing(call.module):  # This snapshot is spoiled, so start again.
            context.last_part = None
            fresh = self.of_arguments(context, call, by_rows=self.kv is not None)
            return fresh.completed(call, is_pass)
        self._check_hooks(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        self.roots.append((_autocast_dtype("cpu"), _autocast_dtype("cuda"), str(torch.get_default_dtype())))
        self.shares_kv = self.kv is not None and self.kv.shares_memory(self.bases)
        return self

    def after(self, output: Any) -> Snapshot:
        """The snapshot after the call, whose one root is the output.

        It has the same objects under the same indices, and then the new ones.
        """
        later = Snapshot(self.context)
        later.objects = self.objects.copy()
        later.indices = self.indices.copy()
        later.cached_nodes = self.cached_nodes.copy()
        later.kv_layers = self.kv_layers
        later.random = randomness.global_states(known={})
        self.context.last_random = randomness.outside_torch(later.random)
        if self._part and self._part.holds(self.context.weights):
            later._settled = self._part.settled
            later.hooks += self._part.hooks
        later._add(output)
        later._check_hooks(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        return later

    def read(self, start: int, stop: int) -> None:
        """Take the digests of these nodes' tensors. This is the costly part, so it is left until it is needed."""
        for index in self.pointers:
            if start <= index < stop and index not in self.digests:
                digest = self.context.digest_cache.digest if index in self.cached_nodes else tensors.digest
                self.digests[index] = digest(self.objects[index])

    def pass_digest(self, name: str) -> str:
        """A digest that is equal, in any process, for calls of the module `name` with the same weights and arguments.

        This and `digest` hash JSON text. They join it from pieces, so that each piece is encoded only once.
        """
        root = to_json(self.roots[:1])
        tensor_digests = to_json(self._digests(self.argument_nodes))
        arguments = f"[{root},[{self._arguments}],{tensor_digests}]"
        return tensors.digest_text(f"[{to_json(self.context.weights.digest)},{to_json(name)},{arguments}]")

    def digest(self) -> str:
        """A digest that is equal, in any process, for calls that start from the same state."""
        settled = self._part.settled if self._part else {}
        texts = self._part.texts if self._part else {}
        pieces = [self._arguments] if self.argument_nodes else []
        for is_settled, run in groupby(range(self.argument_nodes, len(self.nodes)), settled.__contains__):
            indices = list(run)
            start = indices[0]
            text = texts.get(start) or _json_items(self.nodes[start : start + len(indices)])
            pieces.append(text)
            if is_settled:
                texts[start] = text
        rest = _json_items([self._digests(len(self.nodes)), sorted(self._classes)])
        return tensors.digest_text(f"[{to_json(self.roots)},[{','.join(pieces)}],{rest}]")

    def helpers_digest(self) -> str:
        """A digest of the code that its classes and functions name. Old records lack it, so it is not in `digest`."""
        return tensors.digest_json(sorted(self._helpers))

    @cached_property
    def _arguments(self) -> str:
        """The arguments' nodes as JSON text."""
        return _json_items(self.nodes[: self.argument_nodes])

    def _digests(self, count: int) -> list[str]:
        """The digests of the tensors among the first `count` nodes, and then the KV cache's."""
        self.read(0, count)
        digests = [self.digests[index] for index in self.pointers if index < count]
        if self.kv:
            digests.append(self.kv.digest)
        return digests

    def _collectors(self) -> tuple[tuple[str, Any], ...]:
        """The dicts and lists that context variables have been set to since the block began, each with its name.

        transformers gathers hidden states and attentions in one.
        """
        collectors = []
        for variable, value in sorted(contextvars.copy_context().items(), key=lambda item: item[0].name):
            is_new = value is not self.context.variables.get(variable)
            if is_new and variable.name not in _KEYED_BY_ADDRESS and isinstance(value, dict | list):
                collectors.append((variable.name, value))
        return tuple(collectors)

    def _add_reusing(self, module: nn.Module) -> bool:
        """Do what `_add` does, but with the last pass's part if that still holds.

        Returns False if the part then turns out not to fit. That leaves this snapshot unusable.
        """
        part = self.context.last_part
        self.context.last_part = None
        if part and self._can_reuse(part, module):
            return self._add_part(part, module)
        self._add_and_keep_part(module)
        return True

    def _can_reuse(self, part: ModulePart, module: nn.Module) -> bool:
        if part.start != len(self.objects) or part.objects[0] is not module:
            return False
        return part.indices.keys().isdisjoint(self.indices) and part.holds(self.context.weights)

    def _add_part(self, part: ModulePart, module: nn.Module) -> bool:
        """Add a module from its part. Returns whether the nodes that are described afresh are as the part has them."""
        self.objects += part.objects
        self.indices |= part.indices
        self._part = part
        self.context.last_part = part
        self._settled = part.settled
        self._add(module)
        self.hooks += part.hooks
        self.modules |= part.modules
        self._classes |= part.classes
        self._helpers |= part.helpers
        return self.nodes[part.start :] == part.nodes

    def _add_and_keep_part(self, module: nn.Module) -> None:
        """Add a module, and keep what it leads to as a part for the next pass."""
        start = len(self.objects)
        # The part needs what the module alone leads to, so these three sets start again from empty.
        earlier_modules = self.modules
        earlier_classes = self._classes
        earlier_helpers = self._helpers
        self.modules = set()
        self._classes = set()
        self._helpers = set()
        self._lowest_reference = start
        self._add(module)

        shares_with_arguments = self._lowest_reference < start
        if not self.unsupported and not shares_with_arguments:
            self._part = ModulePart(
                weights=self.context.weights,
                start=start,
                objects=self.objects[start:],
                nodes=self.nodes[start:],
                modules=self.modules,
                classes=self._classes,
                helpers=self._helpers,
            )
            self.context.last_part = self._part
        # These are new sets, because the part keeps the present ones.
        self.modules = earlier_modules | self.modules
        self._classes = earlier_classes | self._classes
        self._helpers = earlier_helpers | self._helpers


def _autocast_dtype(device_type: str) -> str:
    """The dtype that autocast computes in on this type of device. It is empty if autocast is off."""
    if not torch.is_autocast_enabled(device_type):
        return ""
    return str(torch.get_autocast_dtype(device_type))


def _json_items(items: list[Any]) -> str:
    """A list as JSON text, without its brackets."""
    return to_json(items)[1:-1]

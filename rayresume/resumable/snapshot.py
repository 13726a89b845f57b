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
    """Of the latest pass."""
    last_random: dict[str, Any] = field(default_factory=dict)
    """Python's and NumPy's generators after the latest call: slow to read, and left alone by `generate`."""


class Snapshot(ObjectGraph):
    def __init__(self, context: SnapshotContext) -> None:
        super().__init__(context.weights, context.class_digest, context.helpers_digest, context.tokenizers)
        self.context = context
        self.digests: dict[int, str] = {}
        self.random: dict[str, Any] = {}
        self.argument_nodes = 0
        self.kv: KVRows | None = None
        """The keys and values of `kv_layers`, if there are any."""
        self.shares_kv = False
        """Whether those share memory, which they have no nodes to describe."""
        self._part: ModulePart | None = None

    @classmethod
    def of_arguments(cls, context: SnapshotContext, call: Invocation, by_rows: bool = False) -> Snapshot:
        """Enough for a `pass_digest`. `by_rows` leaves the arguments' KV caches to `kv_rows`, as far as it can."""
        self = cls(context)
        self._finds_kv_layers = by_rows
        self._add((call.args, *code.in_stable_order(type(call.module), call.kwargs)))
        self._finds_kv_layers, self.argument_nodes = False, len(self.nodes)
        if self.kv_layers:
            self.kv = context.kv_tracker.describe(list(self.kv_layers.values()))
        if any(isinstance(each, FunctionType) and not code.in_library(each) for each in self.objects):
            self._mark_unsupported("it is handed a function")
        return self

    def completed(self, call: Invocation, is_pass: bool = False, is_step: bool = False) -> Snapshot:
        """With the rest of what the call starts from. Only `generate` has run between the last pass and a step."""
        context = self.context
        self.random = randomness.global_states(known=context.last_random if is_step else {})
        context.last_random = {}
        # transformers gathers hidden states and attentions in a context variable.
        variables = sorted(contextvars.copy_context().items(), key=lambda item: item[0].name)
        collectors = [(name, value) for name, value in variables if value is not context.variables.get(name)]
        named = [(name.name, value) for name, value in collectors if name.name not in _KEYED_BY_ADDRESS]
        self._add(tuple(item for item in named if isinstance(item[1], dict | list)))
        self.cached_nodes.update(range(self.argument_nodes, len(self.nodes)))
        if not is_pass:
            self._add(call.module)
        elif not self._add_reusing(call.module):
            context.last_part = None
            return self.of_arguments(context, call, by_rows=self.kv is not None).completed(call, is_pass)
        self._check_hooks(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        autocast = [str(torch.get_autocast_dtype(kind)) * torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
        self.roots.append((*autocast, str(torch.get_default_dtype())))
        self.shares_kv = self.kv is not None and self.kv.shares_memory(self.bases)
        return self

    def after(self, output: Any) -> Snapshot:
        """The same objects under the same indices, and then the new ones. Its one root is the output."""
        later = Snapshot(self.context)
        later.objects, later.indices = self.objects.copy(), self.indices.copy()
        later.cached_nodes, later.kv_layers = self.cached_nodes.copy(), self.kv_layers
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
        """Equal, in any process, for calls of the module `name` with the same weights and arguments."""
        arguments = f"[{to_json(self.roots[:1])},[{self._arguments}],{to_json(self._digests(self.argument_nodes))}]"
        return tensors.digest_text(f"[{to_json(self.context.weights.digest)},{to_json(name)},{arguments}]")

    def digest(self) -> str:
        """Equal, in any process, for calls that start from the same state."""
        settled, texts = (self._part.settled, self._part.texts) if self._part else ({}, {})
        runs = [self._arguments] if self.argument_nodes else []
        for is_settled, run in groupby(range(self.argument_nodes, len(self.nodes)), settled.__contains__):
            indices = list(run)
            runs.append(texts.get(indices[0]) or to_json(self.nodes[indices[0] : indices[-1] + 1])[1:-1])
            if is_settled:
                texts[indices[0]] = runs[-1]
        rest = to_json([self._digests(len(self.nodes)), sorted(self._classes)])[1:-1]
        return tensors.digest_text(f"[{to_json(self.roots)},[{','.join(runs)}],{rest}]")

    def helpers_digest(self) -> str:
        """Of the code that its classes and functions refer to. It is apart from `digest`, as old records lack it."""
        return tensors.digest_json(sorted(self._helpers))

    @cached_property
    def _arguments(self) -> str:
        """Both digests are of JSON text, which is put together from pieces so that each is encoded once."""
        return to_json(self.nodes[: self.argument_nodes])[1:-1]

    def _digests(self, count: int) -> list[str]:
        self.read(0, count)
        digests = [self.digests[index] for index in self.pointers if index < count]
        return [*digests, self.kv.digest] if self.kv else digests

    def _add_reusing(self, module: nn.Module) -> bool:
        """`_add`, with the same result. False if the last pass's part turns out not to fit, which spoils this."""
        context, start = self.context, len(self.objects)
        part, context.last_part = context.last_part, None
        in_place = part and part.start == start and part.objects[0] is module
        if part and in_place and part.indices.keys().isdisjoint(self.indices) and part.holds(context.weights):
            self.objects += part.objects
            self.indices |= part.indices
            self._part = context.last_part = part
            self._settled = part.settled
            self._add(module)
            self.hooks += part.hooks
            self.modules |= part.modules
            self._classes |= part.classes
            self._helpers |= part.helpers
            return self.nodes[start:] == part.nodes
        modules, classes = self.modules, self._classes
        helpers = self._helpers
        self._helpers = set()
        self.modules, self._classes, self._lowest_reference = set(), set(), start
        self._add(module)
        if not self.unsupported and self._lowest_reference == start:  # It shares nothing with the arguments.
            objects, nodes = self.objects[start:], self.nodes[start:]
            part = ModulePart(context.weights, start, objects, nodes, self.modules, self._classes, self._helpers)
            self._part = context.last_part = part
        self.modules, self._classes = modules | self.modules, classes | self._classes
        self._helpers = helpers | self._helpers
        return True

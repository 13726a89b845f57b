"""A description of everything that a call can reach: its arguments, its module's state, and their aliasing.

Its digest recognizes a call. The difference between the ones before and after a call is what the call did.
"""

from __future__ import annotations

import contextvars
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import filterfalse, groupby, islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.jit import ScriptModule
from torch.nn.modules import module as torch_module

from rayresume.resumable import code, hooks, randomness, tensors, values
from rayresume.resumable.module_part import ModulePart
from rayresume.resumable.nodes import BOOKKEEPING, ReleasedTensor, SnapshotNode, TensorLayout
from rayresume.resumable.tensors import to_json
from rayresume.resumable.values import PLAIN
from rayresume.resumable.weights import WeightsFingerprint, accelerate_hooks

_MOST_NODES = 1_000_000
_FULL_CACHE = "transformers.cache_utils:DynamicLayer"
_GROWING_CACHES = {_FULL_CACHE, "transformers.cache_utils:DynamicSlidingWindowLayer"}
_KEYED_BY_ADDRESS = {"_ACTIVE_KERNEL_FUNCS"}  # Context variables that differ in every process, and collect nothing.


@dataclass
class SnapshotContext:
    """What all the snapshots of one block share."""

    weights: WeightsFingerprint = field(default_factory=WeightsFingerprint)
    digest_cache: tensors.DigestCache = field(default_factory=tensors.DigestCache)
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    class_digest: Callable[[type], str] = field(default_factory=lambda: cache(code.class_digest))
    """Cached for this block only: a notebook may patch a class between two blocks."""
    last_part: ModulePart | None = None
    """Of the latest pass."""
    last_random: dict[str, Any] = field(default_factory=dict)
    """Python's and NumPy's generators after the latest call: slow to read, and left alone by `generate`."""
    may_release: bool = True
    """False once a call has replaced a released tensor by one that doesn't extend it."""


class Snapshot:
    def __init__(self, context: SnapshotContext) -> None:
        self.context = context
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}
        self.nodes: list[SnapshotNode] = []
        self.digests: dict[int, str] = {}
        self.pointers: dict[int, int] = {}
        self.modules: set[int] = set()
        """The ids of the modules whose weights the call can reach."""
        self.hooks: list[int] = []
        self.random: dict[str, Any] = {}
        self.roots: list[Any] = []
        self.argument_nodes = 0
        self.unsupported: str | None = None
        """Why the call can't be described fully, or None."""
        self.cached_nodes: set[int] = set()
        """The tensors that are not expected to change in place."""
        self.growing_nodes: set[int] = set()
        """Those of them that are expected to be replaced only by longer ones, and that share no memory."""
        self.released: dict[int, ReleasedTensor] = {}
        self._classes: set[str] = set()
        self._bases: dict[tuple[torch.device, int], int] = {}
        self._part: ModulePart | None = None
        self._lowest_reference = 0

    @classmethod
    def before(
        cls, context: SnapshotContext, module: nn.Module, args: Any, kwargs: dict[str, Any], is_pass: bool = False
    ) -> Snapshot:
        self = cls(context)
        is_step = is_pass and context.last_part is not None and context.last_part.is_assumed
        self.random = randomness.global_states(known=context.last_random if is_step else {})
        context.last_random = {}
        self._add((args, *code.in_stable_order(type(module), kwargs)))
        self.argument_nodes = len(self.nodes)
        if any(isinstance(each, FunctionType) and not code.in_library(each) for each in self.objects):
            self._mark_unsupported("it is handed a function")
        # transformers gathers hidden states and attentions in a context variable.
        variables = sorted(contextvars.copy_context().items(), key=lambda item: item[0].name)
        collectors = [(name, value) for name, value in variables if value is not context.variables.get(name)]
        named = [(name.name, value) for name, value in collectors if name.name not in _KEYED_BY_ADDRESS]
        self._add(tuple(item for item in named if isinstance(item[1], dict | list)))
        self.cached_nodes.update(range(self.argument_nodes, len(self.nodes)))
        if not is_pass:
            self._add(module)
        elif not self._add_reusing(module):
            context.last_part = None
            return cls.before(context, module, args, kwargs, is_pass)
        self._check_hooks(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        autocast = [str(torch.get_autocast_dtype(kind)) * torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
        self.roots.append((*autocast, str(torch.get_default_dtype())))
        return self

    def release_caches(self) -> None:
        """Let the call free each KV tensor as it replaces it. Holding them all would double the cache's memory."""
        for index in self.growing_nodes if self.context.may_release else ():
            if index in self.digests and tensors.is_plain(tensor := self.objects[index]):
                entry = self.context.digest_cache.discard(tensor)
                self.objects[index] = self.released[index] = ReleasedTensor(tensor, self.nodes[index], entry)
                del self.indices[id(tensor)]

    def after(self, output: Any) -> Snapshot:
        """The same objects under the same indices, and then the new ones. Its one root is the output."""
        later = Snapshot(self.context)
        later.objects, later.indices = self.objects.copy(), self.indices.copy()
        later.cached_nodes = self.cached_nodes.copy()
        for index, released in self.released.items():
            if (tensor := released.reference()) is None:  # What became of it can no longer be seen.
                later.released[index] = released
                later.pointers[index], later.digests[index] = self.pointers[index], self.digests[index]
            else:
                later.objects[index], later.indices[id(tensor)] = tensor, index
                self.context.digest_cache.restore(tensor, released.entry)
        later.random = randomness.global_states(known={})
        self.context.last_random = randomness.outside_torch(later.random)
        if self._part and self._part.holds(self.context.weights):
            later._part = self._part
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

    @cached_property
    def _arguments(self) -> str:
        """Both digests are of JSON text, which is put together from pieces so that each is encoded once."""
        return to_json(self.nodes[: self.argument_nodes])[1:-1]

    def _digests(self, count: int) -> list[str]:
        self.read(0, count)
        return [self.digests[index] for index in self.pointers if index < count]

    def _add_reusing(self, module: nn.Module) -> bool:
        """`_add`, with the same result. False if the last pass's part turns out not to fit, which spoils this."""
        context, start = self.context, len(self.objects)
        part, context.last_part = context.last_part, None
        in_place = part and part.start == start and part.objects[0] is module
        if part and in_place and part.indices.keys().isdisjoint(self.indices) and part.holds(context.weights):
            self.objects += part.objects
            self.indices |= part.indices
            self._part = context.last_part = part
            self._add(module)
            self.hooks += part.hooks
            self.modules |= part.modules
            self._classes |= part.classes
            return self.nodes[start:] == part.nodes
        modules, classes = self.modules, self._classes
        self.modules, self._classes, self._lowest_reference = set(), set(), start
        self._add(module)
        if not self.unsupported and self._lowest_reference == start:  # It shares nothing with the arguments.
            objects, nodes = self.objects[start:], self.nodes[start:]
            part = ModulePart(context.weights, start, objects, nodes, self.modules, self._classes)
            self._part = context.last_part = part
        self.modules, self._classes = modules | self.modules, classes | self._classes
        return True

    def _add(self, root: Any) -> None:
        nodes, settled = self.nodes, self._part.settled if self._part else {}
        try:
            self.roots.append(self._value(root))
            for each in islice(self.objects, len(self.nodes), _MOST_NODES):  # The list grows during the loop.
                node = settled.get(len(nodes))
                nodes.append(node or (self._module(each) if isinstance(each, nn.Module) else self._node(each)))
        except Exception as error:  # These are the user's objects, and reading them must not break the model.
            self._mark_unsupported(f"reading its state raised {error!r}")
        if len(self.objects) > _MOST_NODES:
            self._mark_unsupported("it reaches too many objects")

    def _code(self, cls: type) -> str:
        """The call can reach this class's methods, so an edit to them makes it another call."""
        self._classes.add(digest := self.context.class_digest(cls))
        return digest

    def _mark_unsupported(self, reason: str) -> None:
        self.unsupported = self.unsupported or reason

    def _value(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        index = self.indices.get(id(value))
        if index is None:
            if type(value) in values.TORCH_VALUES:  # Each layer of a KV cache has two.
                return values.encode_torch(value)
            if type(value) is nn.Parameter and (weight := self.context.weights.in_memory.get(id(value))):
                self.modules.add(weight[2])
                return "name", weight[0]
            mutable = isinstance(value, (nn.Module, torch.Tensor, dict, list))
            if not mutable and (encoded := values.encode_immutable(value, self._value)):
                if encoded[0] in ("class", "enum", "named"):
                    self._code(value if isinstance(value, type) else type(value))
                return encoded
            index = self.indices[id(value)] = len(self.objects)
            self.objects.append(value)
        elif index < self._lowest_reference:
            self._lowest_reference = index
        return "@", index

    def _attributes(self, attributes: dict[str, Any], but: frozenset[str] = frozenset()) -> dict[str, Any]:
        encode, names = self._value, filterfalse(but.__contains__, attributes)
        return {name: v if type(v := attributes[name]) in PLAIN else encode(v) for name in names}

    def _node(self, value: Any) -> SnapshotNode:
        cls = type(value)
        if cls is ReleasedTensor:
            return value.node
        if isinstance(value, torch.Tensor) and tensors.is_ordinary(value):
            return self._tensor(value)
        name = code.name_of(cls)
        if name.startswith("transformers.") and name.endswith("GenerationConfig"):
            # Its private attributes include a hash that differs between processes.
            private = frozenset(attribute for attribute in vars(value) if attribute.startswith("_"))
            return SnapshotNode("fixed", name, self._attributes(vars(value), private), None, {})
        if values.container_and_slots(cls):  # type: ignore[arg-type]
            self._code(cls)
            items, attributes, built_with = values.contents(value)
            encoded = sorted(map(self._value, items), key=repr) if isinstance(value, set) else map(self._value, items)
            node = SnapshotNode("object", name, self._value(built_with), tuple(encoded), self._attributes(attributes))
            if name in _GROWING_CACHES:
                held = [self.indices.get(id(attributes.get(part)), -1) for part in ("keys", "values")]
                self.cached_nodes.update(held)
                self.growing_nodes.update(held if name == _FULL_CACHE else ())
            return node
        if isinstance(value, randomness.GENERATORS) and not isinstance(value, random.SystemRandom):
            return SnapshotNode("generator", name, None, randomness.as_json(randomness.state_of(value)), {})
        return SnapshotNode("fixed", name, self._value(self._fixed(value)), None, {})

    def _fixed(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            if code.in_library(value):
                numbers = [each for each in code.closure(value) if isinstance(each, int | float)]
                return code.name_of(value), getattr(value, "__wrapped__", None), *numbers
            defaults = value.__defaults__, value.__kwdefaults__
            return code.code_digest(value.__code__), defaults, *code.closure(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
        if isinstance(value, torch.Tensor):
            return self._mark_unsupported("it involves a sparse, nested or otherwise special tensor")
        return self._mark_unsupported(f"it involves a {type(value).__qualname__}, whose state can't be read")

    def _tensor(self, tensor: torch.Tensor) -> SnapshotNode:
        index, device, shape = len(self.nodes), tensor.device, tuple(tensor.shape)
        pointer = self.pointers[index] = tensor.data_ptr()
        base = index if 0 in shape else self._bases.setdefault(tensors.storage_of(tensor), index)
        if base != index:
            self.growing_nodes -= {base, index}
        layout = TensorLayout(values.torch_name(device), shape, tensor.stride(), base, pointer - self.pointers[base])
        attributes = self._attributes(state) if (state := vars(tensor)) else {}
        return SnapshotNode("tensor", values.torch_name(tensor.dtype), layout, None, attributes)

    def _module(self, module: nn.Module) -> SnapshotNode:
        """Most nodes are modules, and most of those are leaves with no hooks or buffers."""
        state, cls, weights = vars(module), type(module), self.context.weights
        if isinstance(module, ScriptModule):
            self._mark_unsupported("it contains TorchScript, whose state can't be read")
            return SnapshotNode("fixed", "", None, None, {})
        if state["_forward_pre_hooks"] or state["_forward_hooks"]:
            self._check_hooks(module._forward_pre_hooks, module._forward_hooks)
        self.modules.add(key := id(module))
        if key in weights.unreadable:
            self._mark_unsupported(f"the {weights.unreadable[key]} of a {cls.__name__} can't be read")
        children, buffers = module._modules, module._buffers
        if "_orig_mod" in children and code.in_library(cls):  # What `torch.compile` wraps is all that counts.
            state = {}
        elif "_hf_hook" in state:
            state = self._without_accelerate(module)
        parts = self._attributes(children) if children else {}
        owner = weights.owners.get(key)  # In the model, a module's path says which weights are its own.
        if owner is None:
            parts |= self._attributes(module._parameters)
        buffers = (
            self._attributes(buffers, frozenset(each.name for each in weights.held.get(key, ()))) if buffers else {}
        )
        form = owner and owner.path, tuple(parts.items()), tuple(buffers)
        return SnapshotNode("module", self._code(cls), form, buffers, self._attributes(state, BOOKKEEPING))

    def _without_accelerate(self, module: nn.Module) -> dict[str, Any]:
        """The module's state without accelerate's hooks, which only move weights and arguments between devices."""
        if not all(code.in_library(type(hook)) for hook in accelerate_hooks(module)):
            self._mark_unsupported("it has an accelerate hook of an unknown kind")
        state = vars(module).copy()
        if isinstance(forward := state.get("forward"), partial) and code.in_library(forward.func):
            state["forward"] = state["_old_forward"]
            if getattr(state["forward"], "__func__", None) is type(module).forward:
                del state["forward"]
        return state

    def _check_hooks(self, *registries: dict[int, Any]) -> None:
        for registry in registries:
            self.hooks += registry
            if not all(map(hooks.is_known, registry.values())):
                self._mark_unsupported("it has a hook that must fire")

"""Describes Python objects, and all that they lead to, as numbered nodes."""

import random
import weakref
from collections.abc import Callable
from functools import partial
from itertools import filterfalse, islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.jit import ScriptModule

from rayresume.resumable import code, hooks, kv_rows, randomness, tensors, values
from rayresume.resumable.nodes import BOOKKEEPING, SnapshotNode, TensorLayout
from rayresume.resumable.tokenizer import TokenizerDigests, is_fast_tokenizer
from rayresume.resumable.values import PLAIN
from rayresume.resumable.weights import WeightsFingerprint, accelerate_hooks

_MOST_NODES = 1_000_000
_FULL_LAYER = "transformers.cache_utils:DynamicLayer"
_DYNAMIC_LAYERS = {_FULL_LAYER, "transformers.cache_utils:DynamicSlidingWindowLayer"}
_KV = frozenset(kv_rows.ATTRIBUTES)


class ObjectGraph:
    """A breadth-first walk. It takes note of tensors' layouts, but reads none of their bytes."""

    def __init__(
        self,
        weights: WeightsFingerprint,
        class_digest: Callable[[type], str],
        helpers_digest: Callable[[Any], str],
        tokenizers: TokenizerDigests,
    ) -> None:
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}
        self.nodes: list[SnapshotNode] = []
        self.roots: list[Any] = []
        self.pointers: dict[int, int] = {}
        self.bases: dict[tuple[torch.device, int], int] = {}
        """For each allocation, the first node that is a view of it."""
        self.modules: set[int] = set()
        """The ids of the modules whose weights can be reached."""
        self.hooks: list[int] = []
        self.unsupported: str | None = None
        """Why something can't be described fully, or None."""
        self.cached_nodes: set[int] = set()
        """The tensors that are not expected to change in place."""
        self.kv_layers: dict[int, Any] = {}
        """The layers of a KV cache whose keys and values are left to `kv_rows`, by index."""
        self._weights, self._class_digest, self._tokenizers = weights, class_digest, tokenizers
        self._helpers_digest = helpers_digest
        self._classes: set[str] = set()
        self._helpers: set[str] = set()  # For each class and function, a digest of the code that it refers to.
        self._settled: dict[int, SnapshotNode] = {}  # Nodes that are known already.
        self._lowest_reference = 0
        self._finds_kv_layers = False

    def _add(self, root: Any) -> None:
        nodes, settled = self.nodes, self._settled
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
        self._classes.add(digest := self._class_digest(cls))
        self._helpers.add(self._helpers_digest(cls))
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
            if type(value) is nn.Parameter and (weight := self._weights.in_memory.get(id(value))):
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
        if isinstance(value, torch.Tensor) and tensors.is_ordinary(value):
            return self._tensor(value)
        name = code.name_of(cls)
        if name.startswith("transformers.") and name.endswith("GenerationConfig"):
            # Its private attributes include a hash that differs between processes.
            private = frozenset(attribute for attribute in vars(value) if attribute.startswith("_"))
            return SnapshotNode("fixed", name, self._attributes(vars(value), private), None, {})
        if name == _FULL_LAYER and self._finds_kv_layers and kv_rows.can_describe(value):
            self.kv_layers[len(self.nodes)] = value
        if len(self.nodes) in self.kv_layers:
            return SnapshotNode("fixed", self._code(cls), self._attributes(vars(value), _KV), None, {})
        if is_fast_tokenizer(cls):  # type: ignore[arg-type]
            return SnapshotNode("fixed", self._code(cls), self._tokenizers.of(value), None, {})
        if values.container_and_slots(cls):  # type: ignore[arg-type]
            self._code(cls)
            items, attributes, built_with = values.contents(value)
            encoded = sorted(map(self._value, items), key=repr) if isinstance(value, set) else map(self._value, items)
            node = SnapshotNode("object", name, self._value(built_with), tuple(encoded), self._attributes(attributes))
            if name in _DYNAMIC_LAYERS:
                self.cached_nodes.update(self.indices.get(id(attributes.get(part)), -1) for part in _KV)
            return node
        if isinstance(value, randomness.GENERATORS) and not isinstance(value, random.SystemRandom):
            return SnapshotNode("generator", name, None, randomness.as_json(randomness.state_of(value)), {})
        return SnapshotNode("fixed", name, self._value(self._fixed(value)), None, {})

    def _fixed(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            if code.in_library(value):
                numbers = [each for each in code.closure(value) if isinstance(each, int | float)]
                return code.name_of(value), getattr(value, "__wrapped__", None), *numbers
            self._helpers.add(self._helpers_digest(value))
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
        base = index if 0 in shape else self.bases.setdefault(tensors.storage_of(tensor), index)
        layout = TensorLayout(values.torch_name(device), shape, tensor.stride(), base, pointer - self.pointers[base])
        attributes = self._attributes(state) if (state := vars(tensor)) else {}
        return SnapshotNode("tensor", values.torch_name(tensor.dtype), layout, None, attributes)

    def _module(self, module: nn.Module) -> SnapshotNode:
        """Most nodes are modules, and most of those are leaves with no hooks or buffers."""
        state, cls, weights = vars(module), type(module), self._weights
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

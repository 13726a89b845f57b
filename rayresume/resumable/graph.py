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
    """A breadth-first walk over objects. It takes note of tensors' layouts, but reads none of their bytes.

    An object that can change or be shared gets the next index in `objects` when it is first met. Its description is the
    node with the same index in `nodes`. Other values are encoded where they are used, as `values` explains.
    """

    def __init__(
        self,
        weights: WeightsFingerprint,
        class_digest: Callable[[type], str],
        helpers_digest: Callable[[Any], str],
        tokenizers: TokenizerDigests,
    ) -> None:
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}
        """Each object's index, by its id."""
        self.nodes: list[SnapshotNode] = []
        self.roots: list[Any] = []
        """The encoded values that the walks began from."""
        self.pointers: dict[int, int] = {}
        """The address of each tensor's first element, by index."""
        self.bases: dict[tuple[torch.device, int], int] = {}
        """For each allocation, the first node that is a view of it."""
        self.modules: set[int] = set()
        """The ids of the modules whose weights can be reached."""
        self.hooks: list[int] = []
        """The ids of the forward hooks that were met."""
        self.unsupported: str | None = None
        """Why something can't be described fully, or None."""
        self.cached_nodes: set[int] = set()
        """The indices of the tensors that are not expected to change in place, so that their digests can be cached."""
        self.kv_layers: dict[int, Any] = {}
        """The layers of a KV cache whose keys and values are left to `kv_rows`, by index."""
        self._weights = weights
        self._class_digest = class_digest
        self._helpers_digest = helpers_digest
        self._tokenizers = tokenizers
        self._classes: set[str] = set()  # The digests of the classes that were met.
        self._helpers: set[str] = set()  # For each class and function, a digest of the code that it refers to.
        self._settled: dict[int, SnapshotNode] = {}  # Nodes that are known already, and need no describing.
        self._lowest_reference = 0  # The lowest index that has been referred to again since this was set.
        self._finds_kv_layers = False

    def _add(self, root: Any) -> None:
        """Describe a value, and every object that has an index but no node yet."""
        nodes = self.nodes
        settled = self._settled
        try:
            self.roots.append(self._value(root))
            for value in islice(self.objects, len(nodes), _MOST_NODES):  # The list grows during the loop.
                node = settled.get(len(nodes))
                if node is None:
                    node = self._module(value) if isinstance(value, nn.Module) else self._node(value)
                nodes.append(node)
        except Exception as error:  # These are the user's objects, and reading them must not break the model.
            self._mark_unsupported(f"reading its state raised {error!r}")
        if len(self.objects) > _MOST_NODES:
            self._mark_unsupported("it reaches too many objects")

    def _code(self, cls: type) -> str:
        """Note a class, and return its digest. The call can reach its methods, so an edit makes it another call."""
        digest = self._class_digest(cls)
        self._classes.add(digest)
        self._helpers.add(self._helpers_digest(cls))
        return digest

    def _mark_unsupported(self, reason: str) -> None:
        self.unsupported = self.unsupported or reason

    def _value(self, value: Any) -> Any:
        """Encode a value. An object that needs a node is encoded as a reference, and gets an index if it is new."""
        if type(value) in PLAIN:
            return value
        index = self.indices.get(id(value))
        if index is not None:
            if index < self._lowest_reference:
                self._lowest_reference = index
            return "@", index

        if type(value) in values.TORCH_VALUES:  # These come first because they are common: each KV layer has two.
            return values.encode_torch(value)
        if type(value) is nn.Parameter and id(value) in self._weights.in_memory:
            name, _, module_id = self._weights.in_memory[id(value)]
            self.modules.add(module_id)
            return "name", name
        if not isinstance(value, (nn.Module, torch.Tensor, dict, list)):
            encoded = values.encode_immutable(value, self._value)
            if encoded:
                tag = encoded[0]
                if tag in ("class", "enum", "named"):
                    self._code(value if isinstance(value, type) else type(value))
                return encoded
        index = len(self.objects)
        self.indices[id(value)] = index
        self.objects.append(value)
        return "@", index

    def _attributes(self, attributes: dict[str, Any], but: frozenset[str] = frozenset()) -> dict[str, Any]:
        """Encode a dict's values, except under the names in `but`."""
        encoded = {}
        for name in filterfalse(but.__contains__, attributes):
            value = attributes[name]
            encoded[name] = value if type(value) in PLAIN else self._value(value)  # Most are plain: save the call.
        return encoded

    def _node(self, value: Any) -> SnapshotNode:
        """Describe an object that is not a module."""
        cls = type(value)
        if isinstance(value, torch.Tensor) and tensors.is_ordinary(value):
            return self._tensor(value)
        name = code.name_of(cls)
        if name.startswith("transformers.") and name.endswith("GenerationConfig"):
            # Its private attributes include a hash that differs between processes.
            private = frozenset(attribute for attribute in vars(value) if attribute.startswith("_"))
            return _fixed_node(name, self._attributes(vars(value), but=private))
        index = len(self.nodes)
        if name == _FULL_LAYER and self._finds_kv_layers and kv_rows.can_describe(value):
            self.kv_layers[index] = value
        if index in self.kv_layers:
            return _fixed_node(self._code(cls), self._attributes(vars(value), but=_KV))
        if is_fast_tokenizer(cls):  # type: ignore[arg-type]
            return _fixed_node(self._code(cls), self._tokenizers.of(value))
        if values.container_and_slots(cls):  # type: ignore[arg-type]
            return self._object(value, name)
        if isinstance(value, randomness.GENERATORS) and not isinstance(value, random.SystemRandom):
            state = randomness.as_json(randomness.state_of(value))
            return SnapshotNode(kind="generator", name=name, form=None, items=state, attributes={})
        return _fixed_node(name, self._value(self._identifying_parts(value)))

    def _object(self, value: Any, name: str) -> SnapshotNode:
        """Describe a container, or an instance of a class that is written in Python."""
        self._code(type(value))
        items, attributes, built_with = values.contents(value)
        # The order of these steps decides the indices of new objects, which stored records rely on.
        form = self._value(built_with)
        encoded_items = tuple(map(self._value, items))
        if isinstance(value, set):
            encoded_items = tuple(sorted(encoded_items, key=repr))
        encoded_attributes = self._attributes(attributes)
        if name in _DYNAMIC_LAYERS:
            for part in _KV:
                self.cached_nodes.add(self.indices.get(id(attributes.get(part)), -1))
        return SnapshotNode("object", name, form, encoded_items, encoded_attributes)

    def _identifying_parts(self, value: Any) -> Any:
        """The values by which an object is recognized, for one that a replay can't rebuild or change."""
        if isinstance(value, FunctionType):
            if code.in_library(value):
                numbers = [captured for captured in code.closure(value) if isinstance(captured, int | float)]
                return code.name_of(value), getattr(value, "__wrapped__", None), *numbers
            self._helpers.add(self._helpers_digest(value))
            defaults = (value.__defaults__, value.__kwdefaults__)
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
            self._mark_unsupported("it involves a sparse, nested or otherwise special tensor")
        else:
            self._mark_unsupported(f"it involves a {type(value).__qualname__}, whose state can't be read")
        return None

    def _tensor(self, tensor: torch.Tensor) -> SnapshotNode:
        index = len(self.nodes)
        shape = tuple(tensor.shape)
        pointer = tensor.data_ptr()
        self.pointers[index] = pointer
        is_empty = 0 in shape  # An empty tensor shares memory with nothing.
        base = index if is_empty else self.bases.setdefault(tensors.storage_of(tensor), index)
        offset = pointer - self.pointers[base]
        layout = TensorLayout(values.torch_name(tensor.device), shape, tensor.stride(), base, offset)
        state = vars(tensor)
        attributes = self._attributes(state) if state else {}
        return SnapshotNode("tensor", values.torch_name(tensor.dtype), layout, None, attributes)

    def _module(self, module: nn.Module) -> SnapshotNode:
        """Describe a module. Most nodes are modules with no children, hooks or buffers, so that case is kept quick."""
        if isinstance(module, ScriptModule):
            self._mark_unsupported("it contains TorchScript, whose state can't be read")
            return _fixed_node(name="", form=None)
        state = vars(module)
        cls = type(module)
        module_id = id(module)
        weights = self._weights
        if state["_forward_pre_hooks"] or state["_forward_hooks"]:
            self._check_hooks(module._forward_pre_hooks, module._forward_hooks)
        self.modules.add(module_id)
        if module_id in weights.unreadable:
            self._mark_unsupported(f"the {weights.unreadable[module_id]} of a {cls.__name__} can't be read")
        children = module._modules
        if "_orig_mod" in children and code.in_library(cls):  # What `torch.compile` wraps is all that counts.
            state = {}
        elif "_hf_hook" in state:
            state = self._without_accelerate(module)

        parts = self._attributes(children) if children else {}
        owner = weights.owners.get(module_id)
        if owner is None:  # The module is outside the model, so the fingerprint doesn't cover its parameters.
            path = None
            parts |= self._attributes(module._parameters)
        else:
            path = owner.path  # In the model, a module's path says which weights are its own.
        buffers = {}
        if module._buffers:
            weight_names = frozenset(weight.name for weight in weights.samples.get(module_id, ()))
            buffers = self._attributes(module._buffers, but=weight_names)
        form = (path, tuple(parts.items()), tuple(buffers))
        return SnapshotNode("module", self._code(cls), form, buffers, self._attributes(state, BOOKKEEPING))

    def _without_accelerate(self, module: nn.Module) -> dict[str, Any]:
        """The module's state without accelerate's hooks, which only move weights and arguments between devices."""
        if not all(code.in_library(type(hook)) for hook in accelerate_hooks(module)):
            self._mark_unsupported("it has an accelerate hook of an unknown kind")
        state = vars(module).copy()
        forward = state.get("forward")
        if isinstance(forward, partial) and code.in_library(forward.func):  # It is accelerate's wrapper.
            state["forward"] = state["_old_forward"]
            if getattr(state["forward"], "__func__", None) is type(module).forward:
                del state["forward"]
        return state

    def _check_hooks(self, *registries: dict[int, Any]) -> None:
        for registry in registries:
            self.hooks += registry
            if not all(map(hooks.is_known, registry.values())):
                self._mark_unsupported("it has a hook that must fire")


def _fixed_node(name: str, form: Any) -> SnapshotNode:
    return SnapshotNode("fixed", name, form, None, {})

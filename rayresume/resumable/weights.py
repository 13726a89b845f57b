"""Identify a module's weights from a sample of each, wherever they are, without loading the offloaded ones."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from rayresume.resumable.tensors import compact, digest, digest_json, is_ordinary, memory, storage_of, version
from rayresume.resumable.unchanged import MemoryWatch, ModuleWatch
from rayresume.storage.safetensors_header import SafetensorsHeader

WHOLE_BYTES = 2**20  # A weight up to this size is read whole. A larger one is sampled.
SAMPLES = 32
SAMPLE_BYTES = 512
MOST_BYTES_IN_FULL = 4 * 2**30  # The larger weights are also read whole, once, if they come to no more than this.

Strides = tuple[int, ...] | None


class WeightOwner(NamedTuple):
    """A module that may hold weights, and the accelerate hook that offloads them, with that hook's own path."""

    module: nn.Module
    path: str
    hook: Any = None
    hook_path: str = ""


class WeightSample(NamedTuple):
    """What is known of one weight without reading all of it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    sample: str | None
    """A digest of the sampled bytes. None if they can't be read."""
    version: tuple[int, int]
    """It shows a replacement, or a change in place, that the samples miss. It has meaning only within one process."""
    strides: Strides
    """None if it is contiguous. Samples are in memory order, so a square weight and its transpose have the same."""


class WeightsFingerprint:
    """The weights of a model at one moment. Modules are looked up by id."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.samples: dict[int, list[WeightSample]] = {}
        """For each module, the weights that it holds directly."""
        self.in_memory: dict[int, tuple[str, torch.Tensor, int]] = {}
        """For each weight in memory, by its id: its full name, the tensor, and its module's id."""
        self.unreadable: dict[int, str] = {}
        """For a module, the name of a weight that has no sample."""
        self.owners: dict[int, WeightOwner] = {}
        if model is not None:
            self._visit(WeightOwner(model, ""))

        self._all: list[tuple[str, WeightSample]] = []  # every weight, with its module's path
        for module_id, weights in self.samples.items():
            path = self.owners[module_id].path
            for weight in weights:
                self._all.append((path, weight))
        contents = [(path, weight.name, weight.dtype, weight.shape, weight.sample) for path, weight in self._all]
        self.digest = digest_json(contents)
        strides = [(path, weight.name, weight.strides) for path, weight in self._all if weight.strides]
        self.strides = {"strides": digest_json(strides)}
        """This goes in a record's `weights`. In `digest`, it would change the addresses that version 1 gave."""
        self._watches: list[ModuleWatch | MemoryWatch] = []

    def refreshed(self, model: nn.Module) -> "WeightsFingerprint":
        """The model's weights now: this same object, if a quick look at the same samples finds no change."""
        if self._watches and all(watch.intact() for watch in self._watches):
            return self
        fresh = WeightsFingerprint(model)
        if fresh.digest == self.digest:  # Watching pays only from the second pass on.
            fresh._watch()
        return fresh

    def is_like(self, other: "WeightsFingerprint") -> bool:
        """Whether the other has the same weights, with no sign of a replacement or of a change in place."""
        return self is other or self._all == other._all

    @cached_property
    def storages(self) -> set[tuple[torch.device, int]]:
        """The allocations that hold weights."""
        tensors = (tensor for _, tensor, _ in self.in_memory.values())
        return {storage_of(tensor) for tensor in tensors if is_ordinary(tensor) and tensor.numel()}

    def changed(self, modules: Iterable[int]) -> bool:
        """Whether the weights that these modules hold directly have changed since this fingerprint was taken."""
        for module_id in modules:
            if module_id not in self.samples:
                continue
            owner = self.owners[module_id]
            now = [_read(owner, name, tensor, offloaded) for name, tensor, offloaded in _weights_of(owner)]
            if now != self.samples[module_id]:
                return True
        return False

    def in_full(self) -> dict[str, str]:
        """`strides`, and a digest of all the bytes of `to_read_in_full`. This is too slow to do for every pass.

        That digest's key is a digest of the weights' names. Two results are compared only under keys that both have.
        """
        digests = dict(self.strides)
        large = self.to_read_in_full()
        if large:
            key = digest_json(list(large))
            digests[key] = digest_json([digest(tensor) for tensor in large.values()])
        return digests

    def to_read_in_full(self) -> dict[str, torch.Tensor]:
        """The weights in memory that were only sampled, by name. There are none if they are too large together."""
        ordinary = {name: tensor for name, tensor, _ in self.in_memory.values() if is_ordinary(tensor)}
        large = {name: tensor for name, tensor in ordinary.items() if tensor.nbytes > WHOLE_BYTES}
        total_bytes = sum(tensor.nbytes for tensor in large.values())
        return large if total_bytes <= MOST_BYTES_IN_FULL else {}

    def _watch(self) -> None:
        """Set up the watches that `refreshed` uses, if they can cover all the weights."""
        modules = [owner.module for owner in self.owners.values()]
        if any("_hf_hook" in vars(module) for module in modules):
            return  # Offloaded weights lie where no watch looks.
        tables = [table for module in modules for table in (module._parameters, module._buffers)]
        tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        if not all(is_ordinary(tensor) and tensor.is_cpu and compact(tensor).is_contiguous() for tensor in tensors):
            return
        sampled_views = []
        for _, tensor, _ in self.in_memory.values():
            data = memory(compact(tensor))
            sampled_views += [data[span] for span in _spans(tensor.nbytes)]
        self._watches = [
            ModuleWatch(modules, tables=("_modules", "_parameters", "_buffers"), attributes=lambda _: ()),
            MemoryWatch(tensors, sampled_views),
        ]

    def _visit(self, owner: WeightOwner) -> None:
        """Sample the weights of a module and of all the modules inside it."""
        module = owner.module
        path = owner.path
        module_id = id(module)
        if "_hf_hook" in vars(module):
            for hook in accelerate_hooks(module):
                if getattr(hook, "offload", False):
                    owner = WeightOwner(module, path, hook=hook, hook_path=path)
        self.owners[module_id] = owner

        samples: list[WeightSample] = []
        self.samples[module_id] = samples
        for name, tensor, offloaded in _weights_of(owner):
            weight = _read(owner, name, tensor, offloaded)
            samples.append(weight)
            if weight.sample is None:
                self.unreadable.setdefault(module_id, name)
            if not offloaded and not tensor.is_meta:
                self.in_memory[id(tensor)] = (path + name, tensor, module_id)

        hook_covers_children = owner.hook and owner.hook.place_submodules
        for name, child in module._modules.items():
            if child is None or id(child) in self.samples:
                continue
            child_path = f"{path}{name}."
            if hook_covers_children:
                self._visit(WeightOwner(child, child_path, hook=owner.hook, hook_path=owner.hook_path))
            else:
                self._visit(WeightOwner(child, child_path))


def _weights_of(owner: WeightOwner) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """The name of each weight that a module holds directly, the weight, and whether it is offloaded.

    A buffer counts as state and not as a weight, unless it is offloaded or looks like a quantized weight.
    """
    module = owner.module
    hook = owner.hook
    for name, parameter in module._parameters.items():
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            yield name, parameter, hook is not None
    for name, buffer in module._buffers.items():
        if buffer is None or nn.parameter.is_lazy(buffer):
            continue
        offloaded = bool(hook and hook.offload_buffers) and name not in module._non_persistent_buffers_set
        if offloaded or (not buffer.is_floating_point() and buffer.numel() > WHOLE_BYTES):
            yield name, buffer, offloaded


def _read(owner: WeightOwner, name: str, tensor: torch.Tensor, offloaded: bool) -> WeightSample:
    identity = 0
    edits = 0
    if offloaded:
        key = (owner.path + name).removeprefix(owner.hook_path)
        sample, strides = _sample_offloaded(owner.hook.weights_map, key)
    else:
        sample = _sample_tensor(tensor)
        strides = _strides(tensor)
        edits = version(tensor)
        if not is_ordinary(tensor) or tensor.nbytes > WHOLE_BYTES:
            identity = id(tensor)  # `in_memory` keeps the tensor alive, so no other gets its id.
    return WeightSample(name, str(tensor.dtype), tuple(tensor.shape), sample, (identity, edits), strides)


def _strides(tensor: torch.Tensor) -> Strides:
    return tensor.stride() if is_ordinary(tensor) and not tensor.is_contiguous() else None


def accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    """The hooks that accelerate has put on a module. A hook that is a sequence of hooks gives its members."""
    hooks: list[Any] = [vars(module).get("_hf_hook")]
    while hooks:
        hook = hooks.pop()
        if hasattr(hook, "hooks"):
            hooks += hook.hooks
        elif hook is not None:
            yield hook


@lru_cache(maxsize=1024)
def _spans(size: int) -> list[slice]:
    """The ranges of bytes that are sampled from a weight of this size."""
    if size <= WHOLE_BYTES:
        return [slice(0, size)]
    starts = [(size - SAMPLE_BYTES) * i // (SAMPLES - 1) for i in range(SAMPLES)]
    return [slice(start, start + SAMPLE_BYTES) for start in starts]


def _sample_tensor(tensor: torch.Tensor) -> str | None:
    if not is_ordinary(tensor):
        return _sample_subclass(tensor)
    dense = compact(tensor).contiguous()
    spans = _spans(tensor.nbytes)
    if dense.is_cpu:
        data = memory(dense)
        return xxhash.xxh3_128_hexdigest(b"".join([data[span] for span in spans]))
    flat = dense.detach().view(-1).view(torch.uint8)
    sample = torch.cat([flat[span] for span in spans]).cpu()
    return xxhash.xxh3_128_hexdigest(memory(sample))


def _sample_subclass(tensor: torch.Tensor) -> str | None:
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, as in torchao.
        inner_names = tensor.__tensor_flatten__()[0]
        parts = [_sample_tensor(getattr(tensor, name)) for name in inner_names]
        return None if None in parts else digest_json(parts)
    if isinstance(tensor, nn.Parameter) and type(tensor) not in (nn.Parameter, torch.Tensor):  # As in bitsandbytes.
        return _sample_tensor(tensor.as_subclass(torch.Tensor))
    return None


def _sample_offloaded(weights: Mapping[str, torch.Tensor], key: str) -> tuple[str | None, Strides]:
    """The sample and the strides of a weight in accelerate's map of offloaded weights, without loading it."""
    from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset

    source: Any = weights
    while isinstance(source, PrefixedDataset):
        key = source.prefix + key
        source = source.dataset
    try:
        if not isinstance(source, OffloadedWeightsLoader):
            tensor = source[key]
        elif key in source.state_dict:
            tensor = source.state_dict[key]
        else:
            return _sample_on_disk(source, key), None
    except (KeyError, OSError):
        return None, None
    return _sample_tensor(tensor), _strides(tensor)


def _sample_on_disk(loader: Any, key: str) -> str:
    """accelerate keeps a weight on disk either in a raw file of its own, or in the checkpoint's safetensors file."""
    entry = loader.index[key]
    if entry.get("safetensors_file") is None:
        path = Path(loader.save_folder, f"{key}.dat")
        name = None
    else:
        path = Path(entry["safetensors_file"])
        name = entry.get("weight_name", key)
    status = path.stat()
    return _sample_file(path, name, (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=2**17)
def _sample_file(path: Path, name: str | None, _stamp: tuple[int, int]) -> str:
    """Sample a whole file, or the tensor `name` in it. The stamp is only part of the cache's key."""
    with path.open("rb", buffering=0) as file:

        def read(start: int, stop: int) -> bytes:
            return os.pread(file.fileno(), stop - start, start)

        if name is None:
            start = 0
            stop = path.stat().st_size
        else:
            start, stop = SafetensorsHeader.read(read).byte_range(name)
        samples = [read(start + span.start, start + span.stop) for span in _spans(stop - start)]
        return xxhash.xxh3_128_hexdigest(b"".join(samples))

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

WHOLE_BYTES = 2**20
SAMPLES = 32
SAMPLE_BYTES = 512
MOST_BYTES_IN_FULL = 4 * 2**30

Strides = tuple[int, ...] | None


class WeightOwner(NamedTuple):
    """A module that may hold weights, and the accelerate hook that offloads them, with that hook's own path."""

    module: nn.Module
    path: str
    hook: Any = None
    hook_path: str = ""


class WeightSample(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    sample: str | None
    """None if it can't be read."""
    version: tuple[int, int]
    """Tells of a replacement, or a change in place, that the samples miss. Only meaningful within a process."""
    strides: Strides
    """None if it is contiguous. Samples are in memory order, so a square weight and its transpose have the same."""


class WeightsFingerprint:
    """The weights of a model at one moment. Modules are looked up by id."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.held: dict[int, list[WeightSample]] = {}
        self.in_memory: dict[int, tuple[str, torch.Tensor, int]] = {}
        """For a tensor's id: its name, itself, and its module."""
        self.unreadable: dict[int, str] = {}
        """For a module, the name of a weight that has no sample."""
        self.owners: dict[int, WeightOwner] = {}
        if model is not None:
            self._visit(WeightOwner(model, ""))
        weights = self._all = [(self.owners[key].path, each) for key, held in self.held.items() for each in held]
        self.digest = digest_json([(path, *weight[:4]) for path, weight in weights])
        self.strides = {
            "strides": digest_json([(path, each.name, each.strides) for path, each in weights if each.strides])
        }
        """For a record's `weights`. In `digest` it would change the addresses that version 1 gave."""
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
        return self is other or self._all == other._all

    @cached_property
    def storages(self) -> set[tuple[torch.device, int]]:
        tensors = (tensor for _, tensor, _ in self.in_memory.values())
        return {storage_of(tensor) for tensor in tensors if is_ordinary(tensor) and tensor.numel()}

    def changed(self, modules: Iterable[int]) -> bool:
        """Whether the weights that these modules hold directly have changed since."""
        owners = (self.owners[key] for key in modules if key in self.held)
        return any(
            [_read(each, *found) for found in _weights_of(each)] != self.held[id(each.module)] for each in owners
        )

    def in_full(self) -> dict[str, str]:
        """`strides`, and the sampled weights in memory read in full, if there are few. Too slow to do for every pass.

        Their key is a digest of their names. Two results are compared only under the keys that both have.
        """
        large = self.to_read_in_full()
        read = {digest_json(list(large)): digest_json([digest(tensor) for tensor in large.values()])} if large else {}
        return self.strides | read

    def to_read_in_full(self) -> dict[str, torch.Tensor]:
        ordinary = {name: tensor for name, tensor, _ in self.in_memory.values() if is_ordinary(tensor)}
        large = {name: tensor for name, tensor in ordinary.items() if tensor.nbytes > WHOLE_BYTES}
        return large if sum(tensor.nbytes for tensor in large.values()) <= MOST_BYTES_IN_FULL else {}

    def _watch(self) -> None:
        modules = [owner.module for owner in self.owners.values()]
        if any("_hf_hook" in vars(module) for module in modules):
            return  # Offloaded weights lie where no watch looks.
        tables = [table for module in modules for table in (module._parameters, module._buffers)]
        tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        if not all(is_ordinary(each) and each.is_cpu and compact(each).is_contiguous() for each in tensors):
            return
        sampled = [(memory(compact(tensor)), _spans(tensor.nbytes)) for _, tensor, _ in self.in_memory.values()]
        self._watches = [
            ModuleWatch(modules, ("_modules", "_parameters", "_buffers"), lambda _: ()),
            MemoryWatch(tensors, [data[span] for data, spans in sampled for span in spans]),
        ]

    def _visit(self, owner: WeightOwner) -> None:
        module, path = owner.module, owner.path
        for hook in accelerate_hooks(module) if "_hf_hook" in vars(module) else ():
            owner = WeightOwner(module, path, hook, path) if getattr(hook, "offload", False) else owner
        self.owners[id(module)] = owner
        held = self.held[id(module)] = []
        for name, tensor, offloaded in _weights_of(owner):
            held.append(weight := _read(owner, name, tensor, offloaded))
            if weight.sample is None:
                self.unreadable.setdefault(id(module), name)
            if not offloaded and not tensor.is_meta:
                self.in_memory[id(tensor)] = path + name, tensor, id(module)
        inherited = owner[2:] if owner.hook and owner.hook.place_submodules else ()
        for name, child in module._modules.items():
            if child is not None and id(child) not in self.held:
                self._visit(WeightOwner(child, f"{path}{name}.", *inherited))


def _weights_of(owner: WeightOwner) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each with whether it is offloaded. A buffer is state, unless it is offloaded or looks like a quantized weight."""
    module, hook = owner.module, owner.hook
    for name, parameter in module._parameters.items():
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            yield name, parameter, hook is not None
    for name, buffer in module._buffers.items():
        if buffer is not None and not nn.parameter.is_lazy(buffer):
            offloaded = bool(hook and hook.offload_buffers) and name not in module._non_persistent_buffers_set
            if offloaded or (not buffer.is_floating_point() and buffer.numel() > WHOLE_BYTES):
                yield name, buffer, offloaded


def _read(owner: WeightOwner, name: str, tensor: torch.Tensor, offloaded: bool) -> WeightSample:
    identity = edits = 0
    if offloaded:
        key = (owner.path + name).removeprefix(owner.hook_path)
        sample, strides = _sample_offloaded(owner.hook.weights_map, key)
    else:
        sample, strides, edits = _sample_tensor(tensor), _strides(tensor), version(tensor)
        if not is_ordinary(tensor) or tensor.nbytes > WHOLE_BYTES:
            identity = id(tensor)  # `in_memory` keeps it from being reused.
    return WeightSample(name, str(tensor.dtype), tuple(tensor.shape), sample, (identity, edits), strides)


def _strides(tensor: torch.Tensor) -> Strides:
    return tensor.stride() if is_ordinary(tensor) and not tensor.is_contiguous() else None


def accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    hooks = [vars(module).get("_hf_hook")]
    while hooks:
        if hasattr(hook := hooks.pop(), "hooks"):
            hooks += hook.hooks  # type: ignore[union-attr]
        elif hook is not None:
            yield hook


@lru_cache(maxsize=1024)
def _spans(size: int) -> list[slice]:
    if size <= WHOLE_BYTES:
        return [slice(0, size)]
    starts = [(size - SAMPLE_BYTES) * i // (SAMPLES - 1) for i in range(SAMPLES)]
    return [slice(start, start + SAMPLE_BYTES) for start in starts]


def _sample_tensor(tensor: torch.Tensor) -> str | None:
    if not is_ordinary(tensor):
        return _sample_subclass(tensor)
    dense, spans = compact(tensor).contiguous(), _spans(tensor.nbytes)
    if dense.is_cpu:
        data = memory(dense)
        return xxhash.xxh3_128_hexdigest(b"".join([data[span] for span in spans]))
    flat = dense.detach().view(-1).view(torch.uint8)
    sample = torch.cat([flat[span] for span in spans]).cpu()
    return xxhash.xxh3_128_hexdigest(memory(sample))


def _sample_subclass(tensor: torch.Tensor) -> str | None:
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, as in torchao.
        parts = [_sample_tensor(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return None if None in parts else digest_json(parts)
    if isinstance(tensor, nn.Parameter) and type(tensor) not in (nn.Parameter, torch.Tensor):  # As in bitsandbytes.
        return _sample_tensor(tensor.as_subclass(torch.Tensor))
    return None


def _sample_offloaded(weights: Mapping[str, torch.Tensor], key: str) -> tuple[str | None, Strides]:
    from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset

    source: Any = weights
    while isinstance(source, PrefixedDataset):
        source, key = source.dataset, source.prefix + key
    try:
        if isinstance(source, OffloadedWeightsLoader) and key not in source.state_dict:
            entry = source.index[key]
            if entry.get("safetensors_file") is None:
                path, name = Path(source.save_folder, f"{key}.dat"), None
            else:
                path, name = Path(entry["safetensors_file"]), entry.get("weight_name", key)
            status = path.stat()
            return _sample_file(path, name, (status.st_ino, status.st_ctime_ns)), None
        tensor = (source.state_dict if isinstance(source, OffloadedWeightsLoader) else source)[key]
    except (KeyError, OSError):
        return None, None
    return _sample_tensor(tensor), _strides(tensor)


@lru_cache(maxsize=2**17)
def _sample_file(path: Path, name: str | None, _stamp: tuple[int, int]) -> str:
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

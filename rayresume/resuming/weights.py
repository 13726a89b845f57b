"""Identify a module's weights from a sample of each, wherever they are, without loading the offloaded ones."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from rayresume.resuming.tensors import compact, digest, digest_json, is_ordinary, memory, storage_of, version

WHOLE_BYTES = 2**20
SAMPLES = 32
SAMPLE_BYTES = 512
MOST_BYTES_IN_FULL = 4 * 2**30


@dataclass
class Weights:
    digest: str = ""
    versions: int = 0
    """Moves when a weight is changed in place, even between the samples."""
    buffers: dict[int, list[str]] = field(default_factory=dict, compare=False)
    """For the id of every module covered, its buffers that count as weights. The others are state."""
    parameters: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict, compare=False)
    """Those in memory and their names, by id."""
    storages: set[tuple[torch.device, int]] = field(default_factory=set, compare=False)
    unknown: dict[int, str] = field(default_factory=dict, compare=False)
    """By module id, the name of a weight that could not be read."""

    def in_full(self) -> dict[str, str]:
        """The sampled weights that are in memory, read in full if there are few. Too slow to do for every pass.

        The key stands for their names, so two results contradict each other only where their keys agree.
        """
        large = {
            name: each for name, each in self.parameters.values() if is_ordinary(each) and each.nbytes > WHOLE_BYTES
        }
        if sum(each.nbytes for each in large.values()) > MOST_BYTES_IN_FULL:
            return {}
        return {digest_json(list(large)): digest_json([digest(each) for each in large.values()])}


def identify(root: nn.Module) -> Weights:
    weights, entries = Weights(), []

    def visit(module: nn.Module, path: str, owner: tuple[Any, str] | None) -> None:
        packed = weights.buffers[id(module)] = []
        hook = next((hook for hook in accelerate_hooks(module) if getattr(hook, "offload", False)), None)
        owner = (hook, path) if hook else owner
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            source = owner
            if name in module._buffers:
                if not (owner and owner[0].offload_buffers) or name in module._non_persistent_buffers_set:
                    source = None
                    if nn.parameter.is_lazy(tensor) or tensor.is_floating_point() or tensor.numel() <= WHOLE_BYTES:
                        continue
                packed.append(name)  # Offloaded, or large and integer, as quantized weights are.
            if nn.parameter.is_lazy(tensor):
                continue
            if source:
                sample = _sample_offloaded(source[0].weights_map, (path + name).removeprefix(source[1]))
            else:
                sample = _sample_tensor(tensor)
                weights.versions += version(tensor)
                if sample is not None:
                    weights.parameters[id(tensor)] = path + name, tensor
                if is_ordinary(tensor) and tensor.numel():
                    weights.storages.add(storage_of(tensor))
            if sample is None:
                weights.unknown[id(module)] = path + name
            entries.append((path + name, str(tensor.dtype), tuple(tensor.shape), sample))
        for name, child in module._modules.items():
            if child is not None and id(child) not in weights.buffers:
                visit(child, f"{path}{name}.", owner if owner and owner[0].place_submodules else None)

    visit(root, "", None)
    weights.digest = digest_json(entries)
    return weights


def accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    hooks = [vars(module).get("_hf_hook")]
    while hooks:
        if hasattr(hook := hooks.pop(), "hooks"):
            hooks += hook.hooks  # type: ignore[union-attr]
        elif hook is not None:
            yield hook


def safetensors_header(read: Callable[[int, int], bytes]) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts. `read` takes an offset and a length."""
    size = int.from_bytes(read(0, 8), "little")
    return json.loads(read(8, size)), 8 + size


def _spans(size: int) -> list[tuple[int, int]]:
    if size <= WHOLE_BYTES:
        return [(0, size)]
    return [((size - SAMPLE_BYTES) * i // (SAMPLES - 1), SAMPLE_BYTES) for i in range(SAMPLES)]


def _sample_tensor(tensor: torch.Tensor) -> str | None:
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, as in torchao.
        parts = [_sample_tensor(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return None if None in parts else digest_json(parts)
    if isinstance(tensor, nn.Parameter) and type(tensor) is not nn.Parameter:  # As in bitsandbytes.
        tensor = tensor.as_subclass(torch.Tensor)
    if not is_ordinary(tensor):
        return None
    dense, spans = compact(tensor).contiguous(), _spans(tensor.nbytes)
    if dense.is_cpu:
        data = memory(dense)
        return xxhash.xxh3_128_hexdigest(b"".join([data[start : start + size] for start, size in spans]))
    flat = dense.detach().view(-1).view(torch.uint8)
    sample = torch.cat([flat[start : start + size] for start, size in spans]).cpu()
    return xxhash.xxh3_128_hexdigest(memory(sample))


def _sample_offloaded(weights: Mapping[str, torch.Tensor], key: str) -> str | None:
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
            return _sample_file(path, name, (status.st_ino, status.st_ctime_ns))
        return _sample_tensor((source.state_dict if isinstance(source, OffloadedWeightsLoader) else source)[key])
    except (KeyError, OSError):
        return None


@lru_cache(maxsize=2**17)
def _sample_file(path: Path, name: str | None, _stamp: tuple[int, int]) -> str:
    with path.open("rb", buffering=0) as file:

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, offset)

        first, last = 0, path.stat().st_size
        if name is not None:
            header, base = safetensors_header(read)
            first, last = (base + offset for offset in header[name]["data_offsets"])
        return xxhash.xxh3_128_hexdigest(b"".join(read(first + start, size) for start, size in _spans(last - first)))

"""Reads the part of an adapter that belongs to one stage, and checks that it fits the model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rayresume.core.request import Json
from rayresume.errors import ModelError
from rayresume.kernels.quantized import SLAB, quantize
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.loader.adapters import CONFIG, LORA_KEY, TABLE
from rayresume.model.loader.source import ModelSource
from rayresume.model.split.wrappers import is_in_tower, own_path


class LoraWeights(NamedTuple):
    """What one adapter adds to one module's output: `up(down(x)) * scale`. The matrices are float32."""

    path: str  # of the module
    down: Tensor
    up: Tensor
    scale: float
    is_embedding: bool


def loaded_path(model: nn.Module, getter: str) -> str:
    """The path of the module that a method such as `get_input_embeddings` gives, or "" if another stage has it."""
    wanted = _part(model, getter)
    paths = {id(module): path for path, module in model.named_modules() if _is_loaded(module)}
    return paths.get(id(wanted), "")


def read_table(source: ModelSource, embedding: nn.Module) -> Tensor:
    """A prompt-tuning adapter's rows, which take the place of embeddings."""
    table = source.tensors()[TABLE]
    weight = embedding.get_parameter("weight")
    if table.shape[1:] != weight.shape[1:]:
        raise _misfit(source, f"its table has the shape {table.get_shape()}, for a width of {weight.shape[1]}")
    return table[...]


def read_lora(source: ModelSource, model: nn.Module) -> Iterator[LoraWeights]:
    """A LoRA's matrices for those of the model's modules that are loaded."""
    config = source.read_json(CONFIG)
    parts = _text_parts(source)
    if config.get("ensure_weight_tying"):
        _require_tied(parts, source, model)
    for saved_path, tensors in parts.items():
        path = own_path(model, saved_path)
        target = _find(model, path, source)
        if target is None:
            continue
        down = tensors.pop("A", None)
        up = tensors.pop("B", None)
        inputs, outputs = _widths(target, path, source)
        if not (down and up and down.shape[1:] == (inputs,) and up.shape == (outputs, down.shape[0])):
            raise _misfit(source, f"its matrices for {path} don't map {inputs} features to {outputs}")
        # peft saves a copy of an embedding or a head that it adapts, in case that was trained too.
        for field, tensor in tensors.items():
            if not _is_copy(tensor[...], getattr(target, field)):
                raise _misfit(source, f"it replaces {path}.{field}")
        yield LoraWeights(
            path=path,
            down=down[...].float(),
            up=up[...].float(),
            scale=_scale(config, saved_path, down.shape[0]) * float(getattr(target, "embed_scale", 1)),
            is_embedding=isinstance(target, nn.Embedding),
        )


def _require_tied(parts: Mapping[str, Mapping[str, Any]], source: ModelSource, model: nn.Module) -> None:
    """peft saves tied matrices under both names. Moving the model while it trains can untie them unnoticed."""
    by_path = {own_path(model, path): tensors for path, tensors in parts.items()}
    head_path = loaded_path(model, "get_output_embeddings")
    embedding_path = _tied_embedding(model)
    if head_path not in by_path or embedding_path not in by_path:
        return
    head = by_path[head_path]
    embedding = by_path[embedding_path]
    for own, other in (("A", "B"), ("B", "A")):
        if not (own in head and other in embedding and torch.equal(head[own][...], embedding[other][...].T)):
            raise _misfit(source, "it has ensure_weight_tying, but its head and its embedding differ")


def _tied_embedding(model: Any) -> str | None:
    """The path of the embedding, on whichever stage it is, if the head is tied to it."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return None
    embedding = _part(model, "get_input_embeddings")
    return next((path for path, module in model.named_modules() if module is embedding), None)


def _text_parts(source: ModelSource) -> dict[str, dict[str, Any]]:
    """A LoRA's tensors, by the path of their module. What it does to images and sound has no effect on text."""
    parts = defaultdict[str, dict[str, Any]](dict)
    for key, tensor in source.tensors().items():
        match = LORA_KEY.fullmatch(key)
        if match and not is_in_tower(match[1]):
            path, linear_half, embedding_half = match.groups()
            name = linear_half or embedding_half or key.rpartition(".")[2]  # "A", "B", "weight" or "bias"
            parts[path][name] = tensor
    if not parts:
        raise _misfit(source, "it adapts no module that text passes through")
    return parts


def _is_copy(saved: Tensor, loaded: Tensor) -> bool:
    """Compares a few rows at a time, since a whole embedding would take gigabytes of a GPU's memory."""
    if saved.shape != loaded.shape:
        return False
    step = math.ceil(SLAB / saved.shape[-1])
    held = loaded.words if isinstance(loaded, QuantizedTensor) else loaded
    for rows, expected in zip(saved.split(step), held.split(step), strict=True):
        found = rows.to(loaded.device, loaded.dtype)
        if isinstance(loaded, QuantizedTensor):
            found = quantize(loaded.scheme, found)
        if not torch.equal(found, expected):
            return False
    return True


def _find(module: nn.Module, path: str, source: ModelSource) -> nn.Module | None:
    """The module at `path`, or None if another stage has it."""
    for name in path.split("."):
        children = dict(module.named_children())
        if name not in children:
            raise _misfit(source, f"the model has no module {path}")
        module = children[name]
        if not _is_loaded(module):
            return None
    return module


def _is_loaded(module: nn.Module) -> bool:
    return any(not parameter.is_meta for parameter in module.parameters())


def _part(module: nn.Module, getter: str) -> nn.Module | None:
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _widths(target: nn.Module, path: str, source: ModelSource) -> tuple[int, int]:
    # torch's Linear and Embedding, and transformers' Conv1D
    for inputs, outputs in (("in_features", "out_features"), ("num_embeddings", "embedding_dim"), ("nx", "nf")):
        if hasattr(target, inputs):
            return getattr(target, inputs), getattr(target, outputs)
    raise _misfit(source, f"{path} is a {type(target).__name__}, and only linear layers and embeddings can be adapted")


def _scale(config: Json, path: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matches = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha = next(matches, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _misfit(source: ModelSource, reason: str) -> ModelError:
    return ModelError(f"The adapter {source.name} does not fit this model: {reason}.")

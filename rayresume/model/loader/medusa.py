"""Medusa heads as they are published: by their authors, for Text Generation Inference, TensorRT-LLM or vLLM.

Head `i` reads the model's last hidden state through residual blocks, and predicts the token `i + 2` positions on.

One addition is our own, after the idea of Hydra: a head may also be told the token before the one that it predicts.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayresume.errors import ModelError
from rayresume.model.loader.source import WEIGHTS, ModelSource, open_source

FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *WEIGHTS)  # the others may hold the model too
PREFIX = r"(?:medusa_heads?\.)?"
BLOCK = re.compile(rf"{PREFIX}(?:(\d+)\.(\d+)\.linear|blocks\.(\d+)\.layers\.(\d+))\.weight")
OUTPUT = re.compile(rf"{PREFIX}(?:(\d+)\.\d+|lm_heads\.(\d+))\.weight")
EMBEDDING = "blocks.{}.embedding.weight"

Layer = Callable[[Tensor], Tensor]


class HeadKeys(NamedTuple):
    blocks: list[str]  # of their weights
    output: str | None  # None: the model's own
    embedding: str | None = None  # maps that token's embedding, to be added to the state of the head before


class MedusaSource(NamedTuple):
    """What the driver knows of the heads, and sends to the last stage."""

    source: ModelSource
    heads: list[HeadKeys]
    token_map: str | None  # the tokens that the outputs stand for, if not all
    parameters: int

    @property
    def is_chained(self) -> bool:
        return self.heads[0].embedding is not None


def open_medusa(
    location: str | os.PathLike[str], width: int, vocab_size: int, storage_options: Mapping[str, Any] | None = None
) -> MedusaSource:
    """Pin the heads without reading them. They are counted from the tensors, as published configs can be wrong."""
    source = open_source(location, storage_options=storage_options, weight_files=FILES)
    tensors, config = source.tensors(), source.read_json("config.json")
    blocks, outputs = defaultdict[int, dict[int, str]](dict), {}
    for key in tensors:
        if found := BLOCK.fullmatch(key):
            blocks[int(found[1] or found[3])][int(found[2] or found[4])] = key
        elif found := OUTPUT.fullmatch(key):
            outputs[int(found[1] or found[2])] = key
    if not blocks:
        raise ModelError(f"{source.name} has no Medusa heads. The speculator must be those, or 'mtp'.")
    shared = outputs.get(0, "lm_head.weight") if config.get("original_lm_head") else None
    token_map = next((key for key in tensors if re.fullmatch(f"{PREFIX}token_map", key)), None)
    try:
        layers, is_chained = range(len(blocks[0])), EMBEDDING.format(0) in tensors
        heads = [
            HeadKeys(
                [blocks[head][layer] for layer in layers],
                shared or (outputs[head] if outputs else None),
                EMBEDDING.format(head) if is_chained else None,
            )
            for head in range(len(blocks | outputs))
        ]
        shapes = {key: {(width, width)} for head in heads for key in (*head.blocks, head.embedding) if key}
        rows = vocab_size, tensors[token_map].shape.numel() if token_map else vocab_size
        shapes |= {head.output: {(count, width) for count in rows} for head in heads if head.output}
        found_shapes = {key: tuple(tensors[key].shape) for key in shapes}
    except KeyError:
        raise ModelError(f"{source.name} lacks some of the tensors of its Medusa heads.") from None
    for key, shape in found_shapes.items():
        if shape not in shapes[key]:
            raise ModelError(
                f"{source.name} has heads for another model: {key} has the shape {list(shape)}, "
                f"and this model has a width of {width} and {vocab_size} tokens."
            )
        if tensors[key].dtype.itemsize == 1 or not tensors[key].is_floating_point():
            raise ModelError(f"{source.name} has quantized heads, which can't be read.")
    parameters = sum(tensors[key].shape.numel() for key in shapes)
    return MedusaSource(source, heads, token_map if heads[0].output else None, parameters)


class _Residual(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.silu(self.linear(x))


class MedusaHeads(nn.Module):
    tokens: Tensor | None

    def __init__(self, medusa: MedusaSource, vocab_size: int) -> None:
        super().__init__()
        tensors = medusa.source.tensors()
        tokens = tensors[medusa.token_map][...].flatten().long() if medusa.token_map else None
        if tokens is not None and not (len(tokens) and tokens.min() >= 0 and tokens.max() < vocab_size):
            raise ModelError(f"The token_map of {medusa.source.name} has tokens that the model lacks.")

        def linear(key: str, rows: Tensor | None = None) -> nn.Linear:
            weight, bias = tensors[key][...], tensors.get(key.removesuffix("weight") + "bias")
            kept = slice(None) if rows is None or len(rows) == len(weight) else rows
            layer = nn.Linear(1, 1, bias=False, device="meta")
            layer.weight = nn.Parameter(weight[kept], requires_grad=False)
            if bias:
                layer.bias = nn.Parameter(bias[...][kept], requires_grad=False)
            return layer

        self.blocks = nn.ModuleList(
            nn.Sequential(*(_Residual(linear(key)) for key in head.blocks)) for head in medusa.heads
        )
        outputs = dict.fromkeys(head.output for head in medusa.heads)
        self.outputs = nn.ModuleList(linear(key, tokens) for key in outputs if key)  # one each, one for all, or none
        self.embeddings = nn.ModuleList(linear(head.embedding) for head in medusa.heads if head.embedding)
        self.register_buffer("tokens", tokens)

    def forward(self, hidden: Tensor, chosen: Tensor, count: int, embed: Layer, own_output: Layer) -> Tensor:
        """`[rows, count]`: the likeliest token of each of the first heads. The two layers are the model's."""
        is_shared = len(self.outputs) < 2
        outputs = [next(iter(self.outputs), own_output)] * count if is_shared else list(self.outputs)
        if self.embeddings:
            guesses = []
            for head in range(count):
                hidden = self.blocks[head](hidden + self.embeddings[head](embed(chosen)))
                guesses.append(chosen := self._best(outputs[head](hidden)))
            return torch.stack(guesses, 1)
        states = [self.blocks[head](hidden) for head in range(count)]
        if is_shared:  # read it once
            return self._best(outputs[0](torch.stack(states, 1)))
        return self._best(torch.stack([outputs[head](state) for head, state in enumerate(states)], 1))

    def _best(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1) if self.tokens is None else self.tokens[logits.argmax(-1)]

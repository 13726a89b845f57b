"""Medusa heads as they are published: by their authors, for Text Generation Inference, TensorRT-LLM or vLLM.

Head `i` reads the model's last hidden state through residual blocks, and predicts the token `i + 2` positions on.

One addition is our own, after the idea of Hydra: a head may also be told the token before the one that it predicts.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayresume.errors import ModelError
from rayresume.model.loader.source import WEIGHTS, ModelSource, open_source

FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *WEIGHTS)  # A file in WEIGHTS may hold the model too.
PREFIX = r"(?:medusa_heads?\.)?"
# These two match a weight's key in either of two forms. BLOCK captures a head and a layer, and OUTPUT a head.
BLOCK = re.compile(rf"{PREFIX}(?:(\d+)\.(\d+)\.linear|blocks\.(\d+)\.layers\.(\d+))\.weight")
OUTPUT = re.compile(rf"{PREFIX}(?:(\d+)\.\d+|lm_heads\.(\d+))\.weight")
EMBEDDING = "blocks.{}.embedding.weight"

Layer = Callable[[Tensor], Tensor]


class HeadKeys(NamedTuple):
    """The keys of one head's weights in the checkpoint."""

    blocks: list[str]
    output: str | None  # None if the head uses the model's own output layer
    # For a chained head, the matrix that maps the previous token's embedding. The result is added to the state of the
    # head before.
    embedding: str | None = None


class MedusaSource(NamedTuple):
    """What the driver knows of the heads, and sends to the last stage."""

    source: ModelSource
    heads: list[HeadKeys]
    token_map: str | None  # If the heads predict only some tokens, the key of the tensor that lists those.
    parameters: int

    @property
    def is_chained(self) -> bool:
        """Whether each head is told the token before the one that it predicts."""
        return self.heads[0].embedding is not None


def open_medusa(
    location: str | os.PathLike[str], width: int, vocab_size: int, storage_options: Mapping[str, Any] | None = None
) -> MedusaSource:
    """Pin the heads without reading them. They are counted from the tensors, as published configs can be wrong."""
    source = open_source(location, storage_options=storage_options, weight_files=FILES)
    tensors = source.tensors()
    shares_output = bool(source.read_json("config.json").get("original_lm_head"))
    token_map = next((key for key in tensors if re.fullmatch(f"{PREFIX}token_map", key)), None)
    try:
        heads = _find_heads(tensors, shares_output)
        if not heads:
            raise ModelError(f"{source.name} has no Medusa heads. The speculator must be those, or 'mtp'.")
        num_mapped = tensors[token_map].shape.numel() if token_map else vocab_size
        allowed_shapes = _allowed_shapes(heads, width, output_rows={vocab_size, num_mapped})
        shapes = {key: tuple(tensors[key].shape) for key in allowed_shapes}
    except KeyError:
        raise ModelError(f"{source.name} lacks some of the tensors of its Medusa heads.") from None
    for key, shape in shapes.items():
        if shape not in allowed_shapes[key]:
            raise ModelError(
                f"{source.name} has heads for another model: {key} has the shape {list(shape)}, "
                f"and this model has a width of {width} and {vocab_size} tokens."
            )
        if tensors[key].dtype.itemsize == 1 or not tensors[key].is_floating_point():
            raise ModelError(f"{source.name} has quantized heads, which can't be read.")
    return MedusaSource(
        source=source,
        heads=heads,
        token_map=token_map if heads[0].output else None,
        parameters=sum(tensors[key].shape.numel() for key in shapes),
    )


def _find_heads(keys: Collection[str], shares_output: bool) -> list[HeadKeys]:
    """Sort a checkpoint's keys into heads. Raises KeyError if one head lacks a tensor that the others have."""
    blocks: dict[int, dict[int, str]] = defaultdict(dict)  # by head, and then by layer
    outputs: dict[int, str] = {}  # by head
    for key in keys:
        block = BLOCK.fullmatch(key)
        output = OUTPUT.fullmatch(key)
        if block:
            head = int(block[1] or block[3])
            layer = int(block[2] or block[4])
            blocks[head][layer] = key
        elif output:
            head = int(output[1] or output[2])
            outputs[head] = key
    if not blocks:
        return []

    num_layers = len(blocks[0])
    num_heads = len(blocks.keys() | outputs.keys())
    is_chained = EMBEDDING.format(0) in keys
    heads = []
    for head in range(num_heads):
        output_key = None
        if shares_output:
            output_key = outputs.get(0, "lm_head.weight")
        elif outputs:
            output_key = outputs[head]
        block_keys = [blocks[head][layer] for layer in range(num_layers)]
        embedding_key = EMBEDDING.format(head) if is_chained else None
        heads.append(HeadKeys(blocks=block_keys, output=output_key, embedding=embedding_key))
    return heads


def _allowed_shapes(heads: list[HeadKeys], width: int, output_rows: set[int]) -> dict[str, set[tuple[int, int]]]:
    """For each of the heads' matrices, the shapes that would fit the model."""
    shapes = {}
    for head in heads:
        for key in head.blocks:
            shapes[key] = {(width, width)}
        if head.embedding:
            shapes[head.embedding] = {(width, width)}
    for head in heads:
        if head.output:
            shapes[head.output] = {(rows, width) for rows in output_rows}
    return shapes


class _Residual(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.silu(self.linear(x))


class MedusaHeads(nn.Module):
    """The loaded heads."""

    tokens: Tensor | None  # the token that each of an output's rows stands for, if the rows are not all the tokens

    def __init__(self, medusa: MedusaSource, vocab_size: int) -> None:
        super().__init__()
        tensors = medusa.source.tensors()
        tokens = None
        if medusa.token_map:
            tokens = tensors[medusa.token_map][...].flatten().long()
            if len(tokens) == 0 or tokens.min() < 0 or tokens.max() >= vocab_size:
                raise ModelError(f"The token_map of {medusa.source.name} has tokens that the model lacks.")

        def linear(key: str, rows: Tensor | None = None) -> nn.Linear:
            """Load a layer. With `rows`, only those rows are kept, unless the checkpoint has no others."""
            weight = tensors[key][...]
            bias = tensors.get(key.removesuffix("weight") + "bias")
            kept = slice(None) if rows is None or len(rows) == len(weight) else rows
            layer = nn.Linear(1, 1, bias=False, device="meta")
            layer.weight = nn.Parameter(weight[kept], requires_grad=False)
            if bias:
                layer.bias = nn.Parameter(bias[...][kept], requires_grad=False)
            return layer

        self.blocks = nn.ModuleList()
        for head in medusa.heads:
            residuals = [_Residual(linear(key)) for key in head.blocks]
            self.blocks.append(nn.Sequential(*residuals))
        # There is an output layer for each head, or one for all of them, or none.
        output_keys = dict.fromkeys(head.output for head in medusa.heads)
        self.outputs = nn.ModuleList(linear(key, tokens) for key in output_keys if key)
        self.embeddings = nn.ModuleList(linear(head.embedding) for head in medusa.heads if head.embedding)
        self.register_buffer("tokens", tokens)

    def forward(self, hidden: Tensor, chosen: Tensor, count: int, embed: Layer, own_output: Layer) -> Tensor:
        """The likeliest token of each of the first `count` heads, in the shape `[rows, count]`.

        `chosen` is the token that the model chose for each row. `embed` and `own_output` are the model's own layers.
        """
        is_shared = len(self.outputs) < 2
        if is_shared:
            shared_output = next(iter(self.outputs), own_output)
            outputs = [shared_output] * count
        else:
            outputs = list(self.outputs)

        if self.embeddings:  # The heads are chained: each starts from the state and the guess of the one before.
            guesses = []
            for head in range(count):
                hidden = self.blocks[head](hidden + self.embeddings[head](embed(chosen)))
                chosen = self._best(outputs[head](hidden))
                guesses.append(chosen)
            return torch.stack(guesses, 1)

        states = [self.blocks[head](hidden) for head in range(count)]
        if is_shared:  # One product for all heads reads the output's weights only once.
            return self._best(outputs[0](torch.stack(states, 1)))
        logits = [outputs[head](state) for head, state in enumerate(states)]
        return self._best(torch.stack(logits, 1))

    def _best(self, logits: Tensor) -> Tensor:
        best_rows = logits.argmax(-1)
        return best_rows if self.tokens is None else self.tokens[best_rows]

"""What guesses tokens from the last stage's hidden states: Medusa heads, or a checkpoint's prediction layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rayresume.core.runner import Pool, Sample, Span
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.memory import to_device
from rayresume.model.fusion.optimize import optimize
from rayresume.model.loader.medusa import Layer, MedusaHeads, MedusaSource
from rayresume.model.loader.mtp import load_mtp
from rayresume.model.split.architecture import Architecture
from rayresume.worker.layers.attention import Metadata, PagedAttention, metadata_of

MTP = "mtp"


class Speculator(Protocol):
    module: nn.Module
    depth: int  # the most tokens that it can guess
    attention: PagedAttention | None  # its own cache, for which it needs the rows of every position

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, rows: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        """`rows` has the token that was chosen at some rows of `hidden`. Returns the `depth` that may follow each."""


@dataclass
class Medusa:
    module: nn.Module
    depth: int
    embedding: Layer
    head: Layer
    attention: PagedAttention | None = None

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, rows: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        places, chosen = _on(hidden.device, [*rows, *rows.values()]).chunk(2)
        return self.module(hidden.index_select(0, places), chosen, depth, self.embedding, self.head).tolist()


class CpuChainedHeads(Medusa):
    """The same guesses from chained heads whose matrices are packed for the CPU."""

    def __init__(self, heads: Any, depth: int, embedding: Layer, head: Layer) -> None:
        from rayresume.kernels.cpu.head import CpuHead
        from rayresume.kernels.cpu.layer import Linear

        def packed(layer: Any) -> Linear:
            (panels,) = layer.weight.panels
            return Linear(panels, panels.pad(torch.zeros(panels.width) if layer.bias is None else layer.bias))

        super().__init__(heads, depth, embedding, head)
        self._tokens = np.arange(len(heads.outputs[0].weight)) if heads.tokens is None else heads.tokens.numpy()
        self._heads = [
            CpuHead(packed(mapping), [packed(block.linear) for block in blocks], packed(output))
            for mapping, blocks, output in zip(heads.embeddings, heads.blocks, cycle(heads.outputs))
        ]

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, rows: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        state, chain = torch.from_numpy(hidden.numpy()[list(rows)]), [np.array([*rows.values()])]
        for head in self._heads[:depth]:
            chain.append(self._tokens[head(state, self.embedding(torch.from_numpy(chain[-1])).float().contiguous())])
        return np.stack(chain[1:], 1).tolist()


class Mtp:
    """Layer `i` reads a position's state with the token `i + 1` positions on, and predicts the one after that.

    Its keys and values lie at that position, under the model's own block ids, so they are forked, shared and replayed
    with the model's. Where a shared prefix ends, they may come from another continuation. That can only spoil a guess.
    """

    def __init__(self, module: Any, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module, self.depth = module, len(module.layers)
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        vars(module)["rotary_emb"] = getattr(model.get_decoder(), "rotary_emb", None)  # not as a part of it
        self.attention: PagedAttention | None = PagedAttention(module, (), dtype, device, lambda: None)

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, rows: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        assert self.attention
        device, pairs = hidden.device, list(zip(spans, samples, strict=True))
        batch, chosen, hidden = metadata_of(spans, Pool.FULL, device), _on(device, list(rows)), hidden[None]
        guesses: list[Tensor] = []
        with self.attention.over(Metadata(batch)):
            for layer in range(self.depth):
                ids = _on(device, [token for span, sample in pairs for token in _ahead(span, sample, layer + 1)])
                for back, guess in enumerate(reversed(guesses)):  # where the tokens aren't known yet
                    ids = _with_guesses(ids, chosen - back, guess)
                positions = batch.positions[None] + layer + 1
                embedded = self._embedding(ids.clamp(min=0)[None])
                hidden = self.module.forward_layer(layer, hidden, positions, None, inputs_embeds=embedded)
                if rows and (depth or layer + 1 < self.depth):
                    guesses.append(self._head(hidden[0].index_select(0, chosen)).argmax(-1))
        return torch.stack(guesses[:depth], 1).tolist() if rows and depth else []


def needs_embedding(given: MedusaSource | str | None) -> bool:
    return given.is_chained if isinstance(given, MedusaSource) else given == MTP


def load_speculator(
    given: MedusaSource | str,
    architecture: Architecture,
    tensors: Mapping[str, Any],
    model: Any,
    dtype: torch.dtype,
    device: torch.device,
    uses_kernels: bool,
) -> Speculator:
    """`model` is the last stage's part. Guesses need no exact bits, so the kernels serve only for their speed."""
    if not isinstance(given, MedusaSource):
        mtp = Mtp(load_mtp(architecture, tensors, dtype, device), model, dtype, device)
        if uses_kernels:
            optimize(mtp.module, device, dtype=dtype)
        return mtp
    heads = MedusaHeads(given, architecture.model.get_input_embeddings().weight.shape[0])
    if not uses_kernels or device.type != "cpu" or uses_triton("cpu"):  # or else 16-bit matrices stay so
        heads.to(device, dtype)
    if uses_kernels:
        optimize(heads, device, dtype=dtype)
    is_packed = all(hasattr(each.weight, "panels") for each in heads.modules() if isinstance(each, nn.Linear))
    kind = CpuChainedHeads if given.is_chained and heads.outputs and is_packed else Medusa
    return kind(heads, len(given.heads), model.get_input_embeddings(), model.get_output_embeddings())


def _ahead(span: Span, sample: Sample, distance: int) -> list[int]:
    """For each of a span's positions, the token at that distance, or -1 if it isn't known."""
    start, known = span.start + distance, span.stop - span.samples + 1 if span.samples else span.stop + distance
    tokens = [*span.tokens[start:known], *sample.tokens[max(0, start - known) :]]
    return tokens + [-1] * (span.stop - span.start - len(tokens))


def _with_guesses(ids: Tensor, rows: Tensor, guesses: Tensor) -> Tensor:
    rows = rows.clamp(min=0)
    return ids.index_copy(0, rows, torch.where(ids[rows] < 0, guesses, ids[rows]))


def _on(device: torch.device, values: Sequence[int]) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int64), device)

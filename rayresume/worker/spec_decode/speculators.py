"""What guesses tokens from the last stage's hidden states: Medusa heads, or a checkpoint's prediction layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rayresume.core.runner import Sample, Span
from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.memory import to_device
from rayresume.model.fusion.optimize import ModelOptimizer
from rayresume.model.loader.medusa import Layer, MedusaHeads, MedusaSource
from rayresume.model.loader.mtp import load_mtp
from rayresume.model.split.architecture import Architecture
from rayresume.worker.forward_batch import ForwardBatch
from rayresume.worker.layers.attention import PagedAttention

MTP = "mtp"
UNKNOWN = -1  # a token that has been neither chosen nor guessed


class Speculator(Protocol):
    module: nn.Module
    depth: int  # the most tokens that it can guess
    attention: PagedAttention | None  # its own cache, for which it needs the rows of every position

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, chosen: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        """`chosen` maps rows of `hidden` to the token sampled there. Returns `depth` guesses to follow each token."""


@dataclass
class Medusa:
    module: nn.Module
    depth: int
    embedding: Layer
    head: Layer
    attention: PagedAttention | None = None

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, chosen: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        rows, tokens = _on(hidden.device, [*chosen, *chosen.values()]).chunk(2)  # in one copy
        return self.module(hidden.index_select(0, rows), tokens, depth, self.embedding, self.head).tolist()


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
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, chosen: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        state = torch.from_numpy(hidden.numpy()[list(chosen)])
        tokens = np.array(list(chosen.values()))
        guesses = []
        for head in self._heads[:depth]:
            embedded = self.embedding(torch.from_numpy(tokens)).float().contiguous()
            tokens = self._tokens[head(state, embedded)]
            guesses.append(tokens)
        return np.stack(guesses, 1).tolist()


class Mtp:
    """Multi-token prediction. Layer `i` reads a position's state with the token `i + 1` later, and guesses the next.

    Its keys and values lie at that position, under the model's own block ids, so they are forked, shared and replayed
    with the model's. Where a shared prefix ends, they may come from another continuation. That can only spoil a guess.
    """

    def __init__(self, module: Any, model: Any, dtype: torch.dtype, kernels: KernelBackend) -> None:
        self.module = module
        self.depth = len(module.layers)
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        # It borrows the model's rotary embedding. Going through `vars` keeps that from becoming its submodule.
        vars(module)["rotary_emb"] = getattr(model.get_decoder(), "rotary_emb", None)
        self.attention: PagedAttention | None = PagedAttention(module, kernels, dtype)

    def propose(
        self, spans: Sequence[Span], samples: Sequence[Sample], hidden: Tensor, chosen: Mapping[int, int], depth: int
    ) -> list[list[int]]:
        assert self.attention
        device = hidden.device
        metadata = self.attention.metadata_of(spans)
        rows = _on(device, list(chosen))
        hidden = hidden[None]
        guesses: list[Tensor] = []
        calls = 0  # of attention so far, which number the pools
        for layer in range(self.depth):
            distance = layer + 1
            tokens = []
            for span, sample in zip(spans, samples, strict=True):
                tokens += _tokens_ahead(span, sample, distance)
            ids = _on(device, tokens)
            for back, guess in enumerate(reversed(guesses)):
                ids = _with_guesses(ids, rows - back, guess)
            ids = ids.clamp(min=0)[None]
            positions = metadata.full.positions[None] + distance
            batch = ForwardBatch(
                spans=spans, input_ids=ids, kv_cache=self.attention, metadata=metadata, num_attention_calls=calls
            )
            with batch:
                hidden = self.module.forward_layer(layer, hidden, positions, None, inputs_embeds=self._embedding(ids))
            calls = batch.num_attention_calls
            if chosen and (depth or distance < self.depth):  # the next layer needs the guess even if nobody else does
                guesses.append(self._head(hidden[0].index_select(0, rows)).argmax(-1))
        return torch.stack(guesses[:depth], 1).tolist() if chosen and depth else []


def needs_embedding(given: MedusaSource | str | None) -> bool:
    return given.is_chained if isinstance(given, MedusaSource) else given == MTP


def load_speculator(
    given: MedusaSource | str,
    architecture: Architecture,
    tensors: Mapping[str, Any],
    model: Any,
    dtype: torch.dtype,
    kernels: KernelBackend,
    layer_kernels: KernelBackend,
) -> Speculator:
    """`model` is the last stage's part. Guesses need no exact bits, so the kernels serve only for their speed."""
    if not isinstance(given, MedusaSource):
        mtp = Mtp(load_mtp(architecture, tensors, dtype, kernels.device), model, dtype, kernels)
        ModelOptimizer(mtp.module, layer_kernels, dtype).attach_kernels()
        return mtp
    heads = MedusaHeads(given, architecture.model.get_input_embeddings().weight.shape[0])
    if not layer_kernels.packs_weights:  # packing keeps 16-bit matrices in 16 bits
        heads.to(kernels.device, dtype)
    ModelOptimizer(heads, layer_kernels, dtype).attach_kernels()
    is_packed = all(hasattr(module.weight, "panels") for module in heads.modules() if isinstance(module, nn.Linear))
    kind = CpuChainedHeads if given.is_chained and heads.outputs and is_packed else Medusa
    return kind(heads, len(given.heads), model.get_input_embeddings(), model.get_output_embeddings())


def _tokens_ahead(span: Span, sample: Sample, distance: int) -> list[int]:
    """For each of a span's positions, the token that comes `distance` later, or UNKNOWN."""
    start = span.start + distance
    # The sequence's own tokens hold up to its drafts. After that come the tokens that were just sampled.
    own_stop = span.stop - span.samples + 1 if span.samples else span.stop + distance
    tokens = [*span.tokens[start:own_stop], *sample.tokens[max(0, start - own_stop) :]]
    return tokens + [UNKNOWN] * (span.stop - span.start - len(tokens))


def _with_guesses(ids: Tensor, rows: Tensor, guesses: Tensor) -> Tensor:
    """Put an earlier layer's guesses into those of `rows` whose token is unknown."""
    rows = rows.clamp(min=0)
    return ids.index_copy(0, rows, torch.where(ids[rows] < 0, guesses, ids[rows]))


def _on(device: torch.device, values: Sequence[int]) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int64), device)

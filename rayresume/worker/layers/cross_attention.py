"""Paged attention for a model with an encoder and a decoder.

A sequence's first positions are the encoder's input, its source, and the rest are the decoder's. Each decoder layer
has one pool. At the source's positions it holds the keys and values of cross-attention, and after them those of
self-attention. So both are computed once, and are shared and copied with their blocks like any others.

The kernels need nothing new for that. Cross-attention is a window of no recent positions with the source as its sink.
Self-attention is a window that reaches back to the end of the source.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from rayresume.core.blocks import blocks_for
from rayresume.core.options import Window
from rayresume.core.runner import Span
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import KVPool, KVShape
from rayresume.kernels.reference import BIAS_MARGIN, AttentionOptions
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.forward_batch import ForwardBatch
from rayresume.worker.layers.attention import Mask, PagedAttention, site_of


@dataclass(frozen=True)
class PositionBias:
    """Goes through a model's layers in place of its `position_bias`, which would have a value for each pair of rows."""

    table: Tensor | None = None  # as `AttentionOptions.bias`

    def __call__(self, *_: Any, **__: Any) -> "PositionBias":
        """It is also the `compute_bias` that makes it."""
        return self

    @classmethod
    def of(cls, attention: Any) -> "PositionBias":
        """From a module with T5's `compute_bias`. That is the same for all keys beyond a distance."""
        if not attention.has_relative_attention_bias:
            return cls()
        reach = attention.relative_attention_max_distance + BIAS_MARGIN
        bias = attention.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)
        return cls(bias[0, :, 0].float().contiguous())


class EncoderDecoderAttention(PagedAttention):
    """Call `begin_encoding` or `begin_decoding` before each pass. A decoder's layer attends to itself, then across."""

    _sources: AttentionMetadata | None = None  # in a pass of the encoder

    def begin_encoding(self, sources: Sequence[Span]) -> None:
        """An encoder keeps nothing, so all of its layers use the same few blocks, which last for this pass."""
        lengths = [span.stop for span in sources]
        edges = list(accumulate(map(blocks_for, lengths), initial=0))
        tables = [range(start, stop) for start, stop in pairwise(edges)]
        self._sources = AttentionMetadata([0] * len(lengths), lengths, tables, self._kernels.device, lengths)
        self._scratch: dict[KVShape, KVPool] = {}

    def begin_decoding(self, sources: Sequence[Span], targets: Sequence[Span]) -> None:
        """`sources` are those that are new in this step. `targets` are the decoder's positions. Either may be empty."""
        self._sources = None
        self._scratch = {}
        self._new_sources = self._metadata(sources, [Window(1)] * len(sources))
        self._across = self._metadata(targets, [Window(0, sink=_source_length(span)) for span in targets])
        # A window's length is the same for all rows of a span. Here it is not, so each row is a span.
        rows = [(span, position) for span in targets for position in range(span.start, span.stop)]
        self._within = None
        if rows:
            self._within = AttentionMetadata(
                starts=[position for _, position in rows],
                stops=[position + 1 for _, position in rows],
                tables=[span.blocks for span, _ in rows],
                device=self._kernels.device,
                windows=[Window(position + 1 - _source_length(span)) for span, position in rows],
            )

    def _metadata(self, spans: Sequence[Span], windows: Sequence[Window]) -> AttentionMetadata | None:
        if not spans:
            return None
        starts = [span.start for span in spans]
        stops = [span.stop for span in spans]
        return AttentionMetadata(starts, stops, [span.blocks for span in spans], self._kernels.device, windows=windows)

    def mask_for(self, is_causal: bool, local_size: int | None, config: Any) -> Mask:
        if local_size:
            raise NotPageableError("it has an encoder and a sliding window")
        return Mask()

    def attend(
        self,
        batch: ForwardBatch,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: AttentionOptions,
        others: dict[str, Any],
    ) -> Tensor:
        bias = others.get("position_bias")
        if isinstance(bias, PositionBias):
            options = options._replace(bias=bias.table)
        if self.is_probing:
            self._note(batch, module, k, v, mask, options, others)
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
        if self._sources:
            mixed = self._attend_in_encoder(q, k, v, options)
        else:
            mixed = self._attend_in_decoder(batch, q, k, v, options)
        batch.num_attention_calls += 1
        self.count_progress()
        return mixed

    def _note(
        self,
        batch: ForwardBatch,
        module: nn.Module,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: AttentionOptions,
        others: dict[str, Any],
    ) -> None:
        """Check a call. The probe's source and target differ in length, so its keys show which of the two it sees."""
        layer, is_across = divmod(batch.num_attention_calls, 2)
        seen = self._sources or (self._new_sources if is_across else self._within)
        assert seen
        site = site_of(module, k, v, mask or Mask(), options, others, seen.size)
        if self._sources:
            return
        if not is_across:
            self.sites[layer:] = [site]
        elif site.shape != self.sites[layer].shape:
            raise NotPageableError("its two kinds of attention have different heads")

    def _attend_in_encoder(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        assert self._sources
        shape = KVShape(kv_heads=k.shape[1], key_size=k.shape[2], value_size=v.shape[2])
        if shape not in self._scratch:
            dtype = self._dtype if self._cache_dtype.itemsize == 1 else self._cache_dtype  # FP8 would save nothing.
            kernel = self._kernels.attention(shape, self._dtype, dtype)
            self._scratch[shape] = KVPool(kernel, self._sources.blocks_needed, shape, dtype, self._kernels.device)
        return self._scratch[shape].attend(self._sources, q, k, v, options)

    def _attend_in_decoder(
        self, batch: ForwardBatch, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        if self.is_probing:
            return _zeros(q, v)
        layer, is_across = divmod(batch.num_attention_calls, 2)
        pool = self.pools[layer]
        if not is_across:
            self._own_keys = k, v
            return pool.attend(self._within, q, k, v, options) if self._within else _zeros(q, v)
        # A kernel always both stores and attends. Here only the storing counts, and below only the attending.
        if self._new_sources:
            pool.attend(self._new_sources, k, k, v, options)
        return pool.attend(self._across, q, *self._own_keys, options) if self._across else _zeros(q, v)


def _source_length(span: Span) -> int:
    return span.context.prompt.encoder_length


def _zeros(q: Tensor, v: Tensor) -> Tensor:
    return q.new_zeros(*q.shape[:2], v.shape[2])

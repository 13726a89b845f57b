"""All that a captured step reads, in one buffer of integers that never moves. The host fills it with one copy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.runner import RunnerInfo, Span
from rayresume.kernels.memory import staged
from rayresume.kernels.sharing import GPU_PARTITION, Sharing, find_sharing
from rayresume.kernels.tiles import TILE, WHOLE, Integers, Tiles
from rayresume.sample.draws import NUM_KERNEL_SETTINGS, kernel_settings
from rayresume.sample.rules import Choice


class StepShape(NamedTuple):
    """The sizes to which a step is padded. Each shape has a graph of its own."""

    rows: int
    decode_rows: int  # the most rows that attend alone, and the most that need logits
    chunk_tiles: int  # the most tiles of longer spans. With 0, the step only decodes, and every row needs logits.
    has_adapters: bool


class RowFields(NamedTuple):
    """Each has an entry for each row."""

    token: Any  # -1 stands for the token that the step before chose
    position: Any
    table: Any  # its sequence's row in the block tables
    kv_slot: Any
    window_slot: Any
    state_slot: Any
    adapter: Any


class StepSections(NamedTuple):
    """The buffer's parts, as arrays on the host or as tensors on the device."""

    rows: Any  # [fields of `RowFields`, rows]
    decode_tiles: Any  # [fields of `Tiles`, decode rows]
    chunk_tiles: Any
    bundles: Any  # This and the next two are the `Sharing` of the decoding rows, padded with empty bundles.
    members: Any
    shared: Any
    logit_rows: Any  # [decode rows]
    logit_tables: Any  # for each of those, where its token is kept for the next step
    settings: Any  # [the sampler's settings, decode rows], which are the bits of float64


class Placement(NamedTuple):
    """What a runner has given the spans of a step."""

    tables: Sequence[int]  # each span's row in the block tables
    padding_table: int
    adapters: Sequence[int]  # the number of each span's adapter
    padding_adapter: int


class StepBuffer:
    def __init__(self, shape: StepShape, info: RunnerInfo, samples: bool, device: torch.device) -> None:
        """The pools have one block and one slot more than `info` says. Padding writes to those."""
        self.shape = shape
        self._info = info
        self._samples = samples
        self._shapes = StepSections(
            rows=(len(RowFields._fields), shape.rows),
            decode_tiles=(len(Tiles._fields), shape.decode_rows),
            chunk_tiles=(len(Tiles._fields), shape.chunk_tiles),
            bundles=(len(Tiles._fields), shape.decode_rows // 2),
            members=(shape.decode_rows,),
            shared=(shape.rows,),
            logit_rows=(shape.decode_rows,),
            logit_tables=(shape.decode_rows,),
            settings=(NUM_KERNEL_SETTINGS, shape.decode_rows),
        )
        self._integers = torch.empty(sum(map(math.prod, self._shapes)), dtype=torch.int64, device=device)
        self.sections = self._divide(self._integers)

    @property
    def sharing(self) -> Sharing | None:
        sections = self.sections
        return Sharing(sections.bundles, sections.members, sections.shared) if self.shape.decode_rows > 1 else None

    def _divide(self, integers: Tensor | Integers) -> StepSections:
        stops = accumulate(map(math.prod, self._shapes))
        parts = zip(self._shapes, stops, strict=True)
        return StepSections._make(integers[stop - math.prod(shape) : stop].reshape(shape) for shape, stop in parts)

    def load(self, spans: Sequence[Span], placement: Placement) -> None:
        """Start copying a step to the device. Its spans have been through `with_drafts_apart`."""
        integers = np.zeros(len(self._integers), np.int64)
        host = self._divide(integers)
        starts = np.array([span.start for span in spans], np.int64)
        lengths = np.array([span.stop for span in spans], np.int64) - starts
        first_rows = lengths.cumsum() - lengths
        tables = np.array(placement.tables, np.int64)

        self._write_rows(RowFields._make(host.rows), spans, lengths, starts - first_rows, placement)
        whole_spans = _as_tiles(spans, tables, first_rows, starts, lengths)
        self._write_tiles(host, whole_spans, placement.padding_table)
        _write_sharing(host, spans, whole_spans)
        if self._samples:
            _write_logits(host, spans, first_rows + lengths, tables, placement.padding_table)
        self._integers.copy_(staged(torch.from_numpy(integers), self._integers.device), non_blocking=True)

    def _write_rows(
        self, fields: RowFields, spans: Sequence[Span], lengths: Integers, offsets: Integers, placement: Placement
    ) -> None:
        """A row's position is its number plus its span's offset."""
        info = self._info
        real = slice(lengths.sum())
        padding = slice(real.stop, None)
        fields.table[padding] = placement.padding_table
        fields.kv_slot[padding] = info.num_blocks * BLOCK_SIZE
        fields.window_slot[padding] = (info.num_window_blocks or 0) * BLOCK_SIZE
        fields.state_slot[padding] = info.num_slots or 0
        fields.adapter[padding] = placement.padding_adapter

        positions = np.arange(real.stop) + offsets.repeat(lengths)
        fields.position[real] = positions
        fields.token[real] = list(chain.from_iterable(span.tokens[span.start : span.stop] for span in spans))
        fields.table[real] = np.repeat(placement.tables, lengths)
        fields.kv_slot[real] = _kv_slots(spans, [span.blocks for span in spans], positions, lengths)
        if info.num_window_blocks:
            fields.window_slot[real] = _kv_slots(spans, [span.window_blocks for span in spans], positions, lengths)
        if info.num_slots:
            fields.state_slot[real] = np.repeat([span.slot for span in spans], lengths)
        if self.shape.has_adapters:
            fields.adapter[real] = np.repeat(placement.adapters, lengths)

    def _write_tiles(self, host: StepSections, whole_spans: Integers, padding_table: int) -> None:
        """The padding rows attend too, so that they stay finite. Each of their tiles begins at position 0."""
        lengths = Tiles._make(whole_spans).length
        only_decodes = not self.shape.chunk_tiles
        padding = _padding_tiles(range(lengths.sum(), self.shape.rows), 1 if only_decodes else TILE, padding_table)
        if only_decodes:
            host.decode_tiles[:] = np.hstack([whole_spans, padding])
            return
        singles = whole_spans[:, lengths == 1]
        chunks = np.hstack([_cut(whole_spans[:, lengths > 1]), padding])
        host.decode_tiles[:, : singles.shape[1]] = singles
        host.chunk_tiles[:, : chunks.shape[1]] = chunks


def with_drafts_apart(spans: Sequence[Span]) -> Sequence[Span]:
    """Make each draft a decoding row of its own. All keys are stored before any row attends, so it sees the others."""
    if all(span.samples < 2 for span in spans):
        return spans
    apart = []
    for span in spans:
        if span.samples > 1 and only_decodes(span):
            apart += [replace(span, start=at, stop=at + 1, samples=1) for at in range(span.start, span.stop)]
        else:
            apart.append(span)
    return apart


def only_decodes(span: Span) -> bool:
    """Whether it goes on with a sequence, and every one of its rows chooses a token."""
    is_causal = span.start >= span.context.prompt.bidirectional_length
    return span.start > 0 and span.samples == span.stop - span.start and is_causal and not span.scored


def _kv_slots(
    spans: Sequence[Span], tables: Sequence[Sequence[int]], positions: Integers, lengths: Integers
) -> Integers:
    """Where each row's key and value go in the pool, counted in positions."""
    blocks: list[int] = []  # those that the spans write to, span after span
    offsets = []  # from a block's index in its table to its index in `blocks`
    for span, table in zip(spans, tables, strict=True):
        first = span.start // BLOCK_SIZE
        offsets.append(len(blocks) - first)
        blocks += table[first : (span.stop - 1) // BLOCK_SIZE + 1]
    indices = positions // BLOCK_SIZE + np.array(offsets, np.int64).repeat(lengths)
    return np.array(blocks, np.int64)[indices] * BLOCK_SIZE + positions % BLOCK_SIZE


def _as_tiles(
    spans: Sequence[Span], tables: Integers, first_rows: Integers, starts: Integers, lengths: Integers
) -> Integers:
    """Each span as one tile, however long it is."""
    windows = [span.context.window or WHOLE for span in spans]
    both_ways = np.array([span.context.prompt.bidirectional_length for span in spans], np.int64)
    tiles = Tiles(
        span=tables,
        row=first_rows,
        position=starts,
        length=lengths,
        bidirectional=np.where(both_ways > starts, both_ways, 0),
        recent=np.array([window.recent for window in windows], np.int64),
        sink=np.array([window.sink for window in windows], np.int64),
    )
    return np.stack(tiles)


def _cut(long_tiles: Integers) -> Integers:
    """Cut tiles into those of at most `TILE` rows."""
    counts = -(-Tiles._make(long_tiles).length // TILE)
    skipped = TILE * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
    cut = long_tiles.repeat(counts, axis=1)
    tiles = Tiles._make(cut)
    tiles.row[:] += skipped
    tiles.position[:] += skipped
    tiles.length[:] = np.minimum(tiles.length - skipped, TILE)
    return cut


def _padding_tiles(rows: range, length: int, table: int) -> Integers:
    first_rows = np.arange(rows.start, rows.stop, length)
    padding = np.zeros((len(Tiles._fields), len(first_rows)), np.int64)
    tiles = Tiles._make(padding)
    tiles.span[:] = table
    tiles.row[:] = first_rows
    tiles.length[:] = np.minimum(rows.stop - first_rows, length)
    tiles.recent[:] = WHOLE.recent
    return padding


def _write_sharing(host: StepSections, spans: Sequence[Span], whole_spans: Integers) -> None:
    decodes = Tiles._make(whole_spans).length == 1
    tables = [span.blocks for span in compress(spans, decodes)]
    sharing = find_sharing(whole_spans[:, decodes], tables, len(host.shared), GPU_PARTITION)
    if sharing:
        host.bundles[:, : sharing.bundles.shape[1]] = sharing.bundles
        host.members[: len(sharing.members)] = sharing.members
        host.shared[:] = sharing.shared


def _write_logits(
    host: StepSections, spans: Sequence[Span], stops: Integers, tables: Integers, padding_table: int
) -> None:
    """`stops` has the row after each span's last. Padding takes the logits of row 0, and chooses greedily."""
    counts = np.array([max(span.samples, span.scored) for span in spans], np.int64)
    real = slice(counts.sum())
    host.logit_rows[real] = np.arange(real.stop) + (stops - counts.cumsum()).repeat(counts)
    host.logit_tables[:] = padding_table
    host.logit_tables[real] = tables.repeat(counts)
    if graph_chooses(spans) and any(span.context.options.do_sample for span in spans) and real.stop:
        choices = [Choice(span, span.stop, row=0) for span in spans if span.samples]
        host.settings[:, real] = kernel_settings(choices).view(np.int64)


def graph_chooses(spans: Sequence[Span]) -> bool:
    """Whether each span wants at most one token and nothing else, so that a graph's own choice is the answer."""
    return all(span.context.plain and span.samples <= 1 and not span.scored for span in spans)

"""A step as one CUDA graph: from tokens or the boundary, through the layers, to the boundary or new tokens.

A step is padded to one of a few shapes, and each shape has a graph. All graphs share their input and output tensors.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.runner import RunnerInfo, Span
from rayresume.kernels.checks import describe_failure
from rayresume.kernels.cuda.graphs import GraphPool
from rayresume.kernels.memory import is_out_of_memory, to_device
from rayresume.kernels.metadata import BufferedMetadata
from rayresume.kernels.paged import StepMetadata
from rayresume.kernels.recurrent import StateSpans
from rayresume.kernels.tiles import TILE
from rayresume.worker.forward_batch import ForwardBatch, HeadInputs, SpanGroup
from rayresume.worker.runner.block_tables import BlockTables
from rayresume.worker.runner.invariance import same_bits
from rayresume.worker.runner.loaded import LoadedStage
from rayresume.worker.runner.step_buffers import (
    Placement,
    RowFields,
    StepBuffer,
    StepShape,
    only_decodes,
    with_drafts_apart,
)

# The sizes to which a step's rows are padded. The large ones are a linear layer's tile apart, so padding is cheap.
ROW_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 4096, 128), *range(4096, 1 << 16, 256))
MOST_DECODE_ROWS = 1024
# Beside prefill chunks, the decoding rows and the number of chunks are padded more coarsely, to keep the graphs few.
MIXED_DECODE_SIZES = (64, 256, 512, MOST_DECODE_ROWS)
CHUNK_COUNTS = (16, 128, MOST_DECODE_ROWS)
MOST_GRAPHS = 256  # Each takes a little of the card's memory, so further shapes with prefill chunks run eagerly.
MIN_ROWS = 16  # of the largest graph, so that a single sequence's drafts fit
# A block table is at least this wide if the model is as long. Under a window, a sequence may be longer than the pool.
MIN_TABLE_WIDTH = 1 << 13
CHECKED_ROWS = 2  # on which a new graph that only decodes is checked. Their recurrent state is copied meanwhile.
FIRST_WAIT = (
    16  # steps of one shape that run without a graph after its capture ran out of memory. It doubles each time.
)
DECODING = "Decoding"  # the kind of step that needs least of a model


class GraphRunner(Protocol):
    """What the graphs need of a runner. Its pools have one block and one slot more than `info` says, for padding."""

    info: RunnerInfo
    loaded: LoadedStage
    device: torch.device
    first: bool
    last: bool

    def run_batch(self, batch: ForwardBatch) -> Tensor: ...

    def new_head_inputs(self) -> HeadInputs | None: ...

    def preserved(self, state_slots: Tensor) -> AbstractContextManager[None]:
        """On leaving it, the recurrent state in these slots is put back as it was."""


class Replayed(NamedTuple):
    """A graph's results. The next step overwrites them."""

    output: Tensor  # the boundary, or the logits
    tokens: Tensor | None  # on the last stage, for each row of the logits. They count only if `graph_chooses`.
    head_inputs: HeadInputs | None  # for a drafter, with the padding rows


class GraphError(Exception):
    """The model's step can't be captured, or a replay gave another result."""


@dataclass
class _Graph:
    buffer: StepBuffer
    replay: Callable[[], Replayed] | None = None
    failed_captures: int = 0  # for lack of memory
    steps_to_wait: int = 0  # before the next capture


class StepGraphs:
    """A graph is captured when its shape is first needed, so that a replacement stage can start at once."""

    def __init__(self, runner: GraphRunner) -> None:
        info = runner.info
        config = runner.loaded.worker_config
        self._runner = runner
        self._adapters = runner.loaded.adapters
        self._sample = runner.loaded.kernels.sampler() if runner.last else None
        self._pool = GraphPool(runner.device)
        self._graphs: dict[StepShape, _Graph] = {}
        self._refused: set[str] = set()  # the kinds of step that can't be captured
        self._shared: dict[Hashable, Tensor] = {}
        self._hidden: Tensor | None = None

        self._most_decode_rows = _padded(min(max(config.max_sequences, MIN_ROWS), MOST_DECODE_ROWS), ROW_SIZES)
        self._most_rows = _padded(min(max(config.max_batch_tokens, self._most_decode_rows), ROW_SIZES[-1]), ROW_SIZES)
        num_tables = 2 * self._most_decode_rows  # so that a step never evicts a table of the step before it
        width = min(blocks_for(config.max_model_len), max(info.num_blocks, MIN_TABLE_WIDTH))
        self._max_length = min(config.max_model_len, width * BLOCK_SIZE)
        width = max(width, blocks_for(TILE))  # for a tile of padding
        self._tables = BlockTables(num_tables, width, info.num_blocks, runner.device)
        self._window_tables = None
        if info.num_window_blocks:
            self._window_tables = BlockTables(num_tables, width, info.num_window_blocks, runner.device)
        # The token that was last chosen for the sequence in each row of the tables
        self._last_tokens = torch.zeros(num_tables + 1, dtype=torch.int64, device=runner.device)

    @property
    def shapes(self) -> list[StepShape]:
        """Those that have been captured."""
        return [shape for shape, graph in self._graphs.items() if graph.replay]

    @property
    def is_off(self) -> bool:
        """Whether not even a step that only decodes could be captured."""
        return DECODING in self._refused

    def free(self, key: int) -> None:
        self._tables.free(key)
        if self._window_tables:
            self._window_tables.free(key)

    def run(self, spans: Sequence[Span], fetch_hidden: Callable[[], Tensor | None]) -> Replayed | None:
        """Returns None, having run nothing, if this step has no graph. Raises GraphError once for each kind of step.

        A token of -1 stands for the one that was chosen for the sequence in the step before.
        """
        spans = with_drafts_apart(spans)
        rows = sum(span.stop - span.start for span in spans)
        logit_rows = sum(max(span.samples, span.scored) for span in spans)
        graph = self._graph_for(self._shape_of(spans, rows, logit_rows))
        if graph is None:
            return None
        hidden = fetch_hidden()
        if hidden is not None:
            self._hidden = self._kept("hidden", hidden, self._most_rows)
        if graph.replay is None:
            self._capture_if_due(graph, spans)
        if graph.replay is None:
            return None
        self._load(graph.buffer, spans)
        return _without_padding(graph.replay(), rows, logit_rows)

    def note_tokens(self, spans: Sequence[Span], tokens: Tensor) -> None:
        """Replace the last step's own choice, for those of its spans that sample."""
        tables = torch.tensor([self._tables.row_of(span.key) for span in spans if span.samples], dtype=torch.int64)
        self._last_tokens.index_copy_(0, to_device(tables, self._runner.device), tokens.clamp(min=0))

    # Choosing a graph

    def _shape_of(self, spans: Sequence[Span], rows: int, logit_rows: int) -> StepShape | None:
        decode_rows = max(len(spans), logit_rows if self._runner.last else 0)
        if rows > self._most_rows or decode_rows > self._most_decode_rows:
            return None
        for span in spans:
            if span.stop > self._max_length or (self._runner.first and span.context.prompt.token_types):
                return None
        has_adapters = any(span.context.options.adapter is not None for span in spans)
        padded_rows = _padded(rows, ROW_SIZES)
        if all(map(only_decodes, spans)):
            return StepShape(padded_rows, padded_rows, chunk_tiles=0, has_adapters=has_adapters)
        if self._runner.info.num_slots:  # A step's buffer has no table of spans for the recurrent layers.
            return None
        chunk_count = sum(1 for span in spans if span.stop - span.start > 1)
        return StepShape(
            rows=padded_rows,
            decode_rows=min(_padded(decode_rows, MIXED_DECODE_SIZES), padded_rows, self._most_decode_rows),
            # Each chunk may end in a short tile, and so may the padding.
            chunk_tiles=padded_rows // TILE + min(_padded(chunk_count, CHUNK_COUNTS), padded_rows // 2) + 1,
            has_adapters=has_adapters,
        )

    def _graph_for(self, shape: StepShape | None) -> _Graph | None:
        if shape is None or self.is_off or _kind(shape) in self._refused:
            return None
        has_room = len(self._graphs) < MOST_GRAPHS or not shape.chunk_tiles
        if shape not in self._graphs and has_room:
            runner = self._runner
            self._graphs[shape] = _Graph(StepBuffer(shape, runner.info, runner.last, runner.device))
        return self._graphs.get(shape)

    # One step

    def _load(self, buffer: StepBuffer, spans: Sequence[Span]) -> None:
        tables = self._tables.update(spans, [span.blocks for span in spans])
        if self._window_tables:
            self._window_tables.update(spans, [span.window_blocks for span in spans])
        numbers: dict[str | None, int] = self._adapters.numbers if self._adapters else {None: 0}
        adapters = [numbers[span.context.options.adapter] for span in spans] if buffer.shape.has_adapters else []
        placement = Placement(
            tables=tables, padding_table=self._tables.padding_row, adapters=adapters, padding_adapter=numbers[None]
        )
        buffer.load(spans, placement)

    def _step(self, buffer: StepBuffer) -> Replayed:
        """What a graph captures. It reads only the step's buffer, the shared tensors and the block tables."""
        shape = buffer.shape
        sections = buffer.sections
        rows = RowFields._make(sections.rows)

        def metadata(kv_slots: Tensor, tables: BlockTables) -> BufferedMetadata:
            return BufferedMetadata(
                positions=rows.position,
                kv_slots=kv_slots,
                tables=tables.tensor,
                decode_tiles=sections.decode_tiles,
                chunk_tiles=sections.chunk_tiles,
                decode_sharing=buffer.sharing,
            )

        windowed = metadata(rows.window_slot, self._window_tables) if self._window_tables else None
        batch = ForwardBatch(
            spans=(),
            input_ids=torch.where(rows.token < 0, self._last_tokens[rows.table], rows.token)[None],
            hidden=None if self._hidden is None else self._hidden[: shape.rows].clone(),  # a layer may write to it
            logit_rows=sections.logit_rows if shape.chunk_tiles and self._runner.last else None,
            head_inputs=self._runner.new_head_inputs(),
            metadata=StepMetadata(metadata(rows.kv_slot, self._tables), windowed),
            state_spans=_decoding_spans(rows) if self._runner.info.num_slots else None,
            state_groups=[SpanGroup(rows.state_slot, length=1, fresh=False)],
        )
        if self._adapters and shape.has_adapters:
            self._adapters.assign_numbers(batch, rows.adapter)
        output = self._runner.run_batch(batch)

        if batch.head_inputs:
            tensors = enumerate(batch.head_inputs.tensors)
            batch.head_inputs.tensors = [self._kept(n, tensor, self._most_rows)[: len(tensor)] for n, tensor in tensors]
        if self._sample is None:
            return Replayed(self._kept("output", output, self._most_rows), None, batch.head_inputs)
        tokens = self._sample(output, sections.settings.view(torch.float64))
        self._last_tokens.index_copy_(0, sections.logit_tables, tokens.clamp(min=0))
        return Replayed(self._kept("output", output, self._most_decode_rows), tokens, batch.head_inputs)

    def _kept(self, name: Hashable, tensor: Tensor, capacity: int) -> Tensor:
        """Copy a tensor to the first rows of a shared one. With logits of its own, each graph would hold too much."""
        if name not in self._shared:
            self._shared[name] = tensor.new_empty(capacity, tensor.shape[1]).zero_()
        shared = self._shared[name]
        shared[: len(tensor)] = tensor
        return shared

    # Capturing

    def _capture_if_due(self, graph: _Graph, spans: Sequence[Span]) -> None:
        """A lack of memory may pass, so it only puts this shape's capture off."""
        if graph.steps_to_wait:
            graph.steps_to_wait -= 1
            return
        try:
            replay = self._capture(graph.buffer)
            self._check(replay, graph.buffer, spans if graph.buffer.shape.chunk_tiles else spans[:CHECKED_ROWS])
        except MemoryError:
            graph.steps_to_wait = FIRST_WAIT * 2**graph.failed_captures
            graph.failed_captures += 1
            return
        except GraphError as error:
            kind = _kind(graph.buffer.shape)
            self._refused.add(kind)
            raise GraphError(f"{kind} runs without CUDA graphs, which is slower: {error}.") from error
        graph.replay = replay

    def _capture(self, buffer: StepBuffer) -> Callable[[], Replayed]:
        """Capture a step of padding alone."""
        try:
            self._load(buffer, [])
            return self._pool.capture(partial(self._step, buffer))
        except Exception as error:  # the model's own code may wait for the device
            # Ending a capture that has failed can raise an error of its own, on top of the first.
            if is_out_of_memory(error) or is_out_of_memory(error.__context__):
                raise MemoryError from error
            raise GraphError(describe_failure(error)) from error

    def _check(self, replay: Callable[[], Replayed], buffer: StepBuffer, spans: Sequence[Span]) -> None:
        """Compare a new graph with an eager step, on real rows. A value that was baked in shows as a difference."""
        self._load(buffer, spans)
        expected = self._trial(partial(self._step, buffer), buffer, spans)
        got = self._trial(replay, buffer, spans)
        if not all(map(same_bits, got, expected)):
            raise GraphError("a replay differs from the step that it was captured from")

    def _trial(self, step: Callable[[], Replayed], buffer: StepBuffer, spans: Sequence[Span]) -> list[Tensor]:
        """A step's results, with no state advanced. It does write keys and values, which the real step writes again."""
        rows = sum(span.stop - span.start for span in spans)
        logit_rows = sum(max(span.samples, span.scored) for span in spans)
        last_tokens = self._last_tokens.clone()
        with self._runner.preserved(RowFields._make(buffer.sections.rows).state_slot[:rows]):
            # Where no row needs logits, the padding's are those of row 0.
            output, tokens, _ = _without_padding(step(), rows, max(1, logit_rows))
        self._last_tokens.copy_(last_tokens)
        return [tensor.clone() for tensor in (output, tokens) if tensor is not None]


def _decoding_spans(rows: RowFields) -> Tensor:
    """Each row as a span of its own. The padding is at position 0, so it reads no state."""
    numbers = torch.arange(len(rows.position), device=rows.position.device)
    spans = StateSpans(row=numbers, length=torch.ones_like(numbers), slot=rows.state_slot, position=rows.position)
    return torch.stack(spans)


def _kind(shape: StepShape) -> str:
    if shape.has_adapters:
        return "A step with adapters"
    return "Prefill" if shape.chunk_tiles else DECODING


def _padded(count: int, sizes: Sequence[int]) -> int:
    return sizes[bisect_left(sizes, count)]


def _without_padding(replayed: Replayed, rows: int, logit_rows: int) -> Replayed:
    output, tokens, head_inputs = replayed
    if tokens is None:
        return Replayed(output[:rows], None, head_inputs)
    return Replayed(output[:logit_rows], tokens[:logit_rows], head_inputs)

"""A decode step as one CUDA graph: from tokens or the boundary, through the layers, to the boundary or new tokens.

All that a step reads lies in buffers that never move. The host fills them with one copy, and waits only for the result.
A draft is one more row: all keys are stored before any row attends, so it sees the rows before it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.runner import RunnerInfo, Span, WorkerConfig
from rayresume.kernels.checks import describe_failure
from rayresume.kernels.cuda import sampling
from rayresume.kernels.cuda.graphs import GraphPool
from rayresume.kernels.memory import is_out_of_memory, staged, to_device
from rayresume.kernels.metadata import WHOLE, DecodeMetadata
from rayresume.sample.draws import kernel_settings
from rayresume.sample.rules import Choice
from rayresume.worker.layers.attention import Metadata
from rayresume.worker.runner.invariance import same_bits

# The rows of a batch's integer buffer. Those before KV_SLOT are the attention kernel's tiles.
TABLE, ROW, POSITION, LENGTH, _, RECENT, SINK, KV_SLOT, WINDOW_SLOT, STATE_SLOT, TOKEN, SETTINGS = range(12)
MIN_TABLE_WIDTH = 1 << 13  # blocks, if the model is as long: under a window, a sequence may be longer than the pool
CHECKED_ROWS = 2  # of a new graph. Their recurrent state is copied meanwhile.
MIN_ROWS = 16  # for the largest graph, so that a lone sequence's drafts fit
# The batch sizes to which a step is padded
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
FIRST_WAIT = 16  # steps of one size that run without a graph after its capture ran out of memory. It doubles each time.


class DecodeModel(Protocol):
    """The runner's part. Its pools have one block and one slot more than `info` says, for the padding."""

    info: RunnerInfo
    device: torch.device
    last: bool

    def decode(
        self, ids: Tensor, hidden: Tensor | None, batch: Metadata, state_slots: Tensor
    ) -> tuple[Tensor, list[Tensor]]: ...

    def preserved(self, state_slots: Tensor) -> Any:
        """A context manager that puts recurrent state back as it was."""


class Decoded(NamedTuple):
    """Good until the next step."""

    output: Tensor  # the boundary, or the logits
    tokens: Tensor | None  # chosen with no penalties or constraints
    watched: list[Tensor]  # for a drafter, with the padding


class GraphError(Exception):
    """The model's step can't be captured, or a replay gave another result."""


@dataclass
class _Bucket:
    integers: Tensor
    hidden: Tensor | None
    replay: Callable[[], Decoded] | None = None
    failed_captures: int = 0  # for lack of memory
    steps_to_wait: int = 0  # before the next capture


@dataclass(slots=True)
class _Table:
    row: int
    blocks: Sequence[int] = ()
    num_uploaded: int = 0


class BlockTables:
    """Each decoding sequence's block table on the device, where only new blocks are written."""

    def __init__(self, rows: int, width: int, padding_block: int, device: torch.device) -> None:
        self.tensor = torch.full((rows + 1, width), padding_block, dtype=torch.int64, device=device)
        self.padding_row, self._free = rows, list(range(rows))
        self._tables: dict[int, _Table] = {}  # by key, least recently used first

    def update(self, spans: Sequence[Span], tables: Sequence[Sequence[int]]) -> list[int]:
        """Returns each span's row, which depends only on the keys so far."""
        known = {key: self._tables.pop(key, None) for key in dict.fromkeys(span.key for span in spans)}
        cells: list[int] = []
        blocks: list[int] = []
        for span, own in zip(spans, tables, strict=True):
            if not (known[span.key] or self._free):
                self.free(next(iter(self._tables)))
            table = self._tables[span.key] = known[span.key] = known[span.key] or _Table(self._free.pop())
            if table.blocks is not own:  # a table only grows, unless a recovery has brought a new one
                table.blocks, table.num_uploaded = own, 0
            if table.num_uploaded < (needed := blocks_for(span.stop)):
                first = table.row * self.tensor.shape[1]
                cells += range(first + table.num_uploaded, first + needed)
                blocks += own[table.num_uploaded : needed]
                table.num_uploaded = needed
        if cells:
            self.tensor.view(-1).index_copy_(0, *to_device(torch.tensor([cells, blocks]), self.tensor.device))
        return [self._tables[span.key].row for span in spans]

    def free(self, key: int) -> None:
        if table := self._tables.pop(key, None):
            self._free.append(table.row)


class DecodeGraphs:
    """A graph is captured when its size is first needed, so that a replacement can start at once."""

    def __init__(self, model: DecodeModel, config: WorkerConfig) -> None:
        self._model, self._pool = model, GraphPool(model.device)
        self._sizes = BUCKETS[: bisect_left(BUCKETS, max(config.max_sequences, MIN_ROWS)) + 1]
        self._buckets: dict[int, _Bucket] = {}
        rows = 2 * self._sizes[-1]  # so that a step never evicts one of the step before it
        width = min(blocks_for(config.max_model_len), max(model.info.num_blocks, MIN_TABLE_WIDTH))
        self._max_length = min(config.max_model_len, width * BLOCK_SIZE)
        self.tables = BlockTables(rows, width, model.info.num_blocks, model.device)
        self._window_tables = None
        if model.info.num_window_blocks:
            self._window_tables = BlockTables(rows, width, model.info.num_window_blocks, model.device)
        self._last_tokens = torch.zeros(rows + 1, dtype=torch.int64, device=model.device)

    def free(self, key: int) -> None:
        for tables in filter(None, (self.tables, self._window_tables)):
            tables.free(key)

    def takes(self, spans: Sequence[Span]) -> bool:
        return sum(span.samples for span in spans) <= self._sizes[-1] and all(
            0 < span.start == span.stop - span.samples < span.stop <= self._max_length
            and not (span.scored or span.context.options.adapter or span.context.token_types)
            for span in spans
        )

    def has(self, rows: int) -> bool:
        """Whether the graph for a step of this size has been captured."""
        bucket = self._buckets.get(self._sizes[bisect_left(self._sizes, rows)])
        return bool(bucket and bucket.replay)

    def run(self, spans: Sequence[Span], hidden: Tensor | None) -> Decoded | None:
        """Returns None, having run nothing, while there is no memory to capture this size.

        A token of -1 stands for the one that this stage chose for the sequence in its last step.
        """
        spans = [row for span in spans for row in _rows(span)]
        size = self._sizes[bisect_left(self._sizes, len(spans))]
        if size not in self._buckets:
            integers = self._last_tokens.new_empty(SETTINGS + len(sampling.SETTINGS), size)
            self._buckets[size] = _Bucket(integers, None if hidden is None else hidden.new_zeros(size, hidden.shape[1]))
        bucket = self._buckets[size]
        if bucket.replay is None:
            self._capture_if_due(bucket, spans, hidden)
        if bucket.replay is None:
            return None
        self._load(bucket, spans, hidden)
        output, tokens, watched = bucket.replay()
        return Decoded(output[: len(spans)], None if tokens is None else tokens[: len(spans)], watched)

    def _load(self, bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None) -> None:
        info, integers = self._model.info, np.zeros(bucket.integers.shape, np.int64)
        integers[TABLE], integers[ROW], integers[LENGTH] = self.tables.padding_row, range(integers.shape[1]), 1
        integers[KV_SLOT], integers[STATE_SLOT] = info.num_blocks * BLOCK_SIZE, info.num_slots or 0
        integers[WINDOW_SLOT], integers[RECENT] = (info.num_window_blocks or 0) * BLOCK_SIZE, WHOLE.recent
        if spans:
            own = integers[:, : len(spans)]
            own[POSITION], tables = [span.start for span in spans], [span.blocks for span in spans]
            own[TABLE], own[KV_SLOT] = self.tables.update(spans, tables), _slots(spans, tables)
            if self._window_tables:
                self._window_tables.update(spans, tables := [span.window_blocks for span in spans])
                own[WINDOW_SLOT] = _slots(spans, tables)
            own[RECENT], own[SINK] = zip(*(span.context.window or WHOLE for span in spans), strict=True)
            own[STATE_SLOT], own[TOKEN] = [span.slot for span in spans], [span.tokens[span.start] for span in spans]
            if self._model.last and any(span.context.options.do_sample for span in spans):
                own[SETTINGS:] = kernel_settings([Choice(span, span.stop, 0) for span in spans]).view(np.int64)
        bucket.integers.copy_(staged(torch.from_numpy(integers), self._model.device), non_blocking=True)
        if bucket.hidden is not None and hidden is not None:
            bucket.hidden[: len(spans)] = hidden

    def _step(self, bucket: _Bucket) -> Decoded:
        integers = bucket.integers
        ids = torch.where(integers[TOKEN] < 0, self._last_tokens[integers[TABLE]], integers[TOKEN])
        hidden = None if bucket.hidden is None else bucket.hidden.clone()  # a layer may write to its input
        batch = Metadata(DecodeMetadata(integers[:KV_SLOT], integers[KV_SLOT], self.tables.tensor))
        if windows := self._window_tables:
            batch = Metadata(batch.full, DecodeMetadata(integers[:KV_SLOT], integers[WINDOW_SLOT], windows.tensor))
        output, watched = self._model.decode(ids[None], hidden, batch, integers[STATE_SLOT])
        if not self._model.last:
            return Decoded(output, None, watched)
        tokens = sampling.sample(output, integers[SETTINGS:].view(torch.float64))
        self._last_tokens.index_copy_(0, integers[TABLE], tokens.clamp(min=0))
        return Decoded(output, tokens, watched)

    def _capture_if_due(self, bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None) -> None:
        """A lack of memory may pass, so it only puts this size's capture off."""
        if bucket.steps_to_wait:
            bucket.steps_to_wait -= 1
            return
        try:
            bucket.replay = self._capture(bucket, spans, hidden)
        except MemoryError:
            bucket.steps_to_wait = FIRST_WAIT * 2**bucket.failed_captures
            bucket.failed_captures += 1

    def _capture(self, bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None) -> Callable[[], Decoded]:
        """Capture on padding alone, and check on the real step. A value that was baked in shows as a difference."""
        try:
            self._load(bucket, [], None)
            replay = self._pool.capture(partial(self._step, bucket))
        except Exception as error:  # the model's own code may wait for the device
            # Ending a capture that has failed can raise an error of its own, on top of the first.
            if is_out_of_memory(error) or is_out_of_memory(error.__context__):
                raise MemoryError from error
            raise GraphError(describe_failure(error)) from error
        spans, hidden = spans[:CHECKED_ROWS], None if hidden is None else hidden[:CHECKED_ROWS]
        self._load(bucket, spans, hidden)
        expected, got = (self._trial(step, bucket, len(spans)) for step in (partial(self._step, bucket), replay))
        if not all(map(same_bits, got, expected)):
            raise GraphError("a replay differs from the step that it was captured from")
        return replay

    def _trial(self, step: Callable[[], Decoded], bucket: _Bucket, rows: int) -> list[Tensor]:
        """A step's results, with nothing advanced. Keys and values are only written again."""
        last_tokens = self._last_tokens.clone()
        with self._model.preserved(bucket.integers[STATE_SLOT, :rows]):
            results = [each[:rows] for each in step()[:2] if each is not None]
        self._last_tokens.copy_(last_tokens)
        return results


def _rows(span: Span) -> list[Span]:
    if span.samples == 1:
        return [span]
    return [replace(span, start=at, stop=at + 1, samples=1) for at in range(span.start, span.stop)]


def _slots(spans: Sequence[Span], tables: Sequence[Sequence[int]]) -> list[int]:
    return [
        table[span.start // BLOCK_SIZE] * BLOCK_SIZE + span.start % BLOCK_SIZE
        for span, table in zip(spans, tables, strict=True)
    ]

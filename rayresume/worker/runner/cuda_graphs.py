"""A decode step as one CUDA graph: from tokens or the boundary, through the layers, to the boundary or new tokens.

All that a step reads lies in buffers that never move. The host fills them with one copy, and waits only for the result.
A draft is one more row: all keys are stored before any row attends, so a draft sees the rows before it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.runner import RunnerInfo, Span, WorkerConfig
from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.checks import describe_failure
from rayresume.kernels.cuda.graphs import GraphPool
from rayresume.kernels.memory import is_out_of_memory, staged
from rayresume.kernels.metadata import WHOLE, DecodeMetadata
from rayresume.kernels.paged import StepMetadata
from rayresume.sample.draws import NUM_KERNEL_SETTINGS, kernel_settings
from rayresume.sample.rules import Choice
from rayresume.worker.forward_batch import ForwardBatch, HeadInputs, SpanGroup
from rayresume.worker.runner.block_tables import BlockTables
from rayresume.worker.runner.invariance import same_bits

# A step's inputs are one buffer of integers, with a column for each row of the batch. These are its lines.
# Those before KV_SLOT are the fields of the attention kernel's `Tiles`, and those from SETTINGS on are the sampler's.
TABLE, ROW, POSITION, LENGTH, BIDIRECTIONAL, RECENT, SINK, KV_SLOT, WINDOW_SLOT, STATE_SLOT, TOKEN, SETTINGS = range(12)

# The batch sizes to which a step is padded
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
MIN_ROWS = 16  # of the largest graph, so that a single sequence's drafts fit
# A block table is at least this wide if the model is as long. Under a window, a sequence may be longer than the pool.
MIN_TABLE_WIDTH = 1 << 13
CHECKED_ROWS = 2  # on which a new graph is compared with an eager step. Their recurrent state is copied meanwhile.
FIRST_WAIT = 16  # steps of one size that run without a graph after its capture ran out of memory. It doubles each time.


class GraphRunner(Protocol):
    """What the graphs need of a runner. Its pools have one block and one slot more than `info` says, for padding."""

    info: RunnerInfo
    device: torch.device
    last: bool

    def run_batch(self, batch: ForwardBatch) -> Tensor: ...

    def new_head_inputs(self) -> HeadInputs | None: ...

    def preserved(self, state_slots: Tensor) -> AbstractContextManager[None]:
        """On leaving it, the recurrent state in these slots is put back as it was."""


class Decoded(NamedTuple):
    """A graph's results. The next step overwrites them."""

    output: Tensor  # the boundary, or the logits
    tokens: Tensor | None  # on the last stage, chosen with no penalties or constraints
    head_inputs: HeadInputs | None  # for a drafter, with the padding rows


class GraphError(Exception):
    """The model's step can't be captured, or a replay gave another result."""


@dataclass
class _Bucket:
    """The buffers and the graph for one batch size."""

    integers: Tensor
    hidden: Tensor | None
    replay: Callable[[], Decoded] | None = None
    failed_captures: int = 0  # for lack of memory
    steps_to_wait: int = 0  # before the next capture


class DecodeGraphs:
    """A graph is captured when its size is first needed, so that a replacement stage can start at once."""

    def __init__(self, runner: GraphRunner, config: WorkerConfig, kernels: KernelBackend) -> None:
        info = runner.info
        self._runner = runner
        self._sample = kernels.sampler() if runner.last else None
        self._pool = GraphPool(runner.device)
        self._sizes = BUCKETS[: bisect_left(BUCKETS, max(config.max_sequences, MIN_ROWS)) + 1]
        self._buckets: dict[int, _Bucket] = {}

        num_tables = 2 * self._sizes[-1]  # so that a step never evicts a table of the step before it
        width = min(blocks_for(config.max_model_len), max(info.num_blocks, MIN_TABLE_WIDTH))
        self._max_length = min(config.max_model_len, width * BLOCK_SIZE)
        self._tables = BlockTables(num_tables, width, info.num_blocks, runner.device)
        self._window_tables = None
        if info.num_window_blocks:
            self._window_tables = BlockTables(num_tables, width, info.num_window_blocks, runner.device)
        # The token that was last chosen for the sequence in each row of the tables
        self._last_tokens = torch.zeros(num_tables + 1, dtype=torch.int64, device=runner.device)

    def free(self, key: int) -> None:
        self._tables.free(key)
        if self._window_tables:
            self._window_tables.free(key)

    def takes(self, spans: Sequence[Span]) -> bool:
        return sum(span.samples for span in spans) <= self._sizes[-1] and all(map(self._takes_span, spans))

    def _takes_span(self, span: Span) -> bool:
        is_decode = span.start > 0 and 0 < span.samples == span.stop - span.start
        needs_the_host = span.scored or span.context.options.adapter or span.context.prompt.token_types
        return is_decode and span.stop <= self._max_length and not needs_the_host

    def has(self, rows: int) -> bool:
        """Whether the graph for a step of this size has been captured."""
        bucket = self._buckets.get(self._padded_size(rows))
        return bucket is not None and bucket.replay is not None

    def run(self, spans: Sequence[Span], hidden: Tensor | None) -> Decoded | None:
        """Returns None, having run nothing, while there is no memory to capture this size.

        A token of -1 stands for the one that this stage chose for the sequence in its last step.
        """
        spans = [row for span in spans for row in _single_positions(span)]
        bucket = self._bucket(self._padded_size(len(spans)), hidden)
        if bucket.replay is None:
            self._capture_if_due(bucket, spans, hidden)
        if bucket.replay is None:
            return None
        self._load(bucket, spans, hidden)
        output, tokens, head_inputs = bucket.replay()
        return Decoded(output[: len(spans)], None if tokens is None else tokens[: len(spans)], head_inputs)

    def _padded_size(self, rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, rows)]

    def _bucket(self, size: int, hidden: Tensor | None) -> _Bucket:
        if size not in self._buckets:
            self._buckets[size] = _Bucket(
                integers=self._last_tokens.new_empty(SETTINGS + NUM_KERNEL_SETTINGS, size),
                hidden=None if hidden is None else hidden.new_zeros(size, hidden.shape[1]),
            )
        return self._buckets[size]

    def _load(self, bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None) -> None:
        """Fill a bucket's buffers. Every row starts as padding, which writes to the pools' extra block and slot."""
        info = self._runner.info
        integers = np.zeros(bucket.integers.shape, np.int64)
        integers[TABLE] = self._tables.padding_row
        integers[ROW] = range(integers.shape[1])
        integers[LENGTH] = 1
        integers[RECENT] = WHOLE.recent
        integers[KV_SLOT] = info.num_blocks * BLOCK_SIZE
        integers[WINDOW_SLOT] = (info.num_window_blocks or 0) * BLOCK_SIZE
        integers[STATE_SLOT] = info.num_slots or 0
        if spans:
            self._write_spans(integers[:, : len(spans)], spans)
        bucket.integers.copy_(staged(torch.from_numpy(integers), self._runner.device), non_blocking=True)
        if bucket.hidden is not None and hidden is not None:
            bucket.hidden[: len(spans)] = hidden

    def _write_spans(self, integers: np.ndarray, spans: Sequence[Span]) -> None:
        tables = [span.blocks for span in spans]
        integers[TABLE] = self._tables.update(spans, tables)
        integers[KV_SLOT] = _kv_slots(spans, tables)
        if self._window_tables:
            window_tables = [span.window_blocks for span in spans]
            self._window_tables.update(spans, window_tables)
            integers[WINDOW_SLOT] = _kv_slots(spans, window_tables)
        windows = [span.context.window or WHOLE for span in spans]
        integers[RECENT] = [window.recent for window in windows]
        integers[SINK] = [window.sink for window in windows]
        integers[POSITION] = [span.start for span in spans]
        integers[STATE_SLOT] = [span.slot for span in spans]
        integers[TOKEN] = [span.tokens[span.start] for span in spans]
        if self._sample and any(span.context.options.do_sample for span in spans):
            integers[SETTINGS:] = kernel_settings([Choice(span, span.stop, 0) for span in spans]).view(np.int64)

    def _step(self, bucket: _Bucket) -> Decoded:
        """What a graph captures. It reads only the bucket's buffers and the block tables."""
        integers = bucket.integers
        tiles = integers[:KV_SLOT]
        windowed = None
        if self._window_tables:
            windowed = DecodeMetadata(tiles, integers[WINDOW_SLOT], self._window_tables.tensor)
        input_ids = torch.where(integers[TOKEN] < 0, self._last_tokens[integers[TABLE]], integers[TOKEN])
        batch = ForwardBatch(
            spans=(),
            input_ids=input_ids[None],
            hidden=None if bucket.hidden is None else bucket.hidden.clone(),  # a layer may write to its input
            head_inputs=self._runner.new_head_inputs(),
            metadata=StepMetadata(DecodeMetadata(tiles, integers[KV_SLOT], self._tables.tensor), windowed),
            state_groups=[SpanGroup(integers[STATE_SLOT], length=1, fresh=False)],
        )
        output = self._runner.run_batch(batch)
        if self._sample is None:
            return Decoded(output, None, batch.head_inputs)
        tokens = self._sample(output, integers[SETTINGS:].view(torch.float64))
        self._last_tokens.index_copy_(0, integers[TABLE], tokens.clamp(min=0))
        return Decoded(output, tokens, batch.head_inputs)

    def _capture_if_due(self, bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None) -> None:
        """A lack of memory may pass, so it only puts this size's capture off."""
        if bucket.steps_to_wait:
            bucket.steps_to_wait -= 1
            return
        try:
            replay = self._capture(bucket)
        except MemoryError:
            bucket.steps_to_wait = FIRST_WAIT * 2**bucket.failed_captures
            bucket.failed_captures += 1
            return
        self._check(replay, bucket, spans[:CHECKED_ROWS], None if hidden is None else hidden[:CHECKED_ROWS])
        bucket.replay = replay

    def _capture(self, bucket: _Bucket) -> Callable[[], Decoded]:
        """Capture a step of padding alone."""
        try:
            self._load(bucket, [], None)
            return self._pool.capture(partial(self._step, bucket))
        except Exception as error:  # the model's own code may wait for the device
            # Ending a capture that has failed can raise an error of its own, on top of the first.
            if is_out_of_memory(error) or is_out_of_memory(error.__context__):
                raise MemoryError from error
            raise GraphError(describe_failure(error)) from error

    def _check(
        self, replay: Callable[[], Decoded], bucket: _Bucket, spans: Sequence[Span], hidden: Tensor | None
    ) -> None:
        """Compare a new graph with an eager step, on real rows. A value that was baked in shows as a difference."""
        self._load(bucket, spans, hidden)
        expected = self._trial(partial(self._step, bucket), bucket, len(spans))
        got = self._trial(replay, bucket, len(spans))
        if not all(map(same_bits, got, expected)):
            raise GraphError("a replay differs from the step that it was captured from")

    def _trial(self, step: Callable[[], Decoded], bucket: _Bucket, rows: int) -> list[Tensor]:
        """A step's results, with no state advanced. It does write keys and values, which the real step writes again."""
        last_tokens = self._last_tokens.clone()
        with self._runner.preserved(bucket.integers[STATE_SLOT, :rows]):
            output, tokens, _ = step()
        self._last_tokens.copy_(last_tokens)
        return [output[:rows]] if tokens is None else [output[:rows], tokens[:rows]]


def _single_positions(span: Span) -> list[Span]:
    if span.samples == 1:
        return [span]
    return [replace(span, start=position, stop=position + 1, samples=1) for position in range(span.start, span.stop)]


def _kv_slots(spans: Sequence[Span], tables: Sequence[Sequence[int]]) -> list[int]:
    """Where each span's key and value go in the pool, counted in positions."""
    return [
        table[span.start // BLOCK_SIZE] * BLOCK_SIZE + span.start % BLOCK_SIZE
        for span, table in zip(spans, tables, strict=True)
    ]

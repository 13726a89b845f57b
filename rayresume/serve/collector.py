"""Collects the outputs of one HTTP request. Several clients may read them, each from the start."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

from rayresume.aio import within
from rayresume.core.request import Chunk, Json, Result, Score
from rayresume.outputs.chunks import StreamChunker, joined_deltas
from rayresume.serve.errors import HttpError
from rayresume.serve.idempotency import IdempotencyRecord

KEEP_ALIVE = 10.0  # seconds of silence after which a stream gets a comment line


class OutputCollector:
    """The chunks and results of one HTTP request. It ends when every prompt has a result, or with an `error`."""

    def __init__(self, record: IdempotencyRecord, sequences: int = 0) -> None:
        self.record = record
        self.sequences = sequences  # how many it counts for under `max_sequences`
        self.clients = 0  # how many are connected
        self.deadline: asyncio.TimerHandle | None = None  # It cancels the request if no client comes back.
        self.error: HttpError | None = None
        self._chunks: list[Chunk] = []
        self._results: dict[int, Result] = {}  # by request number
        self._changed = asyncio.Future[None]()
        self._end = asyncio.Future[None]()

    @property
    def ended(self) -> bool:
        return self._end.done()

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._wake()

    def finish(self, number: int, result: Result) -> None:
        self._results[number] = result
        if len(self._results) == self.record.num_prompts:
            self.end()

    def replay(self, results: dict[int, Result]) -> None:
        """Take results from the journal, as if they had just been generated."""
        for number, result in results.items():
            self._chunks += StreamChunker(number).finished(result)
            self.finish(number, result)

    def end(self, error: HttpError | None = None) -> None:
        if not self.ended:
            self.error = error
            self._end.set_result(None)
            self._wake()

    def _wake(self) -> None:
        if not self._changed.done():
            self._changed.set_result(None)

    async def results(self) -> list[Result]:
        """Wait for the end, and return one result for each prompt."""
        await asyncio.shield(self._end)
        if self.error:
            raise self.error
        return [self._results[number] for number in self.record.numbers]

    async def follow(self, pause: Callable[[], float]) -> AsyncIterator[list[Chunk]]:
        """Yield the new part of each output, at least `pause()` seconds apart.

        A chunk's `index` is the place of its prompt in the HTTP request. After a long silence, the list is empty.
        """
        seen = 0
        while True:
            if seen == len(self._chunks) and not self.ended:
                if self._changed.done():
                    self._changed = asyncio.Future()
                await within(KEEP_ALIVE, self._changed)
            new = self._chunks[seen:]
            seen = len(self._chunks)
            is_last = self.ended  # More chunks may arrive during the yield, so this is read before it.
            yield _one_for_each_output(new, self.record.first)
            if self.error:
                raise self.error
            if is_last:
                return
            await within(pause(), self._end)


def _one_for_each_output(chunks: Iterable[Chunk], first_number: int) -> list[Chunk]:
    by_output: dict[tuple[int, int], list[Chunk]] = {}
    for chunk in chunks:
        by_output.setdefault((chunk.index, chunk.output_index), []).append(chunk)
    return [_joined(parts, index=number - first_number) for (number, _), parts in by_output.items()]


def _joined(parts: list[Chunk], index: int) -> Chunk:
    """Join consecutive chunks of one output."""
    token_ids: list[int] = []
    scores: list[Score] = []
    deltas: list[Json] = []
    for part in parts:
        token_ids += part.token_ids
        scores += part._scores or ()
        deltas += part.tool_call_deltas or ()
    return replace(
        parts[-1],
        index=index,
        offset=parts[0].offset,
        token_ids=token_ids,
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tool_call_deltas=joined_deltas(deltas),
        _scores=scores or parts[-1]._scores,
    )

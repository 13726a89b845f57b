"""Collects the outputs of one HTTP request. Several clients may read them, each from the start."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

from rayresume.aio import within
from rayresume.core.request import Chunk, Result
from rayresume.errors import RayResumeError
from rayresume.outputs.chunks import StreamChunker, joined_deltas
from rayresume.serve.idempotency import IdempotencyRecord

KEEP_ALIVE = 10.0  # seconds of silence after which a stream gets a comment line


class HttpError(RayResumeError):
    """An error with the status that the client gets."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code


class OutputCollector:
    def __init__(self, record: IdempotencyRecord, sequences: int = 0) -> None:
        self.record, self.sequences = record, sequences
        self.clients = 0
        self.deadline: asyncio.TimerHandle | None = None  # cancels the request if no client comes back
        self.error: HttpError | None = None
        self._chunks: list[Chunk] = []
        self._results: dict[int, Result] = {}
        self._changed, self._end = asyncio.Future[None](), asyncio.Future[None]()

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
        await asyncio.shield(self._end)
        if self.error:
            raise self.error
        return [self._results[number] for number in self.record.numbers]

    async def follow(self, pause: Callable[[], float]) -> AsyncIterator[list[Chunk]]:
        """The new part of each output, at least `pause()` seconds apart. A chunk's `index` is its prompt's."""
        seen = 0
        while True:
            if seen == len(self._chunks) and not self.ended:
                if self._changed.done():
                    self._changed = asyncio.Future()
                await within(KEEP_ALIVE, self._changed)
            new, seen, ended = self._chunks[seen:], len(self._chunks), self.ended
            yield _joined(new, self.record.first)
            if self.error:
                raise self.error
            if ended:
                return
            await within(pause(), self._end)


def _joined(chunks: Iterable[Chunk], first: int) -> list[Chunk]:
    outputs: dict[tuple[int, int], list[Chunk]] = {}
    for chunk in chunks:
        outputs.setdefault((chunk.index, chunk.output_index), []).append(chunk)
    return [
        replace(
            parts[-1],
            index=number - first,
            offset=parts[0].offset,
            token_ids=[token for part in parts for token in part.token_ids],
            text="".join(part.text for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            tool_call_deltas=joined_deltas(delta for part in parts for delta in part.tool_call_deltas or ()),
            _scores=[score for part in parts for score in part._scores or ()] or parts[-1]._scores,
        )
        for (number, _), parts in outputs.items()
    ]

"""An answer as it grows, for any number of listeners, each of whom hears it from the start."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

from rayresume.aio import within
from rayresume.core.chunks import StreamChunker
from rayresume.core.request import Chunk, Result
from rayresume.entrypoints.server.receipts import Receipt
from rayresume.errors import RayResumeError

KEEP_ALIVE = 10.0  # seconds of silence after which a listener is told that there is no news


class Refusal(RayResumeError):
    """An error as a client gets it."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code


class Ticket:
    def __init__(self, receipt: Receipt, sequences: int = 0) -> None:
        self.receipt, self.sequences = receipt, sequences
        self.listeners = 0
        self.deadline: asyncio.TimerHandle | None = None  # while it has no listener
        self.refusal: Refusal | None = None
        self._chunks: list[Chunk] = []
        self._results: dict[int, Result] = {}
        self._news, self._end = asyncio.Future[None](), asyncio.Future[None]()

    @property
    def ended(self) -> bool:
        return self._end.done()

    def grow(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._wake()

    def finish(self, number: int, result: Result) -> None:
        self._results[number] = result
        if len(self._results) == self.receipt.parts:
            self.end()

    def replay(self, results: dict[int, Result]) -> None:
        for number, result in results.items():
            self._chunks += StreamChunker(number).finished(result)
            self.finish(number, result)

    def end(self, refusal: Refusal | None = None) -> None:
        if not self.ended:
            self.refusal = refusal
            self._end.set_result(None)
            self._wake()

    def _wake(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    async def results(self) -> list[Result]:
        await asyncio.shield(self._end)
        if self.refusal:
            raise self.refusal
        return [self._results[number] for number in self.receipt.numbers]

    async def follow(self, pause: Callable[[], float]) -> AsyncIterator[list[Chunk]]:
        """What is new in each output, `pause()` seconds apart or more. A chunk's `index` counts within the ticket."""
        seen = 0
        while True:
            if seen == len(self._chunks) and not self.ended:
                if self._news.done():
                    self._news = asyncio.Future()
                await within(KEEP_ALIVE, self._news)
            news, seen, ended = self._chunks[seen:], len(self._chunks), self.ended
            yield _joined(news, self.receipt.first)
            if self.refusal:
                raise self.refusal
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
            _scores=[score for part in parts for score in part._scores or ()] or parts[-1]._scores,
        )
        for (number, _), parts in outputs.items()
    ]

"""Plain forward passes on the stages, for `as_transformers()`. They survive a lost stage, but no journal has them."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count
from secrets import token_hex

import numpy as np
from numpy.typing import NDArray

from rayresume.core.request_state import ForwardRequest, RequestListener, RequestState
from rayresume.driver.driver import Driver
from rayresume.errors import StageError, UsageError

Row = tuple[list[int], int | None, int]  # all tokens; the handle of a row to share a prefix with; logits to keep


class ForwardPasses(RequestListener):
    def __init__(self, driver: Driver, owner: object) -> None:
        if driver.settings.replicas != 1:  # each pass starts from the caches of the one before
            raise UsageError("as_transformers() needs replicas=1. To use several replicas, call generate().")
        self._driver, self._router, self._owner = driver, driver.start().router, owner  # which must not be collected
        self._requests: dict[int, ForwardRequest] = {}
        self._handles = count()
        self._finished: dict[RequestState, asyncio.Event] = {}
        self._set_aside: dict[RequestState, str] = {}

    def forward(self, rows: Sequence[Row]) -> list[tuple[int, NDArray[np.float32]]]:
        """For each row, a handle on its caches and the logits of its last positions."""
        self._driver.start()
        processor = self._driver.processor
        if (longest := max((len(tokens) for tokens, *_ in rows), default=0)) > processor.max_model_len:
            raise UsageError(f"The input is too long: {longest} tokens, where the limit is {processor.max_model_len}.")
        return self._driver.background.wait(self._run([(processor.tokens(tokens), *rest) for tokens, *rest in rows]))  # type: ignore[misc]

    async def _run(self, rows: Sequence[Row]) -> list[tuple[int, NDArray[np.float32]]]:
        # Where the rotation follows the length, a cache depends on the passes that built it, so no others may share it.
        is_private = any(self._driver.processor.shape.rope_lengths)
        requests = {
            next(self._handles): ForwardRequest(
                tokens,
                keep,
                None if parent is None else self._requests.get(parent),
                token_hex() if is_private else None,
            )
            for tokens, parent, keep in rows
        }
        self._requests |= requests
        try:
            for request in requests.values():
                self._finished[request] = asyncio.Event()
                self._router.add(request, self, None, 0)
            for request in requests.values():
                await self._driver.unless_failed(self._finished[request])
                if error := request.error or self._set_aside.pop(request, None):
                    raise StageError(error)
        except BaseException:
            self._drop(requests)
            raise
        finally:
            for request in requests.values():
                del self._finished[request]
                self._set_aside.pop(request, None)
        return [(handle, request.take_logits()) for handle, request in requests.items()]

    def on_finished(self, request: RequestState) -> None:
        self._finished[request].set()

    def on_set_aside(self, request: RequestState, reason: str) -> None:
        self._set_aside[request] = reason
        self._finished[request].set()

    def release(self, handles: Iterable[int]) -> None:
        """Free caches. Safe from any thread, at any time."""
        self._driver.background.post(self._drop, list(handles))

    def _drop(self, handles: Iterable[int]) -> None:
        for handle in handles:
            if request := self._requests.pop(handle, None):
                self._router.abort(request)

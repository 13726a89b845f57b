"""Plain forward passes on the stages, for `as_transformers()`. They survive a lost stage, but no journal has them."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count
from secrets import token_hex
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayresume.core.logits_request import LogitsRequest
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.driver.driver import Driver
from rayresume.errors import StageError, UsageError


class ForwardRow(NamedTuple):
    """One sequence of a forward pass."""

    tokens: list[int]  # all of them, including those that are cached
    parent: int | None  # the handle of an earlier row, whose cache has a prefix of these tokens
    keep: int  # how many of the last positions to return logits for


class ForwardPasses(RequestListener):
    """Runs each row as a request that keeps its caches on the stages. A handle names those until it is released."""

    def __init__(self, driver: Driver, owner: object) -> None:
        if driver.settings.replicas != 1:  # Each pass starts from the caches of the pass before it.
            raise UsageError("as_transformers() needs replicas=1. To use several replicas, call generate().")
        self._driver = driver
        self._router = driver.start().router
        self._owner = owner  # The pipeline would close the driver if it were garbage collected.
        self._requests: dict[int, LogitsRequest] = {}  # by handle
        self._handles = count()
        self._finished: dict[RequestState, asyncio.Event] = {}
        self._set_aside: dict[RequestState, str] = {}  # the reason for each

    def forward(self, rows: Sequence[ForwardRow]) -> list[tuple[int, NDArray[np.float32]]]:
        """For each row, a handle on its caches and the logits of its last positions."""
        self._driver.start()  # It raises if the driver has failed or closed.
        processor = self._driver.processor
        longest = max((len(tokens) for tokens, _, _ in rows), default=0)
        if longest > processor.max_model_len:
            raise UsageError(f"The input is too long: {longest} tokens, where the limit is {processor.max_model_len}.")
        checked = [ForwardRow(processor.tokens(tokens), parent, keep) for tokens, parent, keep in rows]
        return self._driver.background.wait(self._run(checked))

    def _request(self, row: ForwardRow) -> LogitsRequest:
        # Where the rotation follows the length, a cache depends on the passes that built it, so no others may share it.
        is_private = any(self._driver.processor.shape.rope_lengths)
        salt = token_hex() if is_private else None
        parent = None if row.parent is None else self._requests.get(row.parent)
        return LogitsRequest(row.tokens, keep=row.keep, parent=parent, salt=salt)

    async def _run(self, rows: Sequence[ForwardRow]) -> list[tuple[int, NDArray[np.float32]]]:
        requests = {next(self._handles): self._request(row) for row in rows}
        self._requests |= requests
        try:
            for request in requests.values():
                self._finished[request] = asyncio.Event()
                self._router.add(request, self, None, 0)
            for request in requests.values():
                await self._driver.unless_failed(self._finished[request])
                error = request.error or self._set_aside.get(request)
                if error:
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
            request = self._requests.pop(handle, None)
            if request:
                self._router.abort(request)

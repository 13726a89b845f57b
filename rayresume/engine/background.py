"""An event loop on a thread of its own, for callers that are plain blocking code."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from rayresume.errors import ResumableError

T = TypeVar("T")

CLOSED = "The pipeline was closed."
HELPERS = 24  # threads for blocking calls


class _Loop(asyncio.SelectorEventLoop):
    """Its helpers are daemons, started at once: they work in an exit handler, and a hung store can't delay an exit."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        for _ in range(HELPERS):
            threading.Thread(target=self._help, name="rayresume-io", daemon=True).start()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        self.calls.put((future := Future[Any](), lambda: func(*args)))
        return asyncio.wrap_future(future, loop=self)

    def _help(self) -> None:
        while call := self.calls.get():
            future, func = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func())
                except Exception as error:
                    future.set_exception(error)
            del call, future, func


class Background:
    def __init__(self) -> None:
        self._loop, self._lock, self._closed = _Loop(), threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="rayresume", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self._loop.run_forever()
        for task in (tasks := asyncio.all_tasks(self._loop)):
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=0.2))
        for _ in range(HELPERS):
            self._loop.calls.put(None)
        self._loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise ResumableError(CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = self.submit(work)
        try:
            return future.result(timeout)
        except CancelledError:
            raise ResumableError(CLOSED) from None
        finally:
            with contextlib.suppress(RuntimeError):  # the loop may have closed
                future.cancel()

    def post(self, call: Callable[..., object], *args: Any) -> None:
        """Have the loop call something soon, unless it has closed. Safe from any thread, and from a finalizer."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(call, *args)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.post(self._loop.stop)
        self._thread.join(1)

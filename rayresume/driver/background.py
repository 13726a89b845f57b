"""An event loop on a thread of its own, for callers that are plain blocking code."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from rayresume.errors import ResumableError

T = TypeVar("T")

CLOSED = "The pipeline was closed."
HELPERS = 24


Call = tuple[Future[Any], Callable[[], Any]]


class _Helpers:
    """Threads for blocking calls. They are daemons, started at once: they work in an exit handler, and a hung store
    can't delay an exit.

    The one that fell idle last takes the next call. glibc keeps freed memory for the thread that had it, so large
    calls that went to each in turn would make the driver grow.
    """

    def __init__(self) -> None:
        self._lock, self._backlog = threading.Lock(), deque[Call]()
        self._inboxes = [queue.SimpleQueue[Call | None]() for _ in range(HELPERS)]
        self._idle = list(self._inboxes)
        for inbox in self._inboxes:
            threading.Thread(target=self._help, args=[inbox], name="rayresume-io", daemon=True).start()

    def submit(self, func: Callable[[], T]) -> Future[T]:
        call = Future[T](), func
        with self._lock:
            (self._idle.pop().put if self._idle else self._backlog.append)(call)
        return call[0]

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def _help(self, inbox: "queue.SimpleQueue[Call | None]") -> None:
        while call := inbox.get():
            _run(*call)
            del call
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


def _run(future: Future[T], func: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(func())
        except Exception as error:
            future.set_exception(error)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.helpers = _Helpers()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        return asyncio.wrap_future(self.helpers.submit(partial(func, *args)), loop=self)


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
        self._loop.helpers.close()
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

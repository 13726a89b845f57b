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
HELPERS = 24  # threads

Call = tuple[Future[Any], Callable[[], Any]]
Inbox = queue.SimpleQueue[Call | None]  # None tells its thread to end


class _Helpers:
    """Threads for blocking calls.

    They are daemons, so a store that hangs can't delay an exit. They are all started at once, because an exit handler
    needs them and can't start any.

    The thread that fell idle last takes the next call. glibc keeps freed memory for the thread that used it, so the
    driver would grow if large calls went to each thread in turn.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backlog: deque[Call] = deque()  # calls that came while no thread was idle
        self._inboxes = [Inbox() for _ in range(HELPERS)]
        self._idle = list(self._inboxes)
        for inbox in self._inboxes:
            threading.Thread(target=self._help, args=[inbox], name="rayresume-io", daemon=True).start()

    def submit(self, func: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._idle:
                self._idle.pop().put((future, func))
            else:
                self._backlog.append((future, func))
        return future

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def _help(self, inbox: Inbox) -> None:
        while call := inbox.get():
            _run(*call)
            del call  # An idle thread must not keep its last call's data alive.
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
    """An event loop whose blocking calls run on `_Helpers`."""

    def __init__(self) -> None:
        super().__init__()
        self.helpers = _Helpers()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        return asyncio.wrap_future(self.helpers.submit(partial(func, *args)), loop=self)


class Background:
    def __init__(self) -> None:
        self._loop = _Loop()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rayresume", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self._loop.run_forever()
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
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
        """Run a coroutine on the loop, and block until it ends. It is cancelled if the wait is cut short."""
        future = self.submit(work)
        try:
            return future.result(timeout)
        except CancelledError:
            raise ResumableError(CLOSED) from None
        finally:
            with contextlib.suppress(RuntimeError):  # The loop may have closed.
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

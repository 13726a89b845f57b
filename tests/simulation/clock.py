"""An event loop whose time is made up, and whose tasks belong to processes that can be frozen."""

import asyncio
import contextvars
import selectors
from functools import partial

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """While it is halted, none of its tasks or timers run. A process that never thaws has been killed."""

    def __init__(self):
        self.halted = False
        self._due = []  # the callbacks that fell due while it was halted
        self._tasks = set()

    def start(self, coroutine):
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def thaw(self):
        self.halted = False
        due = self._due
        self._due = []
        for handle, context, callback, args in due:
            if not handle.cancelled():
                context.run(callback, *args)


class Jump(selectors.SelectSelector):
    """A selector that never sleeps. Its clock jumps to the next timer."""

    now = 0.0

    @classmethod
    def loop(cls):
        """A plain loop on this clock, with no processes."""
        jump = cls()
        loop = asyncio.SelectorEventLoop(jump)
        loop.time = lambda: jump.now
        return loop

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: nothing is left to happen"
        self.now += timeout
        return []


class Loop(asyncio.SelectorEventLoop):
    def __init__(self, latency):
        """`latency(func)` gives the seconds before a blocking call takes effect, and after."""
        super().__init__(Jump())
        self._latency = latency

    def time(self):
        return self._selector.now

    def call_soon(self, callback, *args, context=None):
        return self._guarded(super().call_soon, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return self._guarded(partial(super().call_at, when), callback, args, context)

    def _guarded(self, schedule, callback, args, context):
        """Schedule a callback that is put off if its process is halted when it falls due."""
        context = contextvars.copy_context() if context is None else context
        process = context.get(PROCESS)

        def run():
            if process and process.halted:
                process._due.append((handle, context, callback, args))
            else:
                callback(*args)

        handle = schedule(run, context=context)
        return handle

    def later(self, seconds, callback, *args):
        """Have something happen in the world, whatever becomes of the process that caused it."""
        self.call_later(seconds, callback, *args, context=contextvars.Context())

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        before, after = self._latency(func)

        def run():
            try:
                self.later(after, settle, future, func(*args))
            except Exception as error:
                self.later(after, settle, future, error)

        self.later(before, run)
        return future


def settle(future, outcome):
    """Give a future a result or an exception, unless it is done."""
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)

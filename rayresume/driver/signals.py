"""Ctrl-C and SIGTERM while a pipeline is up. A handler that the program has set itself is left alone."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from rayresume.errors import ResumableError

received = 0  # lets a stream tell an interruption of its caller from being closed
DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_users = 0


def _handle(number: int, frame: FrameType | None) -> NoReturn:
    global received
    received += 1
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(ResumableError.exit_code)


@contextlib.contextmanager
def handled() -> Iterator[None]:
    """Make SIGTERM an exit, which commits, where it would be sudden death."""
    global _users
    _users += 1
    _swap(install=True)
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _swap(install=False)


def _swap(install: bool) -> None:
    for number, default in DEFAULTS.items() if threading.current_thread() is threading.main_thread() else ():
        old, new = (default, _handle) if install else (_handle, default)
        if signal.getsignal(number) is old:
            signal.signal(number, new)

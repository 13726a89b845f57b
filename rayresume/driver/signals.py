"""Ctrl-C and SIGTERM while a pipeline is up. A handler that the program has set itself is left alone."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from rayresume.errors import ResumableError

received = 0  # signals so far. With it, a stream that is closed can tell whether its caller was interrupted.
DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_users = 0  # pipelines that are up


def _handle(number: int, frame: FrameType | None) -> NoReturn:
    global received
    received += 1
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(ResumableError.exit_code)


@contextlib.contextmanager
def handled() -> Iterator[None]:
    """Make SIGTERM an ordinary exit, which commits the open runs. By default it would kill the process at once."""
    global _users
    _users += 1
    for number, default in DEFAULTS.items():
        _replace(number, old=default, new=_handle)
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            for number, default in DEFAULTS.items():
                _replace(number, old=_handle, new=default)


def _replace(number: int, old: Any, new: Any) -> None:
    """Change a signal's handler if it is `old`. Python allows that only on the main thread."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is old:
        signal.signal(number, new)

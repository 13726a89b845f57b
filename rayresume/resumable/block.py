"""The `with` block: it intercepts the module's calls and the signals that end a process, until the block ends."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from rayresume.errors import UsageError
from rayresume.resumable.interception import Interceptor
from rayresume.resumable.progress import LayerProgressBar
from rayresume.resumable.recorder import CallRecorder
from rayresume.resumable.records import RecordStore
from rayresume.resumable.saver import Saver
from rayresume.storage.store import open_store

log = logging.getLogger("rayresume")


@contextmanager
def resumable(
    module: nn.Module,
    directory: str | os.PathLike[str],
    *,
    every: float = 300,
    keep: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Record the module's finished calls, so that an interrupted script continues where it was when run again.

    Args:
        module: Any torch module. Call it, its parts or its `generate` inside the block, with gradients off.
        directory: A folder or an fsspec URL for the records.
        every: Seconds between saves; 0 saves after each call. Ctrl-C, SIGTERM and exceptions save too.
        keep: Whether the records outlive a clean exit.
        progress: Whether to show a bar on stderr.
        storage_options: For fsspec.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"resumable() takes a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(every, bool) or not isinstance(every, int | float) or not every >= 0:
        raise UsageError(f"every must be a number of seconds, 0 or more, not {every!r}.")
    modules = dict(module.named_modules())
    interceptor = Interceptor(modules)

    records = RecordStore(open_store(directory, storage_options))
    saver = Saver(module, records, every)
    with ExitStack() as stack:
        bar = None
        if progress:
            bar = stack.enter_context(LayerProgressBar(module))
        recorder = CallRecorder(modules, interceptor, saver, every=every, progress=bar)
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.enter_context(_saving_on(number, saver))
        # The interceptions stay until after the last save. Its check would see their removal as a change of the model.
        stack.enter_context(interceptor.installed(recorder.call))
        finished = False
        try:
            yield
            finished = not recorder.unfinished
        finally:
            should_remove = finished and not keep
            saver.close(remove=recorder.passes.visited if should_remove else None)
            _log_outcome(recorder, records, finished)


def _log_outcome(recorder: CallRecorder, records: RecordStore, finished: bool) -> None:
    saved = records.outermost()
    visited = recorder.passes.visited
    if not finished and saved & visited:
        log.warning("Finished calls are saved in %s. Run this again to continue.", records.url)
    if recorder.skipped:
        log.info("Skipped %d calls in all.", recorder.skipped)
    others = saved - visited
    if others:
        log.info("%s also holds %d passes with other inputs, weights or seeds.", records.url, len(others))


@contextmanager
def _saving_on(stop: signal.Signals, saver: Saver) -> Iterator[None]:
    """On this signal, save and then do what the signal would have done. Ctrl-C needs no handler: it is an exception."""
    previous = signal.getsignal(stop)
    pid = os.getpid()
    if threading.current_thread() is not threading.main_thread() or previous in (None, signal.SIG_IGN):
        yield
        return

    def pass_on(number: int, frame: Any) -> None:
        if callable(previous):
            previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            raise SystemExit(128 + number)  # A container's first process is immune to the default action.

    def handle(number: int, frame: Any) -> None:
        if os.getpid() == pid:
            saver.save_and_then(partial(pass_on, number, frame))
        else:  # A forked child must not write records.
            pass_on(number, frame)

    signal.signal(stop, handle)
    try:
        yield
    finally:
        if signal.getsignal(stop) is handle:
            signal.signal(stop, previous)

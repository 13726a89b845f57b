"""Skip a module call that has a record. Otherwise run it and record it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from rayresume.errors import StoreError, UsageError
from rayresume.resumable import effects, replay
from rayresume.resumable.decoding import own_loop
from rayresume.resumable.interception import Interceptor
from rayresume.resumable.passes import PassAddresses
from rayresume.resumable.policy import RecordingPolicy, bytes_in
from rayresume.resumable.progress import LayerProgressBar
from rayresume.resumable.records import parse
from rayresume.resumable.saver import Saver
from rayresume.resumable.snapshot import Invocation, Snapshot

log = logging.getLogger("rayresume")


@dataclass
class CallFrame:
    """A call in progress."""

    module: nn.Module
    address: str
    before: Snapshot | None = None
    """The snapshot from before the call. None if the call won't be recorded."""
    children: int = 0
    """How many calls it has made so far."""
    ignored: bool = False
    """Whether the calls inside it are too quick to watch."""


class CallRecorder:
    """Receives every intercepted call. It records one thread's calls at a time."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        interceptor: Interceptor,
        saver: Saver,
        every: float,
        progress: LayerProgressBar | None,
    ) -> None:
        """`modules` is the model's `named_modules()`."""
        model = modules[""]
        paths = {id(module): path for path, module in modules.items()}
        self._names = paths | {id(model): type(model).__name__}
        self.unfinished = False
        """Whether the latest outermost call is still running, or ended in an exception."""
        self.passes = PassAddresses(saver.context, saver.records)
        self.skipped = 0
        self._interceptor = interceptor
        self._saver = saver
        self._policy = RecordingPolicy(model, paths, watch_all=every == 0)
        self._progress = progress
        self._stack: list[CallFrame] = []
        self._loop: object = None  # The `own_loop` that made the last pass.
        self._pid = os.getpid()
        self._thread_lock = threading.Lock()
        self._thread: int | None = None  # The thread that is in a pass, and holds the lock.
        self._warned: set[str] = set()

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a call of `module`. `run` is the function that would have made that call."""
        if is_compiling():
            return run(*args, **kwargs)
        # A forked child must not write records. Tracing and forward-mode autograd need every call to run.
        if os.getpid() != self._pid or torch.jit.is_tracing() or forward_ad._current_level >= 0:
            return run(*args, **kwargs)
        if self._thread == threading.get_ident():
            return self._call(Invocation(module, args, kwargs), run)
        # This is an outermost call. Calls are matched by their order, so one beside another thread's pass just runs.
        if not self._thread_lock.acquire(blocking=False):
            return run(*args, **kwargs)
        try:
            self._thread = threading.get_ident()
            self.unfinished = True
            if torch.is_grad_enabled():
                raise UsageError(
                    "resumable() can't record gradients. Use torch.no_grad() or torch.inference_mode() around the call."
                )
            skipped_before = self.skipped
            output = self._call(Invocation(module, args, kwargs), run)
            self.passes.finish()
            self.unfinished = False
            if self.skipped != skipped_before:
                self._loop = None  # A replay may have changed the model.
            self._saver.end_pass()
            return output
        except BaseException:
            self._loop = None
            self._saver.save()  # The exception may be caught, or end a thread, before it reaches the end of the block.
            self.passes.fail()
            raise
        finally:
            self._stack.clear()
            self._thread = None
            self._thread_lock.release()

    def _call(self, call: Invocation, run: Callable[..., Any]) -> Any:
        """Replay a call from its record, or else run it and record it."""
        module = call.module
        entered = time.monotonic()
        frame = self._enter_inner(call) if self._stack else self._enter_pass(call)
        epoch = self._saver.epoch
        if frame.before and frame.address in self._saver.records:
            apply = self._look_up(frame, frame.before)
            if apply:
                output = apply()
                self._report(module, skipped=True)
                return output

        started = time.monotonic()
        if frame.before:
            self._policy.spent += started - entered  # This is added now, because the inner calls check the budget.
        is_ignored = frame.ignored and not self._saver.records.holds_any_of(frame.address)
        inner_calls = self._interceptor.suspended_inside(module) if is_ignored else nullcontext()
        self._stack.append(frame)
        try:
            with inner_calls:
                output = run(*call.args, **call.kwargs)
        finally:
            self._stack.pop()
        finished = time.monotonic()
        self._policy.ran(module, finished - started)
        if frame.before:
            self._record(frame, frame.before, output, finished - started, epoch)
            self._policy.spent += time.monotonic() - finished
        self._saver.save_if_due()
        self._report(module, skipped=False)
        return output

    def _enter_pass(self, call: Invocation) -> CallFrame:
        """The frame for an outermost call."""
        tracker = self._saver.context.kv_tracker
        is_quick = self._policy.follows_quick_pass()
        last_loop = self._loop
        self._loop = own_loop() if is_quick else None
        is_in_loop = self._loop is not None
        is_step = self._saver.begin_pass(is_undisturbed=is_in_loop and self._loop is last_loop)
        if is_in_loop and self._loop is not last_loop:
            tracker.is_usable = True  # What was done to the last generation's cache says little about this one's.
        self._policy.begin_pass()
        if self._progress:
            self._progress.begin_pass()

        name = self._names[id(call.module)]
        prefers_rows = is_quick and tracker.is_usable
        found = self.passes.find(name, call, prefers_rows)
        if is_step and self._saver.records.holds_any_of(found.address):
            # A replay can't be taken back, so the checks that were put off are made first.
            is_step = self._saver.begin_pass(is_undisturbed=False)
            found = self.passes.find(name, call, prefers_rows)
        self.passes.begin(found)

        before = found.arguments.completed(call, is_pass=True, is_step=is_step)
        self._saver.entered_pass(before)
        is_ignored = is_step and not before.unsupported and not self._progress
        return self._watch(CallFrame(call.module, found.address, ignored=is_ignored), before)

    def _enter_inner(self, call: Invocation) -> CallFrame:
        """The frame for a call inside another."""
        module = call.module
        parent = self._stack[-1]
        context = self._saver.context
        for outer in self._stack:
            if outer.before and id(module) not in outer.before.indices:
                self._do_not_record(outer, f"it calls {self._names[id(module)]}, which is not part of it")
        frame = CallFrame(module, f"{parent.address}.{parent.children}")
        parent.children += 1
        inputs = (*call.args, *call.kwargs.values())
        watched = frame.address in self._saver.records or self._policy.watches(module, parent.module, inputs)
        if torch.is_grad_enabled() or not watched:
            frame.ignored = not watched and self._policy.is_quick_part(module)
            return frame
        before = Snapshot.of_arguments(context, call).completed(call)
        # The weights were sampled as the pass began, and what runs around this call may have changed them since.
        is_in_doubt = frame.address in self._saver.records or self._stack[0].before is None
        if is_in_doubt and context.weights.changed(before.modules):
            before.unsupported = "its weights have changed during the pass"
        return self._watch(frame, before)

    def _watch(self, frame: CallFrame, before: Snapshot) -> CallFrame:
        """Hash the snapshot's tensors and give it to the frame, unless the call can't be recorded."""
        if before.unsupported:
            self._do_not_record(frame, before.unsupported)
        else:
            before.read(0, len(before.nodes))
            frame.before = before
        return frame

    def _look_up(self, frame: CallFrame, before: Snapshot) -> Callable[[], Any] | None:
        """Read a call's record. Returns the function that replays it, or None if the record can't be used."""
        name = self._names[id(frame.module)]
        try:
            body, data = parse(self._saver.records.read(frame.address))
            if body["call"] != before.digest():
                raise replay.MismatchError("its inputs, settings or code have changed")
            if "helpers" in body and body["helpers"] != before.helpers_digest():  # Old records don't have it.
                raise replay.MismatchError("code that it calls has changed")
            weights = self._saver.weights_in_full()
            for key, digest in body["weights"].items():
                if key in weights and weights[key] != digest:
                    raise replay.MismatchError("the weights have changed")
            apply = replay.prepare(before, body, data)
        except StoreError:
            raise  # The record may be intact and hold hours of work, so don't run the call again.
        except replay.MismatchError as error:
            self._warn(f"Running {name} again: {error}.", once_for=str(error))
        except Exception as error:  # Damage can take any form.
            log.warning("Running %s again: its record %s is unusable (%r).", name, frame.address, error)
        else:
            self._saver.reuse(frame.address)
            self.skipped += 1
            log.info("Skipped %s: it is on record.", name)
            return apply
        return None

    def _record(self, frame: CallFrame, before: Snapshot, output: Any, seconds: float, epoch: int) -> None:
        worth_saving = partial(self._policy.worth_saving, seconds=seconds, outermost=not self._stack)
        if not worth_saving(bytes_in(output)):  # A cheap check before the costly capture.
            return
        try:
            record = effects.capture(before, output, worth_saving)
        except effects.UncapturableError as error:
            self._do_not_record(frame, str(error))
            return
        if record:
            self._saver.add(frame.address, record, before.modules, seconds, epoch)

    def _do_not_record(self, frame: CallFrame, reason: str) -> None:
        frame.before = None
        self._warn(f"{self._names[id(frame.module)]} can't be skipped as a whole: {reason}.", once_for=reason)

    def _warn(self, message: str, once_for: str) -> None:
        """Warn the first time for each reason, and log later messages only for debugging."""
        level = logging.DEBUG if once_for in self._warned else logging.WARNING
        log.log(level, "%s", message)
        self._warned.add(once_for)

    def _report(self, module: nn.Module, skipped: bool) -> None:
        if self._progress:
            self._progress.finished(module, skipped)

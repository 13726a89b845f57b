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
    """None if it won't be recorded."""
    children: int = 0
    ignored: bool = False
    """Whether the calls inside it are too quick to watch."""


class CallRecorder:
    def __init__(
        self,
        modules: dict[str, nn.Module],
        interceptor: Interceptor,
        saver: Saver,
        every: float,
        progress: LayerProgressBar | None,
    ) -> None:
        """`modules` is the model's `named_modules()`."""
        paths, model = {id(module): path for path, module in modules.items()}, modules[""]
        self._names = paths | {id(model): type(model).__name__}
        self.unfinished = False
        """Whether the latest outermost call is still running, or ended in an exception."""
        self.passes = PassAddresses(saver.context, saver.records)
        self.skipped = 0
        self._interceptor, self._saver = interceptor, saver
        self._policy = RecordingPolicy(model, paths, watch_all=every == 0)
        self._progress = progress
        self._stack: list[CallFrame] = []
        self._loop: object = None  # The `own_loop` that made the last pass.
        self._pid = os.getpid()
        self._thread_lock = threading.Lock()
        self._thread: int | None = None
        self._warned: set[str] = set()

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return run(*args, **kwargs)
        # A forked child must not write records. Tracing and forward-mode autograd need every call to run.
        if os.getpid() != self._pid or torch.jit.is_tracing() or forward_ad._current_level >= 0:
            return run(*args, **kwargs)
        if self._thread == threading.get_ident():
            return self._call(Invocation(module, args, kwargs), run)
        if not self._thread_lock.acquire(blocking=False):  # Calls are matched by order, and threads have none.
            return run(*args, **kwargs)
        try:
            self._thread, self.unfinished = threading.get_ident(), True
            if torch.is_grad_enabled():
                raise UsageError(
                    "resumable() can't record gradients. Use torch.no_grad() or torch.inference_mode() around the call."
                )
            skipped = self.skipped
            output = self._call(Invocation(module, args, kwargs), run)
            self.passes.finish()
            self.unfinished = False
            if self.skipped != skipped:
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
        module, entered = call.module, time.monotonic()
        frame = self._enter_inner(call) if self._stack else self._enter_pass(call)
        epoch = self._saver.epoch
        if frame.before and frame.address in self._saver.records and (apply := self._look_up(frame, frame.before)):
            output = apply()
            self._report(module, skipped=True)
            return output

        started = time.monotonic()
        if frame.before:
            self._policy.spent += started - entered  # Before the inner calls check the budget.
        is_ignored = frame.ignored and not self._saver.records.holds_any_of(frame.address)
        self._stack.append(frame)
        try:
            with self._interceptor.suspended_inside(module) if is_ignored else nullcontext():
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
        is_quick, tracker = self._policy.follows_quick_pass(), self._saver.context.kv_tracker
        last_loop, self._loop = self._loop, own_loop() if is_quick else None
        is_step = self._saver.begin_pass(is_undisturbed=self._loop is not None and self._loop is last_loop)
        if self._loop is not None and self._loop is not last_loop:
            tracker.is_usable = True  # What was done to the last generation's cache says little about this one's.
        self._policy.begin_pass()
        if self._progress:
            self._progress.begin_pass()
        find = partial(self.passes.find, self._names[id(call.module)], call, is_quick and tracker.is_usable)
        found = find()
        if is_step and self._saver.records.holds_any_of(found.address):  # A replay can't be taken back.
            is_step, found = self._saver.begin_pass(is_undisturbed=False), find()
        self.passes.begin(found)
        before = found.arguments.completed(call, is_pass=True, is_step=is_step)
        self._saver.entered_pass(before)
        is_ignored = is_step and not (before.unsupported or self._progress)
        return self._watch(CallFrame(call.module, found.address, ignored=is_ignored), before)

    def _enter_inner(self, call: Invocation) -> CallFrame:
        module, parent, context = call.module, self._stack[-1], self._saver.context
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
        if before.unsupported:
            self._do_not_record(frame, before.unsupported)
        else:
            before.read(0, len(before.nodes))
            frame.before = before
        return frame

    def _look_up(self, frame: CallFrame, before: Snapshot) -> Callable[[], Any] | None:
        name = self._names[id(frame.module)]
        try:
            body, data = parse(self._saver.records.read(frame.address))
            if body["call"] != before.digest():
                raise replay.MismatchError("its inputs, settings or code have changed")
            if "helpers" in body and body["helpers"] != before.helpers_digest():  # Old records don't have it.
                raise replay.MismatchError("code that it calls has changed")
            weights = self._saver.weights_in_full()
            if any(weights.get(names, digest) != digest for names, digest in body["weights"].items()):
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
        self._warn(f"{self._names[id(frame.module)]} can't be skipped as a whole: {reason}.", reason)

    def _warn(self, message: str, once_for: str) -> None:
        log.log(logging.DEBUG if once_for in self._warned else logging.WARNING, "%s", message)
        self._warned.add(once_for)

    def _report(self, module: nn.Module, skipped: bool) -> None:
        if self._progress:
            self._progress.finished(module, skipped)

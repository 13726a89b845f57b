"""One call's run, from the caller's thread: open it, feed it, and collect its results."""

import asyncio
import contextlib
import logging
import os
import queue
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from rayresume.aio import spawn
from rayresume.core.request import Chunk, Json, Request, Result
from rayresume.core.rules import CURRENT_RULES, rules_of
from rayresume.driver import signals
from rayresume.driver.background import CLOSED
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.claimant import Claimant
from rayresume.driver.driver import LEAVE_WITHIN, Driver
from rayresume.driver.progress import Progress
from rayresume.driver.revisions import recorded_run
from rayresume.driver.run import ActiveRun, RunClient
from rayresume.errors import ResumableError, StoreError
from rayresume.inputs.admission import Admission
from rayresume.journal.format import ACTIVATIONS, result_of
from rayresume.journal.log import Log
from rayresume.journal.ownership import Run, home_of, remove
from rayresume.journal.reader import read_finished
from rayresume.journal.state import State
from rayresume.journal.upgrade import parses_chats
from rayresume.storage.retry import Retrier
from rayresume.storage.store import open_store

log = logging.getLogger("rayresume")

ADMIT_AT_ONCE = 64  # admissions handed to the loop at once


class Finished(NamedTuple):
    number: int
    result: Result


class SetAside(NamedTuple):
    """A request that this deployment can't run. It stays open."""

    number: int
    reason: str


Event = Chunk | Finished | SetAside


class Abandoned(BaseException):
    """Another thread has told a call to stop. The call then ends as it does when its stream is closed."""


def default_store() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("RAYRESUME_STORE") or str(Path(cache) / "rayresume" / "runs")


@cache
def _check_llguidance(recorded: str | None) -> None:
    """Warn, only once, if the run began with another version."""
    installed = version("llguidance")
    if recorded not in (None, installed):
        log.warning(
            "This run began with llguidance %s, and goes on with %s. Its outputs stay valid, but may differ from those "
            "of a run with one version.",
            recorded,
            installed,
        )


class Call:
    """A context manager. Leaving it early commits what there is, and the same call later goes on from there."""

    run: Run
    before: State  # what the log held when this call took it
    journal: Log  # set unless the run was done already. Its state belongs to the driver's thread.

    def __init__(self, driver: Driver, spec: CallSpec, on_event: Callable[[Event | None], None] | None = None):
        """`on_event` is called on the driver's thread, and at the end with None. Without it, `drive` yields events."""
        self._driver = driver
        self._spec = spec
        self._events: queue.SimpleQueue[Event | Abandoned | None] = queue.SimpleQueue()
        self._on_event = on_event or self._events.put
        self._progress = Progress(driver.settings.progress and not (spec.streams or spec.is_background))
        self._active_run: ActiveRun | None = None
        self._signals_before = signals.received
        self.ended: Future[None] = Future()

    def __enter__(self) -> Self:
        driver = self._driver
        spec = self._spec
        storage_options = driver.settings.storage_options
        rules = rules_of(recorded_run(spec.run_dir, storage_options))
        self._store = open_store(default_store() if spec.run_dir is None else spec.run_dir, storage_options)

        # An existing run is checked, and its heartbeat watched, while the stages start.
        claimant = Claimant(driver, spec, self._store, rules)
        finished = claimant.look()
        if finished:
            self._open_finished(finished)
            return self

        if driver.fleet is None:
            driver.background.wait(claimant.check_writable())
        driver.start()
        self._follow(rules)
        self._check_options()
        driver.background.wait(self._open(claimant))
        self._follow(rules_of(self.run.fields))  # An unnamed run may turn out to be an old one.
        return self

    # Checks before any work

    def _follow(self, rules: int) -> None:
        """Admit requests by these rules. A server's run never ends, so its new requests always get the latest."""
        if self._spec.total is None:
            rules = CURRENT_RULES
        self._processor = replace(self._driver.processor, rules=rules)
        self._shared = self._processor.options(self._spec.options)

    def _check_options(self) -> None:
        spec = self._spec
        self._processor.check_grammar(self._shared)
        all_have_shared_options = not spec.own_options and spec.total is not None
        if all_have_shared_options:
            self._processor.check_generation_config(self._shared)
        for own in spec.own_options:
            self._processor.options(spec.options, own)

    # Opening the run

    def _open_finished(self, run: Run) -> None:
        """A finished run is only read, so it needs no claim and no stages."""
        self.run = run
        self.before = run.state
        with contextlib.suppress(StoreError):  # Its driver may have died before it deleted these.
            self._store.delete(self._store.list(ACTIVATIONS))
        self.ended.set_result(None)

    async def _open(self, claimant: Claimant) -> None:
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        run, journal = await claimant.claim(owner)
        self._driver.urls.add(run.store.url)
        journal.retry = Retrier(self._driver.settings.store_timeout)
        self.run = run
        self.before = journal.state.copy()
        self.journal = journal
        if journal.state.closed == "done":
            self.ended.set_result(None)
        else:
            self._begin(journal, owner)

    def _begin(self, journal: Log, owner: Json) -> None:
        """Start the run's work, on the driver's thread."""
        driver = self._driver
        spec = self._spec
        assert driver.fleet is not None
        self._client = RunClient(
            on_result=lambda number, result: self._on_event(Finished(number, result)),
            on_chunk=self._on_event if spec.streams else None,
            on_set_aside=lambda number, reason: self._on_event(SetAside(number, reason)),
            on_status=self._progress.show,
            code=spec.code or (lambda _: {}),
            max_unanswered=driver.max_unanswered,
            owner=owner,
            is_background=spec.is_background,
            weight_stamps=driver.weight_stamps,
            check_result=partial(spec.check_result, self.run.fields) if spec.check_result else None,
        )
        active_run = ActiveRun(driver.fleet, driver.processor, self.run, journal, self._client)
        self._active_run = active_run
        if driver.error:
            active_run.stop(driver.error)
        task = spawn(active_run.run())
        task.add_done_callback(partial(self._on_ended, active_run))
        driver.active_runs[active_run] = task

    def _on_ended(self, active_run: ActiveRun, task: "asyncio.Future[None]") -> None:
        del self._driver.active_runs[active_run]
        error = ResumableError(CLOSED) if task.cancelled() else task.exception()
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        self._on_event(None)

    # Requests and results

    def stored(self) -> Iterator[Finished]:
        """The results that the run already had, in input order."""
        for record in read_finished(self.run.store, self.run.id, self.before):
            yield Finished(record["request"], result_of(record))

    def prepare(self, number: int, request: Request) -> Admission:
        """Tokenize a request and settle its options. This is the caller's work, not the engine's."""
        spec = self._spec
        fields = self.run.fields
        admission = self._processor.admit(
            number, request, spec.options, self._shared, fields["seed"], self._now(), parses_chats(fields)
        )
        if admission.options and admission.options.constraint and fields["total"] is not None:
            _check_llguidance(fields["llguidance"])
        if spec.code and admission.options:
            with_code = admission.options.model_copy(update=spec.code(number))
            return admission._replace(options=with_code)
        return admission

    def _now(self) -> datetime:
        """The time that a chat template sees. It is the run's start, except for a server, whose run never ends."""
        fields = self.run.fields
        if fields["total"] is None:
            return datetime.now()
        return datetime.fromisoformat(fields["local_time"])

    def admit(self, admissions: Iterable[Admission]) -> None:
        """Hand over inputs that `before` wants, in order."""
        self._post(lambda active_run: active_run.admit(*admissions))

    def cancel(self, number: int) -> None:
        self._post(lambda active_run: active_run.cancel(number))

    def abandon(self) -> None:
        """Make `drive` raise `Abandoned`. It may be called from any thread."""
        self._events.put(Abandoned())

    def _post(self, action: Callable[[ActiveRun], Any]) -> None:
        if self._active_run:
            self._driver.background.post(action, self._active_run)

    def drive(self, admissions: Iterable[Admission]) -> Iterator[Event]:
        """Run `admissions`, taking them only as fast as they finish, and the requests that were already live."""
        if self._active_run is None:
            return
        remaining = iter(admissions)
        has_more = True
        unanswered = len(self.before.live)
        while True:
            max_unanswered = self._driver.max_unanswered
            self._client.max_unanswered = max_unanswered
            # Inputs are handed over in groups, so wait until there is room for a whole one.
            while has_more and max_unanswered - unanswered >= min(ADMIT_AT_ONCE, max_unanswered // 2):
                room = min(ADMIT_AT_ONCE, max_unanswered - unanswered)
                group = list(islice(remaining, room))
                self.admit(group)
                unanswered += len(group)
                if len(group) < room:
                    has_more = False
                    self._post(ActiveRun.end_input)
            try:
                event = self._events.get(timeout=1)
            except queue.Empty:  # There may be more replicas by now, and so room for more requests.
                continue
            if event is None:
                return self.ended.result()
            if isinstance(event, Abandoned):
                raise event
            if not isinstance(event, Chunk):
                unanswered -= 1
            yield event

    # Leaving

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.ended.done():
            self._post(ActiveRun.stop)
            with contextlib.suppress(Exception):
                self.ended.result(LEAVE_WITHIN)
        self._progress.close()

        was_closed = kind in (GeneratorExit, Abandoned)
        # A signal that comes while the caller is handling a chunk reaches the call only as the closing of its stream.
        closed_by_signal = was_closed and signals.received > self._signals_before
        was_interrupted = isinstance(error, KeyboardInterrupt | SystemExit) or closed_by_signal
        is_resumable = self.run.named or not self._spec.code
        is_of_no_more_use = kind is None or was_closed or not is_resumable
        if was_interrupted and is_resumable:
            self._say_how_to_resume()
        elif is_of_no_more_use and not self.run.named and self.ended.done():
            self._remove_unnamed()
        self._driver.urls.discard(self.run.store.url)

    def _say_how_to_resume(self) -> None:
        is_complete = self.ended.done() and not self.ended.exception()
        saved = "saved" if is_complete else "saved up to its last commit"
        log.warning("Interrupted. The run is %s in %s: repeat the same call to resume it.", saved, self.run.store.url)

    def _remove_unnamed(self) -> None:
        name = self.run.store.url.rpartition("/")[2]
        with contextlib.suppress(StoreError):  # `rayresume clean` removes it later.
            remove(home_of(self._store, self.run.fields["identity"]), name)

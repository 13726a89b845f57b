"""One call's run, from the caller's thread: find it, claim it, feed it, and collect its results."""

import asyncio
import contextlib
import logging
import os
import queue
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from rayresume.aio import spawn
from rayresume.core.options import Options
from rayresume.core.request import Chunk, Json, Request, Result
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES, rules_of
from rayresume.driver import signals
from rayresume.driver.background import CLOSED
from rayresume.driver.driver import LEAVE_WITHIN, Driver
from rayresume.driver.progress import Progress
from rayresume.driver.revisions import FIRST_CONTACT, recorded_run
from rayresume.driver.run import ActiveRun, RunClient
from rayresume.driver.suitability import mismatch
from rayresume.errors import OwnershipError, ResumableError, StoreError, UsageError
from rayresume.inputs.admission import Admission
from rayresume.inputs.options import resolve
from rayresume.journal.format import ACTIVATIONS, result_of
from rayresume.journal.log import Log
from rayresume.journal.ownership import Run, RunFinder, home_of, remove
from rayresume.journal.reader import read_finished, read_run
from rayresume.journal.state import State
from rayresume.journal.upgrade import identity_under, parses_chats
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


@dataclass(frozen=True)
class CallSpec:
    """What a call is for."""

    options: Json
    inputs: str | None  # a digest of the inputs, or None if there is no end to them
    total: int | None
    run_dir: str | os.PathLike[str] | None = None
    take_over: bool = False
    streams: bool = False
    retain: float | None = None  # seconds for which results are kept; None: for good
    # The options of single requests. A bad one here refuses the whole call before any work, and does not fail alone.
    own_options: Sequence[Json] = ()
    code: Callable[[int], Json] | None = None  # each request's custom processors and criteria, if any has some
    about: Json = field(default_factory=dict)  # for run.json
    identity: Json = field(default_factory=dict)  # whatever else changes its answers
    # With this, a named run may be given other inputs. The function raises to refuse them. Otherwise it returns the
    # log's record of the change, or None if nothing has changed.
    revise: Callable[[Run, State], Json | None] | None = None
    is_background: bool = False  # Other calls' requests go first.
    # It takes run.json, a request's options and its result. It returns the error to commit with that result, if any.
    check_result: Callable[[Json, Options, Result], str | None] | None = None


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
        finder = self._finder(rules)
        self._store = open_store(default_store() if spec.run_dir is None else spec.run_dir, storage_options)

        # An existing run is checked, and its heartbeat watched, while the stages start.
        run = None
        self._revision: Json | None = None  # the log's record of a change to the inputs
        if spec.run_dir is not None:
            run = driver.background.wait(self._existing(finder))
        if run:
            if spec.revise:
                self._revision = spec.revise(run, run.state)
            is_done = run.state.closed == "done" and not self._revision
            self._check_provenance(run, is_done)
            if is_done:
                self._open_finished(run)
                return self

        if driver.fleet is None:
            driver.background.wait(finder.check_writable(self._store))
        driver.start()
        self._follow(rules)
        self._check_options()
        driver.background.wait(self._open(finder, run))
        self._follow(rules_of(self.run.fields))  # An unnamed run may turn out to be an old one.
        return self

    # Finding the run

    def _finder(self, rules: int) -> RunFinder:
        identity = self._identity(rules)
        about = {
            "model": self._driver.source.name,
            "total": self._spec.total,
            "local_time": datetime.now().isoformat(),
            "llguidance": version("llguidance"),
            **self._spec.about,
        }
        retry = Retrier(min(FIRST_CONTACT, self._driver.settings.store_timeout), quiet=True)
        return RunFinder(identity, about, retry)

    def _identity(self, rules: int) -> Json:
        """This call's identity, as a run under these rules records it."""
        spec = self._spec
        options = resolve(self._driver.defaults, spec.options, rules=rules).identity()
        identity = {**self._driver.identity, "inputs": spec.inputs, "options": options, **spec.identity}
        return identity_under(rules, identity)

    async def _existing(self, finder: RunFinder) -> Run | None:
        """The named run, if it has been begun."""
        if not await finder.retry(read_run, self._store):
            return None
        return await finder.named(self._store, any_inputs=bool(self._spec.revise))

    async def _adopt(self, finder: RunFinder) -> Run | None:
        """An unnamed run that an earlier driver left, and that these stages can go on with."""
        if self._spec.code:  # An unnamed run's identity leaves out the code, so the run may have had other code.
            return None
        finders = [finder]
        first_identity = self._identity(FIRST_RULES)
        if first_identity != finder.identity:
            finders.append(RunFinder(first_identity, finder.about, finder.retry))
        for searcher in finders:
            async with contextlib.aclosing(searcher.abandoned(self._store, self._driver.urls)) as runs:
                async for run in runs:
                    if await self._suits(run):
                        return run
        return None

    async def _suits(self, run: Run) -> bool:
        if run.fields["identity"] != self._identity(rules_of(run.fields)):
            return False
        if run.provenance is None:
            return True
        return await asyncio.to_thread(mismatch, self._driver, run.provenance, is_done=False) is None

    # Checks before any work

    def _check_provenance(self, run: Run, is_done: bool) -> None:
        if run.provenance is None:
            return
        change = mismatch(self._driver, run.provenance, is_done)
        if change:
            raise UsageError(
                f"{self._store.url} belongs to another call. Changed: {change} to resume, or use another run_dir."
            )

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

    # Claiming the run

    def _open_finished(self, run: Run) -> None:
        """A finished run is only read, so it needs no claim and no stages."""
        self.run = run
        self.before = run.state
        with contextlib.suppress(StoreError):  # Its driver may have died before it deleted these.
            self._store.delete(self._store.list(ACTIVATIONS))
        self.ended.set_result(None)

    async def _open(self, finder: RunFinder, existing: Run | None) -> None:
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        if self._spec.run_dir is None:
            run, journal = await self._claim_unnamed(finder, owner)
        else:
            run = existing or await finder.named(self._store)
            journal = await self._claim_named(finder, run, owner)
        self._driver.urls.add(run.store.url)
        journal.retry = Retrier(self._driver.settings.store_timeout)
        self.run = run
        self.before = journal.state.copy()
        self.journal = journal
        if journal.state.closed == "done":
            self.ended.set_result(None)
        else:
            self._begin(journal, owner)

    async def _claim_named(self, finder: RunFinder, run: Run, owner: Json) -> Log:
        spec = self._spec
        journal = await finder.claim(run, owner, spec.take_over, spec.retain, reopen=bool(self._revision))
        # The claim is one entry. If the log has grown by more, another driver was still at work when we read it.
        if spec.revise and journal.state.number > run.state.number + 1:
            self._revision = await asyncio.to_thread(spec.revise, run, journal.state)
        if self._revision and journal.state.closed != "done":
            await journal.commit([self._revision])
        return journal

    async def _claim_unnamed(self, finder: RunFinder, owner: Json) -> tuple[Run, Log]:
        run = await self._adopt(finder) or await finder.fresh(self._store)
        try:
            return run, await finder.claim(run, owner, retain=self._spec.retain)
        except OwnershipError:  # Another driver has adopted it first.
            run = await finder.fresh(self._store)
            return run, await finder.claim(run, owner, retain=self._spec.retain)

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

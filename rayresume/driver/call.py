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
from rayresume.journal.ownership import LATER_IDENTITY, Run, RunFinder, home_of, remove
from rayresume.journal.reader import read_finished, read_run
from rayresume.journal.state import State
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store, open_store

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
    """Another thread has told a call to stop. It leaves as a closed stream does."""


@dataclass(frozen=True)
class CallSpec:
    """What a call is for."""

    options: Json
    inputs: str | None  # a digest; None if there is no end to them
    total: int | None
    run_dir: str | os.PathLike[str] | None = None
    take_over: bool = False
    streams: bool = False
    retain: float | None = None  # seconds for which results are kept; None: for good
    own_options: Sequence[Json] = ()  # of single requests, to be refused before any work rather than fail alone
    code: Callable[[int], Json] | None = None  # each request's custom processors and criteria, if any has some
    about: Json = field(default_factory=dict)  # for run.json
    identity: Json = field(default_factory=dict)  # whatever else changes its answers
    # With this, a named run may be given other inputs. It refuses them, or returns the log's record of the change.
    revise: Callable[[Run, State], Json | None] | None = None
    is_background: bool = False  # other calls' requests go first
    # Given run.json, a request's options and its result, the error to commit with that result, if any.
    check_result: Callable[[Json, Options, Result], str | None] | None = None


def default_store() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("RAYRESUME_STORE") or str(Path(cache) / "rayresume" / "runs")


@cache
def _check_llguidance(recorded: str | None) -> None:
    if recorded not in (None, installed := version("llguidance")):
        log.warning(
            "This run began with llguidance %s, and goes on with %s. Its outputs stay valid, but may differ from those "
            "of a run with one version.",
            *(recorded, installed),
        )


class Call:
    """A context manager. Leaving it early commits what there is, and the same call later goes on from there."""

    run: Run
    before: State  # what the log held when this call took it
    journal: Log  # of a run that wasn't done; its state belongs to the driver's thread

    def __init__(self, driver: Driver, spec: CallSpec, on_event: Callable[[Event | None], None] | None = None):
        """`on_event` is called on the driver's thread, last with None. Without it, events come from `drive`."""
        self._driver, self._spec = driver, spec
        self._events: queue.SimpleQueue[Event | Abandoned | None] = queue.SimpleQueue()
        self._on_event = on_event or self._events.put
        self._progress = Progress(driver.settings.progress and not (spec.streams or spec.is_background))
        self._active_run: ActiveRun | None = None
        self._signals = signals.received
        self.ended: Future[None] = Future()

    def __enter__(self) -> Self:
        driver, spec = self._driver, self._spec
        rules = rules_of(recorded_run(spec.run_dir, driver.settings.storage_options))
        identity = self._identity(rules)
        about = {
            "model": driver.source.name,
            "total": spec.total,
            "local_time": datetime.now().isoformat(),
            "llguidance": version("llguidance"),
            **spec.about,
        }
        finder = RunFinder(identity, about, Retrier(min(FIRST_CONTACT, driver.settings.store_timeout), quiet=True))
        named = spec.run_dir is not None
        store = self._store = open_store(
            default_store() if spec.run_dir is None else spec.run_dir, driver.settings.storage_options
        )

        # An existing run is checked, and its heartbeat watched, while the stages start.
        run = driver.background.wait(self._existing(finder, store)) if named else None
        self._revision = spec.revise(run, run.state) if run and spec.revise else None
        is_done = run is not None and run.state.closed == "done" and not self._revision
        if run and run.provenance and (change := mismatch(driver, run.provenance, is_done)):
            raise UsageError(
                f"{store.url} belongs to another call. Changed: {change} to resume, or use another run_dir."
            )
        if run and is_done:
            self.run, self.before = run, run.state
            with contextlib.suppress(StoreError):  # its driver may have died before it got to this
                store.delete(store.list(ACTIVATIONS))
            self.ended.set_result(None)
            return self
        if driver.fleet is None:
            driver.background.wait(finder.check_writable(store))
        driver.start()
        self._follow(rules)
        self._processor.check_grammar(self._shared)
        if not spec.own_options and spec.total is not None:  # then every request has these options
            self._processor.check_generation_config(self._shared)
        for own in spec.own_options:
            self._processor.options(spec.options, own)
        driver.background.wait(self._open(finder, store, run))
        self._follow(rules_of(self.run.fields))  # an unnamed run may turn out to be an old one
        return self

    def _follow(self, rules: int) -> None:
        """Admit requests by these rules. A server's run never ends, so its new requests always get the latest."""
        self._processor = replace(self._driver.processor, rules=CURRENT_RULES if self._spec.total is None else rules)
        self._shared = self._processor.options(self._spec.options)

    async def _adopt(self, finder: RunFinder, store: Store) -> Run | None:
        """An unnamed run that an earlier driver left, and that these stages can go on with."""
        if self._spec.code:  # two calls with different code have one identity
            return None
        finders = [finder]
        first_identity = self._identity(FIRST_RULES)
        if first_identity != finder.identity:
            finders.append(RunFinder(first_identity, finder.about, finder.retry))
        for each in finders:
            async with contextlib.aclosing(each.abandoned(store, self._driver.urls)) as runs:
                async for run in runs:
                    if run.fields["identity"] == self._identity(rules_of(run.fields)) and await self._suits(run):
                        return run
        return None

    async def _suits(self, run: Run) -> bool:
        if run.provenance is None:
            return True
        return await asyncio.to_thread(mismatch, self._driver, run.provenance, is_done=False) is None

    def _identity(self, rules: int) -> Json:
        """This call's, as a run under these rules records it."""
        spec = self._spec
        options = resolve(self._driver.defaults, spec.options, rules=rules).identity()
        identity = {**self._driver.identity, "inputs": spec.inputs, "options": options, **spec.identity}
        left_out = LATER_IDENTITY if rules == FIRST_RULES else ()
        return {name: value for name, value in identity.items() if name not in left_out}

    async def _existing(self, finder: RunFinder, store: Store) -> Run | None:
        return await finder.named(store, bool(self._spec.revise)) if await finder.retry(read_run, store) else None

    async def _open(self, finder: RunFinder, store: Store, run: Run | None) -> None:
        driver, spec = self._driver, self._spec
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        if spec.run_dir is not None:
            run = run or await finder.named(store)
            journal = await finder.claim(run, owner, spec.take_over, spec.retain, reopen=bool(self._revision))
            if spec.revise and journal.state.number > run.state.number + 1:  # another driver was still at work
                self._revision = await asyncio.to_thread(spec.revise, run, journal.state)
            if self._revision and journal.state.closed != "done":
                await journal.commit([self._revision])
        else:
            run = await self._adopt(finder, store) or await finder.fresh(store)
            try:
                journal = await finder.claim(run, owner, retain=spec.retain)
            except OwnershipError:
                run = await finder.fresh(store)
                journal = await finder.claim(run, owner, retain=spec.retain)
        driver.urls.add(run.store.url)
        journal.retry = Retrier(driver.settings.store_timeout)
        self.run, self.before, self.journal = run, journal.state.copy(), journal
        if journal.state.closed == "done":
            self.ended.set_result(None)
        else:
            self._begin(journal, owner)

    def _begin(self, journal: Log, owner: Json) -> None:
        driver, spec = self._driver, self._spec
        assert driver.fleet is not None
        self._client = RunClient(
            on_result=lambda number, result: self._on_event(Finished(number, result)),
            on_chunk=self._on_event if spec.streams else None,
            on_set_aside=lambda number, reason: self._on_event(SetAside(number, reason)),
            on_status=self._progress.show,
            code=spec.code or (lambda _: {}),
            window=driver.window,
            owner=owner,
            is_background=spec.is_background,
            weight_stamps=driver.weight_stamps,
            check_result=partial(spec.check_result, self.run.fields) if spec.check_result else None,
        )
        self._active_run = active_run = ActiveRun(driver.fleet, driver.processor, self.run, journal, self._client)
        if driver.error:
            active_run.stop(driver.error)

        def end(task: "asyncio.Future[None]") -> None:
            del driver.active_runs[active_run]
            if error := ResumableError(CLOSED) if task.cancelled() else task.exception():
                self.ended.set_exception(error)
            else:
                self.ended.set_result(None)
            self._on_event(None)

        driver.active_runs[active_run] = spawn(active_run.run())
        driver.active_runs[active_run].add_done_callback(end)

    def stored(self) -> Iterator[Finished]:
        """The results that the run already had, in input order."""
        for record in read_finished(self.run.store, self.run.id, self.before):
            yield Finished(record["request"], result_of(record))

    def prepare(self, number: int, request: Request) -> Admission:
        """Tokenize a request and settle its options. This is the caller's work, not the engine's."""
        spec, fields = self._spec, self.run.fields
        # A job that release 0.1.0 began keeps reasoning in the text, in its later rows as in its first.
        parses_chats = "llguidance" in fields or fields["total"] is None
        admission = self._processor.admit(
            number, request, spec.options, self._shared, fields["seed"], self._now(), parses_chats
        )
        if admission.options and admission.options.constraint and fields["total"] is not None:
            _check_llguidance(fields.get("llguidance"))
        if spec.code and admission.options:
            return admission._replace(options=admission.options.model_copy(update=spec.code(number)))
        return admission

    def _now(self) -> datetime:
        """The time that a chat template sees. It is the run's start, except for a server, whose run never ends."""
        fields = self.run.fields
        if fields["total"] is None:
            return datetime.now()
        # Release 0.1.0 recorded only `created`.
        return (
            datetime.fromisoformat(at)
            if (at := fields.get("local_time"))
            else datetime.fromtimestamp(fields["created"])
        )

    def admit(self, admissions: Iterable[Admission]) -> None:
        """Hand over inputs that `before` wants, in order."""
        self._post(lambda active_run: active_run.admit(*admissions))

    def cancel(self, number: int) -> None:
        self._post(lambda active_run: active_run.cancel(number))

    def abandon(self) -> None:
        """From any thread: have `drive` raise `Abandoned`."""
        self._events.put(Abandoned())

    def _post(self, action: Callable[[ActiveRun], Any]) -> None:
        if self._active_run:
            self._driver.background.post(action, self._active_run)

    def drive(self, admissions: Iterable[Admission]) -> Iterator[Event]:
        """Run `admissions`, taking them only as fast as they finish, and the requests that were already live."""
        if self._active_run is None:
            return
        remaining, unanswered, more = iter(admissions), len(self.before.live), True
        while True:
            window = self._client.window = self._driver.window
            while more and (room := min(ADMIT_AT_ONCE, window - unanswered)) >= min(ADMIT_AT_ONCE, window // 2):
                self.admit(some := list(islice(remaining, room)))
                unanswered, more = unanswered + len(some), len(some) == room
                if not more:
                    self._post(ActiveRun.end_input)
            try:
                event = self._events.get(timeout=1)
            except queue.Empty:  # there may be more replicas by now
                continue
            if event is None:
                return self.ended.result()
            if isinstance(event, Abandoned):
                raise event
            unanswered -= not isinstance(event, Chunk)
            yield event

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.ended.done():
            self._post(ActiveRun.stop)
            with contextlib.suppress(Exception):
                self.ended.result(LEAVE_WITHIN)
        self._progress.close()
        url, closed = self.run.store.url, kind in (GeneratorExit, Abandoned)
        interrupted = isinstance(error, KeyboardInterrupt | SystemExit) or (closed and signals.received > self._signals)
        resumable = self.run.named or not self._spec.code
        if interrupted and resumable:
            saved = "saved" if self.ended.done() and not self.ended.exception() else "saved up to its last commit"
            log.warning("Interrupted. The run is %s in %s: repeat the same call to resume it.", saved, url)
        elif not self.run.named and (kind is None or closed or not resumable) and self.ended.done():
            with contextlib.suppress(StoreError):  # `rayresume clean` gets it later
                remove(home_of(self._store, self.run.fields["identity"]), url.rpartition("/")[2])
        self._driver.urls.discard(url)

"""One call's run, from the caller's thread: find it, claim it, feed it, and hear back."""

import asyncio
import contextlib
import logging
import os
import queue
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from rayresume.api import signals
from rayresume.api.driver import LEAVE_WITHIN, Driver
from rayresume.api.progress import Progress
from rayresume.core.admission import Admission
from rayresume.core.options import resolve
from rayresume.core.request import Chunk, Json, Request, Result
from rayresume.errors import OwnershipError, ResumableError, StoreError
from rayresume.journal.format import ACTIVATIONS, result_of
from rayresume.journal.log import Log
from rayresume.journal.ownership import Finder, Run, remove
from rayresume.journal.reader import read_finished, read_run
from rayresume.journal.retry import Patience
from rayresume.journal.state import State
from rayresume.journal.store import Store, open_store
from rayresume.runtime.background import CLOSED
from rayresume.runtime.session import Caller, Session
from rayresume.runtime.waiting import spawn

log = logging.getLogger("rayresume")

FIRST_CONTACT = 5.0  # seconds: a store that is out before the run has begun is more likely a mistake
HANDFUL = 64  # admissions handed to the loop at once


class Finished(NamedTuple):
    number: int
    result: Result


@dataclass(frozen=True)
class Order:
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


def default_store() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("RAYRESUME_STORE") or str(Path(cache) / "rayresume" / "runs")


class Call:
    """A context manager. Leaving it early commits what there is, and the same call later goes on from there."""

    run: Run
    before: State  # what the log held when this call took it
    journal: Log  # of a run that wasn't done; its state belongs to the driver's thread

    def __init__(self, driver: Driver, order: Order, hear: Callable[[Chunk | Finished | None], None] | None = None):
        """`hear` is called on the driver's thread, last with None. Without it, events come from `drive`."""
        self._driver, self._order = driver, order
        self._events: queue.SimpleQueue[Chunk | Finished | None] = queue.SimpleQueue()
        self._hear = hear or self._events.put
        self._window = 4 * driver.settings.max_live_requests
        self._progress = Progress(driver.settings.progress and not order.streams)
        self._session: Session | None = None
        self._signals = signals.received
        self.ended: Future[None] = Future()

    def __enter__(self) -> Self:
        driver, order = self._driver, self._order
        options = resolve(driver.defaults, order.options).to_json()
        identity = {**driver.identity, "inputs": order.inputs, "options": options}
        about = {"model": driver.source.name, "total": order.total, **order.about}
        finder = Finder(identity, about, Patience(min(FIRST_CONTACT, driver.settings.store_timeout), quiet=True))
        named = order.run_dir is not None
        store = open_store(default_store() if order.run_dir is None else order.run_dir, driver.settings.storage_options)

        self._home = finder.home(store)

        # An existing run is checked, and its heartbeat watched, while the stages start.
        run = driver.background.wait(self._existing(finder, store)) if named else None
        if run and run.state.closed == "done":
            self.run, self.before = run, run.state
            with contextlib.suppress(StoreError):  # its driver may have died before it got to this
                store.delete(store.list(ACTIVATIONS))
            self.ended.set_result(None)
            return self
        if driver.engine is None:
            driver.background.wait(finder.check_writable(store))
        driver.start()
        self._shared = driver.rules.options(order.options)
        for own in order.own_options:
            driver.rules.options(order.options, own)
        driver.background.wait(self._open(finder, store, run))
        return self

    async def _existing(self, finder: Finder, store: Store) -> Run | None:
        return await finder.named(store) if await finder.patience(read_run, store) else None

    async def _open(self, finder: Finder, store: Store, run: Run | None) -> None:
        driver, order = self._driver, self._order
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        if order.run_dir is not None:
            run = run or await finder.named(store)
            journal = await finder.claim(run, owner, order.take_over, order.retain)
        else:
            # Two calls with different code have one identity, so neither may go on with the other's tokens.
            run = await (finder.fresh(store) if order.code else finder.unnamed(store, driver.urls))
            try:
                journal = await finder.claim(run, owner, retain=order.retain)
            except OwnershipError:
                run = await finder.fresh(store)
                journal = await finder.claim(run, owner, retain=order.retain)
        driver.urls.add(run.store.url)
        journal.patience = Patience(driver.settings.store_timeout)
        self.run, self.before, self.journal = run, journal.state.copy(), journal
        if journal.state.closed == "done":
            self.ended.set_result(None)
        else:
            self._begin(journal, owner)

    def _begin(self, journal: Log, owner: Json) -> None:
        driver, order = self._driver, self._order
        assert driver.engine is not None
        caller = Caller(
            on_result=lambda number, result: self._hear(Finished(number, result)),
            on_chunk=self._hear if order.streams else None,
            on_status=self._progress.show,
            code=order.code or (lambda _: {}),
            window=self._window,
            owner=owner,
        )
        self._session = session = Session(driver.engine, driver.rules, self.run, journal, caller)
        if driver.error:
            session.stop(driver.error)

        def end(task: "asyncio.Future[None]") -> None:
            del driver.sessions[session]
            if error := ResumableError(CLOSED) if task.cancelled() else task.exception():
                self.ended.set_exception(error)
            else:
                self.ended.set_result(None)
            self._hear(None)

        driver.sessions[session] = spawn(session.run())
        driver.sessions[session].add_done_callback(end)

    def stored(self) -> Iterator[Finished]:
        """The results that the run already had, in input order."""
        for record in read_finished(self.run.store, self.run.id, self.before):
            yield Finished(record["request"], result_of(record))

    def prepare(self, number: int, request: Request) -> Admission:
        """Tokenize a request and settle its options. This is the caller's work, not the engine's."""
        order = self._order
        admission = self._driver.rules.admit(number, request, order.options, self._shared, self.run.fields["seed"])
        if order.code and admission.options:
            return admission._replace(options=admission.options.model_copy(update=order.code(number)))
        return admission

    def admit(self, admissions: Iterable[Admission]) -> None:
        """Hand over inputs that `before` wants, in order."""
        self._tell(lambda session: session.admit(*admissions))

    def cancel(self, number: int) -> None:
        self._tell(lambda session: session.cancel(number))

    def _tell(self, action: Callable[[Session], Any]) -> None:
        if self._session:
            self._driver.background.post(action, self._session)

    def drive(self, admissions: Iterable[Admission]) -> Iterator[Chunk | Finished]:
        """Run `admissions`, taking them only as fast as they finish, and the requests that were already live."""
        if self._session is None:
            return
        remaining, unanswered, more = iter(admissions), len(self.before.live), True
        while True:
            while more and (room := min(HANDFUL, self._window - unanswered)) >= min(HANDFUL, self._window // 2):
                self.admit(handful := list(islice(remaining, room)))
                unanswered, more = unanswered + len(handful), len(handful) == room
                if not more:
                    self._tell(Session.end_input)
            if (event := self._events.get()) is None:
                return self.ended.result()
            unanswered -= isinstance(event, Finished)
            yield event

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.ended.done():
            self._tell(Session.stop)
            with contextlib.suppress(Exception):
                self.ended.result(LEAVE_WITHIN)
        self._progress.close()
        url, closed = self.run.store.url, kind is GeneratorExit
        interrupted = isinstance(error, KeyboardInterrupt | SystemExit) or (closed and signals.received > self._signals)
        resumable = self.run.named or not self._order.code
        if interrupted and resumable:
            saved = "saved" if self.ended.done() and not self.ended.exception() else "saved up to its last commit"
            log.warning("Interrupted. The run is %s in %s: repeat the same call to resume it.", saved, url)
        elif not self.run.named and (kind is None or closed or not resumable) and self.ended.done():
            with contextlib.suppress(StoreError):  # `rayresume clean` gets it later
                remove(self._home, url.rpartition("/")[2])
        self._driver.urls.discard(url)

"""Adds HTTP requests to the server's run, and routes the outputs back. It runs on the server's event loop."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from rayresume.aio import now
from rayresume.driver.call import Call, Event, Finished, SetAside, default_store
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.driver import Driver
from rayresume.driver.settings import parse_settings
from rayresume.inputs.admission import Admission
from rayresume.journal.format import digest
from rayresume.serve import limits, unnamed
from rayresume.serve.batches.batches import BatchQueue
from rayresume.serve.batches.files import FileStore
from rayresume.serve.collector import OutputCollector
from rayresume.serve.config import ServerConfig
from rayresume.serve.errors import HttpError, error_of, unavailable
from rayresume.serve.generation import GenerationRequest, Preparer
from rayresume.serve.idempotency import ANSWERED, IdempotencyRecord, find_records, load_results
from rayresume.storage.store import Store, open_store

RETRY_WINDOW = 60.0  # seconds that a request with a key goes on without a client, so that a retry can join it
LARGE_BODY = 1 << 16  # bytes

T = TypeVar("T")


class RequestManager:
    """Owns the server's run, and knows which HTTP request each of the run's requests belongs to."""

    # These exist once the run is open.
    driver: Driver
    files: FileStore
    batches: BatchQueue

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.url: str | None = None  # the run's URL, once this server owns the run
        self.files_url: str | None = None  # where the server's files and batches are
        self.error: Exception | None = None
        self.num_sequences = 0  # It counts those that are running or waiting.
        self._call: Call
        self._preparer: Preparer
        self._opened = asyncio.Event()
        self._stopped = asyncio.Event()
        self._is_closing = False  # A closing server takes no new requests.
        self._events: deque[tuple[Event | None, int]] = deque()  # each with the number of the log's latest entry
        self._is_delivery_due = True  # It starts as True, so that events wait until the run is open.
        self._running: dict[int, OutputCollector] = {}  # by request number
        self._running_by_key: dict[str, OutputCollector] = {}
        self._finished_by_key: OrderedDict[str, IdempotencyRecord] = OrderedDict()  # The oldest is first.
        self._next_number = 0
        self._num_answering = 0  # HTTP requests whose response has not ended
        self._large_bodies = ThreadPoolExecutor(1, "large-bodies")

    @property
    def ready(self) -> bool:
        if self.url is None or self._is_closing:
            return False
        fleet = self.driver.fleet
        return fleet is not None and fleet.is_up and not self._call.journal.retry.trouble

    async def run(self) -> None:
        """Serve until `stop`, or until there is an `error`. Either way the run is left for the next server."""
        self._loop = asyncio.get_running_loop()
        cleanup = contextlib.ExitStack()
        try:
            records = await asyncio.to_thread(self._open, cleanup)
            await self._restore(records)
            await self._stopped.wait()
        except Exception as error:
            self.error = error
        self.stop()
        for collector in list(self._running.values()):
            collector.end(unavailable())
        # The call must see any error, because an unnamed run is removed only after a clean stop.
        error_type = type(self.error) if self.error else None
        await asyncio.to_thread(cleanup.__exit__, error_type, self.error, None)

    async def drain(self) -> None:
        """Take no new requests, and give those under way `drain_seconds` to be answered. Then stop."""
        self._is_closing = True
        deadline = now() + self.config.drain_seconds
        self._opened.set()
        while self._num_answering and now() < deadline and not self._stopped.is_set():
            await asyncio.sleep(0.05)
        self.stop()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Count an HTTP request as under way, so that `drain` waits for it."""
        self._num_answering += 1
        try:
            yield
        finally:
            self._num_answering -= 1

    async def opened(self) -> None:
        """Wait for the run, or raise if the server is stopping."""
        await self._opened.wait()
        if self._is_closing:
            raise unavailable()

    def stop(self) -> None:
        self._is_closing = True
        self._stopped.set()
        self._opened.set()

    def _open(self, cleanup: contextlib.ExitStack) -> list[IdempotencyRecord]:
        """Start the driver and open the run. Returns the requests with a key that the run already has."""
        config = self.config
        self.driver = Driver(config.model, parse_settings(config.settings), config.run_dir)
        cleanup.callback(self.driver.close)
        store = self._open_run(cleanup)
        self._preparer = Preparer(config, self.driver, self._call)
        self.files_url = store.url
        self.files = FileStore(store)
        self.batches = BatchQueue(self.driver, config, store, self.files)
        cleanup.callback(self.batches.close)
        return find_records(self._call.journal, self._call.before)

    def _open_run(self, cleanup: contextlib.ExitStack) -> Store:
        """Open the run, and return the store for files and batches."""
        config = self.config
        spec = CallSpec(
            options=config.options,
            inputs=None,
            total=None,
            run_dir=config.run_dir,
            take_over=config.take_over,
            streams=True,
            retain=config.keep_seconds,
        )
        root = None
        if config.run_dir is None:
            root = open_store(default_store(), self.driver.settings.storage_options)
            spec = replace(spec, identity=unnamed.key_identity(root, config.api_key))
        self._call = Call(self.driver, spec, self._on_event)
        cleanup.enter_context(self._call)
        if root is None:
            return self._call.run.store
        return unnamed.claim_shelf(root, self._call.run)

    async def _restore(self, records: list[IdempotencyRecord]) -> None:
        """Take up the requests that the previous server left, and then let new ones in."""
        before = self._call.before
        for record in records:
            if len(record.entries) == record.num_prompts:
                self._remember(record, since=record.created + 1)
                continue
            collector = await self._load(record)
            if collector:
                collector.sequences = record.num_prompts
                self._register(collector)
                self._await_retry(collector)
        # No client can ask again for a request that has no key.
        for number in before.live.keys() - self._running.keys():
            self._call.cancel(number)
        self._next_number = before.cursor
        self.url = self._call.run.store.url
        self._deliver()
        self._opened.set()

    # Requests

    async def in_thread(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Parse or tokenize off the event loop. Large bodies share one thread, so that they can't take them all."""
        executor = self._large_bodies if body_bytes > LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def submit(self, request: GenerationRequest, cleanup: contextlib.ExitStack) -> OutputCollector:
        """Start a request, or find the one that it repeats. The caller counts as a client until `cleanup` closes."""
        await self.opened()
        record = _new_record(request)
        collector = await self._find(record)
        if collector is None:
            collector = await self._start(request, record, cleanup)
        collector.clients += 1
        if collector.deadline:
            collector.deadline.cancel()
        cleanup.callback(self._on_disconnect, collector)
        return collector

    async def _start(
        self, request: GenerationRequest, record: IdempotencyRecord, cleanup: contextlib.ExitStack
    ) -> OutputCollector:
        self._check_capacity(record.num_prompts)
        await self._fleet_started()
        client_left = threading.Event()
        cleanup.callback(client_left.set)
        admissions, sequences = await self.in_thread(
            request.body_bytes, lambda: self._preparer.prepare(request, record, client_left)
        )
        # A retry with the same key may have been admitted in the meantime.
        collector = await self._find(record)
        if collector is None:
            collector = OutputCollector(record, sequences)
            self._admit(collector, admissions)
        return collector

    async def _fleet_started(self) -> None:
        """Wait for the fleet. Until it has started, the size of the KV cache is unknown."""
        while not (self.driver.fleet and self.driver.fleet.started.is_set()):
            self._check_open()
            await asyncio.sleep(0.1)

    async def _find(self, asked: IdempotencyRecord) -> OutputCollector | None:
        """The collector of an earlier request with the same key, whether it is running or finished."""
        while True:
            collector = self._running_by_key.get(asked.key)
            if collector:
                _check_same_body(collector.record, asked)
                return collector
            record = self._finished_by_key.get(asked.key)
            if record is None or record.expires < time.time():
                return None
            _check_same_body(record, asked)
            collector = await self._load(record)
            if collector:
                return collector
            # The journal has dropped its answers. Look again, as a retry may have started while they were being read.
            record.expires = 0

    async def _load(self, record: IdempotencyRecord) -> OutputCollector | None:
        """A collector with the record's stored answers, or None if any of them has expired."""
        loading = self.driver.background.submit(load_results(self._call.journal, record))
        results = await asyncio.wrap_future(loading)
        if len(results) != len(record.entries):
            return None
        collector = OutputCollector(record)
        collector.replay(results)
        return collector

    def _admit(self, collector: OutputCollector, admissions: list[Admission]) -> None:
        self._check_open()
        self._check_capacity(collector.sequences)
        first = self._next_number
        self._next_number += len(admissions)
        collector.record.first = first
        self._register(collector)
        self._call.admit([admission._replace(number=first + admission.number) for admission in admissions])

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise unavailable()

    def _check_capacity(self, sequences: int) -> None:
        most = self.config.max_sequences
        limits.check_sequences(sequences, most)
        if self.num_sequences + sequences > most:
            raise HttpError(429, f"The server is full: it takes {most} sequences at a time.", code="server_full")

    def _register(self, collector: OutputCollector) -> None:
        record = collector.record
        for number in record.numbers:
            if number not in record.entries:
                self._running[number] = collector
        self.num_sequences += collector.sequences
        if record.body:
            self._running_by_key[record.key] = collector

    def _on_disconnect(self, collector: OutputCollector) -> None:
        collector.clients -= 1
        if collector.clients or collector.ended:
            return
        if collector.record.body:  # It has a key, so a retry can find it.
            self._await_retry(collector)
        else:
            self._remove(collector)

    def _await_retry(self, collector: OutputCollector) -> None:
        collector.deadline = self._loop.call_later(RETRY_WINDOW, self._on_no_retry, collector)

    def _on_no_retry(self, collector: OutputCollector) -> None:
        if self.ready:
            self._remove(collector)
        else:  # A client may be waiting for the server to be ready before it retries.
            self._await_retry(collector)

    def _remove(self, collector: OutputCollector) -> None:
        """Forget a request, and cancel its prompts that are still running."""
        for number in collector.record.numbers:
            was_running = self._running.pop(number, None) is not None
            if was_running and not self._stopped.is_set():
                self._call.cancel(number)
        self.num_sequences -= collector.sequences
        self._running_by_key.pop(collector.record.key, None)
        if collector.deadline:
            collector.deadline.cancel()

    def _remember(self, record: IdempotencyRecord, since: float) -> None:
        """Keep a finished request for retries, and forget those that have expired."""
        record.expires = since + self.config.keep_seconds
        self._finished_by_key[record.key] = record
        self._finished_by_key.move_to_end(record.key)
        while self._finished_by_key:
            oldest = next(iter(self._finished_by_key.values()))
            if oldest.expires >= time.time():
                break
            self._finished_by_key.popitem(last=False)

    # Outputs

    def _on_event(self, event: Event | None) -> None:
        """This runs on the driver's thread. It wakes the server's loop once for all the events of a step.

        The event None says that the run has ended.
        """
        self._events.append((event, self._call.journal.state.number))
        if not self._is_delivery_due:
            self._is_delivery_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_delivery_due = False
        while self._events:
            event, entry = self._events.popleft()
            if event is None:
                self._on_run_ended()
            elif isinstance(event, Finished):
                self._finish(event, entry)
            elif isinstance(event, SetAside):
                self._give_up(event)
            elif not event.error and event.index in self._running:
                self._running[event.index].add(event)

    def _on_run_ended(self) -> None:
        if not self._stopped.is_set():
            error = self._call.ended.exception()
            if isinstance(error, Exception):
                self.error = error
        self.stop()

    def _give_up(self, event: SetAside) -> None:
        """Fail and cancel a request that was set aside, as no later server would have a client for it.

        A retry of it starts over.
        """
        collector = self._running.get(event.number)
        if collector:
            collector.end(HttpError(500, f"The request failed: {event.reason}"))
            self._remove(collector)

    def _finish(self, event: Finished, entry: int) -> None:
        number, result = event
        collector = self._running.pop(number, None)
        if collector is None:
            return
        if result.finish_reason in ANSWERED and not result._invalid_output:
            collector.record.entries[number] = entry
            collector.finish(number, result)
        else:
            collector.end(error_of(result))
        if collector.ended:
            self._remove(collector)
            if collector.record.body and not collector.error:
                self._remember(collector.record, since=time.time())


def _new_record(request: GenerationRequest) -> IdempotencyRecord:
    if request.key is None:
        key = secrets.token_hex(16)
        body = ""
    else:
        key = digest(request.key)[:32]
        body = digest(request.body)[:16]
    return IdempotencyRecord(key=key, body=body, created=int(time.time()), num_prompts=len(request.prompts))


def _check_same_body(earlier: IdempotencyRecord, asked: IdempotencyRecord) -> None:
    if earlier.body != asked.body:
        raise HttpError(422, "This Idempotency-Key has been used with another body.", code="idempotency_key_reused")

"""Adds HTTP requests to the server's run, and routes the outputs back. It runs on the server's event loop."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from rayresume.aio import now
from rayresume.core.options import Options
from rayresume.core.request import Json, Prompt, Request
from rayresume.core.validation import FieldError
from rayresume.driver.call import Call, CallSpec, Event, Finished, SetAside, default_store
from rayresume.driver.driver import Driver
from rayresume.driver.settings import parse_settings
from rayresume.errors import ErrorCode, UsageError
from rayresume.inputs.admission import Admission
from rayresume.journal.format import digest
from rayresume.serve import limits, unnamed
from rayresume.serve.batches.batches import BatchQueue
from rayresume.serve.batches.files import FileStore
from rayresume.serve.collector import HttpError, OutputCollector
from rayresume.serve.config import ServerConfig
from rayresume.serve.idempotency import ANSWERED, IdempotencyRecord, find_records, load_results
from rayresume.storage.store import Store, open_store

RETRY_WINDOW = 60.0  # seconds that a request with a key goes on without a client, so that a retry can join it
LARGE_BODY = 1 << 16  # bytes

T = TypeVar("T")


class GenerationRequest(NamedTuple):
    """An OpenAI or Triton request, in the form that they share."""

    prompts: Sequence[Prompt]
    options: Json
    field: str  # the body's name for the prompts
    body: Any  # what a retry must repeat
    copies: int = 1  # of each output in the response
    key: str | None = None
    body_bytes: int = 0


class RequestManager:
    driver: Driver
    files: FileStore
    batches: BatchQueue

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.url: str | None = None  # of the run, once this server owns it
        self.files_url: str | None = None  # where its files and batches are
        self.error: Exception | None = None
        self.num_sequences = 0  # running or waiting
        self._call: Call
        self._opened, self._stopped = asyncio.Event(), asyncio.Event()
        self._events: deque[tuple[Event | None, int]] = deque()
        self._is_delivering = True  # until the run is open, events wait
        self._running: dict[int, OutputCollector] = {}  # by request number
        self._running_by_key: dict[str, OutputCollector] = {}
        self._finished_by_key: OrderedDict[str, IdempotencyRecord] = OrderedDict()
        self._next_number = self._num_answering = 0
        self._is_closing = False  # it takes no new requests
        self._large_bodies = ThreadPoolExecutor(1, "large-bodies")

    @property
    def ready(self) -> bool:
        if self.url is None or self._is_closing or (fleet := self.driver.fleet) is None:
            return False
        return fleet.is_up and not self._call.journal.retry.trouble

    async def run(self) -> None:
        """Serve until `stop`, or until there is an `error`. Either way the run is left for the next server."""
        self._loop, cleanup = asyncio.get_running_loop(), contextlib.ExitStack()
        try:
            await self._restore(await asyncio.to_thread(self._open, cleanup))
            await self._stopped.wait()
        except Exception as error:
            self.error = error
        self.stop()
        for collector in list(self._running.values()):
            collector.end(_unavailable())
        # An unnamed run is removed only after a clean stop. Its files and batches stay.
        await asyncio.to_thread(cleanup.__exit__, type(self.error) if self.error else None, self.error, None)

    async def drain(self) -> None:
        """Take no new requests, and give those under way `drain_seconds` to be answered. Then stop."""
        self._is_closing, deadline = True, now() + self.config.drain_seconds
        self._opened.set()
        while self._num_answering and now() < deadline and not self._stopped.is_set():
            await asyncio.sleep(0.05)
        self.stop()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        self._num_answering += 1
        try:
            yield
        finally:
            self._num_answering -= 1

    async def opened(self) -> None:
        """Wait for the run, or raise if the server is stopping."""
        await self._opened.wait()
        if self._is_closing:
            raise _unavailable()

    def stop(self) -> None:
        self._is_closing = True
        self._stopped.set()
        self._opened.set()

    def _open(self, cleanup: contextlib.ExitStack) -> list[IdempotencyRecord]:
        config = self.config
        self.driver = Driver(config.model, parse_settings(config.settings), config.run_dir)
        cleanup.callback(self.driver.close)
        store = self._open_run(cleanup)
        self.files_url = store.url
        self.files = FileStore(store)
        self.batches = BatchQueue(self.driver, config, store, self.files)
        cleanup.callback(self.batches.close)
        return find_records(self._call.journal, self._call.before)

    def _open_run(self, cleanup: contextlib.ExitStack) -> Store:
        """Returns the place for files and batches."""
        config = self.config
        spec = CallSpec(config.options, None, None, config.run_dir, config.take_over, True, config.keep_seconds)
        root = None
        if config.run_dir is None:
            root = open_store(default_store(), self.driver.settings.storage_options)
            spec = replace(spec, identity=unnamed.key_identity(root, config.api_key))
        self._call = Call(self.driver, spec, self._on_event)
        cleanup.enter_context(self._call)
        return self._call.run.store if root is None else unnamed.claim_shelf(root, self._call.run)

    async def _restore(self, records: list[IdempotencyRecord]) -> None:
        before = self._call.before
        for record in records:
            if len(record.entries) == record.num_prompts:
                self._remember(record, since=record.created + 1)
            elif collector := await self._load(record):
                collector.sequences = record.num_prompts
                self._register(collector)
                self._await_retry(collector)
        for number in before.live.keys() - self._running.keys():  # without a key, no client can ask for these again
            self._call.cancel(number)
        self._next_number, self.url = before.cursor, self._call.run.store.url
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
        key, body = secrets.token_hex(16), ""
        if request.key is not None:
            key, body = digest(request.key)[:32], digest(request.body)[:16]
        record = IdempotencyRecord(key, body, int(time.time()), len(request.prompts))
        if (collector := await self._find(record)) is None:
            self._check_capacity(record.num_prompts)
            await self._fleet_started()
            cleanup.callback((left := threading.Event()).set)
            admissions, sequences = await self.in_thread(
                request.body_bytes, lambda: self._prepare(request, record, left)
            )
            # A retry may have got here first.
            collector = await self._find(record) or self._admit(OutputCollector(record, sequences), admissions)
        collector.clients += 1
        if collector.deadline:
            collector.deadline.cancel()
        cleanup.callback(self._on_disconnect, collector)
        return collector

    async def _fleet_started(self) -> None:
        """Until then, the size of the KV cache is unknown."""
        while not (self.driver.fleet and self.driver.fleet.started.is_set()):
            self._check_open()
            await asyncio.sleep(0.1)

    async def _find(self, asked: IdempotencyRecord) -> OutputCollector | None:
        while True:
            collector = self._running_by_key.get(asked.key)
            record = collector.record if collector else self._finished_by_key.get(asked.key)
            if record is None or (collector is None and record.expires < time.time()):
                return None
            if record.body != asked.body:
                message = "This Idempotency-Key has been used with another body."
                raise HttpError(422, message, code="idempotency_key_reused")
            if collector := collector or await self._load(record):
                return collector
            record.expires = 0

    async def _load(self, record: IdempotencyRecord) -> OutputCollector | None:
        results = await asyncio.wrap_future(self.driver.background.submit(load_results(self._call.journal, record)))
        (collector := OutputCollector(record)).replay(results)
        return collector if len(results) == len(record.entries) else None

    def _prepare(
        self, request: GenerationRequest, record: IdempotencyRecord, left: threading.Event
    ) -> tuple[list[Admission], int]:
        """Check and tokenize the prompts, unless the client has `left`. Also returns the number of sequences."""
        processor, options = self.driver.processor, self._options(request.options)
        sequences = record.num_prompts * options.width
        limits.check_sequences(sequences * request.copies, self.config.max_sequences)
        limits.check_options(request.options, options, sequences, processor.shape.vocab_size)
        processor.check_grammar(options)
        admissions, prompt_tokens = [], 0
        for part, prompt in enumerate(request.prompts):
            if left.is_set():
                raise asyncio.CancelledError
            limits.check_prompt(request.field, prompt, processor.max_model_len)
            # The seed is derived from this id, so a retry that has to start over draws the same tokens.
            admission = self._call.prepare(part, Request(prompt, f"{record.key}-{part}", **request.options))
            if admission.error:
                raise FieldError(f"Invalid {request.field}. {admission.error}", request.field)
            self._check_fits(request.field, admission, limited=options.max_new_tokens is not None)
            prompt_tokens += len(admission.prompt)
            limits.check_prompt_scores(prompt_tokens, options, request.copies)
            admissions.append(admission._replace(id=record.id(part)))
        return admissions, sequences

    def _check_fits(self, field: str, admission: Admission, limited: bool) -> None:
        """A request with no limit of its own usually ends long before the model's, so only its prompt must fit."""
        assert admission.options and self.driver.fleet
        length = self.driver.processor.prompt_length(admission.prompt, admission.options)
        max_length = length + ((admission.options.max_new_tokens or 0) if limited else 0)
        if reason := self.driver.fleet.shortfall(length, admission.options, max_length):
            raise FieldError(f"The request is too large for this server. {reason}", field)

    def _options(self, given: Json) -> Options:
        """An error names the first option at fault that the client sent, and never one of the server's own."""
        try:
            return self.driver.processor.options(self.config.options, given)
        except FieldError as error:
            sent = [name for name in (error.field, *error.others) if name in given]
            raise FieldError(str(error), sent[0] if sent else None) from None
        except UsageError as error:
            raise FieldError(str(error)) from None

    def _admit(self, collector: OutputCollector, admissions: list[Admission]) -> OutputCollector:
        self._check_open()
        self._check_capacity(collector.sequences)
        first = collector.record.first = self._next_number
        self._next_number += len(admissions)
        self._register(collector)
        self._call.admit([admission._replace(number=first + admission.number) for admission in admissions])
        return collector

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise _unavailable()

    def _check_capacity(self, sequences: int) -> None:
        limits.check_sequences(sequences, self.config.max_sequences)
        if self.num_sequences + sequences > (most := self.config.max_sequences):
            raise HttpError(429, f"The server is full: it takes {most} sequences at a time.", code="server_full")

    def _register(self, collector: OutputCollector) -> None:
        record = collector.record
        self._running |= {number: collector for number in record.numbers if number not in record.entries}
        self.num_sequences += collector.sequences
        if record.body:
            self._running_by_key[record.key] = collector

    def _on_disconnect(self, collector: OutputCollector) -> None:
        collector.clients -= 1
        if not (collector.clients or collector.ended):
            (self._await_retry if collector.record.body else self._remove)(collector)

    def _await_retry(self, collector: OutputCollector) -> None:
        collector.deadline = self._loop.call_later(
            RETRY_WINDOW, lambda: (self._remove if self.ready else self._await_retry)(collector)
        )

    def _remove(self, collector: OutputCollector) -> None:
        """Forget a request, and cancel its prompts that are still running."""
        for number in collector.record.numbers:
            if self._running.pop(number, None) and not self._stopped.is_set():
                self._call.cancel(number)
        self.num_sequences -= collector.sequences
        self._running_by_key.pop(collector.record.key, None)
        if collector.deadline:
            collector.deadline.cancel()

    def _remember(self, record: IdempotencyRecord, since: float) -> None:
        record.expires = since + self.config.keep_seconds
        self._finished_by_key[record.key] = record
        self._finished_by_key.move_to_end(record.key)
        while self._finished_by_key and next(iter(self._finished_by_key.values())).expires < time.time():
            self._finished_by_key.popitem(last=False)

    # Outputs

    def _on_event(self, event: Event | None) -> None:
        """On the driver's thread. The server's loop is woken once for a whole step's events."""
        self._events.append((event, self._call.journal.state.number))
        if not self._is_delivering:
            self._is_delivering = True
            with contextlib.suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_delivering = False
        while self._events:
            event, entry = self._events.popleft()
            if event is None:
                if not self._stopped.is_set() and isinstance(error := self._call.ended.exception(), Exception):
                    self.error = error
                self.stop()
            elif isinstance(event, Finished):
                self._finish(event, entry)
            elif isinstance(event, SetAside):
                self._give_up(event)
            elif not event.error and (collector := self._running.get(event.index)):
                collector.add(event)

    def _give_up(self, event: SetAside) -> None:
        """No later server would have a client for it, so it is cancelled. A retry starts over."""
        if collector := self._running.get(event.number):
            collector.end(HttpError(500, f"The request failed: {event.reason}"))
            self._remove(collector)

    def _finish(self, event: Finished, entry: int) -> None:
        number, result = event
        if (collector := self._running.pop(number, None)) is None:
            return
        if invalid := result._invalid_output:
            written = invalid.text or " ".join(call["function"]["arguments"] for call in invalid.tool_calls or ())
            collector.end(HttpError(500, f"{result.error} The model wrote: {written}", code="invalid_output"))
        elif result.finish_reason in ANSWERED:
            collector.record.entries[number] = entry
            collector.finish(number, result)
        elif result._error_code is ErrorCode.NO_TOKEN:
            collector.end(HttpError(400, str(result.error)))
        else:
            collector.end(HttpError(500, f"The request failed: {(result.error or 'cancelled').splitlines()[0]}"))
        if collector.ended:
            self._remove(collector)
            if collector.record.body and not collector.error:
                self._remember(collector.record, since=time.time())


def _unavailable() -> HttpError:
    return HttpError(503, "The server is stopping or restarting. Send the request again.", code="unavailable")

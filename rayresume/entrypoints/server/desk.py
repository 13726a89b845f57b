"""A server's one open-ended run: requests in, tickets out. All of it happens on the server's event loop."""

import asyncio
import contextlib
import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from rayresume.core.admission import Admission
from rayresume.core.fields import FieldError
from rayresume.core.request import Chunk, Json, Prompt, Request
from rayresume.entrypoints.call import Call, CallSpec, Finished
from rayresume.entrypoints.driver import Driver
from rayresume.entrypoints.server.config import Config
from rayresume.entrypoints.server.receipts import ANSWERED, Receipt, recall, survey
from rayresume.entrypoints.server.ticket import Refusal, Ticket
from rayresume.entrypoints.settings import settle
from rayresume.errors import UsageError
from rayresume.journal.format import digest

GRACE = 60.0  # seconds that a keyed request goes on with no client, for the retry to find it


class Ask(NamedTuple):
    """An HTTP request in any dialect."""

    prompts: Sequence[Prompt]
    options: Json
    field: str  # the body's name for the prompts
    body: Any  # what a retry must repeat
    key: str | None = None


class Desk:
    driver: Driver

    def __init__(self, config: Config) -> None:
        self.config = config
        self.url: str | None = None  # of the run, once it is ours
        self.error: Exception | None = None
        self._call: Call
        self._opened, self._over = asyncio.Event(), asyncio.Event()
        self._heard: deque[tuple[Chunk | Finished | None, int]] = deque()
        self._draining = True  # until the run is open, events wait
        self._live: dict[int, Ticket] = {}  # by request number
        self._keyed: dict[str, Ticket] = {}
        self._kept: OrderedDict[str, Receipt] = OrderedDict()
        self._next = self._sequences = 0

    @property
    def ready(self) -> bool:
        if self.url is None or self._over.is_set() or (engine := self.driver.engine) is None:
            return False
        return engine.started.is_set() and not engine.supervisor.waiting_for and not self._call.journal.retry.trouble

    @property
    def busy(self) -> int:
        """The sequences that are running or waiting."""
        return self._sequences

    async def run(self) -> None:
        """Serve until `stop`, or until there is an `error`. Either way the run is left for the next server."""
        self._loop, held = asyncio.get_running_loop(), contextlib.ExitStack()
        try:
            await self._restore(await asyncio.to_thread(self._open, held))
            await self._over.wait()
        except Exception as error:
            self.error = error
        self.stop()
        for ticket in list(self._live.values()):
            ticket.end(_unavailable())
        # An unnamed run is removed only after a clean stop.
        await asyncio.to_thread(held.__exit__, type(self.error) if self.error else None, self.error, None)

    def stop(self) -> None:
        self._over.set()
        self._opened.set()

    def _open(self, held: contextlib.ExitStack) -> list[Receipt]:
        config = self.config
        self.driver = held.enter_context(contextlib.closing(Driver(config.model, settle(config.settings))))
        order = CallSpec(config.options, None, None, config.run_dir, config.take_over, True, config.keep_seconds)
        self._call = Call(self.driver, order, self._hear)
        held.enter_context(self._call)
        return survey(self._call.journal, self._call.before)

    async def _restore(self, receipts: list[Receipt]) -> None:
        before = self._call.before
        for receipt in receipts:
            if len(receipt.entries) == receipt.parts:
                self._keep(receipt, since=receipt.created + 1)
            elif ticket := await self._recall(receipt):
                ticket.sequences = receipt.parts
                self._enter(ticket)
                self._linger(ticket)
        for number in before.live.keys() - self._live.keys():  # nobody can ask for these again
            self._call.cancel(number)
        self._next, self.url = before.cursor, self._call.run.store.url
        self._drain()
        self._opened.set()

    # Requests

    async def take(self, ask: Ask, held: contextlib.ExitStack) -> Ticket:
        """The ticket for a request, new or repeated. The caller is its listener until `held` closes."""
        await self._opened.wait()
        self._check_open()
        key, body = (secrets.token_hex(16), "") if ask.key is None else (digest(ask.key)[:32], digest(ask.body)[:16])
        receipt = Receipt(key, body, int(time.time()), len(ask.prompts))
        if (ticket := await self._find(receipt)) is None:
            self._check_room(receipt.parts)
            admissions, sequences = await asyncio.to_thread(self._prepare, ask, receipt)
            # A retry may have got here first.
            ticket = await self._find(receipt) or self._admit(Ticket(receipt, sequences), admissions)
        ticket.listeners += 1
        if ticket.deadline:
            ticket.deadline.cancel()
        held.callback(self._leave, ticket)
        return ticket

    async def _find(self, asked: Receipt) -> Ticket | None:
        while True:
            ticket = self._keyed.get(asked.key)
            receipt = ticket.receipt if ticket else self._kept.get(asked.key)
            if receipt is None or (ticket is None and receipt.expires < time.time()):
                return None
            if receipt.body != asked.body:
                message = "This Idempotency-Key has been used with another body."
                raise Refusal(422, message, code="idempotency_key_reused")
            if ticket := ticket or await self._recall(receipt):
                return ticket
            receipt.expires = 0

    async def _recall(self, receipt: Receipt) -> Ticket | None:
        results = await asyncio.wrap_future(self.driver.background.submit(recall(self._call.journal, receipt)))
        (ticket := Ticket(receipt)).replay(results)
        return ticket if len(results) == len(receipt.entries) else None

    def _prepare(self, ask: Ask, receipt: Receipt) -> tuple[list[Admission], int]:
        try:
            options = self.driver.processor.options(self.config.options, ask.options)
        except UsageError as error:
            raise FieldError(str(error), next((name for name in ask.options if name in str(error)), None)) from None
        admissions = []
        for part, prompt in enumerate(ask.prompts):
            # The seed comes of this id, so a retry that has to start over draws the same tokens.
            admission = self._call.prepare(part, Request(prompt, f"{receipt.key}-{part}", **ask.options))
            if admission.error:
                raise FieldError(f"Invalid {ask.field}. {admission.error}", ask.field)
            admissions.append(admission._replace(id=receipt.id(part)))
        return admissions, receipt.parts * max(options.num_beams, options.num_return_sequences)

    def _admit(self, ticket: Ticket, admissions: list[Admission]) -> Ticket:
        self._check_open()
        self._check_room(ticket.sequences)
        first = ticket.receipt.first = self._next
        self._next += len(admissions)
        self._enter(ticket)
        self._call.admit([admission._replace(number=first + admission.number) for admission in admissions])
        return ticket

    def _check_open(self) -> None:
        if self._over.is_set():
            raise _unavailable()

    def _check_room(self, sequences: int) -> None:
        most = self.config.max_sequences
        if sequences > most:
            raise Refusal(400, f"The request asks for {sequences} sequences, and this server takes {most} at most.")
        if self._sequences + sequences > most:
            raise Refusal(429, f"The server is full: it takes {most} sequences at a time.", code="server_full")

    def _enter(self, ticket: Ticket) -> None:
        receipt = ticket.receipt
        self._live |= {number: ticket for number in receipt.numbers if number not in receipt.entries}
        self._sequences += ticket.sequences
        if receipt.body:
            self._keyed[receipt.key] = ticket

    def _leave(self, ticket: Ticket) -> None:
        ticket.listeners -= 1
        if not (ticket.listeners or ticket.ended):
            (self._linger if ticket.receipt.body else self._retire)(ticket)

    def _linger(self, ticket: Ticket) -> None:
        ticket.deadline = self._loop.call_later(GRACE, lambda: (self._retire if self.ready else self._linger)(ticket))

    def _retire(self, ticket: Ticket) -> None:
        """Forget a ticket, and cancel whatever it still has running."""
        for number in ticket.receipt.numbers:
            if self._live.pop(number, None) and not self._over.is_set():
                self._call.cancel(number)
        self._sequences -= ticket.sequences
        self._keyed.pop(ticket.receipt.key, None)
        if ticket.deadline:
            ticket.deadline.cancel()

    def _keep(self, receipt: Receipt, since: float) -> None:
        receipt.expires = since + self.config.keep_seconds
        self._kept[receipt.key] = receipt
        self._kept.move_to_end(receipt.key)
        while self._kept and next(iter(self._kept.values())).expires < time.time():
            self._kept.popitem(last=False)

    # What comes back

    def _hear(self, event: Chunk | Finished | None) -> None:
        """On the driver's thread. The server's loop is woken once for a whole step's events."""
        self._heard.append((event, self._call.journal.state.number))
        if not self._draining:
            self._draining = True
            with contextlib.suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._draining = False
        while self._heard:
            event, entry = self._heard.popleft()
            if event is None:
                if not self._over.is_set() and isinstance(error := self._call.ended.exception(), Exception):
                    self.error = error
                self.stop()
            elif isinstance(event, Finished):
                self._finish(event, entry)
            elif not event.error and (ticket := self._live.get(event.index)):
                ticket.grow(event)

    def _finish(self, event: Finished, entry: int) -> None:
        number, result = event
        if (ticket := self._live.pop(number, None)) is None:
            return
        if result.finish_reason in ANSWERED:
            ticket.receipt.entries[number] = entry
            ticket.finish(number, result)
        else:
            ticket.end(Refusal(500, f"The request failed: {(result.error or 'cancelled').splitlines()[0]}"))
        if ticket.ended:
            self._retire(ticket)
            if ticket.receipt.body and not ticket.refusal:
                self._keep(ticket.receipt, since=time.time())


def _unavailable() -> Refusal:
    return Refusal(503, "The server is stopping or restarting. Send the request again.", code="unavailable")

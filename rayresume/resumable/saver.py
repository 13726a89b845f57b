"""When records are saved, and the last check before they are."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from rayresume.errors import StoreError
from rayresume.resumable.policy import MIB
from rayresume.resumable.records import Record, Shelf
from rayresume.resumable.snapshot import Surroundings
from rayresume.resumable.weights import Weights

log = logging.getLogger("rayresume")

COPY_BYTES_PER_SECOND = 4 * MIB
MOST_UNSAVED_BYTES = 1024 * MIB
PAUSE_AFTER_FAILURE = 30.0
MOST_UNSEALED_SECONDS = 10.0


class Saver:
    """May be called from any thread, and from a signal handler."""

    def __init__(self, model: nn.Module, shelf: Shelf, every: float) -> None:
        self.shelf = shelf
        self.surroundings = Surroundings()
        self.epoch = 0
        """Moves when something has changed behind the snapshots' back. A call that spans a move is not recorded."""
        self._model = model
        self._every = every
        self._last_save = self._last_seal = time.monotonic()
        self._next_attempt = 0.0
        self._unaudited: list[str] = []
        self._reached: set[int] = set()  # The modules of the calls that are not sealed yet.
        self._in_full: dict[str, str] | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._busy = False
        self._deferred: list[Callable[[], None]] = []

    def add(self, address: str, record: Record, modules: set[int], seconds: float, epoch: int) -> None:
        with self._exclusive():
            if self._closed or epoch != self.epoch:
                return
            self.shelf.add(address, record)
            self._unaudited.append(address)
            self._reached |= modules
            if self._due():
                self._save()
            if address in self.shelf.unsaved:
                # Copy what the call's time pays for. Without a copy, a later change in place costs the record.
                record.copy_pieces(budget=MIB + seconds * COPY_BYTES_PER_SECOND)

    def weights_in_full(self) -> dict[str, str]:
        if (in_full := self._in_full) is None:
            in_full = self._in_full = self.surroundings.weights.in_full()
        return in_full

    def reuse(self, address: str) -> None:
        with self._exclusive():
            self.shelf.supersede(address)

    def begin_pass(self) -> None:
        with self._exclusive():
            self._audit(whole_model=True)

    def end_pass(self) -> None:
        """The script may change the weights next, and that voids the records that are not sealed."""
        if time.monotonic() - self._last_seal >= MOST_UNSEALED_SECONDS:
            with self._exclusive():
                self._seal()

    def save_if_due(self) -> None:
        if self.shelf.unsaved and self._due():
            self.save()

    def save(self) -> None:
        with self._exclusive():
            if not self._closed:
                self._save()

    def save_and_then(self, action: Callable[[], None]) -> None:
        """For a signal handler, which may have interrupted this very object."""

        def run() -> None:
            try:
                self.save()
            finally:
                action()

        with self._lock:
            if self._busy:
                self._deferred.append(run)
                return
        run()

    def close(self, remove: Iterable[str] | None) -> None:
        """Remove these outermost calls' records, or with None, save."""
        with self._exclusive():
            self._closed = True
            try:
                if remove is None:
                    self._save()
                else:
                    self.shelf.remove(remove)
            except StoreError as error:
                log.warning("The finished calls' records are left behind. %s", error)
            finally:
                self.shelf.drop(list(self.shelf.unsaved))
                self.surroundings.settled.forget()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            try:
                self._busy = True
                yield
            finally:
                self._busy = False
                while self._deferred:
                    self._deferred.pop()()

    def _due(self) -> bool:
        now = time.monotonic()
        wanted = now >= self._last_save + self._every or self.shelf.unsaved_bytes > MOST_UNSAVED_BYTES
        if wanted and now < self._next_attempt:
            self._shed()
        return wanted and now >= self._next_attempt

    def _audit(self, whole_model: bool) -> None:
        """Snapshots take weights and settled tensors to be constant. If they weren't, the records since are void."""
        weights = old = self.surroundings.weights
        if whole_model or old.changed(self._reached):
            weights = Weights(self._model)
        reweighted = (weights.digest, weights.versions) != (old.digest, old.versions)
        if self.surroundings.settled.changed() or reweighted:
            self._void(self._unaudited)
            self.epoch += 1
        if reweighted:
            if self._in_full is None and old.to_read_in_full():  # It is too late to read them.
                self._void([address for address, record in self.shelf.unsaved.items() if record.weights is None])
            self._stamp(self._in_full or {})
            self._in_full = None
        self._unaudited = []
        self.surroundings.weights = weights
        self.surroundings.settled.forget()

    def _void(self, addresses: list[str]) -> None:
        if addresses:
            log.info("Not saving the last %d calls: weights or a cache changed in place.", len(addresses))
        self.shelf.drop(addresses)

    def _stamp(self, weights: dict[str, str]) -> None:
        for record in self.shelf.unsaved.values():
            if record.weights is None:
                record.weights = weights
        self._reached = set()

    def _seal(self) -> None:
        """Check the unsaved records, and note the weights that they came from. After this, nothing voids them."""
        if self.shelf.unsaved:
            self._audit(whole_model=False)
            self._stamp(self.weights_in_full())
        self._last_seal = time.monotonic()

    def _save(self) -> None:
        self._seal()
        count = len(self.shelf.unsaved)
        try:
            self.shelf.save()
        except StoreError as error:  # Hours of work shouldn't end because the store is away.
            log.warning("Could not save %d finished calls. %s", len(self.shelf.unsaved), error)
            self._next_attempt = time.monotonic() + PAUSE_AFTER_FAILURE
            self._shed()
        else:
            self._last_save = time.monotonic()
            log.debug("Saved %d calls to %s.", count, self.shelf.url)

    def _shed(self) -> None:
        """Bound memory while the store is away. The newest go: early records are of use without later ones."""
        with self._lock:
            while self.shelf.unsaved and self.shelf.unsaved_bytes > MOST_UNSAVED_BYTES:
                self.shelf.drop([next(reversed(self.shelf.unsaved))])

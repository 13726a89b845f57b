"""When records are saved, and the last check before they are."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from rayresume.errors import StoreError
from rayresume.resumable.arena import CopyArena, on_its_own
from rayresume.resumable.module_part import ModulePart
from rayresume.resumable.policy import MIB
from rayresume.resumable.records import CallRecord, RecordStore, is_outermost
from rayresume.resumable.snapshot import Snapshot, SnapshotContext
from rayresume.resumable.weights import WeightsFingerprint

log = logging.getLogger("rayresume")

COPY_BYTES_PER_SECOND = 4 * MIB
MOST_UNSAVED_BYTES = 1024 * MIB
PAUSE_AFTER_FAILURE = 30.0
MAX_UNVERIFIED_SECONDS = 10.0
MOST_PASSES_PUT_OFF = 32


class Saver:
    """May be called from any thread, and from a signal handler."""

    def __init__(self, model: nn.Module, records: RecordStore, every: float) -> None:
        self.records = records
        self.context = SnapshotContext()
        self.epoch = 0
        """Counts changes that the snapshots missed. A call during which it grows is not recorded."""
        self._model = model
        self._every = every
        self._last_save = self._last_verified = time.monotonic()
        self._next_attempt = 0.0
        self._unchecked: list[str] = []
        self._reached: set[int] = set()  # The modules of the calls that are not verified yet.
        self._in_full: dict[str, str] | None = None
        self._assumed: ModulePart | None = None  # Taken to be unchanged, by the records that are not verified yet.
        self._passes_put_off = 0
        self._has_lost_steps = False  # To a change after one `generate`, which may follow each.
        self._arena = CopyArena()  # For outermost calls. Inner records are soon dropped, and would leave holes.
        self._closed = False
        self._lock = threading.RLock()
        self._busy = False
        self._deferred: list[Callable[[], None]] = []

    def add(self, address: str, record: CallRecord, modules: set[int], seconds: float, epoch: int) -> None:
        with self._exclusive():
            if self._closed or epoch != self.epoch:
                return
            self.records.add(address, record)
            self._unchecked.append(address)
            self._reached |= modules
            if self._due():
                self._save()
            if address in self.records.unsaved:
                # Copy more after a longer call. Without a copy, a later change in place loses the record.
                budget = MIB + seconds * COPY_BYTES_PER_SECOND
                record.copy_tensors(budget, self._arena.copy if is_outermost(address) else on_its_own)

    def weights_in_full(self) -> dict[str, str]:
        if (in_full := self._in_full) is None:
            in_full = self._in_full = self.context.weights.in_full()
        return in_full

    def reuse(self, address: str) -> None:
        with self._exclusive():
            self.records.supersede(address)

    def begin_pass(self, is_undisturbed: bool) -> bool:
        """Check the model, unless only library code has run since the last pass. Returns whether that was put off."""
        with self._exclusive():
            part = self.context.last_part
            if part and part.is_library_code and is_undisturbed and self._may_assume(part):
                self._assumed, part.is_assumed = part, True
                self._passes_put_off += 1
            else:
                self._check_constants(whole_model=True)
            return self._assumed is not None

    def entered_pass(self, before: Snapshot) -> None:
        """The pass's first snapshot has used the digests that `begin_pass` checked. The others are done with."""
        with self._exclusive():
            self.context.digest_cache.forget(but=before.indices)
            self.context.kv_tracker.follow(before.kv, is_step=self._assumed is not None)

    def end_pass(self) -> None:
        """The script may change the weights next, which would discard the records that are not verified."""
        if time.monotonic() - self._last_verified >= MAX_UNVERIFIED_SECONDS:
            with self._exclusive():
                self._verify_unsaved()

    def save_if_due(self) -> None:
        if self.records.unsaved and self._due():
            self.save()

    def save(self) -> None:
        with self._exclusive():
            if not self._closed:
                self._save()

    def save_and_then(self, action: Callable[[], None]) -> None:
        """For a signal handler. If it interrupted one of this object's methods, the save waits for that."""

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
                    self.records.remove(remove)
            except StoreError as error:
                log.warning("The finished calls' records are left behind. %s", error)
            finally:
                self.records.drop(list(self.records.unsaved))
                self.context.digest_cache.forget()
                self.context.kv_tracker.forget()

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
        wanted = now >= self._last_save + self._every or self.records.unsaved_bytes > MOST_UNSAVED_BYTES
        if wanted and now < self._next_attempt:
            self._limit_memory()
        return wanted and now >= self._next_attempt

    def _check_constants(self, whole_model: bool) -> None:
        """Snapshots assume that weights and cached digests don't change. If one did, discard the newer records."""
        weights = old = self.context.weights
        if whole_model:
            weights = old.refreshed(self._model)
        elif old.changed(self._reached):
            weights = WeightsFingerprint(self._model)
        weights_changed = not weights.is_like(old)
        caches_changed = self.context.digest_cache.changed() | self.context.kv_tracker.changed()
        was_put_off = self._assumed is not None
        if self._assumption_failed() or caches_changed or weights_changed:
            self._has_lost_steps |= was_put_off
            self._discard(self._unchecked)
            self.epoch += 1
        if weights_changed:
            if self._in_full is None and old.to_read_in_full():  # It is too late to read them.
                self._discard([address for address, record in self.records.unsaved.items() if record.weights is None])
            self._attach_weights(self._in_full or old.strides)
            self._in_full = None
        self._unchecked = []
        self.context.weights = weights

    def _may_assume(self, part: ModulePart) -> bool:
        """A model that changed in its last pass may do so in each."""
        if self._has_lost_steps or self._passes_put_off >= MOST_PASSES_PUT_OFF:
            return False
        return part is self._assumed if self._assumed else part.intact()

    def _assumption_failed(self) -> bool:
        """Make the check that was put off."""
        part, self._assumed, self._passes_put_off = self._assumed, None, 0
        if part:
            part.is_assumed = False
        return part is not None and not part.intact()

    def _discard(self, addresses: list[str]) -> None:
        if addresses:
            log.info("Not saving the last %d calls: the model or a cache changed in place.", len(addresses))
        self.records.drop(addresses)

    def _attach_weights(self, weights: dict[str, str]) -> None:
        for record in self.records.unsaved.values():
            if record.weights is None:
                record.weights = weights
        self._reached = set()

    def _verify_unsaved(self) -> None:
        """Check the unsaved records, and note the weights that they came from. They are then final."""
        if self.records.unsaved:
            self._check_constants(whole_model=False)
            self.context.digest_cache.forget()
            self._attach_weights(self.weights_in_full())
        self._last_verified = time.monotonic()

    def _save(self) -> None:
        self._verify_unsaved()
        count = len(self.records.unsaved)
        try:
            self.records.save()
        except StoreError as error:  # Hours of work shouldn't end because the store is down.
            log.warning("Could not save %d finished calls. %s", len(self.records.unsaved), error)
            self._next_attempt = time.monotonic() + PAUSE_AFTER_FAILURE
            self._limit_memory()
        else:
            self._last_save = time.monotonic()
            log.debug("Saved %d calls to %s.", count, self.records.url)

    def _limit_memory(self) -> None:
        """While the store is down, drop the newest records: the older ones are useful without them."""
        with self._lock:
            while self.records.unsaved and self.records.unsaved_bytes > MOST_UNSAVED_BYTES:
                self.records.drop([next(reversed(self.records.unsaved))])

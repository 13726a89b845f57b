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

COPY_BYTES_PER_SECOND = 4 * MIB  # For each second that a call took, this much more of its tensors is copied.
MOST_UNSAVED_BYTES = 1024 * MIB
PAUSE_AFTER_FAILURE = 30.0  # seconds
MAX_UNVERIFIED_SECONDS = 10.0
MOST_PASSES_PUT_OFF = 32


class Saver:
    """Keeps new records, and saves them when that is due. It may be called from any thread, and from a signal handler.

    Snapshots assume that the weights, and the tensors whose digests are cached, don't change. A record is *checked*
    once that has been confirmed after its call. It is *verified* once it also has the digests of the weights in full.
    """

    def __init__(self, model: nn.Module, records: RecordStore, every: float) -> None:
        self.records = records
        self.context = SnapshotContext()
        self.epoch = 0
        """Counts changes that the snapshots missed. A call during which it grows is not recorded."""
        self._model = model
        self._every = every
        self._last_save = time.monotonic()
        self._last_verified = self._last_save
        self._next_attempt = 0.0  # After a failed save, no other is due before this time.
        self._unchecked: list[str] = []  # The addresses of the records that were added since the last check.
        self._reached: set[int] = set()  # The modules of the calls that are not verified yet.
        self._in_full: dict[str, str] | None = None  # The result of `weights_in_full`, until the weights change.
        self._assumed: ModulePart | None = None  # The part that the unchecked records assume to be unchanged.
        self._passes_put_off = 0
        # A check that was put off has failed. The same change may follow each `generate`, so no more are put off.
        self._has_lost_steps = False
        self._arena = CopyArena()  # For outermost calls. Inner records are soon dropped, and would leave holes.
        self._closed = False
        self._lock = threading.RLock()
        self._busy = False  # A method is in `_exclusive`.
        self._deferred: list[Callable[[], None]] = []  # What signal handlers have left for that method to run.

    def add(self, address: str, record: CallRecord, modules: set[int], seconds: float, epoch: int) -> None:
        """Take a call's record. The call reached these `modules`, took `seconds`, and began in this `epoch`."""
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
                copy = self._arena.copy if is_outermost(address) else on_its_own
                record.copy_tensors(budget, copy)

    def weights_in_full(self) -> dict[str, str]:
        """`WeightsFingerprint.in_full`, which is read only once for as long as the weights stay the same."""
        in_full = self._in_full
        if in_full is None:
            in_full = self.context.weights.in_full()
            self._in_full = in_full
        return in_full

    def reuse(self, address: str) -> None:
        """Note that a saved record is being replayed. Any records inside it are no longer needed."""
        with self._exclusive():
            self.records.supersede(address)

    def begin_pass(self, is_undisturbed: bool) -> bool:
        """Check the model, unless only library code has run since the last pass. Returns whether that was put off."""
        with self._exclusive():
            part = self.context.last_part
            if part and part.is_library_code and is_undisturbed and self._may_assume(part):
                self._assumed = part
                part.is_assumed = True
                self._passes_put_off += 1
            else:
                self._check_constants(whole_model=True)
            return self._assumed is not None

    def entered_pass(self, before: Snapshot) -> None:
        """Take a pass's first snapshot. Of the digests that `begin_pass` checked, only those it uses stay cached."""
        with self._exclusive():
            self.context.digest_cache.forget(but=before.indices)
            self.context.kv_tracker.follow(before.kv, is_step=self._assumed is not None)

    def end_pass(self) -> None:
        """Verify the records now and then. The script may change the weights next, which discards unverified ones."""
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
        """Save and then run `action`, for a signal handler. If the signal interrupted a method here, both wait."""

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
        """End the block. Delete the records of the outermost calls in `remove`, or save if it is None."""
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
        """Keep other threads out, and make a signal handler on this thread wait until the end."""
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
        if not wanted:
            return False
        if now < self._next_attempt:
            self._limit_memory()
            return False
        return True

    def _check_constants(self, whole_model: bool) -> None:
        """Snapshots assume that weights and cached digests don't change. If one did, discard the newer records.

        Unless `whole_model`, only the weights that those records' calls reached are looked at.
        """
        old = self.context.weights
        weights = old
        if whole_model:
            weights = old.refreshed(self._model)
        elif old.changed(self._reached):
            weights = WeightsFingerprint(self._model)
        weights_changed = not weights.is_like(old)
        # Each of these three checks also resets some state, so all of them must run.
        digests_changed = self.context.digest_cache.changed()
        rows_changed = self.context.kv_tracker.changed()
        was_put_off = self._assumed is not None
        assumption_failed = self._assumption_failed()

        if weights_changed or digests_changed or rows_changed or assumption_failed:
            if was_put_off:
                self._has_lost_steps = True
            self._discard(self._unchecked)
            self.epoch += 1
        if weights_changed:
            # The records that are left came from the old weights. It is too late to read those in full.
            if self._in_full is None and old.to_read_in_full():
                self._discard([address for address, record in self.records.unsaved.items() if record.weights is None])
            self._attach_weights(self._in_full or old.strides)
            self._in_full = None
        self._unchecked = []
        self.context.weights = weights

    def _may_assume(self, part: ModulePart) -> bool:
        """Whether this pass's check can be put off."""
        if self._has_lost_steps or self._passes_put_off >= MOST_PASSES_PUT_OFF:
            return False
        if self._assumed:
            return part is self._assumed
        return part.intact()  # A model that changed in its last pass may do so in each.

    def _assumption_failed(self) -> bool:
        """Make the check that was put off, if there is one. Returns whether the model has changed."""
        part = self._assumed
        self._assumed = None
        self._passes_put_off = 0
        if part is None:
            return False
        part.is_assumed = False
        return not part.intact()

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
                newest = next(reversed(self.records.unsaved))
                self.records.drop([newest])

"""Gives each outermost call its address.

A pass with a KV cache has two: with the cache described by rows, and tensor by tensor. Which one it is recorded under
depends on how quick the pass before it was, so its records are looked for under both.
"""

from collections import Counter
from typing import NamedTuple

from rayresume.resumable.records import RecordStore
from rayresume.resumable.snapshot import Invocation, Snapshot, SnapshotContext

_BY_ROWS = "kv"  # No digest starts like this.


class FoundPass(NamedTuple):
    address: str
    arguments: Snapshot
    digests: set[str]
    """Those that it is an occurrence of. The one by rows is always among them, so equal passes keep their order."""


class PassAddresses:
    def __init__(self, context: SnapshotContext, records: RecordStore) -> None:
        self.visited: set[str] = set()
        self._context, self._records = context, records
        self._occurrences: Counter[str] = Counter()
        self._address, self._digests = "", set[str]()
        # Looking for a record that is not by rows means reading the whole cache. Only these make that worthwhile.
        self._awaited = {address for address in records.outermost() if not address.startswith(_BY_ROWS)}

    def find(self, name: str, call: Invocation, prefers_rows: bool) -> FoundPass:
        """Under the address that has records, or else under the preferred one."""
        by_rows, has_records = self._describe(name, call, by_rows=True), self._records.holds_any_of
        if by_rows.arguments.kv is None or has_records(by_rows.address) or (prefers_rows and not self._awaited):
            return by_rows
        by_tensors = self._describe(name, call, by_rows=False)
        if prefers_rows and not has_records(by_tensors.address):
            return by_rows
        return by_tensors._replace(digests=by_tensors.digests | by_rows.digests)

    def begin(self, found: FoundPass) -> None:
        self._address, self._digests = found.address, found.digests
        self.visited.add(found.address)

    def finish(self) -> None:
        """Only a finished pass counts, so that a retry finds a failed one's records."""
        self._occurrences.update(self._digests)
        self._awaited.discard(self._address)
        self._address = ""

    def fail(self) -> None:
        if self._records.holds_any_of(self._address) and not self._address.startswith(_BY_ROWS):
            self._awaited.add(self._address)

    def _describe(self, name: str, call: Invocation, by_rows: bool) -> FoundPass:
        arguments = Snapshot.of_arguments(self._context, call, by_rows)
        digest = (_BY_ROWS if arguments.kv else "") + arguments.pass_digest(name)
        return FoundPass(f"{digest}-{self._occurrences[digest]}", arguments, {digest})

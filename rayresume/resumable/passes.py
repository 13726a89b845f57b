"""Gives each outermost call its address.

A pass with a KV cache has two addresses: one with the cache described by rows, and one with it described tensor by
tensor. Which one it is recorded under depends on how quick the pass before it was, so it is looked for under both.
"""

from collections import Counter
from typing import NamedTuple

from rayresume.resumable.records import RecordStore
from rayresume.resumable.snapshot import Invocation, Snapshot, SnapshotContext

_BY_ROWS = "kv"  # The start of an address by rows. No digest starts like this.


class FoundPass(NamedTuple):
    """A pass that is about to begin, with its address and the snapshot of its arguments."""

    address: str
    arguments: Snapshot
    digests: set[str]
    """The digests that count this pass. The one by rows is always among them, so equal passes keep their order."""


class PassAddresses:
    """An address is a digest of the pass, and then the number of finished passes that had the same digest."""

    def __init__(self, context: SnapshotContext, records: RecordStore) -> None:
        self.visited: set[str] = set()
        """The addresses of all the passes that have begun."""
        self._context = context
        self._records = records
        self._occurrences: Counter[str] = Counter()
        self._address = ""  # the current pass's address
        self._digests: set[str] = set()  # the current pass's digests
        # The passes with records that are not by rows, and that the block has yet to finish. Looking for such a record
        # means reading the whole cache, which is worthwhile only while there are any.
        self._awaited = {address for address in records.outermost() if not address.startswith(_BY_ROWS)}

    def find(self, name: str, call: Invocation, prefers_rows: bool) -> FoundPass:
        """Describe a pass under the address that has records, or else under the preferred one."""
        has_records = self._records.holds_any_of
        by_rows = self._describe(name, call, by_rows=True)
        if by_rows.arguments.kv is None or has_records(by_rows.address):
            return by_rows
        if prefers_rows and not self._awaited:
            return by_rows
        by_tensors = self._describe(name, call, by_rows=False)
        if prefers_rows and not has_records(by_tensors.address):
            return by_rows
        return by_tensors._replace(digests=by_tensors.digests | by_rows.digests)

    def begin(self, found: FoundPass) -> None:
        self._address = found.address
        self._digests = found.digests
        self.visited.add(found.address)

    def finish(self) -> None:
        """Count the current pass. Only a finished pass counts, so that a retry finds a failed one's records."""
        self._occurrences.update(self._digests)
        self._awaited.discard(self._address)
        self._address = ""

    def fail(self) -> None:
        """Note that the current pass has raised an exception. A retry must look for the records that it left."""
        if self._records.holds_any_of(self._address) and not self._address.startswith(_BY_ROWS):
            self._awaited.add(self._address)

    def _describe(self, name: str, call: Invocation, by_rows: bool) -> FoundPass:
        arguments = Snapshot.of_arguments(self._context, call, by_rows)
        digest = arguments.pass_digest(name)
        if arguments.kv:
            digest = _BY_ROWS + digest
        address = f"{digest}-{self._occurrences[digest]}"
        return FoundPass(address, arguments, {digest})

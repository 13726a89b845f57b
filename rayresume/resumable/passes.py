"""Gives each outermost call its address.

A pass has two: with its KV cache described by rows, and tensor by tensor. Which one it is recorded under depends on how
quick the pass before it was, so its records are looked for under both.
"""

from collections import Counter

from rayresume.resumable.records import RecordStore
from rayresume.resumable.snapshot import ModuleCall, Snapshot, SnapshotContext

_BY_ROWS = "kv"  # No digest starts like this.


class PassAddresses:
    def __init__(self, context: SnapshotContext, records: RecordStore) -> None:
        self.visited: set[str] = set()
        self._context, self._records = context, records
        self._occurrences: Counter[str] = Counter()
        self._current = ""
        # The passes that have records and have yet to finish, by whether they are described by rows.
        self._awaited: dict[bool, set[str]] = {False: set(), True: set()}
        for address in records.outermost():
            self._awaited_like(address).add(address)

    def find(self, name: str, call: ModuleCall, by_rows: bool) -> tuple[str, Snapshot]:
        """The address that has records, or else the one that `by_rows` asks for, and the snapshot of the arguments."""
        found = address, arguments = self._describe(name, call, by_rows)
        has_other = arguments.kv is not None or not by_rows
        if has_other and self._awaited[not by_rows] and not self._records.holds_any_of(address):
            other = self._describe(name, call, not by_rows)
            found = other if self._records.holds_any_of(other[0]) else found
        return found

    def begin(self, address: str) -> None:
        self._current = address
        self.visited.add(address)

    def finish(self) -> None:
        """Only a finished pass counts, so that a retry finds a failed one's records."""
        self._occurrences[self._current.rpartition("-")[0]] += 1
        self._awaited_like(self._current).discard(self._current)
        self._current = ""

    def fail(self) -> None:
        if self._records.holds_any_of(self._current):
            self._awaited_like(self._current).add(self._current)

    def _describe(self, name: str, call: ModuleCall, by_rows: bool) -> tuple[str, Snapshot]:
        arguments = Snapshot.of_arguments(self._context, call, by_rows)
        digest = (_BY_ROWS if arguments.kv else "") + arguments.pass_digest(name)
        return f"{digest}-{self._occurrences[digest]}", arguments

    def _awaited_like(self, address: str) -> set[str]:
        return self._awaited[address.startswith(_BY_ROWS)]

"""The prefix cache of a model with recurrent state: copies of that state, as it was at the end of a shared prefix.

A state is too large to keep at each block, so one is kept only where sequences are seen to part. The first sequence
with a prefix leaves its blocks. The second finds those, and so learns where the prefix ends. It runs the prefix again,
and keeps its state there. All later ones start from that state.
"""

from collections import OrderedDict
from typing import NamedTuple

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.request_state import SequenceState

LEAST_GAIN = 2 * BLOCK_SIZE  # positions that a new state must save, beyond those that another saves already


class Kept(NamedTuple):
    length: int
    place: int | None  # among a stage's kept states. None with a length of 0.


class KeptStates:
    """A state has the name of the block that it follows. Every stage has all of them, in the same places."""

    def __init__(self, count: int = 0) -> None:
        self._count = count
        self._places: OrderedDict[bytes, int] = OrderedDict()  # by name. The least recently used comes first.
        self._planned: dict[int, tuple[int, bytes]] = {}  # by a sequence's key: the length and the name to keep

    def longest(self, seq: SequenceState, limit: int) -> Kept:
        """The last state that is kept within a sequence's first `limit` positions, a whole number of blocks."""
        for length in range(limit, 0, -BLOCK_SIZE):
            name = seq.names.before(seq.tokens, length)
            if name in self._places:
                self._places.move_to_end(name)
                return Kept(length, self._places[name])
        return Kept(0, None)

    def plan(self, seq: SequenceState, start: int, length: int) -> None:
        """A sequence that runs from `start` shares `length` positions. Have it keep its state there, if that pays."""
        if length - start >= LEAST_GAIN:
            self._planned[seq.key] = length, seq.names.before(seq.tokens, length)

    def planned_length(self, seq: SequenceState) -> int | None:
        """Where one of the sequence's pieces must end."""
        return self._planned[seq.key][0] if seq.key in self._planned else None

    def cancel(self, seq: SequenceState) -> None:
        self._planned.pop(seq.key, None)

    def is_on_its_way(self, seq: SequenceState) -> bool:
        """Whether another sequence is about to keep a state that this one could start from."""
        for length, name in self._planned.values():
            if length < len(seq.tokens) and seq.names.before(seq.tokens, length) == name:
                return True
        return False

    def keep(self, seq: SequenceState) -> int:
        """A sequence has been scheduled up to its planned length. Returns the place for its state."""
        _, name = self._planned.pop(seq.key)
        if name not in self._places:
            self._places[name] = self._take_place()
        return self._places[name]

    def _take_place(self) -> int:
        """An unused place, or else that of the state which was used longest ago."""
        if len(self._places) < self._count:
            return len(self._places)
        _, place = self._places.popitem(last=False)
        return place

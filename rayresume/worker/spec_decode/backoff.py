"""How many tokens a speculator drafts for each sequence: as many as have lately given the most tokens a second.

A draft is nearly free while a step waits for its weights, and costs a whole row once the batch is large. So each batch
size has its own depth, and now and then tries one more, one fewer or none. Whatever the depth, the output is the same.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import median

TIMED = 7  # steps, at each of two depths that are compared
TRIAL = TIMED + 3  # steps: the first may have been scheduled before it began
PAUSE = 24  # steps between trials, at least
RETRY = range(128, 1024)  # steps until a depth that lost is tried again: the more it lost, the later
EXPLORING = 0.01  # the share of the time that such a depth may cost
MARGIN = 1.03  # by which a trial must win, as times are noisy
MEMORY = 256  # drafts, over which an acceptance rate is averaged


@dataclass
class _Search:
    """For one batch size. Steps are counted at that size."""

    depth: int
    due: dict[int, int]  # by depth: the step from which it may be tried
    step: int = 0
    next_event: int = PAUSE  # the step at which the trial ends, or the next may begin
    trial: int | None = None
    usual: float = 0  # seconds, just before the trial
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=TIMED))  # a step's, for each sequence


class DraftDepth:
    def __init__(self, most: int, free_rows: int, clock: Callable[[], float] = time.perf_counter) -> None:
        """`free_rows` is a first guess at how many a step can have before they cost much."""
        self._most, self._free_rows, self._clock = most, free_rows, clock
        self._searches: dict[int, _Search] = {}  # by the bit length of the batch size
        self._rates, self._counts = [0.0] * most, [0] * most  # of each draft, where those before it were right
        self._last: tuple[_Search, int, float] | None = None

    def choose(self, sequences: int, is_decode: bool) -> int:
        """Call it as each step starts. The time until the next call is that step's, with all stages and messages."""
        now, size = self._clock(), sequences.bit_length()
        if self._last:
            search, count, began = self._last
            self._advance(search, (now - began) / count)
        if size not in self._searches:
            depth = min(self._most, max(0, self._free_rows // sequences - 1))
            self._searches[size] = _Search(depth, {depth + 1: RETRY.start})
        search = self._searches[size]
        self._last = (search, sequences, now) if is_decode else None
        return search.depth if search.trial is None else search.trial

    def observe(self, drafted: int, accepted: int) -> None:
        """Take how one sequence's drafts fared."""
        for index in range(min(drafted, accepted + 1, self._most)):
            self._counts[index] = min(self._counts[index] + 1, MEMORY)
            self._rates[index] += ((index < accepted) - self._rates[index]) / self._counts[index]

    def _advance(self, search: _Search, seconds: float) -> None:
        search.step += 1
        search.seconds.append(seconds)
        if search.step < search.next_event:
            return
        if search.trial is not None:
            self._end_trial(search, search.trial)
            return
        # None is always tried, since drafting at all has a price.
        for depth in (search.depth - 1, 0, search.depth + 1):
            if depth != search.depth and 0 <= depth <= self._most and search.due.get(depth, 0) <= search.step:
                search.trial, search.usual, search.next_event = depth, median(search.seconds), search.step + TRIAL
                # What is known of the drafts that were not being made is old.
                self._counts[search.depth :] = (min(count, TIMED) for count in self._counts[search.depth :])
                return

    def _end_trial(self, search: _Search, tried: int) -> None:
        """A few steps tell the time well, but not the tokens, so those come from the rates."""
        gain = self._tokens(tried) / self._tokens(search.depth) * search.usual / median(search.seconds)
        search.depth, loser, lost = (
            (tried, search.depth, 1 - 1 / gain) if gain > MARGIN else (search.depth, tried, 1 - gain)
        )
        search.due[loser] = search.step + min(max(round(TRIAL * lost / EXPLORING), RETRY.start), RETRY.stop)
        search.trial, search.next_event = None, search.step + PAUSE

    def _tokens(self, depth: int) -> float:
        return 1 + sum(accumulate(self._rates[:depth], mul))

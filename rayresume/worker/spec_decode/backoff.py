"""Chooses the depth: how many tokens a speculator drafts for each sequence. The output is the same at any depth.

A draft is nearly free while a step waits for its weights, and costs a whole row once the batch is large. So each batch
size has its own depth. Now and then a short trial runs at another depth: one more, one fewer, or 0. The depth that gave
more tokens a second is kept.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import median
from typing import NamedTuple

TIMED_STEPS = 7  # at each of the two depths that a trial compares
TRIAL_STEPS = TIMED_STEPS + 3  # a trial's first steps are not timed, as they may have been scheduled before it began
PAUSE_STEPS = 24  # the fewest between two trials
# A depth that has lost a trial is tried again after this many steps. The more it lost by, the later.
MIN_RETRY_STEPS = 128
MAX_RETRY_STEPS = 1024
EXPLORING = 0.01  # the share of the time that the trials of such a depth may cost
MARGIN = 1.03  # the factor by which a trial must win, as times are noisy
MEMORY = 256  # an acceptance rate is the average over about this many drafts


@dataclass
class _Search:
    """The search for the best depth at one batch size. It counts only the decode steps of that size."""

    depth: int
    due: dict[int, int]  # for a depth, the step from which it may be tried
    step: int = 0
    next_event: int = PAUSE_STEPS  # the step at which the trial ends, or from which the next may begin
    trial_depth: int | None = None  # None between trials
    seconds_before_trial: float = 0  # the median of `seconds` when the trial began
    # The times of the latest steps, each divided by its number of sequences
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=TIMED_STEPS))


class _Step(NamedTuple):
    """A step that is being timed."""

    search: _Search
    sequences: int
    began: float


class DraftDepth:
    """Chooses each step's depth, from the times of earlier steps and from how often drafts were right."""

    def __init__(self, most: int, free_rows: int, clock: Callable[[], float] = time.perf_counter) -> None:
        """`most` is the greatest depth. `free_rows` is a first guess at how many rows cost a step little."""
        self._most = most
        self._free_rows = free_rows
        self._clock = clock
        self._searches: dict[int, _Search] = {}  # by the bit length of the batch size
        # For the first draft, the second and so on: how often it was right, given that those before it were.
        self._rates = [0.0] * most
        self._counts = [0] * most  # how many drafts each rate is the average of
        self._last_step: _Step | None = None

    def choose(self, sequences: int, is_decode: bool) -> int:
        """Call this as each step starts. The time until the next call is that step's, with all stages and messages."""
        now = self._clock()
        last = self._last_step
        if last:
            self._advance(last.search, (now - last.began) / last.sequences)
        search = self._search_for(sequences)
        self._last_step = _Step(search, sequences, now) if is_decode else None
        return search.depth if search.trial_depth is None else search.trial_depth

    def observe(self, drafted: int, accepted: int) -> None:
        """Note how many of one sequence's drafts were right. Those after the first wrong one say nothing."""
        for index in range(min(drafted, accepted + 1, self._most)):
            outcome = 1 if index < accepted else 0
            self._counts[index] = min(self._counts[index] + 1, MEMORY)
            self._rates[index] += (outcome - self._rates[index]) / self._counts[index]

    def _search_for(self, sequences: int) -> _Search:
        size = sequences.bit_length()
        if size not in self._searches:
            free_drafts = max(0, self._free_rows // sequences - 1)
            depth = min(self._most, free_drafts)
            self._searches[size] = _Search(depth=depth, due={depth + 1: MIN_RETRY_STEPS})
        return self._searches[size]

    def _advance(self, search: _Search, seconds: float) -> None:
        """Count one step, which took `seconds` for each sequence. Then end or begin a trial, if one is due."""
        search.step += 1
        search.seconds.append(seconds)
        if search.step < search.next_event:
            return
        if search.trial_depth is not None:
            self._end_trial(search, search.trial_depth)
            return
        # A depth of 0 is always a candidate, since drafting at all has a price.
        for depth in (search.depth - 1, 0, search.depth + 1):
            is_other_depth = 0 <= depth <= self._most and depth != search.depth
            if is_other_depth and search.due.get(depth, 0) <= search.step:
                self._begin_trial(search, depth)
                return

    def _begin_trial(self, search: _Search, depth: int) -> None:
        search.trial_depth = depth
        search.seconds_before_trial = median(search.seconds)
        search.next_event = search.step + TRIAL_STEPS
        # The rates of the drafts that were not being made are out of date, so new outcomes must weigh more.
        for index in range(search.depth, self._most):
            self._counts[index] = min(self._counts[index], TIMED_STEPS)

    def _end_trial(self, search: _Search, tried: int) -> None:
        """A few steps measure the time well, but not the number of tokens. So that number comes from the rates."""
        token_gain = self._expected_tokens(tried) / self._expected_tokens(search.depth)
        gain = token_gain * search.seconds_before_trial / median(search.seconds)
        if gain > MARGIN:
            loser = search.depth
            share_lost = 1 - 1 / gain
            search.depth = tried
        else:
            loser = tried
            share_lost = 1 - gain
        wait = round(TRIAL_STEPS * share_lost / EXPLORING)
        search.due[loser] = search.step + min(max(wait, MIN_RETRY_STEPS), MAX_RETRY_STEPS)
        search.trial_depth = None
        search.next_event = search.step + PAUSE_STEPS

    def _expected_tokens(self, depth: int) -> float:
        """The tokens that a step gives a sequence on average: one, and each draft that is right with all before it."""
        return 1 + sum(accumulate(self._rates[:depth], mul))

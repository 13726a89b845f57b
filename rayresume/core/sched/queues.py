"""Which requests run, and which of them get blocks.

Older requests go first, and background ones last. One that needs a block takes it from the last, which then waits.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from itertools import islice
from operator import attrgetter

from rayresume.core.kv_cache.cache_manager import CacheManager
from rayresume.core.messages import Origin
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.stats import Totals
from rayresume.errors import ErrorCode

LOOK_AHEAD = 128  # waiting requests that are grouped by prefix
MAX_PASSES = 512  # over one of them

_is_background = attrgetter("is_background")


class RequestQueues:
    """The part of the scheduler that knows nothing of batches or stages."""

    def __init__(self, max_sequences: int, prefix_cache: bool) -> None:
        self.max_sequences = max_sequences
        self.caches = CacheManager(prefix_cache)
        self.waiting: deque[RequestState] = deque()  # the preempted come first
        self.running: list[RequestState] = []
        self.isolated: RequestState | None = None  # while set, nothing else runs
        self.totals = Totals()
        self._retained: list[RequestState] = []  # finished forward passes, whose blocks stay until they are needed
        self._num_sequences = self._load = 0  # of the running requests
        self._priority = 0  # of the latest request to start
        self._is_full = False  # the next request did not fit, and nothing has ended or arrived since
        self._out_of_blocks = False  # a running request is waiting for one

    # Requests

    def add(
        self, request: RequestState, listener: RequestListener, origin: Origin | None = None, after: int | None = 0
    ) -> None:
        """Queue a request. Callers that pass their last request's priority as `after` take turns with each other.

        With None it goes ahead of them all, as befits one that was under way elsewhere.
        """
        request.listener, request.origin = listener, origin
        request.catch_up_with_rope()
        request.priority = 0 if after is None else max(self._priority, after) + 1
        insort(self.waiting, request, key=attrgetter("is_background", "priority"))
        self._is_full = False

    def abort(self, request: RequestState) -> None:
        """End a request, wherever it is, and free its blocks."""
        self._set_status(request, RequestStatus.FINISHED)
        if request in self._retained:
            self._retained.remove(request)
        self.caches.free(request.sequences)

    def withdraw_all(self) -> list[RequestState]:
        """Take out the unfinished requests, in a state that another scheduler can add."""
        requests = [*self.running, *self.waiting]
        for request in requests:
            self.abort(request)
            self._set_status(request, RequestStatus.WAITING)
            request.ran_out_alone = False
            for seq in request.sequences:
                seq.last_batch = -1
        return requests

    def fail(self, request: RequestState, error: str, code: ErrorCode | None = None) -> None:
        request.error = error
        request.error_code = code
        self.abort(request)
        self._finished(request)

    def _finished(self, request: RequestState) -> None:
        self.totals.finished += 1
        request.listener.on_finished(request)

    def set_aside(self, request: RequestState, reason: str) -> None:
        """Give up on a request that this deployment can't run. It gets no answer, so that another one may try."""
        self.abort(request)
        request.listener.on_set_aside(request, reason)

    def isolate(self, request: RequestState | None) -> None:
        self.isolated = request
        if request in self.running:
            self.running.sort(key=lambda other: other is not request)

    def _set_status(self, request: RequestState, status: RequestStatus) -> None:
        """The one place where a status changes. It keeps the queues in step."""
        if request.status is RequestStatus.RUNNING:
            self.running.remove(request)
            self._num_sequences -= request.width
            self._load -= self._load_of(request)
        elif request.status is not RequestStatus.FINISHED and request in self.waiting:
            self.waiting.remove(request)
        request.status, self._is_full = status, False
        if status is RequestStatus.RUNNING:
            place = bisect_right(self.running, request.is_background, key=_is_background)
            self.running.insert(0 if request is self.isolated else max(place, bool(self.isolated)), request)
            self._num_sequences += request.width
            self._load += self._load_of(request)
            self._priority = max(self._priority, request.priority)
        elif status is RequestStatus.PREEMPTED:
            self.waiting.insert(bisect_left(self.waiting, request.is_background, key=_is_background), request)
            self.caches.free(request.sequences)

    def _load_of(self, request: RequestState) -> int:
        """Its share of `max_sequences`. A wide request starts if there is any room, and never takes it all."""
        return min(request.width, max(1, self.max_sequences // 2))

    # Starting

    @property
    def num_blocked(self) -> int:
        """The waiting requests, if there is no room to start the next."""
        return len(self.waiting) if self._load >= self.max_sequences or self._out_of_blocks or self._is_full else 0

    def _admit(self) -> None:
        """Start waiting requests while they fit."""
        while self.waiting and not (self.isolated and self.isolated.status is RequestStatus.RUNNING):
            request = self.isolated if self.isolated and self.isolated in self.waiting else None
            if not request and self.num_blocked:
                if not self._give_way():
                    break
                continue
            request = request or self._next_waiting()
            request.restart(share_prompt=self.caches.capacity.rewinds)
            if self._reserve(request, preempt=request is self.isolated):
                for passed in islice(self.waiting, self.waiting.index(request)):
                    passed.num_passes += 1
                self._set_status(request, RequestStatus.RUNNING)
            elif request.status is not RequestStatus.FINISHED:
                self._is_full = True
                if self.isolated or not self._give_way():
                    break

    def _give_way(self) -> bool:
        """Preempt a background request, if another kind is waiting."""
        if can := bool(self.running) and self.running[-1].is_background and not self.waiting[0].is_background:
            self._set_status(self.running[-1], RequestStatus.PREEMPTED)
            self._out_of_blocks = False
        return can

    def _next_waiting(self) -> RequestState:
        """The earliest of those with the longest prefix in the cache, so that it is used before it is evicted."""
        best, num_blocks = self.waiting[0], 0
        if self.caches.shares_prefixes and best.status is RequestStatus.WAITING and best.num_passes < MAX_PASSES:
            for request in islice(self.waiting, LOOK_AHEAD):
                while request.is_background == best.is_background and self.caches.is_cached(
                    request.sequences[0], num_blocks
                ):
                    best, num_blocks = request, num_blocks + 1
        return best

    # Blocks

    def _reserve(self, request: RequestState, preempt: bool) -> bool:
        """Give a request's sequences the blocks for their known tokens. One that they don't fit is set aside."""
        if not all(map(self.caches.has_blocks, live := request.live())):
            if not self._fits(request):
                return False
            while not self.caches.has_room(live):
                if not self._make_room(request, preempt):
                    return False
            for seq in live:
                self.caches.reserve(seq)
        self._fork(request)
        return True

    def _start_over(self, request: RequestState) -> None:
        """A lone request may lack room only as it holds two windows for a replay, or as its forks came too late."""
        if request.ran_out_alone and (lacks := self._shortfall(request, request.max_length, shares_window=False)):
            self.set_aside(request, lacks)
        else:
            request.ran_out_alone = True
            self._set_status(request, RequestStatus.PREEMPTED)

    def _fits(self, request: RequestState) -> bool:
        """Whether its next position would, with the whole cache. If not, it is set aside."""
        longest = max(len(seq.tokens) for seq in request.live())
        if lacks := self._shortfall(request, longest + 1):
            self.set_aside(request, self._shortfall(request, request.max_length) or lacks)
        return not lacks

    def _make_room(self, request: RequestState, preempt: bool) -> bool:
        if self._retained:
            self.abort(self._retained[0])
        elif preempt and self.running and self.running[-1] is not request:
            self._set_status(self.running[-1], RequestStatus.PREEMPTED)
        else:
            return False
        return True

    def _shortfall(self, request: RequestState, max_length: int, shares_window: bool = True) -> str | None:
        sizes = len(request.prompt), request.options, max_length, self.max_sequences
        return self.caches.capacity.shortfall(*sizes, shares_window, request.width)

    def _fork(self, request: RequestState) -> None:
        for seq in request.live():
            if seq.fork_from and seq in self.caches:
                self.caches.fork(seq)

"""The queue of requests that no engine has yet. A subclass decides which replica gets each one."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count

from rayresume.core.messages import Origin
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.engine.client import EngineClient
from rayresume.engine.fleet.replica import Replica

QueueEntry = tuple[bool, int, int, RequestState]  # (is background, priority, order of arrival, request)


class Router(ABC):
    def __init__(self, replicas: Sequence[Replica], max_sequences: int) -> None:
        """`replicas` is the fleet's own list, which changes. Each engine runs up to `max_sequences` at once."""
        self._replicas = replicas
        self._max_sequences = max_sequences
        self._unassigned: set[RequestState] = set()  # in the queue, or on their way back to it
        self._queue: list[QueueEntry] = []  # a heap, which may hold aborted requests
        self._arrivals = count()
        self._priority = 0  # the latest place in the queue that has been given to an engine
        self.slow: set[Replica] = set()  # the replicas that are much slower than the others

    @property
    def num_requests(self) -> int:
        """The requests that a new replica could be given."""
        return len(self._unassigned) + sum(len(engine.requests) for engine in self._engines().values())

    def add(self, request: RequestState, listener: RequestListener, origin: Origin | None, after: int) -> None:
        """Queue a new request. `after` is the priority of the caller's last one, so that callers take turns."""
        request.listener = listener
        request.origin = origin
        request.priority = max(self._priority, after) + 1
        self.hold([request])
        self.enqueue([request])

    def abort(self, request: RequestState) -> None:
        self._unassigned.discard(request)
        for replica in self._replicas:
            if replica.engine:
                replica.engine.abort(request)

    def hold(self, requests: list[RequestState]) -> None:
        """Take requests that have left a replica. They can be aborted, but go nowhere until `enqueue`."""
        self._unassigned.update(requests)

    def enqueue(self, requests: list[RequestState]) -> None:
        may_start = self._may_start(requests)
        for request in requests:
            entry = (request.is_background, request.priority, next(self._arrivals), request)
            heapq.heappush(self._queue, entry)
        if may_start:
            self.dispatch()

    def _may_start(self, requests: list[RequestState]) -> bool:
        """If others are queued, no engine has room until one reports. But background requests give way."""
        if not self._queue:
            return True
        only_background_waits = self._queue[0][0]
        return only_background_waits and any(not request.is_background for request in requests)

    def dispatch(self) -> None:
        """Give queued requests to engines, in order, until none has room."""
        while self._queue:
            request = self._queue[0][-1]
            if request in self._unassigned:
                engine = self._choose(request)
                if engine is None:
                    return
                self._unassigned.remove(request)
                self._priority = max(self._priority, request.priority)
                after = None if request.has_run else 0  # A request that has run before goes first.
                engine.add(request, request.listener, request.origin, after)
            heapq.heappop(self._queue)

    def _engines(self) -> dict[Replica, EngineClient]:
        return {replica: replica.engine for replica in self._replicas if replica.engine}

    @abstractmethod
    def _choose(self, request: RequestState) -> EngineClient | None:
        """The engine that gets this request now, or None if the request must wait."""

    @abstractmethod
    def rebalance(self) -> Iterator[tuple[Replica, list[RequestState]]]:
        """Take back requests that another replica would run sooner. The fleet calls it each tick, and requeues them."""


class DirectRouter(Router):
    """For one replica. Its engine takes every request as it comes, so requests wait here only while there is none."""

    def add(self, request: RequestState, listener: RequestListener, origin: Origin | None, after: int) -> None:
        engine = self._choose(request)
        if engine is None:
            super().add(request, listener, origin, after)
        else:
            engine.add(request, listener, origin, after)

    def _choose(self, request: RequestState) -> EngineClient | None:
        return self._replicas[0].engine

    def rebalance(self) -> Iterator[tuple[Replica, list[RequestState]]]:
        return iter(())

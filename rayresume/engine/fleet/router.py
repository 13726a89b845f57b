"""Which replica runs which request.

Requests wait here, and each engine gets only what it can run and a short queue. So little is stranded when a replica is
lost or slow, and a new one has work at once. A lone replica's engine takes every request as it comes.
"""

import heapq
import statistics
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from weakref import WeakSet

from rayresume.core.messages import Origin
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.engine.client import EngineClient
from rayresume.engine.engine import Engine
from rayresume.engine.fleet.replica import Replica

SLOW = 3.0  # times the median replica's seconds a token
DOWN_TICKS = 2  # for which a recovering replica keeps its running requests, while others have room
SHORTEST_PREFIX = 64  # tokens. Most chat templates share fewer.
MAX_PREFIXES = 1 << 16  # remembered


class Router:
    def __init__(self, replicas: Sequence[Replica], max_sequences: int) -> None:
        """`replicas` is the fleet's own list."""
        self._replicas, self._max_sequences = replicas, max_sequences
        self._unassigned: set[RequestState] = set()  # in the queue, or on their way back to it
        self._queue: list[tuple[bool, int, int, RequestState]] = []  # a heap, which may hold aborted requests
        self._arrivals, self._priority = count(), 0
        self._prefixes: OrderedDict[int, set[int]] = OrderedDict()  # the replicas that have been sent each
        self.slow: set[Replica] = set()
        self._down_for: Counter[Replica] = Counter()
        self._rescued: WeakSet[RequestState] = WeakSet()  # from a lagging replica: only once, as it costs a replay

    @property
    def num_requests(self) -> int:
        return len(self._unassigned) + sum(len(engine.requests) for _, engine in self._clients())

    def add(self, request: RequestState, listener: RequestListener, origin: Origin | None, after: int) -> None:
        if isinstance(engine := self._replicas[0].engine, Engine):
            engine.add(request, listener, origin, after)
            return
        request.listener, request.origin, request.priority = listener, origin, max(self._priority, after) + 1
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
        is_backed_up = bool(self._queue)  # then there is no room until an engine reports
        is_backed_up = is_backed_up and not (self._queue[0][0] and any(not each.is_background for each in requests))
        for request in requests:
            heapq.heappush(self._queue, (request.is_background, request.priority, next(self._arrivals), request))
        if not is_backed_up:
            self.dispatch()

    def _clients(self) -> Iterator[tuple[Replica, EngineClient]]:
        return ((each, each.engine) for each in self._replicas if isinstance(each.engine, EngineClient))

    # Assigning

    def dispatch(self) -> None:
        while self._queue:
            request = self._queue[0][-1]
            if request in self._unassigned:
                if (engine := self._choose(request)) is None:
                    return
                self._unassigned.remove(request)
                self._priority = max(self._priority, request.priority)
                engine.add(request, request.listener, request.origin, None if request.has_run else 0)
            heapq.heappop(self._queue)

    def _choose(self, request: RequestState) -> Engine | EngineClient | None:
        """The engine with the most room, or one with nearly as much that has the request's prefix."""
        if isinstance(self._replicas[0].engine, Engine):
            return self._replicas[0].engine
        most = self._max_sequences
        ranks = {
            replica.index: (self._is_full(engine), replica in self.slow, len(engine.requests))
            for replica, engine in self._clients()
            if replica.is_ready
        }
        limit = most + max(1, most // 2)
        roomy = [index for index, rank in ranks.items() if rank[2] < limit]
        if not (roomy or request.is_background):  # background requests give way
            roomy = [r.index for r, e in self._clients() if r.is_ready and len(e.requests) - e.num_background < limit]
        if (chosen := min(roomy, key=ranks.__getitem__, default=None)) is None:
            return None
        is_full, is_slow, load = ranks[chosen]
        prefixes, good_enough = _prefixes(request), (is_full, is_slow, load + most // 8)
        for prefix in reversed(prefixes):
            holders = ranks.keys() & self._prefixes.get(prefix, ())
            if holders := {index for index in holders if ranks[index] <= good_enough and ranks[index][2] < 2 * most}:
                chosen = min(holders, key=ranks.__getitem__)
                break
        for prefix in prefixes:
            self._prefixes[prefix] = self._prefixes.pop(prefix, set()) | {chosen}
        while len(self._prefixes) > MAX_PREFIXES:
            self._prefixes.popitem(last=False)
        return self._replicas[chosen].engine

    def _is_full(self, engine: EngineClient) -> bool:
        return len(engine.requests) >= self._max_sequences or _num_blocked(engine) > 0

    # Reassigning

    def rebalance(self) -> Iterator[tuple[Replica, list[RequestState]]]:
        """Called each tick. With places free and nothing to hand out, takes back the requests that are held up."""
        clients = dict(self._clients())
        self._down_for = Counter({each: self._down_for[each] + 1 for each in clients if not each.is_ready})
        speeds = {each: engine.status.token_seconds for each, engine in clients.items() if each.is_ready}
        usual = statistics.median_low([seconds for seconds in speeds.values() if seconds] or [0])
        self.slow = {each for each, seconds in speeds.items() if seconds > SLOW * usual}
        free = [clients[each] for each in speeds if each not in self.slow and not self._is_full(clients[each])]
        room = 0 if self._unassigned else sum(self._max_sequences - len(engine.requests) for engine in free)
        for replica, engine in clients.items():
            if requests := list(islice(self._held_up(replica, engine), room)):
                room -= len(requests)
                for request in requests:
                    engine.abort(request)
                self._rescued.update(requests if self._is_lagging(replica, engine) else ())
                yield replica, requests

    def _is_lagging(self, replica: Replica, engine: EngineClient) -> bool:
        # A request that may be what crashes the stages stays where that is being found out.
        return (replica in self.slow or self._down_for[replica] > DOWN_TICKS) and not engine.status.has_suspect

    def _held_up(self, replica: Replica, engine: EngineClient) -> Iterator[RequestState]:
        """The latest first, as they have least to lose."""
        if self._is_lagging(replica, engine):
            return (request for request in reversed(engine.requests) if request not in self._rescued)
        return islice(reversed(engine.waiting), _num_blocked(engine) if replica.is_ready else None)


def _num_blocked(engine: EngineClient) -> int:
    """The requests that it has no room to start, and not those that are still on their way to it."""
    return min(len(engine.waiting), engine.status.num_blocked)


def _prefixes(request: RequestState) -> list[int]:
    """Hashes of a prompt's beginnings, each twice as long as the last. A collision costs only a cache miss."""
    hashes, start, stop = [hash(int.from_bytes(request.root))], 0, SHORTEST_PREFIX
    while stop < len(request.prompt):
        hashes.append(hash((hashes[-1], *request.prompt[start:stop])))
        start, stop = stop, 2 * stop
    return hashes[1:]

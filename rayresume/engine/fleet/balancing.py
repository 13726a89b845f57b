"""Which of several replicas runs which request.

Requests wait in the router, and each engine gets only what it can run and a short queue. So few requests are stranded
when a replica is lost or slow, and a new replica has work at once.
"""

import statistics
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import islice
from weakref import WeakSet

from rayresume.core.request_state import RequestState
from rayresume.engine.client import EngineClient
from rayresume.engine.fleet.replica import Replica
from rayresume.engine.fleet.router import Router

SLOW = 3.0  # A replica is slow if a token takes it this many times as long as it takes the median replica.
DOWN_TICKS = 2  # ticks for which a recovering replica keeps its running requests, while others have room
SHORTEST_PREFIX = 64  # tokens. Most chat templates share fewer.
MAX_PREFIXES = 1 << 16  # prefixes that the router remembers

# (is full, is slow, number of requests): the least is the best replica. It is a plain tuple, because one is made for
# each replica at each request.
Rank = tuple[bool, bool, int]


class BalancingRouter(Router):
    def __init__(self, replicas: Sequence[Replica], max_sequences: int) -> None:
        super().__init__(replicas, max_sequences)
        # For each prefix's hash, the indices of the replicas that have been sent it. The latest prefix is last.
        self._prefixes: OrderedDict[int, set[int]] = OrderedDict()
        self._down_for: Counter[Replica] = Counter()  # ticks for which each replica has not been ready
        # Requests that have left a lagging replica. Each does that only once, as it costs a replay.
        self._rescued: WeakSet[RequestState] = WeakSet()

    # Assigning

    def _choose(self, request: RequestState) -> EngineClient | None:
        """The engine with the most room, or one with nearly as much that has the request's prefix."""
        ranks: dict[int, Rank] = {}  # by replica index
        for replica in self._replicas:
            engine = replica.engine
            if engine and replica.is_ready:
                ranks[replica.index] = (self._is_full(engine), replica in self.slow, len(engine.requests))
        roomy = self._with_room(request, ranks)
        if not roomy:
            return None
        roomiest = min(roomy, key=ranks.__getitem__)
        prefixes = _prefixes(request)
        chosen = self._prefer_holder(prefixes, roomiest, ranks)
        self._remember(prefixes, chosen)
        return self._replicas[chosen].engine

    def _with_room(self, request: RequestState, ranks: dict[int, Rank]) -> list[int]:
        """The indices of the replicas that may be given this request."""
        limit = self._max_sequences + max(1, self._max_sequences // 2)
        roomy = [index for index, (_, _, load) in ranks.items() if load < limit]
        if roomy or request.is_background:
            return roomy
        # Background requests give way, so they don't count against any other request.
        for replica, engine in self._engines().items():
            if replica.is_ready and len(engine.requests) - engine.num_background < limit:
                roomy.append(replica.index)
        return roomy

    def _prefer_holder(self, prefixes: list[int], roomiest: int, ranks: dict[int, Rank]) -> int:
        """The replica that was sent the longest of these prefixes, among those with nearly the room of `roomiest`."""
        is_full, is_slow, load = ranks[roomiest]
        good_enough = (is_full, is_slow, load + self._max_sequences // 8)
        max_load = 2 * self._max_sequences
        for prefix in reversed(prefixes):
            holders = ranks.keys() & self._prefixes.get(prefix, ())
            usable = {index for index in holders if ranks[index] <= good_enough and ranks[index][2] < max_load}
            if usable:
                return min(usable, key=ranks.__getitem__)
        return roomiest

    def _remember(self, prefixes: list[int], index: int) -> None:
        for prefix in prefixes:
            holders = self._prefixes.pop(prefix, set())
            self._prefixes[prefix] = holders | {index}
        while len(self._prefixes) > MAX_PREFIXES:
            self._prefixes.popitem(last=False)

    def _is_full(self, engine: EngineClient) -> bool:
        return len(engine.requests) >= self._max_sequences or _num_blocked(engine) > 0

    # Reassigning

    def rebalance(self) -> Iterator[tuple[Replica, list[RequestState]]]:
        """It takes back the requests that are held up, but only when places are free and the queue is empty."""
        engines = self._engines()
        self._find_laggards(engines)
        room = self._free_places(engines)
        for replica, engine in engines.items():
            requests = list(islice(self._held_up(replica, engine), room))
            if not requests:
                continue
            room -= len(requests)
            for request in requests:
                engine.abort(request)
            if self._is_lagging(replica, engine):
                self._rescued.update(requests)
            yield replica, requests

    def _find_laggards(self, engines: dict[Replica, EngineClient]) -> None:
        down_for: Counter[Replica] = Counter()
        token_seconds: dict[Replica, float] = {}
        for replica, engine in engines.items():
            if not replica.is_ready:
                down_for[replica] = self._down_for[replica] + 1
            elif engine.status.token_seconds:  # It is 0 while the speed is unknown.
                token_seconds[replica] = engine.status.token_seconds
        self._down_for = down_for
        usual = statistics.median_low(token_seconds.values()) if token_seconds else 0
        self.slow = {replica for replica, seconds in token_seconds.items() if seconds > SLOW * usual}

    def _free_places(self, engines: dict[Replica, EngineClient]) -> int:
        """How many more requests the healthy replicas could run. Queued requests have the first claim on them."""
        if self._unassigned:
            return 0
        places = 0
        for replica, engine in engines.items():
            if replica.is_ready and replica not in self.slow and not self._is_full(engine):
                places += self._max_sequences - len(engine.requests)
        return places

    def _is_lagging(self, replica: Replica, engine: EngineClient) -> bool:
        if engine.status.has_suspect:  # A request that may be crashing the stages stays where that is being found out.
            return False
        return replica in self.slow or self._down_for[replica] > DOWN_TICKS

    def _held_up(self, replica: Replica, engine: EngineClient) -> Iterator[RequestState]:
        """The requests that would do better elsewhere. The latest come first, as they have least to lose."""
        if self._is_lagging(replica, engine):
            return (request for request in reversed(engine.requests) if request not in self._rescued)
        if replica.is_ready:
            return islice(reversed(engine.waiting), _num_blocked(engine))
        return reversed(engine.waiting)


def _num_blocked(engine: EngineClient) -> int:
    """How many requests the engine has no room to start. Those that are still on their way to it don't count."""
    return min(len(engine.waiting), engine.status.num_blocked)


def _prefixes(request: RequestState) -> list[int]:
    """Hashes of a prompt's beginnings, each twice as long as the last. A collision costs only a cache miss."""
    hashes = []
    previous = hash(int.from_bytes(request.root))
    start = 0
    stop = SHORTEST_PREFIX
    while stop < len(request.prompt):
        previous = hash((previous, *request.prompt.tokens[start:stop]))
        hashes.append(previous)
        start = stop
        stop *= 2
    return hashes

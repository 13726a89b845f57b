"""Gets room for several stages, all or none, in a form that can be given back a stage at a time.

A request waits as one placement group for all its stages, because Ray grants a group whole and an autoscaler starts
nodes for it. But no part of a group can be removed alone. So once that group is granted, it is traded for one group
for each stage, on the same nodes.
"""

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

import ray

from rayresume.aio import best_effort, spawn, wait_at_most
from rayresume.core.request import Json
from rayresume.executor.ray.placement_groups import MIN_CPU, create
from rayresume.storage.retry import attempt

NODE_ID = "ray.io/node-id"  # a label that every node has
TRADE_WITHIN = 5.0  # seconds
ANSWER_WITHIN = 15.0  # seconds for Ray to answer a question about the cluster

# The groups are polled, because `group.ready()` would start a worker process. The pause doubles at each poll.
FIRST_PAUSE = 0.005
LONGEST_PAUSE = 0.5

Room = list[tuple[Any, str]]  # a placement group for each stage, with its node
RoomRequest = asyncio.Future[Room]


class Allocator:
    def __init__(self, gpus: float, ranks: int) -> None:
        """A stage has `ranks` workers, and each needs `gpus` of a GPU."""
        self._ranks = ranks
        self._worker_bundle = {"CPU": MIN_CPU}
        if gpus:
            self._worker_bundle["GPU"] = gpus
        # Stages on CPUs reserve next to nothing, so packing would put every one of them on the same machine.
        self._strategy = "PACK" if gpus else "SPREAD"
        self._asked: dict[RoomRequest, int] = {}  # all open requests, with their numbers of stages
        self._waiting: dict[RoomRequest, Any] = {}  # those that wait as one group, with that group
        self._trading: dict[RoomRequest, Room] = {}  # those whose groups for single stages are being placed
        self._changed = asyncio.Event()
        self.work = spawn(self._run())

    async def reserve(self, count: int) -> Room:
        request = RoomRequest()
        self._asked[request] = count
        self._changed.set()
        try:
            return await request
        except asyncio.CancelledError:
            if not request.cancelled():  # It was granted just before its caller gave up.
                _remove(request.result())
            raise
        finally:
            del self._asked[request]
            if request in self._waiting:
                self._withdraw([request])

    def close(self) -> None:
        self.work.cancel()
        self._withdraw(list(self._waiting))
        while self._trading:
            _, room = self._trading.popitem()
            _remove(room)

    async def _run(self) -> NoReturn:
        stage_bundle = {name: amount * self._ranks for name, amount in self._worker_bundle.items()}
        pause = FIRST_PAUSE
        while True:
            self._changed.clear()
            for request, count in self._asked.items():
                if request not in self._waiting and not request.done():
                    self._waiting[request] = create([stage_bundle] * count, self._strategy)
                    pause = FIRST_PAUSE
            await wait_at_most(pause if self._waiting else None, self._changed)
            pause = min(2 * pause, LONGEST_PAUSE)
            granted = await self._granted()
            if granted:
                await self._trade(granted)

    async def _granted(self) -> dict[RoomRequest, list[str]]:
        """The waiting requests whose groups Ray has placed, with the node of each stage."""
        requests = list(self._waiting)
        places = await _nodes_of(list(self._waiting.values()))
        granted = {}
        for request, nodes in zip(requests, places, strict=True):
            if nodes and request in self._waiting:  # Its caller may have given up meanwhile.
                granted[request] = nodes
        return granted

    async def _trade(self, granted: dict[RoomRequest, list[str]]) -> None:
        # The other requests would take the room as soon as it is let go. `_run` makes their groups again.
        self._withdraw(self._waiting.keys() - granted.keys())
        for request, nodes in granted.items():
            self._trading[request] = [(self._group_on(node), node) for node in nodes]
        self._withdraw(granted)
        placed = await best_effort(TRADE_WITHIN, *map(_until_placed, self._trading.values()))
        trades = self._trading
        self._trading = {}
        for (request, room), is_placed in zip(trades.items(), placed, strict=True):
            if is_placed and not request.done():
                request.set_result(room)
            else:  # Another job may have taken some of the room. We let go of the rest, and wait for all of it again.
                _remove(room)

    def _group_on(self, node: str) -> Any:
        """A placement group for one stage on this node."""
        return create([self._worker_bundle] * self._ranks, "STRICT_PACK", labels=[{NODE_ID: node}] * self._ranks)

    def _withdraw(self, requests: Iterable[RoomRequest]) -> None:
        for request in requests:
            ray.util.remove_placement_group(self._waiting.pop(request))


async def _nodes_of(groups: list[Any]) -> list[list[str]]:
    """The nodes of each group's bundles. A group has none if it isn't placed, or if Ray doesn't answer just now."""

    def read_tables() -> list[Json]:
        return [ray.util.placement_group_table(group) for group in groups]

    (tables,) = await best_effort(ANSWER_WITHIN, attempt(read_tables))
    if tables is None:
        return [[] for _ in groups]
    return [_nodes_in(table) for table in tables]


def _nodes_in(table: Json) -> list[str]:
    if table.get("state") != "CREATED":
        return []
    return [node for _, node in sorted(table["bundles_to_node_id"].items())]


async def _until_placed(room: Room) -> bool:
    """It returns True, so that `best_effort` can tell that it ended in time."""
    groups = [group for group, _ in room]
    pause = FIRST_PAUSE
    while not all(await _nodes_of(groups)):
        pause = min(2 * pause, LONGEST_PAUSE / 4)
        await asyncio.sleep(pause)
    return True


def _remove(room: Room) -> None:
    for group, _ in room:
        ray.util.remove_placement_group(group)

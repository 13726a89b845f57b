"""Gets room for several stages, all or none, in a form that can be given back a stage at a time.

What waits is one placement group for them all, since Ray grants that whole and an autoscaler starts nodes for it. But
no part of a group can be removed alone. So once granted, it is traded for a group for each stage, on the same nodes.
"""

import asyncio
import contextlib
from typing import Any, NoReturn

import ray

from rayresume.aio import best_effort, spawn
from rayresume.executor.ray.placement_groups import MIN_CPU, create
from rayresume.storage.retry import attempt

NODE_ID = "ray.io/node-id"  # a label that every node has
TRADE_WITHIN, ANSWER_WITHIN = 5.0, 15.0  # seconds
FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.5  # between looks at the groups. `group.ready()` would start a worker process.

Room = list[tuple[Any, str]]  # a group for each stage, with its node


class Allocator:
    def __init__(self, gpus: float, ranks: int) -> None:
        self._bundle, self._ranks = {"CPU": MIN_CPU, **({"GPU": gpus} if gpus else {})}, ranks
        # Stages on CPUs reserve next to nothing, so packing would put every one of them on the same machine.
        self._strategy = "PACK" if gpus else "SPREAD"
        self._asked: dict[asyncio.Future[Room], int] = {}  # with the number of stages
        self._waiting: dict[asyncio.Future[Room], Any] = {}  # the group of each
        self._trading: dict[asyncio.Future[Room], Room] = {}
        self._changed = asyncio.Event()
        self.work = spawn(self._run())

    async def reserve(self, count: int) -> Room:
        self._asked[granted := asyncio.Future[Room]()] = count
        self._changed.set()
        try:
            return await granted
        except asyncio.CancelledError:
            _remove([] if granted.cancelled() else granted.result())
            raise
        finally:
            del self._asked[granted]
            if granted in self._waiting:
                ray.util.remove_placement_group(self._waiting.pop(granted))

    def close(self) -> None:
        self.work.cancel()
        self._withdraw(*self._waiting)
        while self._trading:
            _remove(self._trading.popitem()[1])

    async def _run(self) -> NoReturn:
        stage, pause = {name: amount * self._ranks for name, amount in self._bundle.items()}, FIRST_PAUSE
        while True:
            self._changed.clear()
            for asked, count in self._asked.items():
                if asked not in self._waiting and not asked.done():
                    self._waiting[asked], pause = create([stage] * count, self._strategy), FIRST_PAUSE
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause if self._waiting else None)
            pause, waiting = min(2 * pause, LONGEST_PAUSE), dict(self._waiting)
            places = zip(waiting, await _nodes_of(list(waiting.values())), strict=True)
            if granted := {asked: nodes for asked, nodes in places if nodes and asked in self._waiting}:
                await self._trade(granted)

    async def _trade(self, granted: "dict[asyncio.Future[Room], list[str]]") -> None:
        self._withdraw(*(self._waiting.keys() - granted.keys()))  # or they would take the room as it is let go
        for asked, nodes in granted.items():
            bundles, labels = [self._bundle] * self._ranks, ([{NODE_ID: node}] * self._ranks for node in nodes)
            self._trading[asked] = [(create(bundles, "STRICT_PACK", each), each[0][NODE_ID]) for each in labels]
        self._withdraw(*granted)
        # Another job may take the room first. Then we let go of the rest, and wait for all of it again.
        placed = await best_effort(TRADE_WITHIN, *map(_until_placed, self._trading.values()))
        trades, self._trading = self._trading, {}
        for (asked, room), is_placed in zip(trades.items(), placed, strict=True):
            if is_placed and not asked.done():
                asked.set_result(room)
            else:
                _remove(room)

    def _withdraw(self, *asked: "asyncio.Future[Room]") -> None:
        for each in asked:
            ray.util.remove_placement_group(self._waiting.pop(each))


async def _nodes_of(groups: list[Any]) -> list[list[str]]:
    """Where each group's bundles are. Nowhere if it isn't placed, or if Ray doesn't say just now."""
    (tables,) = await best_effort(ANSWER_WITHIN, attempt(lambda: list(map(ray.util.placement_group_table, groups))))
    return [
        [node for _, node in sorted(table["bundles_to_node_id"].items())] if table.get("state") == "CREATED" else []
        for table in tables or [{}] * len(groups)
    ]


async def _until_placed(room: Room) -> bool:
    pause = FIRST_PAUSE
    while not all(await _nodes_of([group for group, _ in room])):
        await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE / 4))
    return True


def _remove(room: Room) -> None:
    for group, _ in room:
        ray.util.remove_placement_group(group)

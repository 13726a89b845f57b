"""Placement groups that come whole, go back a stage at a time, and don't outlive their driver.

Ray removes a group when its job ends. A driver that is a named actor, as a server's is, may die long before that, and
its groups would keep the GPUs from its successor. So they bear its name, and the successor removes them.
"""

import asyncio
import contextlib
import secrets
from typing import Any

import ray

from rayresume.aio import best_effort
from rayresume.storage.retry import attempt

PREFIX = "rayresume-"
MIN_CPU = 0.01  # of a CPU: lets actors share a core, and keeps them off a head that offers none
NODE_ID = "ray.io/node-id"  # a label that every node has
TRADE_WITHIN = 5.0  # seconds

Bundle = dict[str, float]


async def reserve(bundle: Bundle, ranks: int, count: int) -> list[tuple[Any, str]]:
    """Room for `count` stages, all or none: a group for each, with its node.

    One group of them all is what waits, since Ray grants that whole, and an autoscaler starts nodes for it. But no part
    of a group can be given back alone. So once granted, it is traded for a group for each stage, on the same nodes.
    """
    whole = {name: amount * ranks for name, amount in bundle.items()}
    # Stages on CPUs reserve next to nothing, so packing would put every one of them on the same machine.
    strategy = "PACK" if "GPU" in bundle else "SPREAD"
    while True:
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as trade:
            nodes = await _nodes_of(_group(trade, [whole] * count, strategy))
            groups = [_group(undo, [bundle] * ranks, "STRICT_PACK", [{NODE_ID: node}] * ranks) for node in nodes]
            trade.close()
            # Another job may take the room first. Then we let go of the rest, and wait for all of it again.
            if None not in await best_effort(TRADE_WITHIN, *map(_nodes_of, groups)):
                undo.pop_all()
                return list(zip(groups, nodes, strict=True))


def _group(undo: contextlib.ExitStack, bundles: list[Bundle], strategy: str, labels: Any = None) -> Any:
    context = ray.get_runtime_context()
    owner = context.get_actor_name() if context.worker.mode == ray.WORKER_MODE else None
    name = f"{PREFIX}{secrets.token_hex(6)}@{owner}" if owner else ""
    group = ray.util.placement_group(bundles, strategy, name, bundle_label_selector=labels)
    undo.callback(ray.util.remove_placement_group, group)
    return group


async def _nodes_of(group: Any) -> list[str]:
    """Wait until a group is placed. `group.ready()` would start a worker process to say so."""
    pause = 0.005
    while (table := await attempt(ray.util.placement_group_table, group))["state"] != "CREATED":
        await asyncio.sleep(pause := min(2 * pause, 0.5))
    return [node for _, node in sorted(table["bundles_to_node_id"].items())]


def release_orphans() -> None:
    for table in ray.util.placement_group_table().values():
        name, _, owner = table["name"].partition("@")
        if name.startswith(PREFIX) and owner and table["state"] != "REMOVED" and not _lives(owner):
            with contextlib.suppress(ValueError):  # it is of another namespace
                ray.util.remove_placement_group(ray.util.get_placement_group(table["name"]))


def _lives(actor: str) -> bool:
    try:
        ray.get_actor(actor)
    except ValueError:
        return False
    return True

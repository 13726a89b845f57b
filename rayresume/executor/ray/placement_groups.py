"""Placement groups that don't outlive their driver.

Ray removes a group when its job ends. A driver that is a named actor, as a server's is, may die long before that, and
its groups would keep the GPUs from its successor. So they bear its name, and the successor removes them.
"""

import contextlib
import secrets
from typing import Any

import ray

PREFIX = "rayresume-"
MIN_CPU = 0.01  # Asking for so little lets actors share a core, and still keeps them off a head that offers no CPU.


def create(bundles: list[dict[str, float]], strategy: str, labels: Any = None) -> Any:
    context = ray.get_runtime_context()
    owner = context.get_actor_name() if context.worker.mode == ray.WORKER_MODE else None
    name = f"{PREFIX}{secrets.token_hex(6)}@{owner}" if owner else ""
    return ray.util.placement_group(bundles, strategy, name, bundle_label_selector=labels)


def release_orphans() -> None:
    """Remove the groups of drivers that were actors and have died."""
    for table in ray.util.placement_group_table().values():
        name, _, owner = table["name"].partition("@")
        if name.startswith(PREFIX) and owner and table["state"] != "REMOVED" and not _lives(owner):
            with contextlib.suppress(ValueError):  # The group may be in another namespace.
                ray.util.remove_placement_group(ray.util.get_placement_group(table["name"]))


def _lives(actor: str) -> bool:
    try:
        ray.get_actor(actor)
    except ValueError:
        return False
    return True

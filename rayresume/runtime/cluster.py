"""Getting a Ray cluster, and knowing how many GPUs it has or could have."""

import logging
import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from rayresume.errors import UsageError
from rayresume.runtime import ray_private

NAMESPACE = "rayresume"
QUIET = {"log_to_driver": False, "logging_level": logging.CRITICAL}


class _Connection:
    """The process's hold on Ray. An embedded cluster lives while any pipeline does; any other is left as it was."""

    def __init__(self) -> None:
        self._users, self._embedded = 0, False
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # Linux kills Ray's processes when the thread that started them ends, so this one never does.
        threading.Thread(target=self._serve, name="rayresume-ray", daemon=True).start()

    def acquire(self) -> Future[None]:
        return self._submit(self._acquire)

    def release(self) -> Future[None]:
        return self._submit(self._release)

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        self._tasks.put((task, future := Future[None]()))
        return future

    def _serve(self) -> None:
        while True:
            task, future = self._tasks.get()
            future.set_running_or_notify_cancel()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def _acquire(self) -> None:
        self._users += 1
        if ray.is_initialized():
            return
        if (address := os.environ.get("RAY_ADDRESS", "local") or "local") != "local":
            try:
                with ray_private.no_error_feed():
                    ray.init(**QUIET)
            except Exception as error:
                raise UsageError(f"Can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
            return
        with ray_private.loopback_only(), ray_private.no_error_feed():
            # Larger objects go through the object store, which doubles the cost of a boundary.
            ray.init("local", include_dashboard=False, _system_config={"max_direct_call_object_size": 1 << 20}, **QUIET)
        self._embedded = True

    def _release(self) -> None:
        self._users -= 1
        if self._embedded and not self._users:
            self._embedded = False
            ray.shutdown()


connection = _Connection()


def gpus_per_worker(asked: float | None, stages: int, ranks: int) -> float:
    """Each worker's share of a GPU. Refuses what the cluster could never place."""
    present, possible = int(ray.cluster_resources().get("GPU", 0)), possible_gpus()
    if asked is None:
        asked = ranks if present or possible else 0
    share = asked / ranks
    if share and possible is not None:
        most = max(present, possible)
        if most * math.floor(1 / share + 1e-9) < stages * ranks:
            raise UsageError(
                f"Too few GPUs: {stages} stages of {asked:g} need {math.ceil(stages * asked)}, and this cluster can't "
                f"grow past {most}. Use fewer stages, share with a fractional gpus_per_stage, or pass 0 for CPUs."
            )
    return share


def possible_gpus() -> int | None:
    """The most GPUs that an autoscaler may bring the cluster to: 0 if it has none, None if that can't be known."""
    if (declared := ray_private.declared_gpus()) is not None:
        return declared
    if (config := autoscaling_config()) is not None:
        types = config.get("available_node_types") or {}
        counts = {name: kind.get("max_workers", config.get("max_workers", 0)) for name, kind in types.items()}
        counts[config.get("head_node_type")] = 1
        return int(sum((kind.get("resources") or {}).get("GPU", 0) * counts[name] for name, kind in types.items()))
    # KubeRay's autoscaler runs in another container, and a driver away from the head sees none of its processes.
    here = ray.get_runtime_context().get_node_id()
    on_head = any(n["NodeID"] == here and "node:__internal_head__" in n["Resources"] for n in ray.nodes())
    one_machine = len({node["NodeManagerAddress"] for node in ray.nodes()}) == 1
    return 0 if (on_head or one_machine) and "KUBERAY_GEN_RAY_START_CMD" not in os.environ else None


def autoscaling_config() -> dict[str, Any] | None:
    """The YAML that this cluster's autoscaler was started with, if it runs on this machine. Ray has no API for it."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if flags.get("--autoscaling-config") and flags.get("--gcs-address", "").endswith(f":{port}"):
            try:
                return yaml.safe_load(Path(flags["--autoscaling-config"]).read_text())
            except (OSError, yaml.YAMLError):
                return None
    return None

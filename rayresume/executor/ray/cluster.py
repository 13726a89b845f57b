"""Getting a Ray cluster, and knowing how many GPUs it has or could have."""

import logging
import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayresume.errors import RayResumeError, UsageError
from rayresume.executor.ray import autoscaler, ray_private

log = logging.getLogger("rayresume")

NAMESPACE = "rayresume"
QUIET = {"log_to_driver": False, "logging_level": logging.CRITICAL}
EMBEDDED = {
    "max_direct_call_object_size": 1 << 20,  # through the object store, a boundary costs twice as much
    "worker_niceness": 0,  # the stages are what the user is waiting for
}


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
        if address := given_address():
            if address.startswith("ray://"):
                raise UsageError("The driver must run on the cluster, not through Ray Client. Use `ray job submit`.")
            try:
                with ray_private.no_error_feed(), ray_private.own_signals():
                    ray.init(**QUIET)
            except Exception as error:
                raise UsageError(f"Can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
            return
        try:
            with ray_private.loopback_only(), ray_private.no_error_feed(), ray_private.own_signals():
                ray.init("local", include_dashboard=False, _system_config=EMBEDDED, **QUIET)
        except Exception as error:
            raise RayResumeError(f"Can't start Ray on this machine: {error}") from error
        self._embedded = True

    def _release(self) -> None:
        self._users -= 1
        if self._embedded and not self._users:
            self._embedded = False
            ray.shutdown()


connection = _Connection()


def given_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def pickled(code: Callable[..., Any]) -> bytes:
    """By value where it must be, as Ray would send it."""
    return cloudpickle.dumps(code)


def is_reachable() -> bool:
    """Whether there is a cluster to join, so that `connection` would not start one."""
    return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))


def run_on_node(node: str, function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or None if the node is gone."""
    connection.acquire().result()
    try:
        task = ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))(function)
        return ray.get(task.remote(*args), timeout=60)
    except ray.exceptions.RayError:
        return None
    finally:
        connection.release().result()


def gpus_per_worker(asked: float | None, stages: int, ranks: int, is_patient: bool = False) -> float:
    """Each worker's share of a GPU. Refuses what the cluster could never place.

    A user who `is_patient` has set a time to wait for room, and so may be about to add workers by hand.
    """
    present, possible = int(ray.cluster_resources().get("GPU", 0)), possible_gpus()
    if asked is None:
        asked = ranks if present or possible else 0
        if not asked and possible is None and not ray.cluster_resources().get("CPU"):
            log.warning("No worker has joined yet, so the stages will run on CPUs. For GPUs, set gpus_per_stage.")
    share = asked / ranks
    if share and not present and not is_patient and (why := _why_no_gpus(possible)):
        raise UsageError(
            f"This cluster has no GPUs and can't get any: {why}. Pass gpus_per_stage=0 for CPUs. To wait for GPU "
            "workers that you start by hand, set capacity_timeout."
        )
    if share and possible is not None:
        most = max(present, possible)
        if most * math.floor(1 / share + 1e-9) < stages * ranks:
            raise UsageError(
                f"Too few GPUs: {stages} stages of {asked:g} need {math.ceil(stages * asked)}, and this cluster can't "
                f"grow past {most}. Use fewer stages, share with a fractional gpus_per_stage, or pass 0 for CPUs."
            )
    return share


def _why_no_gpus(possible: int | None) -> str | None:
    if ray_private.declared_gpus() is not None or autoscaler_limits():
        return "its autoscaler has no node type with GPUs" if possible == 0 else None
    # A head that offers nothing is waiting for its workers, and a cluster that has lost its GPUs for their return.
    has_workers = ray.cluster_resources().get("CPU") and not any(node["Resources"].get("GPU") for node in ray.nodes())
    return "none of its nodes has one, and it has no autoscaler" if has_workers and _sees_head() else None


def _sees_head() -> bool:
    """A driver away from the head sees none of its processes, such as an autoscaler."""
    here = ray.get_runtime_context().get_node_id()
    on_head = any(n["NodeID"] == here and "node:__internal_head__" in n["Resources"] for n in ray.nodes())
    return on_head or len({node["NodeManagerAddress"] for node in ray.nodes()}) == 1


def possible_gpus() -> int | None:
    """The most GPUs that the cluster may grow to: 0 if it can't grow, None if that can't be known."""
    if (declared := ray_private.declared_gpus()) is not None:
        return declared
    if limits := autoscaler_limits():
        return limits.gpus
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local") and not ray.cluster_resources().get("GPU"):
        return None  # a standing cluster with no GPU at all is taken to be waiting for its workers
    return 0 if _sees_head() else None


def autoscaler_limits() -> autoscaler.Limits | None:
    return autoscaler.limits(ray.get_runtime_context().gcs_address)

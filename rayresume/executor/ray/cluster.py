"""Joining a Ray cluster, or starting one on this machine."""

import logging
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
from rayresume.executor.ray import ray_private

NAMESPACE = "rayresume"
QUIET = {"log_to_driver": False, "logging_level": logging.CRITICAL}
EMBEDDED = {
    "max_direct_call_object_size": 1 << 20,  # Through the object store, a boundary would cost twice as much.
    "worker_niceness": 0,  # The stages are what the user is waiting for.
    "enable_metrics_collection": False,  # No endpoint exports them.
}


class _Connection:
    """The process's hold on Ray. An embedded cluster lives while any pipeline does; any other is left as it was."""

    def __init__(self) -> None:
        self._users = 0
        self._embedded = False  # whether this process started the cluster
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # Linux kills Ray's processes when the thread that started them ends, so this one never does.
        threading.Thread(target=self._serve, name="rayresume-ray", daemon=True).start()

    def acquire(self) -> Future[None]:
        return self._submit(self._acquire)

    def release(self) -> Future[None]:
        return self._submit(self._release)

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((task, future))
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
        address = given_address()
        if address:
            _join(address)
        else:
            _start_embedded()
            self._embedded = True

    def _release(self) -> None:
        self._users -= 1
        if self._embedded and not self._users:
            self._embedded = False
            ray.shutdown()


connection = _Connection()


def _join(address: str) -> None:
    if address.startswith("ray://"):
        raise UsageError("The driver must run on the cluster, not through Ray Client. Use `ray job submit`.")
    try:
        with ray_private.no_error_feed(), ray_private.own_signals():
            ray.init(**QUIET)
    except Exception as error:
        raise UsageError(f"Can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _start_embedded() -> None:
    try:
        with (
            ray_private.loopback_only(),
            ray_private.quick_start(),
            ray_private.no_error_feed(),
            ray_private.own_signals(),
        ):
            ray.init("local", include_dashboard=False, _system_config=EMBEDDED, **QUIET)
    except Exception as error:
        raise RayResumeError(f"Can't start Ray on this machine: {error}") from error


def given_address() -> str | None:
    """The address of the cluster that the user wants to join, if any."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def pickled(code: Callable[..., Any]) -> bytes:
    """Pickle a callable as Ray would: by value, if another process could not import it."""
    return cloudpickle.dumps(code)


def is_reachable() -> bool:
    """Whether there is a cluster to join, so that `connection` would not start one."""
    return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))


def run_on_node(node: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on a node of the cluster. Returns its result, or None if the node is gone."""
    connection.acquire().result()
    try:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        task = ray.remote(num_cpus=0, scheduling_strategy=there)(function)
        return ray.get(task.remote(*args), timeout=60)
    except ray.exceptions.RayError:
        return None
    finally:
        connection.release().result()

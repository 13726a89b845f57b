"""Every use of a private Ray name. Each has a test, so that an upgrade breaks here and loudly."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, state, utils, worker
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)

NO_PORT = -1  # what Ray's minimal dashboard agent reports for the servers that it doesn't start
DASHBOARD_PORTS = (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Have `ray.init` start a cluster that listens on loopback and contacts no other machine."""
    with contextlib.ExitStack() as patches:
        # Without these, Ray turns 127.0.0.1 into the machine's own address.
        patches.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        for name in (ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "RAY_USAGE_STATS_ENABLED"):
            patches.callback(_restore, name, os.environ.get(name))
            os.environ[name] = "0"
        # The API server asks cloud metadata addresses even with usage statistics off. The others only cost time.
        for process in ("start_api_server", "start_monitor", "start_log_monitor"):
            patches.enter_context(mock.patch.object(node.Node, process))
        yield


@contextlib.contextmanager
def quick_start() -> Iterator[None]:
    """Have `ray.init` start its workers without waiting for the node's two agents, which takes over a second.

    The raylet waits only to learn their ports, so it is told those beforehand. The dashboard's agent serves nothing.
    """
    start_raylet = node.Node.start_raylet

    def start_at_once(self: node.Node, *args: Any, **options: Any) -> None:
        for name in DASHBOARD_PORTS:
            persist_port(self.get_session_dir_path(), self.node_id, name, NO_PORT)
        self._ray_params.runtime_env_agent_port = _held_port(self.node_ip_address)
        start_raylet(self, *args, **options)
        # If Ray's first look doesn't find the raylet, it sleeps for a second.
        deadline = time.monotonic() + 1
        while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.005)
        _lower_agents(self.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)

    with (
        mock.patch.object(node.Node, "start_raylet", start_at_once),
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def _lower_agents(raylet: int) -> None:
    """Their imports take a second of CPU, which the stages' imports need more. The raylet has no other child yet."""
    with contextlib.suppress(psutil.Error):
        for agent in psutil.Process(raylet).children():
            agent.nice(agent.nice() + 10)


def _held_port(host: str) -> int:
    """A port that the system gives to nobody else for a minute, and that a server with SO_REUSEADDR can bind.

    Closing a connection from the server's side leaves the port in TCP's TIME_WAIT state, which has that effect.
    """
    with socket.create_server((host, 0)) as server, socket.create_connection(server.getsockname()):
        accepted, _ = server.accept()
        accepted.close()
        return server.getsockname()[1]


def no_error_feed() -> contextlib.AbstractContextManager[object]:
    """Keep `ray.init` from printing a paragraph on stdout for each dead worker, which it has no switch for."""
    return mock.patch.object(worker, "listen_error_messages")


def own_signals() -> contextlib.AbstractContextManager[object]:
    """Keep `ray.init` from taking SIGTERM for a crash: it would print a stack, and abort the process 3 s later."""
    return mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def draining_nodes() -> dict[str, float]:
    """Each with its deadline in seconds since the Unix epoch, which is infinite if the drain named none."""
    deadlines = state.state.get_draining_nodes() if ray.is_initialized() else {}
    return {node: milliseconds / 1000 or math.inf for node, milliseconds in deadlines.items()}


def declared_gpus() -> int | None:
    """The most GPUs that the cluster may grow to, where its autoscaler has told the GCS."""
    limits = state.state.get_max_resources_from_cluster_config()
    return None if limits is None else limits.get("GPU", 0)


def confine_serve_replica() -> None:
    """Have this replica listen on its node's address alone. Serve would take pickles on every interface."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    host = ray.util.get_node_ip_address()
    own = f"[{host}]:" if ":" in host else f"{host}:"
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]:", own))


def serve_host() -> str:
    """The address that the running Serve listens on."""
    from ray.serve.context import _get_global_client

    return _get_global_client().http_config.host or "every address"

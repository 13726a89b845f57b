"""`rayresume serve`: bring up Ray and Serve, watch the replica, and take it all down again."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rayresume.driver.driver import Driver
from rayresume.driver.settings import parse_settings
from rayresume.errors import RayResumeError, UsageError
from rayresume.executor.ray.cluster import connection, given_address
from rayresume.executor.ray.ray_private import serve_host
from rayresume.inputs.options import resolve
from rayresume.serve.access import check_listening
from rayresume.serve.config import ServerConfig
from rayresume.serve.deployment import ReplicaStatus, bind

log = logging.getLogger("rayresume")

APP = "rayresume"
STOP_WITHIN = 30.0  # seconds
# The stages of an embedded cluster keep every core busy, so Serve's proxy may be slow to answer a health check.
# Serve gets more patience there, because replacing the proxy would cut all its streams.
SERVE_ENV = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}


def launch(config: ServerConfig, host: str, port: int, announce: Callable[[str], None]) -> NoReturn:
    """Serve until interrupted, or until an error that a restart won't fix."""
    config = _checked(config)
    host = _resolved(host)
    check_listening(config, host)
    if given_address() is None:
        _check_free(host, port)
        for name, value in SERVE_ENV.items():
            os.environ.setdefault(name, value)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    where = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    with contextlib.ExitStack() as undo:
        connected = connection.acquire()
        undo.callback(lambda: connection.release().result())
        connected.result()
        try:
            if serve.status().proxies:
                log.warning("Serve is already running on this cluster, so its host and port apply, not %s.", where)
                check_listening(config, serve_host())
                where = "Serve's proxy"
                undo.callback(serve.delete, APP)
            else:
                undo.callback(serve.shutdown)
                serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"enable_access_log": False})
            handle = serve.run(bind(config), name=APP)
        except (RuntimeError, TimeoutError, RayError, RayServeException) as error:
            raise RayResumeError(f"Ray Serve did not start: {error}") from None
        # These run in reverse order: the replica drains, and then stops. A second signal cuts the draining short.
        undo.callback(_call_replica, handle.stop, STOP_WITHIN)
        undo.callback(_call_replica, handle.drain, config.drain_seconds + 1)
        _watch(handle, lambda status: announce(f"Serving {config.name} at {where}. {_places(status)}"))


def _places(status: ReplicaStatus) -> str:
    if status.files_url == status.url:
        return f"The run is in {status.url}."
    return f"The run is in {status.url}. Files and batches are kept in {status.files_url}."


def _checked(config: ServerConfig) -> ServerConfig:
    """Do the quick checks, and make paths absolute, as the replica has another working directory."""
    with contextlib.closing(Driver(config.model, parse_settings(config.settings))) as driver:
        resolve(driver.defaults, config.options)
    adapters = config.settings.get("adapters") or {}
    settings = config.settings | {"adapters": {name: _absolute(where) for name, where in adapters.items()}}
    run_dir = config.run_dir
    if run_dir and "://" not in run_dir:
        run_dir = str(Path(run_dir).expanduser().absolute())
    return config.model_copy(update={"model": _absolute(config.model), "run_dir": run_dir, "settings": settings})


def _absolute(location: str) -> str:
    is_local = "://" not in location and Path(location).exists()
    return str(Path(location).absolute()) if is_local else location


def _resolved(host: str) -> str:
    """The host's address. If it has both kinds, the IPv4 address is chosen."""
    try:
        candidates = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host!r}: {error}.") from None
    *_, address = min(candidates)  # They sort by family, and IPv4 has the lowest number.
    return str(address[0])


def _check_free(host: str, port: int) -> None:
    """Refuse a port in use. Serve's proxy would share it with another's, and each would get half of the requests."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UsageError(f"Can't listen on {host}:{port}: {os.strerror(error.errno or 0)}.") from None


def _watch(handle: Any, announce: Callable[[ReplicaStatus], None]) -> NoReturn:
    """Pass on the replica's log. An error before it is first ready ends the command."""
    has_served = False
    reported = None  # the last error that was logged, so that it is not logged again at each poll
    while True:
        status: ReplicaStatus | None = _call_replica(handle.status, None)
        if status is not None:
            for line in status.lines:
                log.warning("%s", line)
            if status.error and (status.taken_over or not has_served):
                raise status.error
            if status.error and str(status.error) != reported:
                reported = str(status.error)
                log.warning("Restarting the server: %s", reported)
            if status.ready:
                if status.url and not has_served:
                    announce(status)
                has_served = True
                reported = None
        time.sleep(1)


def _call_replica(method: Any, seconds: float | None) -> Any:
    """Call a method of the replica and wait for it. Returns None if the replica is gone or too slow."""
    with contextlib.suppress(TimeoutError, RayError, RayServeException):
        return method.remote().result(timeout_s=seconds)
    return None

"""`rayresume serve`: bring up Ray and Serve, watch the replica, and take it all down again."""

import contextlib
import ipaddress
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

from rayresume.core.options import resolve
from rayresume.entrypoints.driver import Driver
from rayresume.entrypoints.server.config import API_KEY, Config
from rayresume.entrypoints.server.deployment import News, bind
from rayresume.entrypoints.settings import settle
from rayresume.errors import RayResumeError, UsageError
from rayresume.executor.ray.cluster import connection, given_address

log = logging.getLogger("rayresume")

APP = "rayresume"
STOP_WITHIN = 30.0
# For an embedded cluster, whose stages keep every core busy. Replacing a slow proxy would cut all its streams.
SERVE_ENV = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}


def launch(config: Config, host: str, port: int, announce: Callable[[str], None]) -> NoReturn:
    """Serve until interrupted, or until an error that a restart won't cure."""
    config, host = _checked(config), _resolved(host)
    if given_address() is None:
        _check_free(host, port)
        os.environ.update(SERVE_ENV | dict(os.environ))
    if config.api_key is None and not ipaddress.ip_address(host).is_loopback:
        log.warning("Whoever can reach %s can use the model: there is no API key. Set %s.", host, API_KEY)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    where = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    with contextlib.ExitStack() as undo:
        connected = connection.acquire()
        undo.callback(lambda: connection.release().result())
        connected.result()
        try:
            if serve.status().proxies:
                log.warning("Serve is already running on this cluster, so its host and port apply, not %s.", where)
                where = "Serve's proxy"
                undo.callback(serve.delete, APP)
            else:
                undo.callback(serve.shutdown)
                serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"enable_access_log": False})
            handle = serve.run(bind(config), name=APP)
        except (RuntimeError, TimeoutError, RayError, RayServeException) as error:
            raise RayResumeError(f"Ray Serve did not start: {error}") from None
        undo.callback(_ask, handle.stop, STOP_WITHIN)
        _watch(handle, lambda url: announce(f"Serving {config.name} at {where}. The run is in {url}."))


def _checked(config: Config) -> Config:
    """Refuse what is quick to find wrong, and make paths mean the same in the replica."""
    with contextlib.closing(Driver(config.model, settle(config.settings))) as driver:
        resolve(driver.defaults, config.options)
    adapters = config.settings.get("adapters") or {}
    settings = config.settings | {"adapters": {name: _anchored(where) for name, where in adapters.items()}}
    run_dir = config.run_dir
    if run_dir and "://" not in run_dir:
        run_dir = str(Path(run_dir).expanduser().absolute())
    return config.model_copy(update={"model": _anchored(config.model), "run_dir": run_dir, "settings": settings})


def _anchored(location: str) -> str:
    return str(Path(location).absolute()) if Path(location).exists() else location


def _resolved(host: str) -> str:
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])  # IPv4 if it has both
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host!r}: {error}.") from None


def _check_free(host: str, port: int) -> None:
    """Serve's proxy would share a port with another's, and each would get half of the requests."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"Can't listen on {host}:{port}: {os.strerror(error.errno or 0)}.") from None


def _watch(handle: Any, announce: Callable[[str], None]) -> NoReturn:
    """Pass on the replica's log. Until it has once been ready, any error of its is the command's."""
    served, told = False, None
    while True:
        news: News | None = _ask(handle.news, None)
        if news is not None:
            for line in news.lines:
                log.warning("%s", line)
            if news.error and (news.taken_over or not served):
                raise news.error
            if news.error and str(news.error) != told:
                log.warning("Restarting the server: %s", told := str(news.error))
            if news.ready and news.url and not served:
                announce(news.url)
            served, told = served or news.ready, None if news.ready else told
        time.sleep(1)


def _ask(method: Any, seconds: float | None) -> Any:
    """None if the replica is gone."""
    with contextlib.suppress(TimeoutError, RayError, RayServeException):
        return method.remote().result(timeout_s=seconds)
    return None

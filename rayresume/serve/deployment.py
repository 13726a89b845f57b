"""The Serve application: one replica, which is the run's driver. If it fails, Serve starts another, which resumes."""

import asyncio
import logging
from collections import deque
from typing import Any, NamedTuple

from ray import serve
from ray.serve.config import BackpressureConfig

from rayresume.errors import OwnershipError, RayResumeError
from rayresume.executor.ray import ray_private
from rayresume.serve.access import check_listening
from rayresume.serve.app import application
from rayresume.serve.config import ServerConfig, configure, with_key_of_this_node
from rayresume.serve.manager import RequestManager

log = logging.getLogger("rayresume")

COMMIT_WITHIN = 5.0  # seconds that a stopping replica gets for its last commit
UNHEALTHY_DELAY = 3.0  # seconds before a failure fails the health check, so that `status` can report its cause


class ReplicaStatus(NamedTuple):
    """What the replica tells the `rayresume serve` process, which polls it."""

    ready: bool
    url: str | None  # the run's URL, once this replica owns the run
    error: RayResumeError | None
    taken_over: bool  # Another driver has taken the run from this replica.
    lines: list[str]  # the lines that were logged since the last status
    files_url: str | None = None  # where the server's files and batches are


class _LogBuffer(logging.Handler):
    """Keeps the latest log lines until a status takes them."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


class ServerReplica:
    """The actor that Serve runs.

    It loads the model in the background, so it answers health checks meanwhile and none of Serve's timeouts applies.
    """

    async def __init__(self, config: ServerConfig, from_serve_config: bool = False) -> None:  # type: ignore[misc]
        ray_private.confine_serve_replica()
        if from_serve_config:
            config = with_key_of_this_node(config)
        check_listening(config, await asyncio.to_thread(ray_private.serve_host))
        self._manager = RequestManager(config)
        self._log = _LogBuffer()
        self._failed = False
        log.handlers = [self._log, logging.StreamHandler()]
        log.propagate = False
        self._running = asyncio.create_task(self._run())

    def __serve_build_asgi_app__(self) -> Any:
        return application(self._manager)

    async def _run(self) -> None:
        try:
            await self._manager.run()
        finally:
            self._on_ended()

    def _on_ended(self) -> None:
        error = self._manager.error
        if error is None:
            return
        if not isinstance(error, RayResumeError):
            log.error("The server failed.", exc_info=error)
        asyncio.get_running_loop().call_later(UNHEALTHY_DELAY, self._become_unhealthy)

    def _become_unhealthy(self) -> None:
        self._failed = True

    async def check_health(self) -> None:
        if self._failed:
            raise RuntimeError(str(self._manager.error))

    async def status(self) -> ReplicaStatus:
        manager = self._manager
        error = None
        if manager.error:
            error = RayResumeError(str(manager.error))  # Some kinds of error can't be unpickled.
            error.exit_code = getattr(manager.error, "exit_code", 1)
        # A replica that is refused at its start may only have found the lease of the replica before it.
        taken_over = manager.url is not None and isinstance(manager.error, OwnershipError)
        lines = self._log.lines
        new_lines = [lines.popleft() for _ in range(len(lines))]
        return ReplicaStatus(
            ready=manager.ready,
            url=manager.url,
            error=error,
            taken_over=taken_over,
            lines=new_lines,
            files_url=manager.files_url,
        )

    async def drain(self) -> None:
        await self._manager.drain()

    async def stop(self) -> None:
        """Commit the run, and tell the clients who are waiting."""
        self._manager.stop()
        await asyncio.wait([self._running])

    async def __del__(self) -> None:
        if hasattr(self, "_running"):  # Serve also calls this if `__init__` raised
            await self.stop()


def bind(config: ServerConfig, from_serve_config: bool = False) -> Any:
    """The Serve application for a configuration."""
    return serve.deployment(
        serve.ingress()(ServerReplica),
        name="rayresume",
        # The head is the one node that is not preempted, and it may offer no CPU.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        # The manager has the real limit. These are higher, so that it can answer retries and health checks.
        max_ongoing_requests=2 * config.max_sequences + 64,
        max_queued_requests=config.max_sequences + 64,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=2,
        health_check_timeout_s=60,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=config.drain_seconds + COMMIT_WITHIN,  # when Serve itself stops the replica
        logging_config={"enable_access_log": False},
    ).bind(config, from_serve_config)


def build(args: dict[str, Any]) -> Any:
    """The entry point of a Serve config: `import_path: rayresume.serve.deployment:build`."""
    return bind(configure(**args), from_serve_config=True)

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

COMMIT_WITHIN = 5.0  # seconds
UNHEALTHY_DELAY = 3.0  # seconds before a failure fails the health check, so that `status` can report its cause


class ReplicaStatus(NamedTuple):
    ready: bool
    url: str | None  # of the run, once this replica owns it
    error: RayResumeError | None
    taken_over: bool
    lines: list[str]  # of the log, since the last status
    files_url: str | None = None  # where its files and batches are


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


class ServerReplica:
    """It loads in the background, so that it answers health checks meanwhile and none of Serve's timeouts applies."""

    async def __init__(self, config: ServerConfig, from_serve_config: bool = False) -> None:  # type: ignore[misc]
        ray_private.confine_serve_replica()
        if from_serve_config:
            config = with_key_of_this_node(config)
        check_listening(config, await asyncio.to_thread(ray_private.serve_host))
        self._manager, self._log, self._failed = RequestManager(config), _LogBuffer(), False
        log.handlers = [self._log, logging.StreamHandler()]
        log.propagate = False
        self._running = asyncio.create_task(self._run())

    def __serve_build_asgi_app__(self) -> Any:
        return application(self._manager)

    async def _run(self) -> None:
        try:
            await self._manager.run()
        finally:
            if (error := self._manager.error) and not isinstance(error, RayResumeError):
                log.error("The server failed.", exc_info=error)
            asyncio.get_running_loop().call_later(UNHEALTHY_DELAY, setattr, self, "_failed", bool(error))

    async def check_health(self) -> None:
        if self._failed:
            raise RuntimeError(str(self._manager.error))

    async def status(self) -> ReplicaStatus:
        manager, lines, error = self._manager, self._log.lines, None
        if manager.error:
            error = RayResumeError(str(manager.error))  # not every kind unpickles
            error.exit_code = getattr(manager.error, "exit_code", 1)
        # A replica that is refused at its start may only have found the lease of the replica before it.
        taken_over = manager.url is not None and isinstance(manager.error, OwnershipError)
        new_lines = [lines.popleft() for _ in range(len(lines))]
        return ReplicaStatus(manager.ready, manager.url, error, taken_over, new_lines, manager.files_url)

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
    """For a Serve config: `import_path: rayresume.serve.deployment:build`."""
    return bind(configure(**args), from_serve_config=True)

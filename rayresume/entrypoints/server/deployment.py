"""The Serve application: one replica, which is the run's driver. If it fails, Serve starts another, which resumes."""

import asyncio
import logging
from collections import deque
from typing import Any, NamedTuple

from ray import serve
from ray.serve.config import BackpressureConfig

from rayresume.entrypoints.server.app import application
from rayresume.entrypoints.server.config import API_KEY, Config, configure
from rayresume.entrypoints.server.desk import Desk
from rayresume.errors import OwnershipError, RayResumeError
from rayresume.executor.ray import ray_private

log = logging.getLogger("rayresume")

LAST_WORDS = 3.0  # seconds between a failure and the health check's, in which `news` tells of it


class News(NamedTuple):
    ready: bool
    url: str | None  # of the run, if this replica has come to own it
    error: RayResumeError | None
    taken_over: bool
    lines: list[str]


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


class Replica:
    """It loads in the background, so that it answers probes meanwhile and none of Serve's timeouts applies."""

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        ray_private.confine_serve_replica()
        self._desk, self._log, self._failed = Desk(config), _Lines(), False
        log.handlers = [self._log, logging.StreamHandler()]
        log.propagate = False
        self._running = asyncio.create_task(self._run())

    def __serve_build_asgi_app__(self) -> Any:
        return application(self._desk)

    async def _run(self) -> None:
        try:
            await self._desk.run()
        finally:
            if (error := self._desk.error) and not isinstance(error, RayResumeError):
                log.error("The server failed.", exc_info=error)
            asyncio.get_running_loop().call_later(LAST_WORDS, setattr, self, "_failed", bool(error))

    async def check_health(self) -> None:
        if self._failed:
            raise RuntimeError(str(self._desk.error))

    async def news(self) -> News:
        desk, lines, error = self._desk, self._log.lines, None
        if desk.error:
            error = RayResumeError(str(desk.error))  # not every kind unpickles
            error.exit_code = getattr(desk.error, "exit_code", 1)
        # A replica that is refused at its start may only have met its predecessor.
        taken_over = desk.url is not None and isinstance(desk.error, OwnershipError)
        return News(desk.ready, desk.url, error, taken_over, [lines.popleft() for _ in range(len(lines))])

    async def stop(self) -> None:
        """Commit the run, and tell the clients who are waiting."""
        self._desk.stop()
        await asyncio.wait([self._running])

    async def __del__(self) -> None:
        await self.stop()


def bind(config: Config) -> Any:
    return serve.deployment(
        serve.ingress()(Replica),
        name="rayresume",
        # The head is the one node that is not preempted, and it may offer no CPU.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        # The desk has the real limit. These leave it room to refuse, and to answer retries and probes.
        max_ongoing_requests=2 * config.max_sequences + 64,
        max_queued_requests=config.max_sequences + 64,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=2,
        health_check_timeout_s=60,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    ).bind(config)


def build(args: dict[str, Any]) -> Any:
    """For a Serve config: `import_path: rayresume.entrypoints.server.deployment:build`."""
    config = configure(**args)
    if config.api_key is None:
        log.warning("%s is not set, so whoever can reach Serve's proxy can use the model.", API_KEY)
    return bind(config)

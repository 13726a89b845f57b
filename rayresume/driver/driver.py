"""The process that owns a pipeline: it brings up the fleet, and takes it down again."""

import asyncio
import atexit
import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from rayresume.aio import race, spawn, within
from rayresume.core.planning.sizing import Sizing
from rayresume.core.request import Json
from rayresume.core.runner import WorkerConfig
from rayresume.core.stats import Stats
from rayresume.core.topology import Part
from rayresume.driver import signals
from rayresume.driver.background import CLOSED, Background
from rayresume.driver.revisions import recorded_commit, recorded_dtype, recorded_run
from rayresume.driver.run import ActiveRun
from rayresume.driver.settings import Settings
from rayresume.engine.engine import EngineConfig
from rayresume.engine.fleet.fleet import Fleet, FleetConfig
from rayresume.engine.fleet.monitor import Monitor
from rayresume.engine.server import EngineServer
from rayresume.errors import RayResumeError, ResumableError, UsageError
from rayresume.inputs.admission import InputProcessor
from rayresume.inputs.defaults import generation_defaults
from rayresume.inputs.tokenizer import Tokenizer, load_tokenizer
from rayresume.model.loader.source import ModelSource, is_hub_id, open_source

if TYPE_CHECKING:
    from rayresume.executor.ray.actor import StageSpec
    from rayresume.executor.ray.executor import RayExecutor
    from rayresume.executor.ray.fitting import Fit
    from rayresume.model.loader.adapters import AdapterInfo
    from rayresume.model.loader.medusa import MedusaSource

log = logging.getLogger("rayresume")

CONNECT_WITHIN = 90  # seconds
EARLY_STAGES = 8  # So many workers may be started before the model is known to have enough layers for them.
FULL_COLLECTION_AFTER = 300  # collections of the middle generation, where Python's default is 10
LEAVE_WITHIN = 2.0  # seconds for open runs to commit


class Driver:
    """It is cheap to make. Only `start` imports transformers and Ray, and a finished run never calls that."""

    def __init__(
        self, model: str | PathLike[str], settings: Settings, run_dir: str | PathLike[str] | None = None
    ) -> None:
        """If `run_dir` holds a run of this Hub model, the model is opened at that run's commit.

        The stages also take the dtype that the run's first stages resolved "auto" to.
        """
        self.settings = settings
        self.limits = settings.batch_limits()  # `start` settles them, once it knows the GPUs.
        uses_hub = any(is_hub_id(location) for location in [model, *settings.adapters.values()])
        run = recorded_run(run_dir, settings.storage_options) if uses_hub else {}
        self._recorded_identity = run.get("identity", {})
        commit = None
        if run.get("model") == model:
            commit = recorded_commit(model, self._recorded_identity.get("model"))
        self.source = open_source(
            model,
            revision=settings.revision or commit,
            storage_options=settings.storage_options,
            trust_remote_code=settings.trust_remote_code,
        )
        self.defaults = generation_defaults(settings.generation_config(self.source))
        self.dtype: str = settings.dtype
        if self.dtype == "auto":
            self.dtype = recorded_dtype(run_dir, settings.storage_options) or "auto"
        self.background = Background()
        self.active_runs: dict[ActiveRun, asyncio.Future[None]] = {}
        self.urls: set[str] = set()  # of the open runs
        self.error: RayResumeError | None = None  # why there will be no more work
        self.fleet: Fleet | None = None
        self._executor: Future[RayExecutor] | None = None
        self._work: asyncio.Future[Any] | None = None  # runs the fleet and the executor
        self._undo = contextlib.ExitStack()  # all that `close` does
        self._undo.callback(self.background.close)
        self._closing = threading.Lock()

    @cached_property
    def adapters(self) -> "dict[str, AdapterInfo]":
        if not self.settings.adapters:
            return {}
        from rayresume.model.loader.adapters import describe_adapter

        recorded_digests = self._recorded_identity.get("adapters") or {}
        adapters = {}
        for name, location in self.settings.adapters.items():
            commit = recorded_commit(location, recorded_digests.get(name))
            adapters[name] = describe_adapter(location, self.settings.storage_options, commit)
        return adapters

    @cached_property
    def speculator(self) -> "MedusaSource | str | None":
        """It changes no answer, so it is no part of a run's identity."""
        if self.settings.speculator is None:
            return None
        from rayresume.worker.inspection import open_speculator

        return open_speculator(self.source, self.settings.speculator, self.settings.storage_options)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.source)

    @cached_property
    def processor(self) -> InputProcessor:
        from rayresume.driver.processing import input_processor

        virtual_tokens = {name: adapter.virtual_tokens for name, adapter in self.adapters.items()}
        return input_processor(self.source, self.settings, self.tokenizer, virtual_tokens, self.speculator)

    @property
    def identity(self) -> Json:
        """The pipeline's part of a run's identity."""
        identity: Json = {
            "model": self.source.digest,
            "adapters": {name: adapter.digest for name, adapter in self.adapters.items()},
            "dtype": self.settings.dtype,
            "max_model_len": self.settings.max_model_len,
        }
        if self.settings.quantization:
            identity["quantization"] = self.settings.quantization
        if self.settings.kv_cache_dtype != "auto":
            identity["kv_cache_dtype"] = self.settings.kv_cache_dtype
        if self.source.templates_digest:
            identity["chat_templates"] = self.source.templates_digest
        return identity

    @property
    def sources(self) -> list[ModelSource]:
        """The sources of all the weights that an answer depends on."""
        return [self.source, *(adapter.source for adapter in self.adapters.values())]

    @cached_property
    def weight_stamps(self) -> dict[str, str]:
        """For each file of weights, a stamp that changes when the file is written."""
        return {key: stamp for source in self.sources for key, stamp in source.weight_stamps.items()}

    def start(self) -> Fleet:
        """Start the fleet, without waiting for its stages."""
        if self.error and self.fleet:
            raise type(self.error)(f"This pipeline has stopped, so make a new one. {self.error}") from self.error
        if self.fleet is None:
            self.fleet = self._launch()
        return self.fleet

    def _launch(self) -> Fleet:
        """Join or start a cluster, and meanwhile look at the model. Each step registers how `close` undoes it."""
        from rayresume.executor.ray.cluster import connection, given_address

        def disconnect() -> None:
            # A cluster that doesn't answer must not hold up an exit. One of our own is worth shutting down.
            wait([connection.release()], timeout=0 if given_address() else 30)

        connected = connection.acquire()
        self._undo.callback(disconnect)
        self._undo.callback(self._shut_down, connected.done)
        self._executor = self.background.submit(self._connect(connected))
        atexit.register(self.close)
        self._undo.callback(atexit.unregister, self.close)
        self._undo.enter_context(signals.handled())

        fit = self._fit()
        self.limits = self.settings.batch_limits(fit.limits)
        config = self.fleet_config(fit.splits)
        return self.background.wait(self._start_fleet(self._executor.result(), config))

    def wait_until_up(self) -> Monitor:
        """Start the fleet, and wait for its first replica. Returns what the stages have reported."""
        fleet = self.start()
        self.background.wait(self.unless_failed(fleet.started))
        return fleet.monitor

    def _fit(self) -> "Fit":
        """Choose the splits and the default batch limits for this cluster."""
        settings = self.settings
        sizing = Sizing(
            shape=self.processor.shape,
            max_model_len=self.processor.max_model_len,
            dtype=self.dtype,
            kv_cache_dtype=settings.kv_cache_dtype,
            share=0,
            ranks=settings.tensor_parallel,
        )
        sizing.splits(settings.stages, settings.min_stages, None)  # This refuses a bad split without waiting for Ray.
        from rayresume.executor.ray.fitting import fit

        assert self._executor is not None
        sizing = replace(sizing, share=self._executor.result().gpus, max_sequences=self.limits.max_live_requests)
        return fit(sizing, settings.stages, settings.capacity_timeout, settings.min_stages)

    async def _connect(self, connected: Future[None]) -> "RayExecutor":
        from rayresume.executor.ray.cluster import given_address
        from rayresume.executor.ray.gpus import gpus_per_worker

        joined = spawn(asyncio.wrap_future(connected))
        if not await within(5, joined) and given_address():
            log.warning("Waiting up to %d s for the Ray cluster at %s.", CONNECT_WITHIN, given_address())
        if not await within(CONNECT_WITHIN, joined):
            raise UsageError(f"The Ray cluster at {given_address() or 'this machine'} does not answer.")
        joined.result()
        from rayresume.executor.ray.executor import RayExecutor

        settings = self.settings
        count = settings.num_stages
        gpus = gpus_per_worker(
            settings.gpus_per_stage,
            stages=settings.min_stages or count,
            ranks=settings.tensor_parallel,
            is_patient="capacity_timeout" in settings.model_fields_set,
        )
        executor = RayExecutor(self.source, gpus=gpus, ranks=settings.tensor_parallel, spares=settings.spares)
        if count * settings.tensor_parallel <= EARLY_STAGES:
            executor.launch_early(count)
        return executor

    def worker_config(self, layers: range, device_share: float) -> WorkerConfig:
        settings = self.settings
        return WorkerConfig(
            layers,
            dtype=self.dtype,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            exact=settings.exact,
            max_model_len=self.processor.max_model_len,
            max_sequences=self.limits.max_live_requests,
            max_batch_tokens=self.limits.max_batch_tokens,
            kv_cache_bytes=settings.kv_cache_bytes,
            device_share=device_share,
            adapters=self.adapters,
            speculator=self.speculator,
            world_size=settings.tensor_parallel,
        )

    def fleet_config(self, splits: list[list[range]]) -> FleetConfig:
        engine = EngineConfig(
            max_sequences=self.limits.max_live_requests,
            max_batch_tokens=self.limits.max_batch_tokens,
            prefix_cache=self.settings.prefix_cache,
        )
        return FleetConfig(splits, engine, replicas=self.settings.replicas, timeouts=self.settings.timeouts)

    async def _start_fleet(self, executor: "RayExecutor", config: FleetConfig) -> Fleet:
        from rayresume.executor.ray.metrics import RayMetrics

        if not executor.gpus and config.replicas == "auto":
            log.warning('replicas="auto" counts GPUs, and the stages run on CPUs, so there is one replica.')
            config = replace(config, replicas=1)
        executor.spec = partial(self._stage_spec, executor, config)
        if config.layout.has_engine_actors:
            executor.serve_with(partial(EngineServer, config.engine, self._portable_processor()))
        fleet = Fleet(executor, config, RayMetrics())
        self._work = spawn(self._run(fleet, executor))
        return fleet

    def _stage_spec(self, executor: "RayExecutor", config: FleetConfig, part: Part) -> "StageSpec":
        from rayresume.executor.ray.actor import StageSpec

        device_share = executor.gpus
        if not device_share:  # On CPUs, all the workers may be on one machine.
            replicas = 1 if config.replicas == "auto" else config.replicas
            device_share = 1 / (part.num_stages * executor.ranks * replicas)
        is_last = part.stage + 1 == part.num_stages
        return StageSpec(
            stage=part.stage,
            source=self.source,
            worker_config=self.worker_config(part.layers, device_share),
            output=None if is_last else self.processor.shape.boundary(part.layers.stop),
            gpus=None,
            storage_options=self.settings.storage_options,
        )

    def _portable_processor(self) -> InputProcessor:
        """The processor for an engine in another process. It can decode tokens, but it admits and parses nothing."""
        processor = replace(self.processor, encode=None, grammar_problem=None, parser=None)
        if self.tokenizer:
            decode, spell = self.tokenizer.portable(self.source)
            processor = replace(processor, decode=decode, spell=spell)
        return processor

    async def _run(self, fleet: Fleet, executor: "RayExecutor") -> None:
        try:
            with contextlib.ExitStack() as stack:
                if fleet.config.layout.has_engine_actors:
                    stack.enter_context(_rare_full_collections())
                await race(fleet.run(), executor.run())
        except Exception as error:
            self._stop_runs(_as_resumable(error))
            executor.close()

    def _stop_runs(self, error: RayResumeError) -> None:
        self.error = self.error or error
        for active_run in self.active_runs:
            active_run.stop(self.error)

    async def unless_failed(self, event: asyncio.Event) -> None:
        """Wait for an event that the fleet sets. If the fleet stops first, raise its error."""
        assert self._work is not None
        await race(event.wait(), asyncio.wait([self._work]))
        if self.error:
            raise self.error

    @property
    def max_unanswered(self) -> int:
        """The most requests that a call keeps unanswered: enough for every replica, and for the next commit."""
        replicas = len(self.fleet.replicas) if self.fleet else 1
        return 2 * (replicas + 1) * self.limits.max_live_requests

    def stats(self) -> Stats:
        async def ask(fleet: Fleet) -> Stats:
            await fleet.refresh()
            return fleet.stats()

        assert self.fleet is not None
        if self.error:  # There are no stages left to ask.
            return self.fleet.stats()
        return self.background.wait(ask(self.fleet))

    def close(self) -> None:
        """Commit the open runs, and release the actors, their placement groups and an embedded cluster."""
        with self._closing:
            self._undo.close()

    def _shut_down(self, is_connected: Callable[[], bool] = lambda: True) -> None:
        with contextlib.suppress(TimeoutError):  # A cluster that doesn't answer cleans up when we have gone.
            self.background.wait(self._stop_everything(is_connected), timeout=30)

    async def _stop_everything(self, is_connected: Callable[[], bool]) -> None:
        self._stop_runs(ResumableError(CLOSED))
        if self.active_runs:
            await asyncio.wait(self.active_runs.values(), timeout=LEAVE_WITHIN)
        if self._work:
            self._work.cancel()
            await asyncio.sleep(0.01)  # This lets the fleet's tasks stop their actors.
        assert self._executor is not None
        if not is_connected() and self._executor.cancel():  # The executor was never made.
            return
        with contextlib.suppress(RayResumeError):
            executor = await asyncio.wrap_future(self._executor)
            executor.close()


@contextlib.contextmanager
def _rare_full_collections() -> Iterator[None]:
    """A fleet's driver holds tens of thousands of requests. The garbage collector would take a third of its time."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, FULL_COLLECTION_AFTER))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _as_resumable(error: Exception) -> RayResumeError:
    """Whatever else stops the engine, such as the loss of the cluster's head, leaves its runs resumable."""
    if isinstance(error, RayResumeError):
        return error
    stopped = ResumableError(f"The engine stopped: {error!r}")
    stopped.__cause__ = error
    return stopped

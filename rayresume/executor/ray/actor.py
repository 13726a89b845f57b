"""The Ray actor around a `Stage`. It becomes a particular stage only when it loads, so it can be a spare."""

import gc
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError

from rayresume.core.messages import Answer, Failure, RunRef, StageStatus, Step
from rayresume.core.runner import RunnerInfo, WorkerConfig
from rayresume.errors import RayResumeError
from rayresume.executor.ray.processes import ProcessId, end_processes, own_process
from rayresume.executor.ray.wire import pack, unpack
from rayresume.kernels.environment import WORKER_ENV, device_index, skip_gpu_imports
from rayresume.model.loader.source import ModelSource
from rayresume.storage.store import Store, open_store
from rayresume.worker.stage import Stage, StartedStep

QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class ActorLocation(NamedTuple):
    process: ProcessId
    node: str
    host: str
    ip: str
    gpus: str  # as CUDA_VISIBLE_DEVICES
    port: int  # a port that was free a moment ago, where the ranks of a stage can meet


class StageSpec(NamedTuple):
    """All that makes an actor one rank of one stage."""

    stage: int
    source: ModelSource
    worker_config: WorkerConfig
    output: str | None  # the boundary that it records
    gpus: str | None  # None: run on the CPU
    storage_options: dict[str, Any] | None
    predecessors: Sequence[ProcessId] = ()  # stopped stages on its node, which may still hold memory


# No method is async, and steps share one thread, or Ray would reorder them. Pings must never wait behind anything.
# Ray unpickles arguments under a lock that the pings need too, so any argument that may import a module comes as bytes.
@ray.remote(max_restarts=0, max_task_retries=0, num_cpus=0, concurrency_groups={"pings": 1, "store": 2, "answers": 1})
class StageActor:
    def __init__(self) -> None:
        self._cores = _num_cores()
        os.environ["OMP_NUM_THREADS"] = str(self._cores)  # Ray gives only one thread to an actor that asks for no CPU.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # A spare must not make a CUDA context on the first GPU.
        for name, value in (QUIET | WORKER_ENV).items():
            os.environ.setdefault(name, value)
        skip_gpu_imports()
        self._stage: Stage | None = None
        # The steps between `start` and `finish`, by epoch and the caller's number. Either call may come first.
        self._started: dict[tuple[int, int], Future[StartedStep | Answer]] = {}

    @property
    def stage(self) -> Stage:
        assert self._stage is not None
        return self._stage

    @ray.method(concurrency_group="pings")
    def location(self) -> ActorLocation:
        ip = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
            probe.bind((ip, 0))
            port = probe.getsockname()[1]
        return ActorLocation(
            process=own_process(),
            node=ray.get_runtime_context().get_node_id(),
            host=socket.gethostname(),
            ip=ip,
            gpus=",".join(map(str, ray.get_gpu_ids())),
            port=port,
        )

    def warm_up(self, source: ModelSource) -> None:
        """Do the slow imports ahead of `load`."""
        with _importing():
            from rayresume.worker.loading import warm_up

            warm_up(source)

    def load(self, packed: bytes) -> RunnerInfo | RayResumeError:
        """Become the stage of a packed `StageSpec`. An error that is meant for the user is returned, not raised."""
        with _importing():
            import torch

            from rayresume.worker.loading import load

            spec: StageSpec = unpack(packed)

        worker_config = spec.worker_config
        if spec.gpus is not None and torch.cuda.is_available():
            worker_config = replace(worker_config, device=f"cuda:{device_index(spec.gpus)}")
        try:
            end_processes(spec.predecessors)
            runner = load(spec.source, worker_config)
        except RayResumeError as error:
            # An error with any other arguments than its message might not unpickle in the driver.
            return error if len(error.args) == 1 else RayResumeError(str(error))

        @lru_cache(maxsize=64)
        def stores(run: RunRef) -> Store:
            return open_store(run.url, spec.storage_options)

        gc.freeze()  # Otherwise each full collection would walk the whole model, in the middle of a step.
        self._stage = Stage(
            index=spec.stage,
            runner=runner,
            stores=stores,
            output=spec.output,
            writer=f"{spec.stage}-{secrets.token_hex(6)}",
            cores=self._cores,
            ranks=worker_config.world_size,
        )
        if self._stage.recorder:
            self._stage.recorder.start_writers()
        if spec.gpus is not None and worker_config.device == "cpu":
            note = "Ray assigned GPUs, but torch finds no CUDA device there, so the stages run on CPUs."
            runner.info = replace(runner.info, notes=(*runner.info.notes, note))
        return runner.info

    @ray.method(enable_task_events=False)
    def step(self, packed: bytes, inputs: Sequence[Any] = ()) -> Any:
        """`inputs` holds refs. As plain arguments, Ray would wait for them ahead of every later call."""
        step: Step = unpack(packed)
        return pack(self.stage.step(step, partial(self._fetch, step, inputs)))

    @ray.method(enable_task_events=False)
    def start(self, number: tuple[int, int], packed: bytes, inputs: Sequence[Any] = ()) -> None:
        """The first half of `step`. `finish` is the second, so the next step can start while a GPU is still at work."""
        started = self._started.setdefault(number, Future())
        try:
            step: Step = unpack(packed)
            started.set_result(self.stage.start(step, partial(self._fetch, step, inputs)))
        except Exception as error:
            started.set_exception(error)

    @ray.method(enable_task_events=False, concurrency_group="answers")
    def finish(self, number: tuple[int, int]) -> Any:
        started = self._started.setdefault(number, Future())
        epoch, _ = number
        while not wait([started], timeout=0.1).done:
            if epoch < self.stage.epoch:  # The engine may have died between its two calls, so `start` may never come.
                break
        del self._started[number]
        if not started.done():
            return pack(Failure(self.stage.index, "stale"))
        return pack(self.stage.finish(started.result()))

    def _fetch(self, step: Step, inputs: Sequence[Any]) -> list[Answer]:
        """Wait for the answers that a step takes as input, but only while its epoch lasts."""
        while step.epoch >= self.stage.epoch:
            if not inputs:
                return []
            try:
                return [unpack(packed) for packed in ray.get(inputs, timeout=0.1)]
            except GetTimeoutError:
                continue
            except RayError as error:
                return [Failure(self.stage.index - 1, "upstream", str(error))]
        return [Failure(self.stage.index, "stale")]

    def replay(self, packed: bytes) -> Failure | None:
        return self.stage.replay(unpack(packed))

    def sync(self, epoch: int, packed_sequences: bytes, stages_on_host: int) -> dict[int, int]:
        return self.stage.sync(epoch, unpack(packed_sequences), stages_on_host)

    @ray.method(concurrency_group="pings")
    def ping(self, epoch: int, num_heard: int = 0) -> StageStatus:
        return self._stage.ping(epoch, num_heard) if self._stage else StageStatus()

    @ray.method(concurrency_group="store")
    def flush(self) -> None:
        if self._stage:
            self._stage.flush()

    @ray.method(concurrency_group="store")
    def sees(self, run: RunRef) -> bool:
        return self.stage.sees(run)

    @ray.method(concurrency_group="store")
    def forget(self, run: RunRef) -> None:
        self.stage.forget(run)


def _num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def _importing() -> Iterator[None]:
    """Turn the garbage collector off. Importing torch and transformers makes many objects and almost no garbage."""
    gc.disable()
    try:
        from rayresume.model.transformers_light import import_models

        import_models()
        yield
    finally:
        gc.freeze()
        gc.enable()

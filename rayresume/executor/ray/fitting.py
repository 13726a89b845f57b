"""Splitting a model for the cluster that it is about to load on."""

import logging
import subprocess
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayresume.core.planning.batch_limits import SMALLEST, BatchLimits, default_limits
from rayresume.core.planning.sizing import GIB, Gpus, Sizing
from rayresume.core.request import Json
from rayresume.errors import ResumableError
from rayresume.executor.ray import autoscaler
from rayresume.executor.ray.cluster import autoscaler_limits, possible_gpus

log = logging.getLogger("rayresume")

ANY_GPU = 6 * GIB  # what is roomy in this much is not worth waiting to see a GPU for
ANSWER_WITHIN = 30.0


class Fit(NamedTuple):
    splits: list[list[range]]  # as `Sizing.splits` gives them
    limits: BatchLimits  # the defaults for these cards


def fit(
    sizing: Sizing, stages: int | Sequence[int] | Literal["auto"], timeout: float, min_stages: int | None = None
) -> Fit:
    """Call it with the first stage's placement pending, which has an autoscaler start a node."""
    splits = sizing.splits(stages, min_stages, None)
    if not sizing.share:
        if autoscaler_limits() is None and (memories := _host_memories()):
            for split in splits:
                sizing.check_hosts(split, memories)
        return Fit(splits, SMALLEST)
    gpus = _gpus()
    if sizing.is_roomy(splits[0], ANY_GPU):
        return Fit(splits, default_limits(sizing, splits, gpus))
    if gpus is None and stages == "auto" and not _gpu_nodes():
        _wait_for_gpu(timeout)
        gpus = _gpus()
    if gpus is None and stages == "auto":
        count = len(splits[0])
        log.warning("The size of this cluster's GPUs is unknown, so stages=%d. If that is wrong, set stages.", count)
    splits = sizing.splits(stages, min_stages, gpus)
    return Fit(splits, default_limits(sizing, splits, gpus))


def _gpus() -> Gpus | None:
    """The GPUs that are here and those that may come."""
    sizes = _measure(_gpu_nodes())
    limits = autoscaler_limits()
    for kind in limits.workers if limits and not sizes else ():
        if kind.most and kind.gpus:
            if (named := Gpus.named(kind.accelerator or "")) is None:
                return None
            sizes += [named.smallest, named.largest]
    possible = possible_gpus()
    most = None if possible is None else max(possible, int(ray.cluster_resources().get("GPU", 0)))
    return Gpus(min(sizes), max(sizes), most) if sizes else None


def _gpu_nodes() -> list[Json]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]


def _measure(nodes: list[Json]) -> list[float]:
    """Each node's own word, or failing that what its accelerator's name implies."""
    asked = [
        _gpu_bytes.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    ray.wait(asked, num_returns=len(asked), timeout=ANSWER_WITHIN) if asked else None
    sizes: list[float] = []
    for node, answer in zip(nodes, asked, strict=True):
        try:
            sizes += ray.get(answer, timeout=0)
        except RayError:
            names = (Gpus.named(name.removeprefix(autoscaler.ACCELERATOR)) for name in node["Resources"])
            sizes += [size for named in names if named for size in (named.smallest, named.largest)]
    return sizes


@ray.remote(num_cpus=0, max_retries=0)
def _gpu_bytes() -> list[int]:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    said = subprocess.run(query, capture_output=True, check=True, timeout=ANSWER_WITHIN).stdout
    return [int(mebibytes) << 20 for mebibytes in said.split()]


def _wait_for_gpu(timeout: float) -> None:
    log.warning("Waiting up to %.0f s for a node with a GPU, whose size decides the number of stages.", timeout)
    deadline = time.monotonic() + timeout
    while not _gpu_nodes():
        if time.monotonic() > deadline:
            raise ResumableError(
                f"Stopped after waiting {timeout:.0f} s for a node with a GPU. "
                "The same call continues once the cluster has one."
            )
        time.sleep(0.5)


def _host_memories() -> list[float]:
    """Of the machines that offer CPUs. Ray counts only what was free when a node started, so ours is asked itself."""
    here, memories = ray.util.get_node_ip_address(), {}
    for node in ray.nodes():
        resources, host = node["Resources"], node["NodeManagerAddress"]
        if node["Alive"] and resources.get("CPU"):
            counted = resources.get("memory", 0) + resources.get("object_store_memory", 0)
            memories[host] = psutil.virtual_memory().total if host == here else counted
    return list(memories.values())

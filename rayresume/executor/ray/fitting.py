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
from rayresume.executor.ray.gpus import autoscaler_limits, possible_gpus, present_gpus

log = logging.getLogger("rayresume")

ANY_GPU = 6 * GIB  # If a stage fits easily in this much memory, there is no need to wait for a GPU and see its size.
ANSWER_WITHIN = 30.0  # seconds


class Fit(NamedTuple):
    splits: list[list[range]]  # as `Sizing.splits` gives them
    limits: BatchLimits  # the defaults for these cards


def fit(
    sizing: Sizing, stages: int | Sequence[int] | Literal["auto"], timeout: float, min_stages: int | None = None
) -> Fit:
    """It may wait for a GPU. So call it once room has been asked for, which makes an autoscaler start a node."""
    splits = sizing.splits(stages, min_stages, None)
    if not sizing.share:
        _check_hosts(sizing, splits)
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


def _check_hosts(sizing: Sizing, splits: list[list[range]]) -> None:
    """Refuse a model that is too large for the machines' memory, unless an autoscaler may add others."""
    if autoscaler_limits() is not None:
        return
    memories = _host_memories()
    if memories:
        for split in splits:
            sizing.check_hosts(split, memories)


def _gpus() -> Gpus | None:
    """The GPUs that are here, or else those that may come. None if their size is unknown."""
    sizes = _measure(_gpu_nodes()) or _sizes_to_come()
    if not sizes:
        return None
    possible = possible_gpus()
    most = None if possible is None else max(possible, present_gpus())
    return Gpus(smallest=min(sizes), largest=max(sizes), most=most)


def _sizes_to_come() -> list[float]:
    """The sizes of the GPUs that the autoscaler may start. It is empty if the size of any is unknown."""
    limits = autoscaler_limits()
    if limits is None:
        return []
    sizes = []
    for kind in limits.workers:
        if kind.most and kind.gpus:
            named = Gpus.named(kind.accelerator or "")
            if named is None:
                return []
            sizes += [named.smallest, named.largest]
    return sizes


def _gpu_nodes() -> list[Json]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]


def _measure(nodes: list[Json]) -> list[float]:
    """The sizes of these nodes' GPUs. Each node is asked. If it doesn't answer, its accelerator's name must do."""
    answers = []
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers.append(_gpu_bytes.options(scheduling_strategy=there).remote())
    if answers:
        ray.wait(answers, num_returns=len(answers), timeout=ANSWER_WITHIN)
    sizes: list[float] = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            sizes += ray.get(answer, timeout=0)
        except RayError:
            sizes += _sizes_by_name(node)
    return sizes


def _sizes_by_name(node: Json) -> list[float]:
    sizes = []
    for resource in node["Resources"]:
        named = Gpus.named(resource.removeprefix(autoscaler.ACCELERATOR))
        if named:
            sizes += [named.smallest, named.largest]
    return sizes


@ray.remote(num_cpus=0, max_retries=0)
def _gpu_bytes() -> list[int]:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    output = subprocess.run(query, capture_output=True, check=True, timeout=ANSWER_WITHIN).stdout
    return [int(mebibytes) << 20 for mebibytes in output.split()]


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
    """The memory of each machine that offers CPUs."""
    here = ray.util.get_node_ip_address()
    memories = {}  # by address, since one machine may run several nodes
    for node in ray.nodes():
        resources = node["Resources"]
        if not (node["Alive"] and resources.get("CPU")):
            continue
        host = node["NodeManagerAddress"]
        if host == here:  # Ray counts only what was free when a node started, so this machine is asked directly.
            memories[host] = psutil.virtual_memory().total
        else:
            memories[host] = resources.get("memory", 0) + resources.get("object_store_memory", 0)
    return list(memories.values())

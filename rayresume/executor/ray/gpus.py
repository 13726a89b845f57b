"""How many GPUs a cluster has or could get, and how much of one each worker takes."""

import logging
import math

import ray

from rayresume.errors import UsageError
from rayresume.executor.ray import autoscaler, ray_private
from rayresume.executor.ray.cluster import given_address

log = logging.getLogger("rayresume")


def gpus_per_worker(asked: float | None, stages: int, ranks: int, is_patient: bool = False) -> float:
    """Each worker's share of a GPU, given the GPUs `asked` for a stage. Refuses what the cluster could never place.

    A user who `is_patient` has set a time to wait for room, and so may be about to add workers by hand.
    """
    present = present_gpus()
    possible = possible_gpus()
    if asked is None:
        asked = ranks if present or possible else 0
        if not asked and possible is None and not _has_workers():
            log.warning("No worker has joined yet, so the stages will run on CPUs. For GPUs, set gpus_per_stage.")
    share = asked / ranks
    if not share:
        return share
    if not present and not is_patient:
        reason = _why_no_gpus(possible)
        if reason:
            raise UsageError(
                f"This cluster has no GPUs and can't get any: {reason}. Pass gpus_per_stage=0 for CPUs. "
                "To wait for GPU workers that you start by hand, set capacity_timeout."
            )
    if possible is not None:
        most = max(present, possible)
        workers_per_gpu = math.floor(1 / share + 1e-9)
        if most * workers_per_gpu < stages * ranks:
            raise UsageError(
                f"Too few GPUs: {stages} stages of {asked:g} need {math.ceil(stages * asked)}, and this cluster can't "
                f"grow past {most}. Use fewer stages, share with a fractional gpus_per_stage, or pass 0 for CPUs."
            )
    return share


def _why_no_gpus(possible: int | None) -> str | None:
    """Why a cluster that has no GPU will never get one, or None if it may."""
    has_autoscaler = ray_private.declared_gpus() is not None or autoscaler_limits() is not None
    if has_autoscaler:
        return "its autoscaler has no node type with GPUs" if possible == 0 else None
    if not _has_workers():  # A head that offers nothing is waiting for its workers.
        return None
    if any(node["Resources"].get("GPU") for node in ray.nodes()):  # A dead node had some, and they may come back.
        return None
    if not _sees_head():
        return None
    return "none of its nodes has one, and it has no autoscaler"


def _has_workers() -> bool:
    return bool(ray.cluster_resources().get("CPU"))


def _sees_head() -> bool:
    """Whether this driver is on the head's machine. Elsewhere it can't see the head's processes, nor its autoscaler."""
    here = ray.get_runtime_context().get_node_id()
    nodes = ray.nodes()
    on_head = any(node["NodeID"] == here and "node:__internal_head__" in node["Resources"] for node in nodes)
    is_one_machine = len({node["NodeManagerAddress"] for node in nodes}) == 1
    return on_head or is_one_machine


def present_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def possible_gpus() -> int | None:
    """The most GPUs that the cluster may grow to: 0 if it can't grow, None if that can't be known."""
    declared = ray_private.declared_gpus()
    if declared is not None:
        return declared
    limits = autoscaler_limits()
    if limits:
        return limits.gpus
    if given_address() and not present_gpus():
        return None  # A standing cluster with no GPU at all is taken to be waiting for its workers.
    return 0 if _sees_head() else None


def autoscaler_limits() -> autoscaler.Limits | None:
    return autoscaler.limits(ray.get_runtime_context().gcs_address)

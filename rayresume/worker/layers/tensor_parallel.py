"""Tensor parallelism inside a stage, on transformers' own plans. A process joins one group in its life."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from rayresume.core.runner import WorkerConfig
from rayresume.errors import UsageError

LOADING = timedelta(minutes=30)  # how long a rank waits for the others to start, and to fetch their weights
COLLECTIVE = timedelta(minutes=2)  # the ranks do equal work, so a longer wait means that one is lost

_store: Any = None
_meetings = 0


def join(worker_config: WorkerConfig) -> None:
    global _store
    if distributed.is_initialized():
        return
    if not worker_config.rendezvous:
        raise UsageError("The ranks of a tensor-parallel stage need a rendezvous.")
    host, _, port = worker_config.rendezvous.rpartition(":")
    # A stage's ranks share a node. Left alone, the store and both backends would listen on every interface.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
    leads = worker_config.rank == 0
    listener = socket.create_server((host, int(port))).detach() if leads else None
    _store = distributed.TCPStore(host, int(port), worker_config.world_size, leads, LOADING, master_listen_fd=listener)
    on_gpu = torch.device(worker_config.device).type == "cuda"
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        store=_store,
        rank=worker_config.rank,
        world_size=worker_config.world_size,
        timeout=COLLECTIVE,
    )


def least_in_step(value: int) -> int:
    """The smallest of the ranks' values. Over gloo, so that it never waits for a GPU."""
    values = torch.tensor([value])
    distributed.all_reduce(values, distributed.ReduceOp.MIN)
    return int(values)


def least(value: int, worker_config: WorkerConfig) -> int:
    """The smallest of the ranks' values, while they load. It waits for a slow rank longer than a collective would."""
    global _meetings
    if worker_config.world_size == 1:
        return value
    _meetings += 1
    _store.set(f"least/{_meetings}/{worker_config.rank}", str(value))
    return min(int(_store.get(f"least/{_meetings}/{rank}")) for rank in range(worker_config.world_size))

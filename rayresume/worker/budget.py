"""How many blocks of KV cache a stage may have."""

import psutil
import torch

from rayresume.core.block_manager import blocks_for
from rayresume.core.runner import WorkerConfig
from rayresume.errors import UsageError
from rayresume.worker.tensor_parallel import least

HOST_SHARE = 0.2  # of the available memory: a machine often holds several stages, and other programs
SCRATCH = 1 << 30  # of a GPU, for what a probe doesn't show: attention's scratch, sampling, fragmentation


def block_budget(worker_config: WorkerConfig, block_bytes: int, state_blocks: int = 0, stacks: int = 1) -> int:
    """Call it right after a full-sized probe, whose peak tells what a GPU must keep free for activations."""
    budget = worker_config.kv_cache_bytes
    if budget is None:
        budget = _free_bytes(torch.device(worker_config.device), worker_config.device_share)
    most = worker_config.max_sequences * (blocks_for(stacks * worker_config.max_model_len) + state_blocks)
    num_blocks = least(min(budget // block_bytes, most) if block_bytes else most, worker_config)
    if num_blocks <= state_blocks:
        layers = worker_config.layers
        raise UsageError(
            f"Layers {layers.start}..{layers.stop} have {max(budget, 0):,} bytes of KV cache, and "
            f"the shortest sequence takes {block_bytes * (1 + state_blocks):,}. Raise kv_cache_bytes or add stages."
        )
    return num_blocks


def _free_bytes(device: torch.device, share: float) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available * HOST_SHARE * share)
    held = torch.cuda.memory_allocated(device)
    activations = torch.cuda.max_memory_allocated(device) - held
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Workers that share a GPU start in any order, so each keeps to its share of the whole.
    return int(min(free, total * share * 0.95 - held) - 2 * activations - SCRATCH * share)

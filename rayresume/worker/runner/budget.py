"""How many blocks of KV cache, and how many slots of recurrent state, a stage may have."""

from typing import NamedTuple

import psutil
import torch

from rayresume.core.blocks import blocks_for
from rayresume.core.kv_cache.window_manager import most_window_blocks
from rayresume.core.options import Window
from rayresume.core.runner import WorkerConfig
from rayresume.errors import UsageError
from rayresume.worker.layers.tensor_parallel import least

HOST_SHARE = 0.2  # of the available memory: a machine often holds several stages, and other programs
SCRATCH = 1 << 30  # of a GPU, for what a probe doesn't show: graphs, attention's scratch, sampling, fragmentation
FEWEST_SLOTS = 256  # where memory allows, since one request may have more sequences than `max_sequences`
IDLE_BYTES, IDLE_BLOCKS = 1 << 29, 2048  # the most that a CPU keeps of prefixes that no request is using


class Budget(NamedTuple):
    num_blocks: int
    num_slots: int | None  # None with no recurrent state


def cache_budget(
    config: WorkerConfig, block_bytes: int, slot_bytes: int = 0, stacks: int = 1, others: int = 0, working: int = 0
) -> Budget:
    """Call it right after a full-sized probe, whose peak tells what a GPU must keep free for activations.

    Recurrent state takes at most half. `others` is the GPU memory that earlier stages of this process hold, and
    `working` what a full batch needs beyond the probe.
    """
    budget = config.kv_cache_bytes
    if budget is None:
        budget = _free_bytes(torch.device(config.device), config.device_share, others)
        budget -= min(working, budget // 2)
    num_slots = 0
    if slot_bytes:
        room = max(1, budget // (2 if block_bytes else 1) // slot_bytes)
        num_slots = least(min(room, max(config.max_sequences, FEWEST_SLOTS)), config)
    left, most = budget - num_slots * slot_bytes, config.max_sequences * blocks_for(stacks * config.max_model_len)
    num_blocks = least(min(left // block_bytes, most) if block_bytes else most * (left >= 0), config)
    if num_blocks < 1:
        raise UsageError(
            f"Layers {config.layers.start}..{config.layers.stop} have {max(budget, 0):,} bytes of KV cache, and "
            f"the shortest sequence takes {block_bytes + slot_bytes:,}. Raise kv_cache_bytes or add stages."
        )
    return Budget(num_blocks, num_slots or None)


def divide(config: WorkerConfig, num_blocks: int, full_bytes: int, window_bytes: int, window: int) -> tuple[int, int]:
    """From `num_blocks` for every layer, to the blocks of the layers that see all positions and of the windowed ones.

    The first get what the windows can't use. If the longest sequence needs it, they get up to half of the rest.
    """
    budget, longest = num_blocks * (full_bytes + window_bytes), blocks_for(config.max_model_len)
    each = most_window_blocks(Window(window))
    usable = max(config.max_sequences, FEWEST_SLOTS) * each + blocks_for(config.max_batch_tokens)
    affordable = max(num_blocks // 2, each, (budget - longest * full_bytes) // window_bytes)
    windowed = max(1, min(num_blocks, usable, affordable))
    most = config.max_sequences * longest
    return min(most, (budget - windowed * window_bytes) // full_bytes) if full_bytes else most, windowed


def max_idle_blocks(config: WorkerConfig, block_bytes: int) -> int | None:
    """A CPU's pool takes memory only as it is used, so idle blocks are not free there."""
    if config.device != "cpu" or config.kv_cache_bytes:
        return None
    return min(IDLE_BLOCKS, IDLE_BYTES // max(1, block_bytes))


def _free_bytes(device: torch.device, share: float, others: int) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available * HOST_SHARE * share)
    held = torch.cuda.memory_allocated(device)
    activations = torch.cuda.max_memory_allocated(device) - held
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Workers that share a GPU start in any order, so each keeps to its share of the whole.
    return int(min(free, total * share * 0.95 - (held - others)) - 2 * activations - SCRATCH * share)

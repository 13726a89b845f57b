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
# The most that a CPU keeps of prefixes that no request is using
IDLE_BYTES = 1 << 29
IDLE_BLOCKS = 2048


class Budget(NamedTuple):
    num_blocks: int
    num_slots: int | None  # None with no recurrent state


def cache_budget(
    config: WorkerConfig, block_bytes: int, slot_bytes: int = 0, stacks: int = 1, others: int = 0, working: int = 0
) -> Budget:
    """Call it right after a full-sized probe, whose peak tells what a GPU must keep free for activations.

    Recurrent state takes at most half. `others` is the GPU memory that earlier stages of this process hold, and
    `working` what a full batch needs beyond the probe. `stacks` is 2 for an encoder and a decoder.
    """
    budget = config.kv_cache_bytes
    if budget is None:
        budget = _free_bytes(torch.device(config.device), config.device_share, others)
        budget -= min(working, budget // 2)
    num_slots = 0
    if slot_bytes:
        state_budget = budget // 2 if block_bytes else budget
        affordable_slots = max(1, state_budget // slot_bytes)
        num_slots = least(min(affordable_slots, max(config.max_sequences, FEWEST_SLOTS)), config)

    kv_budget = budget - num_slots * slot_bytes
    usable_blocks = config.max_sequences * blocks_for(stacks * config.max_model_len)
    if block_bytes:
        num_blocks = min(kv_budget // block_bytes, usable_blocks)
    elif kv_budget >= 0:  # blocks are only counted, and take no memory
        num_blocks = usable_blocks
    else:
        num_blocks = 0
    num_blocks = least(num_blocks, config)
    if num_blocks < 1:
        raise UsageError(
            f"Layers {config.layers.start}..{config.layers.stop} have {max(budget, 0):,} bytes of KV cache, and "
            f"the shortest sequence takes {block_bytes + slot_bytes:,}. Raise kv_cache_bytes or add stages."
        )
    return Budget(num_blocks, num_slots or None)


def divide(config: WorkerConfig, num_blocks: int, full_bytes: int, window_bytes: int, window: int) -> tuple[int, int]:
    """Divide the memory of `num_blocks` blocks between the layers that see all positions and the windowed layers.

    Returns the number of blocks for each. The windowed layers get no more than their windows can use. If the longest
    sequence would not fit otherwise, they give up to half of that as well.
    """
    budget = num_blocks * (full_bytes + window_bytes)
    longest = blocks_for(config.max_model_len)
    one_window = most_window_blocks(Window(window))
    usable = max(config.max_sequences, FEWEST_SLOTS) * one_window + blocks_for(config.max_batch_tokens)
    affordable = max(num_blocks // 2, one_window, (budget - longest * full_bytes) // window_bytes)
    num_windowed = max(1, min(num_blocks, usable, affordable))
    num_full = config.max_sequences * longest
    if full_bytes:
        num_full = min(num_full, (budget - num_windowed * window_bytes) // full_bytes)
    return num_full, num_windowed


def max_idle_blocks(config: WorkerConfig, block_bytes: int) -> int | None:
    """The limit on idle blocks, if any. A CPU's pool takes memory only as it is used, so they cost memory there."""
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

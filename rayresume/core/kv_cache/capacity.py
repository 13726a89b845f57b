"""What the caches of all stages have room for, and what a request lacks if it doesn't fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_pool import NO_LIMIT
from rayresume.core.kv_cache.window_manager import layer_window, most_window_blocks
from rayresume.core.options import Options, Window
from rayresume.core.runner import CacheKind, RunnerInfo


class _Demand(NamedTuple):
    """The size of a request that has run to its limit."""

    width: int  # the sequences that it runs at once
    blocks: int  # the blocks of one sequence, if it keeps all of its positions
    own_blocks: int  # how many of those a fork does not share with the first sequence

    def total_blocks(self, window: Window | None, shares_window: bool) -> int:
        """The blocks that all of its sequences take from one pool."""
        first_sequence = self.blocks
        if window:
            first_sequence = min(first_sequence, most_window_blocks(window))
        each_fork = first_sequence
        if shares_window or not window:
            each_fork = min(each_fork, self.own_blocks)
        return first_sequence + (self.width - 1) * each_fork


@dataclass(frozen=True)
class Capacity:
    """The room that a pipeline has. Each count is the smallest of any stage, and each size in bytes is the largest."""

    num_blocks: int = 0
    block_bytes: int = 0
    max_idle: int = NO_LIMIT
    num_slots: int = NO_LIMIT
    slot_bytes: int = 0
    num_kept_states: int = 0
    window: int = 0  # the longest window of any windowed layer
    num_window_blocks: int = NO_LIMIT
    window_block_bytes: int = 0
    rewinds: bool = True  # every stage can cut a cache back to an earlier position
    sharing: bool = True  # sequences can share blocks, and every stage either rewinds or keeps states

    @classmethod
    def of(cls, runners: Sequence[RunnerInfo]) -> Self:
        recurrent = [runner for runner in runners if runner.cache_kind is CacheKind.STATE]
        rewinds = not recurrent
        num_kept_states = min((runner.num_kept_states for runner in recurrent), default=0)
        return cls(
            num_blocks=min(runner.num_blocks for runner in runners),
            block_bytes=max(runner.block_bytes for runner in runners),
            max_idle=_lowest_limit(runner.max_idle_blocks for runner in runners),
            num_slots=_lowest_limit(runner.num_slots for runner in runners),
            slot_bytes=max(runner.slot_bytes for runner in runners),
            num_kept_states=num_kept_states,
            window=max(runner.window for runner in runners),
            num_window_blocks=_lowest_limit(runner.num_window_blocks for runner in runners),
            window_block_bytes=max(runner.window_block_bytes for runner in runners),
            rewinds=rewinds,
            sharing=(rewinds or num_kept_states > 0) and all(runner.shares_blocks for runner in runners),
        )

    def shortfall(
        self,
        prompt_length: int,
        options: Options,
        max_length: int,
        max_sequences: int,
        shares_window: bool = True,
        width: int | None = None,
    ) -> str | None:
        """A message that says what a request lacks to reach `max_length` in an empty cache, or None if it fits.

        `shares_window` says whether the request's sequences share the prompt's blocks even under a window. `width` is
        the number of sequences that it runs at once, if that is not the number that its options give.
        """
        blocks = blocks_for(max(prompt_length, max_length - 1))  # the last new token is never run
        shared_blocks = (prompt_length - 1) // BLOCK_SIZE if self.sharing else 0
        demand = _Demand(width=width or options.width, blocks=blocks, own_blocks=blocks - shared_blocks)

        num_full, num_windowed = self._blocks_needed(demand, options.window, shares_window)
        if num_full > self.num_blocks:
            lack = _describe_lack("a KV cache", num_full, self.num_blocks, self.block_bytes)
        elif num_windowed > self.num_window_blocks:
            lack = _describe_lack("a windowed KV cache", num_windowed, self.num_window_blocks, self.window_block_bytes)
        elif demand.width > self.num_slots:
            lack = f"recurrent state for {demand.width} sequences, and the KV cache has room for {self.num_slots}"
        else:
            return None

        cure = f"kv_cache_bytes to {self._enough_bytes(demand, options.window)}"
        if demand.width > max_sequences:
            cure += f" and max_live_requests to {demand.width}"
        return f"The request needs {lack}. Raise {cure}, or add stages."

    def _blocks_needed(self, demand: _Demand, window: Window | None, shares_window: bool) -> tuple[int, int]:
        """The blocks that a request with this window of its own takes from the full pool, and from the windowed one."""
        num_full = demand.total_blocks(window, shares_window)
        num_windowed = 0
        if self.window:
            num_windowed = demand.total_blocks(layer_window(self.window, window), shares_window)
        return num_full, num_windowed

    def _enough_bytes(self, demand: _Demand, window: Window | None) -> int:
        """A value of `kv_cache_bytes` with which the request is sure to fit, however a stage divides it."""
        num_full, num_windowed = self._blocks_needed(demand, window, shares_window=False)
        # The windowed pool gets at least half as many blocks as the full pool.
        num_blocks = max(num_full, 2 * num_windowed)
        bytes_for_blocks = num_blocks * (self.block_bytes + self.window_block_bytes)
        if not self.slot_bytes:
            return bytes_for_blocks
        # The blocks and the recurrent state are each sure of half of the bytes.
        return 2 * max(bytes_for_blocks, demand.width * self.slot_bytes)


def _lowest_limit(limits: Iterable[int | None]) -> int:
    """None stands for no limit."""
    return min((limit for limit in limits if limit is not None), default=NO_LIMIT)


def _describe_lack(what: str, needed: int, present: int, block_bytes: int) -> str:
    return (
        f"{what} of up to {needed * BLOCK_SIZE:,} tokens ({needed * block_bytes:,} bytes on a stage), and there is "
        f"room for {present * BLOCK_SIZE:,} ({present * block_bytes:,} bytes)"
    )

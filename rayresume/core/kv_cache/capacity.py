"""What all the stages' caches have room for, and what a request that doesn't fit lacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_pool import NO_LIMIT
from rayresume.core.kv_cache.window_manager import layer_window, most_window_blocks
from rayresume.core.options import Options, Window
from rayresume.core.runner import CacheKind, RunnerInfo


@dataclass(frozen=True)
class Capacity:
    """Counts are those of the stage with the fewest, and bytes of the one with the most."""

    num_blocks: int = 0
    block_bytes: int = 0
    max_idle: int = NO_LIMIT
    num_slots: int = NO_LIMIT
    slot_bytes: int = 0
    window: int = 0  # the longest of any windowed layer
    num_window_blocks: int = NO_LIMIT
    window_block_bytes: int = 0
    rewinds: bool = True  # every stage can cut a cache back
    sharing: bool = True  # and sequences can share blocks

    @classmethod
    def of(cls, runners: Sequence[RunnerInfo]) -> Self:
        rewinds = all(runner.cache_kind is not CacheKind.STATE for runner in runners)
        return cls(
            num_blocks=min(runner.num_blocks for runner in runners),
            block_bytes=max(runner.block_bytes for runner in runners),
            max_idle=_least(runner.max_idle_blocks for runner in runners),
            num_slots=_least(runner.num_slots for runner in runners),
            slot_bytes=max(runner.slot_bytes for runner in runners),
            window=max(runner.window for runner in runners),
            num_window_blocks=_least(runner.num_window_blocks for runner in runners),
            window_block_bytes=max(runner.window_block_bytes for runner in runners),
            rewinds=rewinds,
            sharing=rewinds and all(runner.shares_blocks for runner in runners),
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
        """What a request lacks if it runs to its limit, even with the whole KV cache to itself.

        `width` is the sequences that it runs at once, if its options don't tell.
        """
        width = width or options.width
        asked = options.window
        each = blocks_for(max(prompt_length, max_length - 1))  # the last new token is never run
        own = each - (prompt_length - 1) // BLOCK_SIZE * self.sharing

        def under(window: Window | None, shared: bool) -> int:
            one = min(each, most_window_blocks(window)) if window else each
            return one + (width - 1) * (min(own, one) if shared or not window else one)

        layers = layer_window(self.window, asked) if self.window else None
        needed, windowed = under(asked, shares_window), under(layers, shares_window) if layers else 0
        if needed > self.num_blocks:
            lack = _room("a KV cache", needed, self.num_blocks, self.block_bytes)
        elif windowed > self.num_window_blocks:
            lack = _room("a windowed KV cache", windowed, self.num_window_blocks, self.window_block_bytes)
        elif width > self.num_slots:
            lack = f"recurrent state for {width} sequences, and the KV cache has room for {self.num_slots}"
        else:
            return None
        # Recurrent state is sure of half the bytes, and so are the blocks. Windowed layers get at least half as many.
        blocks = max(under(asked, False), 2 * under(layers, False) if layers else 0)
        enough = blocks * (self.block_bytes + self.window_block_bytes)
        enough = 2 * max(enough, width * self.slot_bytes) if self.slot_bytes else enough
        cure = f"kv_cache_bytes to {enough}" + (f" and max_live_requests to {width}" if width > max_sequences else "")
        return f"The request needs {lack}. Raise {cure}, or add stages."


def _least(counts: Iterable[int | None]) -> int:
    return min((count for count in counts if count is not None), default=NO_LIMIT)


def _room(what: str, needed: int, present: int, block_bytes: int) -> str:
    return (
        f"{what} of up to {needed * BLOCK_SIZE:,} tokens ({needed * block_bytes:,} bytes on a stage), and there is "
        f"room for {present * BLOCK_SIZE:,} ({present * block_bytes:,} bytes)"
    )

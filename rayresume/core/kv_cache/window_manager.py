"""The blocks of sequences that attend only to a window: in a model's windowed layers, or by a request's options.

A window is the latest positions of a sequence, and perhaps also its first few, which are called the sink. A sequence
takes its blocks piece by piece, and releases each once it has left the window.

While a replacement stage catches up, a table has two live parts besides the sink: the window at the position that the
replay has reached, and the window that the other stages hold.
"""

from dataclasses import dataclass, field

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.kv_cache.block_manager import NameOf, unnamed
from rayresume.core.kv_cache.block_pool import BlockPool, StageMask
from rayresume.core.options import Window
from rayresume.core.runner import Pool

WindowTable = dict[int, int]  # from a block's index in its sequence to its id


def most_window_blocks(window: Window) -> int:
    """The most blocks that a sequence under this window needs to run one more position."""
    return blocks_for(window.sink) + blocks_for(window.recent) + 1


def layer_window(reach: int, asked: Window | None = None) -> Window:
    """The window to keep for layers that look back no further than `reach`.

    If the request has `asked` for a window of its own, either would do. This returns the one that takes fewer blocks.
    """
    window = Window(recent=reach)
    if asked is not None and most_window_blocks(asked) < most_window_blocks(window):
        return asked
    return window


@dataclass(slots=True)
class _Windowed:
    """One sequence's window and blocks."""

    window: Window
    num_sink_blocks: int
    table: WindowTable = field(default_factory=dict)

    # No block from this index on has ever been released.
    first_kept: int = 0
    # The table has no block between the sink and this index. So `release` need not search the table on every step.
    first_held: int = 0

    def first_recent(self, position: int) -> int:
        """The index of the earliest block that `position` attends to, apart from the sink."""
        return max(0, position - self.window.recent + 1) // BLOCK_SIZE


class WindowManager:
    """Keeps a window's blocks for each sequence, out of one pool. `kind` tells the stages which pool that is."""

    def __init__(self, kind: Pool, pool: BlockPool) -> None:
        self.kind = kind
        self.pool = pool
        self._sequences: dict[int, _Windowed] = {}  # by key

    def open(self, key: int, window: Window) -> None:
        """Add a sequence with no blocks, unless it is here already."""
        if key not in self._sequences:
            self._sequences[key] = _Windowed(window=window, num_sink_blocks=blocks_for(window.sink))

    # Questions

    @property
    def is_used(self) -> bool:
        return bool(self._sequences)

    def table(self, key: int) -> WindowTable:
        return self._sequences[key].table

    def attended_indices(self, key: int, position: int) -> list[int]:
        """The indices of the blocks that hold the earlier positions which `position` attends to, in order."""
        seq = self._sequences[key]
        first_recent = seq.first_recent(position)
        sink = range(min(seq.num_sink_blocks, first_recent))
        recent = range(first_recent, blocks_for(position))
        return [*sink, *recent]

    def was_kept(self, key: int, index: int) -> bool:
        """Whether the sequence has never released a block at this index, and so still has the first that it took."""
        seq = self._sequences[key]
        return index < seq.num_sink_blocks or index >= seq.first_kept

    def can_resume(self, key: int, position: int) -> bool:
        """Whether a stage that has run a sequence up to `position` still has the blocks to go on from there."""
        seq = self._sequences[key]
        return seq.first_recent(position) >= seq.first_kept

    def holders(self, key: int, index: int, name_of: NameOf) -> StageMask:
        """The stages that hold the values of the sequence's block at this index.

        If the sequence has no block there, the answer is for the block that it would get by name.
        """
        table = self.table(key)
        block = table[index] if index in table else self.pool.find(name_of(index))
        return self.pool.holders(block)

    def reach(self, key: int, start: int, stop: int) -> int:
        """How far from `start` towards `stop` a sequence can go with the blocks that are free."""
        missing = self._missing_indices(key, start, stop)
        beyond_free = missing[self.pool.num_free :]
        if not beyond_free:
            return stop
        return max(start, beyond_free[0] * BLOCK_SIZE)

    def keys_beyond_pool(self) -> set[int]:
        """The sequences that hold a block beyond the end of the pool, after the pool has shrunk."""
        size = self.pool.num_blocks
        return {key for key, seq in self._sequences.items() if seq.table and max(seq.table.values()) >= size}

    # Taking blocks

    def allocate(self, key: int, start: int, stop: int, name_of: NameOf = unnamed) -> WindowTable:
        """Give positions `start..stop` their blocks, and return the blocks that this added."""
        return self._acquire(key, self._missing_indices(key, start, stop), name_of)

    def skip_to(self, key: int, position: int, name_of: NameOf) -> WindowTable:
        """Move a sequence on to `position`, whose window others have computed. Returns the blocks that this added."""
        self.release(key, position)
        table = self.table(key)
        missing = [index for index in self.attended_indices(key, position) if index not in table]
        return self._acquire(key, missing, name_of)

    def can_fork(self, child: int, parent: int, length: int, num_shared: int) -> bool:
        """Whether `fork` would work: the child is new, the parent still has that window, and the copies have room."""
        if self.table(child) or not self.can_resume(parent, length):
            return False
        copied = [index for index in self.attended_indices(parent, length) if index >= num_shared]
        return len(copied) <= self.pool.num_free

    def fork(self, child: int, parent: int, length: int, num_shared: int) -> list[tuple[int, int]]:
        """Give a new sequence its parent's window at `length`.

        The blocks at indices below `num_shared` are shared. Returns the others, as (source, target) pairs to copy.
        """
        parent_table = self.table(parent)
        child_table = self.table(child)
        self.release(child, length)  # it has no blocks yet, but this notes that it has none before the window
        for index in self.attended_indices(parent, length):
            if index < num_shared:
                child_table[index] = self.pool.share(parent_table[index])
            else:
                child_table[index] = self.pool.acquire()
        return [(parent_table[index], block) for index, block in child_table.items() if index >= num_shared]

    def _missing_indices(self, key: int, start: int, stop: int) -> list[int]:
        """The indices at which positions `start..stop` have no block yet."""
        table = self.table(key)
        return [index for index in range(start // BLOCK_SIZE, blocks_for(stop)) if index not in table]

    def _acquire(self, key: int, indices: list[int], name_of: NameOf) -> WindowTable:
        seq = self._sequences[key]
        added = {index: self.pool.acquire(name_of(index)) for index in indices}
        seq.table |= added
        seq.first_held = min([seq.first_held, *indices])
        return added

    # Giving blocks back

    def release(self, key: int, position: int) -> None:
        """Release the blocks that no position from `position` on attends to."""
        seq = self._sequences[key]
        first_recent = seq.first_recent(position)
        if first_recent <= max(seq.first_held, seq.num_sink_blocks):
            return
        seq.first_held = first_recent
        seq.first_kept = max(first_recent, seq.first_kept)
        outside_window = [index for index in seq.table if seq.num_sink_blocks <= index < first_recent]
        for index in outside_window:
            self.pool.release(seq.table.pop(index))

    def free(self, key: int) -> None:
        """Forget a sequence, and release its blocks. The last block goes first, so that a prefix is evicted last."""
        table = self._sequences.pop(key).table
        for index in sorted(table, reverse=True):
            self.pool.release(table[index])

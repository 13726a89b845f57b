"""Where the rows of a batch lie in the paged cache. A batch has no padding: its sequences' rows lie end to end."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.options import Window
from rayresume.kernels.memory import to_device

TILE = 32  # the most rows in a tile
WHOLE = Window(2**31 - 1)  # The window of a sequence that has none. No option may ask for a larger one.


class Tiles(NamedTuple):
    """The batch, cut into tiles. Each field has an entry for each tile, and the kernels rely on the fields' order.

    A tile is a run of consecutive rows of one span. Its queries read the same blocks, so they attend together.
    A decoding row is a tile of length 1.
    """

    span: NDArray[np.int64]  # the index of its block table
    row: NDArray[np.int64]  # its first row in the batch
    position: NDArray[np.int64]  # that row's position in the sequence
    length: NDArray[np.int64]  # its number of rows
    bidirectional: NDArray[np.int64]  # Its queries all see this many first positions, even those that come later.
    recent: NDArray[np.int64]  # `Window.recent` of its sequence
    sink: NDArray[np.int64]  # `Window.sink` of its sequence


_LENGTH = Tiles._fields.index("length")


class AttentionMetadata:
    """What attention needs to know about a batch. It is built once for each step, and all layers share it.

    All indices are worked out on the host, so that no layer has to wait for the device. They are copied to the device
    when a kernel first asks for them.
    """

    def __init__(
        self,
        starts: Sequence[int],
        stops: Sequence[int],
        tables: Sequence[Sequence[int]],
        device: torch.device | str = "cpu",
        bidirectional: Sequence[int] = (),
        windows: Sequence[Window | None] = (),
    ) -> None:
        """Span `i` of the batch is positions `starts[i]..stops[i]` of one sequence.

        `tables[i]` is that sequence's block table, from position 0 on. Its first `bidirectional[i]` positions attend to
        each other in both directions. `windows[i]` limits what it sees in every layer, in addition to a layer's own
        window. Blocks outside `windows[i]` are not read.
        """
        self.device = torch.device(device)
        self.host_tables = np.zeros((len(tables), blocks_for(max(stops))), np.int64)
        positions: list[int] = []
        tiles: list[int] = []  # the fields of one tile after another
        for span, (start, stop, table) in enumerate(zip(starts, stops, tables, strict=True)):
            if not 0 <= start <= stop <= len(table) * BLOCK_SIZE:
                raise ValueError(f"positions {start}..{stop} do not fit in {len(table)} blocks")
            both_ways = bidirectional[span] if bidirectional and bidirectional[span] > start else 0
            if both_ways > stop:
                raise ValueError(f"positions {start}..{stop} attend to all {both_ways}, so they can't run alone")

            # Copy the blocks of the window, and those of the sink. The entries between them stay 0.
            window = windows[span] if windows else None
            recent, sink = window or WHOLE
            first_block = max(0, start - recent + 1) // BLOCK_SIZE
            stop_block = blocks_for(stop)
            self.host_tables[span, first_block:stop_block] = table[first_block:stop_block]
            sink_blocks = min(blocks_for(sink), first_block)
            if sink_blocks:
                self.host_tables[span, :sink_blocks] = table[:sink_blocks]

            while start < stop:
                length = stop - start if stop - start < TILE else TILE  # A call of `min` is slower.
                tiles += (span, len(positions), start, length, both_ways, recent, sink)
                positions += range(start, start + length)
                start += length

        field_count = len(Tiles._fields)
        fields = [tiles[field::field_count] for field in range(field_count)]
        self.size = len(positions)  # the number of rows
        self.longest_tile = max(fields[_LENGTH], default=0)
        # A pool must have this many blocks. The ids are read as unsigned, so that a negative one counts as huge.
        self.blocks_needed = int(self.host_tables.view(np.uint64).max()) + 1
        self.host_positions = np.array(positions, np.int64)
        self.host_tiles = np.array(fields, np.int64)

    @cached_property
    def positions(self) -> torch.Tensor:
        """`[rows]`: each row's position in its sequence."""
        return self.upload(self.host_positions)

    @cached_property
    def kv_slots(self) -> torch.Tensor:
        """`[rows]`: where each row's key and value go, as its block times `BLOCK_SIZE` plus its place in that block."""
        tiles = Tiles._make(self.host_tiles)
        positions = self.host_positions
        spans = np.repeat(tiles.span, tiles.length)
        blocks = self.host_tables[spans, positions // BLOCK_SIZE]
        return self.upload(blocks * BLOCK_SIZE + positions % BLOCK_SIZE)

    @cached_property
    def tables(self) -> torch.Tensor:
        """`[spans, blocks]`: the block tables, padded with zeros."""
        return self.upload(self.host_tables)

    @cached_property
    def decode_tiles(self) -> torch.Tensor:
        """`[fields, tiles]`, with the fields of `Tiles`, for the tiles of one row."""
        return self.upload(self.host_tiles.compress(self.host_tiles[_LENGTH] == 1, axis=1))

    @cached_property
    def chunk_tiles(self) -> torch.Tensor:
        """The same for the longer tiles."""
        return self.upload(self.host_tiles.compress(self.host_tiles[_LENGTH] > 1, axis=1))

    @cached_property
    def addresses(self) -> tuple[int, int, int, int]:
        """For the CPU kernel: the tiles' address, the number of tiles, the tables' address, and the tables' width."""
        tiles = self.host_tiles
        tables = self.host_tables
        return tiles.ctypes.data, tiles.shape[1], tables.ctypes.data, tables.shape[1]

    def upload(self, array: NDArray[np.int64]) -> torch.Tensor:
        """Start copying `array` to the batch's device."""
        return to_device(torch.from_numpy(array), self.device)


class BufferedMetadata(AttentionMetadata):
    """The same in device buffers whose addresses never change, as a CUDA graph needs. Nothing is read on the host.

    A tile's `span` is a row of `tables`, and a tile of length 0 is padding.
    """

    def __init__(
        self,
        *,
        positions: torch.Tensor,
        kv_slots: torch.Tensor,
        tables: torch.Tensor,
        decode_tiles: torch.Tensor,
        chunk_tiles: torch.Tensor,
    ) -> None:
        self.device = positions.device
        self.size = len(positions)
        self.longest_tile = TILE
        self.blocks_needed = 0  # The host can't check the block ids.
        # These take the place of the cached properties.
        vars(self).update(
            positions=positions, kv_slots=kv_slots, tables=tables, decode_tiles=decode_tiles, chunk_tiles=chunk_tiles
        )

"""Where the rows of an unpadded micro-batch lie in the paged cache."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.options import Window
from rayresume.kernels.memory import to_device

TILE = 32  # most queries that attend together
WHOLE = Window(2**31 - 1)  # the most that an option may ask for


class Tiles(NamedTuple):
    """Runs of consecutive rows of one span, which read the same blocks."""

    span: NDArray[np.int64]
    row: NDArray[np.int64]  # the first, in the batch
    position: NDArray[np.int64]  # the first, in the sequence
    length: NDArray[np.int64]
    bidirectional: NDArray[np.int64]  # the positions that its queries all see, even if they come later
    recent: NDArray[np.int64]  # this and the next are its sequence's `Window`
    sink: NDArray[np.int64]


class AttentionMetadata:
    """Built once a step and shared by all layers. Span `i` is positions `starts[i]..stops[i]` of a sequence.

    `tables[i]` lists that sequence's blocks from position 0 on. All indices are worked out on the host, so that
    no layer has to wait for the device. A sequence's first `bidirectional[i]` positions attend to each other both ways.
    Its `windows[i]` holds in every layer, beside the layer's own. Blocks outside it are not read.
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
        self.device = torch.device(device)
        self.host_tables = np.zeros((len(tables), blocks_for(max(stops))), np.int64)
        positions: list[int] = []
        tiles: list[int] = []
        for span, (start, stop, table) in enumerate(zip(starts, stops, tables, strict=True)):
            if not 0 <= start <= stop <= len(table) * BLOCK_SIZE:
                raise ValueError(f"positions {start}..{stop} do not fit in {len(table)} blocks")
            both_ways = bidirectional[span] if bidirectional and bidirectional[span] > start else 0
            if both_ways > stop:
                raise ValueError(f"positions {start}..{stop} attend to all {both_ways}, so they can't run alone")
            recent, sink = (windows and windows[span]) or WHOLE
            oldest, count = max(0, start - recent + 1) // BLOCK_SIZE, blocks_for(stop)
            self.host_tables[span, oldest:count] = table[oldest:count]
            if kept := min(blocks_for(sink), oldest):
                self.host_tables[span, :kept] = table[:kept]
            while start < stop:
                length = stop - start if stop - start < TILE else TILE
                tiles += span, len(positions), start, length, both_ways, recent, sink
                positions += range(start, start + length)
                start += length
        fields = [tiles[field :: len(Tiles._fields)] for field in range(len(Tiles._fields))]
        self.size, self.longest_tile, self.is_causal = len(positions), max(fields[3], default=0), not any(fields[4])
        self.blocks_needed = int(self.host_tables.view(np.uint64).max()) + 1  # a negative block counts as a huge one
        self.host_positions = np.array(positions, np.int64)
        self.host_tiles = np.array(fields, np.int64)

    @cached_property
    def positions(self) -> torch.Tensor:
        """`[rows]`: each row's position in its sequence."""
        return self.upload(self.host_positions)

    @cached_property
    def slots(self) -> torch.Tensor:
        """`[rows]`: each row's block times `BLOCK_SIZE`, plus its place in that block."""
        tiles, positions = Tiles(*self.host_tiles), self.host_positions
        blocks = self.host_tables[np.repeat(tiles.span, tiles.length), positions // BLOCK_SIZE]
        return self.upload(blocks * BLOCK_SIZE + positions % BLOCK_SIZE)

    @cached_property
    def tables(self) -> torch.Tensor:
        """`[spans, blocks]`, padded with zeros."""
        return self.upload(self.host_tables)

    @cached_property
    def tiles(self) -> torch.Tensor:
        """`[fields, tiles]`, as in `Tiles`."""
        return self.upload(self.host_tiles)

    @cached_property
    def addresses(self) -> tuple[int, int, int, int]:
        """On the host: of the tiles and of the tables, each followed by its width."""
        tiles, tables = self.host_tiles, self.host_tables
        return tiles.ctypes.data, tiles.shape[1], tables.ctypes.data, tables.shape[1]

    def upload(self, array: NDArray[np.int64]) -> torch.Tensor:
        return to_device(torch.from_numpy(array), self.device)


class DecodeMetadata(AttentionMetadata):
    """For one position of each sequence, in buffers that stay where they are. Nothing is read on the host.

    Each row is a tile, whose first field names a row of `tables`.
    """

    is_causal = True

    def __init__(self, tiles: torch.Tensor, slots: torch.Tensor, tables: torch.Tensor) -> None:
        self.device, self.size, self.longest_tile, self.blocks_needed = tiles.device, len(slots), 1, 0
        vars(self).update(tiles=tiles, positions=tiles[2], slots=slots, tables=tables)

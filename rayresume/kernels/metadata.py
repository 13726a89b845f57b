"""Where the rows of a batch lie in the paged cache. A batch has no padding: its sequences' rows lie end to end."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.options import Window
from rayresume.kernels.memory import to_device
from rayresume.kernels.sharing import CPU_PARTITION, GPU_PARTITION, Sharing, find_sharing
from rayresume.kernels.tiles import TILE, WHOLE, Tiles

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
        self._given_tables = tables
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
            first_block = (
                max(0, start - max(recent - 1, 0)) // BLOCK_SIZE
            )  # A row stores its key even if it sees only sinks.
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
    def decode_sharing(self) -> Sharing | None:
        """For the GPU kernel: the bundles among the tiles of one row, if there are any."""
        sharing = self._find_sharing(self.host_tiles[:, self.host_tiles[_LENGTH] == 1], GPU_PARTITION)
        return Sharing._make(map(self.upload, sharing)) if sharing else None

    @cached_property
    def host_sharing(self) -> Sharing | None:
        """For the CPU kernel: the bundles among all tiles."""
        return self._find_sharing(self.host_tiles, CPU_PARTITION)

    def _find_sharing(self, tiles: NDArray[np.int64], partition: int) -> Sharing | None:
        if tiles.shape[1] < 2:
            return None
        tables = [self._given_tables[span] for span in Tiles._make(tiles).span.tolist()]
        return find_sharing(tiles, tables, self.size, partition)

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """For the CPU kernel: the fields of `BatchAddresses` in `cpu/batch.py`."""
        tiles = self.host_tiles
        tables = self.host_tables
        sharing = (0, 0, 0, 0)
        if self.host_sharing:
            bundles, members, shared = self.host_sharing
            sharing = (bundles.ctypes.data, bundles.shape[1], members.ctypes.data, shared.ctypes.data)
        return tiles.ctypes.data, tiles.shape[1], tables.ctypes.data, tables.shape[1], *sharing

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
        decode_sharing: Sharing | None = None,
    ) -> None:
        self.device = positions.device
        self.size = len(positions)
        self.longest_tile = TILE
        self.blocks_needed = 0  # The host can't check the block ids.
        # These take the place of the cached properties.
        self.positions = positions
        self.kv_slots = kv_slots
        self.tables = tables
        self.decode_tiles = decode_tiles
        self.chunk_tiles = chunk_tiles
        self.decode_sharing = decode_sharing

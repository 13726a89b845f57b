"""Where the rows of an unpadded micro-batch lie in the paged cache."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.core.compute import PAGE, pages_for

TILE = 32  # most queries that attend together


class Tiles(NamedTuple):
    """Runs of consecutive rows of one span, which read the same pages."""

    span: NDArray[np.int64]
    row: NDArray[np.int64]  # the first, in the batch
    position: NDArray[np.int64]  # the first, in the sequence
    length: NDArray[np.int64]


class Batch:
    """Built once a step and shared by all layers. Span `i` is positions `starts[i]..stops[i]` of a sequence.

    `tables[i]` lists that sequence's pages from position 0 on. All indices are worked out on the host, so that
    no layer has to wait for the device.
    """

    def __init__(
        self,
        starts: Sequence[int],
        stops: Sequence[int],
        tables: Sequence[Sequence[int]],
        device: torch.device | str = "cpu",
    ) -> None:
        self.device = torch.device(device)
        first, last = np.array(starts, np.int64), np.array(stops, np.int64)
        self.host_tables = np.zeros((len(tables), pages_for(max(stops))), np.int64)
        for row, table, stop in zip(self.host_tables, tables, stops, strict=True):
            pages = pages_for(stop)
            if len(table) < pages:
                raise ValueError(f"{stop} positions do not fit in {len(table)} pages")
            row[:pages] = table[:pages]
        self.pages_needed = int(self.host_tables.max()) + 1

        lengths = last - first
        if min(first.min(), lengths.min(), self.host_tables.min()) < 0:
            raise ValueError("positions, lengths and pages can't be negative")
        span, offset = _expand(lengths)
        self.size = len(span)
        self.host_positions = first[span] + offset
        self.host_slots = self.host_tables[span, self.host_positions // PAGE] * PAGE + self.host_positions % PAGE
        row = np.flatnonzero(offset % TILE == 0)
        count = np.minimum(lengths[span[row]] - offset[row], TILE)
        self.host_tiles = np.stack(Tiles(span[row], row, self.host_positions[row], count))
        self.longest_tile = int(count.max(initial=0))

    @cached_property
    def positions(self) -> torch.Tensor:
        """`[rows]`: each row's position in its sequence."""
        return self.upload(self.host_positions)

    @cached_property
    def slots(self) -> torch.Tensor:
        """`[rows]`: each row's page times `PAGE`, plus its place in that page."""
        return self.upload(self.host_slots)

    @cached_property
    def tables(self) -> torch.Tensor:
        """`[spans, pages]`, padded with zeros."""
        return self.upload(self.host_tables)

    @cached_property
    def tiles(self) -> torch.Tensor:
        """`[4, tiles]`: the fields of `Tiles`."""
        return self.upload(self.host_tiles)

    @cached_property
    def addresses(self) -> tuple[tuple[int, int], tuple[int, int], int]:
        """On the host: of the tiles and of the tables, each with its width, and of the slots."""
        tiles, tables = ((array.ctypes.data, array.shape[1]) for array in (self.host_tiles, self.host_tables))
        return tiles, tables, self.host_slots.ctypes.data

    def upload(self, array: NDArray[np.int64]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda" and torch.cuda.is_available():
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)


def _expand(lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row, its span and its offset in that span."""
    span = np.repeat(np.arange(len(lengths)), lengths)
    return span, np.arange(len(span)) - (np.cumsum(lengths) - lengths)[span]

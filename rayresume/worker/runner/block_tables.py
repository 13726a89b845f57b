"""The block tables of running sequences, kept on the device for CUDA graphs. Only new blocks are uploaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rayresume.core.blocks import blocks_for
from rayresume.core.runner import Span
from rayresume.kernels.memory import to_device


@dataclass(slots=True)
class _Table:
    row: int  # of `BlockTables.tensor`
    blocks: Sequence[int] = ()
    num_uploaded: int = 0


class BlockTables:
    """`tensor` has a row for each sequence that has lately run, and a last row for padding."""

    def __init__(self, rows: int, width: int, padding_block: int, device: torch.device) -> None:
        self.tensor = torch.full((rows + 1, width), padding_block, dtype=torch.int64, device=device)
        self.padding_row = rows
        self._free_rows = list(range(rows))
        self._tables: dict[int, _Table] = {}  # by key, least recently used first

    def update(self, spans: Sequence[Span], tables: Sequence[Sequence[int]]) -> list[int]:
        """Upload what is new in each span's table, and return each span's row.

        The rows depend only on the keys so far. So the tables of two pools give a sequence the same row.
        """
        # This step's tables are taken out first, so that none of them is evicted.
        in_step = {span.key: self._tables.pop(span.key) for span in spans if span.key in self._tables}
        cells: list[int] = []
        new_blocks: list[int] = []
        for span, blocks in zip(spans, tables, strict=True):
            if span.key not in in_step:
                in_step[span.key] = _Table(self._take_row())
            table = in_step[span.key]
            if table.blocks is not blocks:  # a list only grows, but a recovery may bring a new one
                table.blocks = blocks
                table.num_uploaded = 0
            needed = blocks_for(span.stop)
            if table.num_uploaded < needed:
                first_cell = table.row * self.tensor.shape[1]
                cells += range(first_cell + table.num_uploaded, first_cell + needed)
                new_blocks += blocks[table.num_uploaded : needed]
                table.num_uploaded = needed
        self._tables.update(in_step)
        if cells:
            indices, values = to_device(torch.tensor([cells, new_blocks]), self.tensor.device)
            self.tensor.view(-1).index_copy_(0, indices, values)
        return [in_step[span.key].row for span in spans]

    def row_of(self, key: int) -> int:
        return self._tables[key].row

    def free(self, key: int) -> None:
        if key in self._tables:
            self._free_rows.append(self._tables.pop(key).row)

    def _take_row(self) -> int:
        if not self._free_rows:
            self.free(next(iter(self._tables)))
        return self._free_rows.pop()

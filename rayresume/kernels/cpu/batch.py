# mypy: allow-untyped-defs
"""How the attention kernel reads a batch's `AttentionMetadata`."""

from typing import NamedTuple

from rayresume.kernels.cpu.native import inner
from rayresume.kernels.cpu.simd import int64s
from rayresume.kernels.tiles import Tiles


class BatchAddresses(NamedTuple):
    """`AttentionMetadata.addresses`."""

    tiles: int
    tile_count: int
    tables: int
    table_width: int
    # The `Sharing`
    bundles: int
    bundle_count: int
    members: int
    shared: int


@inner
def tile_at(address, count, index):
    """One tile of a `[fields, count]` table."""
    field = int64s(address + 8 * index)
    return Tiles(
        span=field[0],
        row=field[count],
        position=field[2 * count],
        length=field[3 * count],
        bidirectional=field[4 * count],
        recent=field[5 * count],
        sink=field[6 * count],
    )


@inner
def table_of(batch, tile):
    """The block table of a tile's sequence."""
    return int64s(batch.tables + 8 * batch.table_width * tile.span)

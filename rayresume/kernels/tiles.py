"""The unit in which the attention kernels take a batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayresume.core.options import Window

TILE = 32  # the most rows in a tile
WHOLE = Window(2**31 - 1)  # The window of a sequence that has none. No option may ask for a larger one.

Integers = NDArray[np.int64]


class Tiles(NamedTuple):
    """The fields of one tile, or an array of each for many tiles. The kernels rely on the fields' order.

    A tile is a run of consecutive rows of one span. Its queries read the same blocks, so they attend together.
    A decoding row is a tile of length 1.
    """

    span: Any  # the index of its block table
    row: Any  # its first row in the batch
    position: Any  # that row's position in the sequence
    length: Any  # its number of rows
    bidirectional: Any  # Its queries all see this many first positions, even those that come later.
    recent: Any  # `Window.recent` of its sequence
    sink: Any  # `Window.sink` of its sequence

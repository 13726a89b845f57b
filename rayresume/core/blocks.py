"""Blocks of positions, and their names.

A full block's name is a hash of all that determines its values. KV blocks and activation records share names.
"""

import hashlib
import json
from array import array
from collections.abc import Sequence

BLOCK_SIZE = 16  # positions in a block


def blocks_for(positions: int) -> int:
    """The number of blocks that hold this many positions."""
    return -(-positions // BLOCK_SIZE)


def root_name(*determinants: object) -> bytes:
    """Stands for all that a sequence's values depend on, apart from the model and the tokens so far."""
    return hashlib.sha256(json.dumps(determinants).encode()).digest()


class BlockNames:
    """The names of one sequence's blocks, each chained to the one before. They are worked out when first asked for."""

    __slots__ = ("_chain",)

    def __init__(self, *chain: bytes) -> None:
        """Takes a root name."""
        self._chain = list(chain)

    def copy(self, length: int) -> "BlockNames":
        """For a sequence that has the same first `length` tokens."""
        return BlockNames(*self._chain[: 1 + length // BLOCK_SIZE])

    def before(self, tokens: Sequence[int], position: int) -> bytes:
        """The name of the last block that ends by `position`, or the root. The tokens up to there must be final."""
        chain, count = self._chain, position // BLOCK_SIZE
        while len(chain) <= count:
            block = array("i", tokens[(len(chain) - 1) * BLOCK_SIZE : len(chain) * BLOCK_SIZE])
            chain.append(hashlib.sha256(chain[-1] + block.tobytes()).digest())
        return chain[count]

    def of(self, tokens: Sequence[int], index: int) -> bytes | None:
        """The name of block `index`, if the tokens fill it."""
        stop = (index + 1) * BLOCK_SIZE
        return self.before(tokens, stop) if stop <= len(tokens) else None

"""Blocks of positions, and their names.

A full block's name is a hash of all that determines its values, so two blocks with the same name hold the same values.
KV blocks and activation records use the same names.
"""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise

BLOCK_SIZE = 16  # positions in a block


def blocks_for(positions: int) -> int:
    """The number of blocks that it takes to hold this many positions."""
    return (positions + BLOCK_SIZE - 1) // BLOCK_SIZE


def root_name(*determinants: object) -> bytes:
    """A hash of all that a sequence's values depend on, apart from the model and the tokens so far."""
    return hashlib.sha256(json.dumps(determinants).encode()).digest()


class BlockNames:
    """The names of one sequence's blocks.

    A block's name is a hash of its tokens and of the name before it. The first block is chained to the root name.
    If a segment with a digest starts in the block, the digest is hashed too. Each name is worked out when it is first
    asked for.
    """

    __slots__ = ("_chain", "digests")

    def __init__(self, root: bytes, digests: Mapping[int, bytes]) -> None:
        self._chain = [root]  # then the name of block 0, of block 1, and so on
        self.digests = digests  # by the position at which a segment starts, in order. Most prompts have none.

    def copy(self, length: int) -> "BlockNames":
        """The names for another sequence, whose first `length` tokens are the same."""
        names = BlockNames(self._chain[0], self.digests)
        names._chain = self._chain[: 1 + length // BLOCK_SIZE]
        return names

    def before(self, tokens: Sequence[int], position: int) -> bytes:
        """The name of the last block that ends at or before `position`, or the root name if there is none.

        The tokens up to that position must be final, since names are remembered.
        """
        chain = self._chain
        num_blocks = position // BLOCK_SIZE
        while len(chain) <= num_blocks:
            start = (len(chain) - 1) * BLOCK_SIZE
            block = array("i", tokens[start : start + BLOCK_SIZE])
            parent = self._with_digests(chain[-1], start, start + BLOCK_SIZE)
            chain.append(hashlib.sha256(parent + block.tobytes()).digest())
        return chain[num_blocks]

    def of(self, tokens: Sequence[int], index: int) -> bytes | None:
        """The name of the block at `index`, or None if the tokens don't fill that block."""
        stop = (index + 1) * BLOCK_SIZE
        return self.before(tokens, stop) if stop <= len(tokens) else None

    def parent_of(self, tokens: Sequence[int], position: int) -> bytes:
        """Stands for all that determines the values at `position`, apart from the tokens of its own block."""
        block_start = position - position % BLOCK_SIZE
        return self._with_digests(self.before(tokens, position), block_start, position + 1)

    def parts(self, start: int, stop: int) -> list[range]:
        """Positions `start..stop`, cut wherever a segment with a digest starts."""
        cuts = [position for position in self.digests if start < position < stop]
        return [range(first, last) for first, last in pairwise([start, *cuts, stop])]

    def _with_digests(self, name: bytes, start: int, stop: int) -> bytes:
        for position, digest in self.digests.items():
            if start <= position < stop:
                name = root_name(name.hex(), position, digest.hex())
        return name

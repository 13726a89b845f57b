"""Paged attention in plain torch, for any device. The other implementations are checked against it.

It copies each tile's blocks out of the cache, pads groups of tiles to one shape, and runs a masked softmax on those.
The shape depends on the batch, so this attention is not batch-invariant.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.memory import lazy_zeros
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized import FP8_LARGEST
from rayresume.kernels.tiles import Tiles

GATHERED = 1 << 14  # About this many positions are copied out of the cache at a time, which bounds the scratch memory.
BIAS_MARGIN = 16  # as many keys as the CPU kernel takes at once


class AttentionOptions(NamedTuple):
    """How one layer's queries weigh the keys at and before their own position."""

    scale: float  # A score is a query times a key, times this.
    window: int | None = None  # A query sees only the last `window` positions, its own included.
    chunk: int | None = None  # The sequence is cut into runs of `chunk` positions, and a query sees only its own run.
    softcap: float | None = None  # A score becomes `softcap * tanh(score / softcap)`.
    sinks: torch.Tensor | None = None  # `[heads]`: one more score in each softmax, which takes weight but has no value
    # `[heads, 2 * reach + 1]` in float32: what a key adds to its score, from `reach` positions before the query to as
    # many after it. Further keys add the nearest value, which `BIAS_MARGIN` entries at each end must all have.
    bias: torch.Tensor | None = None


class _PaddedTiles(NamedTuple):
    """A group of tiles that are padded to one shape."""

    rows: torch.Tensor  # [tiles, queries]: the rows of the batch; a short tile repeats its last row
    tables: torch.Tensor  # [tiles, blocks]: the ids of the blocks to read
    indices: torch.Tensor  # [tiles, blocks]: the index of each of those blocks in its sequence
    bidirectional: torch.Tensor  # [tiles]: this and the next two are as in `Tiles`
    recent: torch.Tensor
    sink: torch.Tensor


# The first layer of a step groups the batch's tiles, and the other layers find the groups here.
_groups: WeakKeyDictionary[AttentionMetadata, list[_PaddedTiles]] = WeakKeyDictionary()


def allocate(
    blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """One layer's keys and values, in the layout that the CPU kernel also uses.

    Positions are the keys' last dimension, so that the CPU kernel computes a block's scores as one vector.
    """
    keys = lazy_zeros((blocks, kv_heads, key_size, BLOCK_SIZE), dtype, device)
    values = lazy_zeros((blocks, kv_heads, BLOCK_SIZE, value_size), dtype, device)
    return keys, values


def attend(
    keys: torch.Tensor,
    values: torch.Tensor,
    batch: AttentionMetadata,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rule: AttentionOptions,
) -> torch.Tensor:
    """Store `k` and `v` in the cache, and attend. `q`, `k`, `v` and the result are `[rows, heads, size]`."""
    block = batch.kv_slots // BLOCK_SIZE
    place = batch.kv_slots % BLOCK_SIZE
    keys[block, :, :, place] = _for_cache(k, keys.dtype)
    values[block, :, place] = _for_cache(v, values.dtype)

    if batch not in _groups:
        _groups[batch] = _group(batch)
    out = q.new_empty(*q.shape[:2], values.shape[-1])
    for tiles in _groups[batch]:
        k = keys[tiles.tables].permute(0, 2, 3, 1, 4).flatten(3)  # [tiles, kv heads, size, keys]
        v = values[tiles.tables].transpose(1, 2).flatten(2, 3)  # [tiles, kv heads, keys, size]
        places = torch.arange(BLOCK_SIZE, device=batch.device)
        key = (tiles.indices[..., None] * BLOCK_SIZE + places).flatten(1)[:, None]  # positions, as [tiles, 1, keys]
        query = batch.positions[tiles.rows][..., None]  # [tiles, queries, 1]
        seen = _seen(tiles, query, key, rule)
        out[tiles.rows] = _attend_padded(q[tiles.rows], k, v, seen, key - query, rule).to(q.dtype)
    return out


def _for_cache(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An FP8 cache has no scales. What is too large for it becomes its largest number."""
    return (x.clamp(-FP8_LARGEST, FP8_LARGEST) if dtype is torch.float8_e4m3fn else x).to(dtype)


def _seen(tiles: _PaddedTiles, query: torch.Tensor, key: torch.Tensor, rule: AttentionOptions) -> torch.Tensor:
    """The mask `[tiles, 1, queries, keys]`, which is true where a query sees a key. Both are given as positions.

    `rule.window` is the layer's own limit. `recent` is the request's, and `sink` counts the first positions that stay
    visible beyond it. (`rule.sinks` is something else: a learned score for each head.)
    """
    seen = (key <= query) | (key < tiles.bidirectional[:, None, None])
    seen &= (key > query - tiles.recent[:, None, None]) | (key < tiles.sink[:, None, None])
    if rule.window:
        seen &= key > query - rule.window
    if rule.chunk:
        seen &= key // rule.chunk == query // rule.chunk
    return seen[:, None]


def _attend_padded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: torch.Tensor,
    distances: torch.Tensor,
    rule: AttentionOptions,
) -> torch.Tensor:
    """Attend in float32. `q` and the result are `[tiles, queries, heads, size]`."""
    tiles, queries, heads, _ = q.shape
    kv_heads, length = v.shape[1:3]
    q = q.transpose(1, 2).reshape(tiles, kv_heads, -1, q.shape[-1])  # The heads that share a KV head become rows.
    scores = (q.float() @ k.float()).view(tiles, heads, queries, length) * rule.scale
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    if rule.bias is not None:
        reach = rule.bias.shape[1] // 2
        scores = scores + rule.bias[:, distances.clamp(-reach, reach) + reach].transpose(0, 1)
    scores = scores.masked_fill(~seen, -torch.inf)
    if rule.sinks is not None:
        sink_scores = rule.sinks.float().view(1, -1, 1, 1).expand(tiles, -1, queries, 1)
        scores = torch.cat([scores, sink_scores], -1)
    weights = scores.softmax(-1)[..., :length].reshape(tiles, kv_heads, -1, length)
    # A block's last owner may have left infinities behind, and a weight of 0 would not hide those.
    v = v.float().masked_fill(~seen.any(2)[..., None], 0)
    return (weights @ v).view(tiles, heads, queries, -1).transpose(1, 2)


def _group(batch: AttentionMetadata) -> list[_PaddedTiles]:
    """Group the tiles with little padding: decoding rows apart from longer tiles, and similar contexts together."""
    tiles = Tiles._make(batch.host_tiles)
    # A tile reads the blocks of its sink, skips those between the sink and its window, and reads the rest.
    sink_blocks = -(-tiles.sink // BLOCK_SIZE)
    first_recent_block = (tiles.position - tiles.recent + 1) // BLOCK_SIZE
    skipped_blocks = np.maximum(0, first_recent_block - sink_blocks)
    stops = np.maximum(tiles.position + tiles.length, tiles.bidirectional)
    block_counts = -(-stops // BLOCK_SIZE) - skipped_blocks

    def pad(members: NDArray[np.intp], block_count: int) -> _PaddedTiles:
        lengths = tiles.length[members, None]
        rows = tiles.row[members, None] + np.minimum(np.arange(lengths.max()), lengths - 1)
        places = np.arange(block_count)
        is_past_sink = places >= sink_blocks[members, None]
        indices = np.where(is_past_sink, places + skipped_blocks[members, None], places)
        last_index = batch.host_tables.shape[1] - 1
        tables = batch.host_tables[tiles.span[members, None], np.minimum(indices, last_index)]
        return _PaddedTiles(
            rows=batch.upload(rows),
            tables=batch.upload(tables),
            indices=batch.upload(indices),
            bidirectional=batch.upload(tiles.bidirectional[members]),
            recent=batch.upload(tiles.recent[members]),
            sink=batch.upload(tiles.sink[members]),
        )

    groups = []
    for is_of_kind in (tiles.length == 1, tiles.length > 1):
        remaining = np.flatnonzero(is_of_kind)
        remaining = remaining[np.argsort(-block_counts[remaining], kind="stable")]  # the longest context first
        while len(remaining):
            block_count = int(block_counts[remaining[0]])
            group_size = max(1, GATHERED // (block_count * BLOCK_SIZE))
            groups.append(pad(remaining[:group_size], block_count))
            remaining = remaining[group_size:]
    return groups

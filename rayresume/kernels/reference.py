"""Paged attention in plain torch, for any device. The other implementations are checked against it."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.memory import lazy_zeros
from rayresume.kernels.metadata import AttentionMetadata, Tiles

GATHERED = 1 << 14  # positions copied out of the cache at a time, which bounds the scratch memory


class AttentionOptions(NamedTuple):
    """How queries weigh the keys at and before their own position."""

    scale: float
    window: int | None = None  # only the last `window` positions
    chunk: int | None = None  # only the positions in the same run of `chunk`
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # `[heads]`: a score that takes weight but has no value


class _PaddedTiles(NamedTuple):
    """Tiles that are padded to one shape."""

    rows: torch.Tensor  # [tiles, queries]; a short tile repeats its last row
    tables: torch.Tensor  # [tiles, blocks]
    indices: torch.Tensor  # [tiles, blocks]: of those blocks in their sequence
    bidirectional: torch.Tensor  # [tiles]
    recent: torch.Tensor
    sink: torch.Tensor


_groups: WeakKeyDictionary[AttentionMetadata, list[_PaddedTiles]] = WeakKeyDictionary()


def allocate(
    blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values. Keys lie with their positions side by side, so that a vector holds the scores for a block."""
    shapes = (blocks, kv_heads, key_size, BLOCK_SIZE), (blocks, kv_heads, BLOCK_SIZE, value_size)
    return lazy_zeros(shapes[0], dtype, device), lazy_zeros(shapes[1], dtype, device)


def attend(
    keys: torch.Tensor,
    values: torch.Tensor,
    batch: AttentionMetadata,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rule: AttentionOptions,
) -> torch.Tensor:
    """Store `k` and `v`, and attend."""
    block, place = batch.slots // BLOCK_SIZE, batch.slots % BLOCK_SIZE
    keys[block, :, :, place] = k.to(keys.dtype)
    values[block, :, place] = v.to(values.dtype)
    if batch not in _groups:
        _groups[batch] = _group(batch)
    out = q.new_empty(*q.shape[:2], values.shape[-1])
    for tiles in _groups[batch]:
        k = keys[tiles.tables].permute(0, 2, 3, 1, 4).flatten(3)  # [tiles, kv heads, size, positions]
        v = values[tiles.tables].transpose(1, 2).flatten(2, 3)  # [tiles, kv heads, positions, size]
        seen = _seen(tiles, batch.positions[tiles.rows], rule)
        out[tiles.rows] = _attend_padded(q[tiles.rows], k, v, seen, rule).to(q.dtype)
    return out


def _seen(tiles: _PaddedTiles, at: torch.Tensor, rule: AttentionOptions) -> torch.Tensor:
    """`[tiles, 1, queries, keys]`"""
    key = (tiles.indices[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=at.device)).flatten(1)[:, None]
    query = at[..., None]
    seen = (key <= query) | (key < tiles.bidirectional[:, None, None])
    seen &= (key > query - tiles.recent[:, None, None]) | (key < tiles.sink[:, None, None])
    if rule.window:
        seen &= key > query - rule.window
    if rule.chunk:
        seen &= key // rule.chunk == query // rule.chunk
    return seen[:, None]


def _attend_padded(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor, rule: AttentionOptions
) -> torch.Tensor:
    tiles, queries, heads, _ = q.shape
    kv_heads, length = v.shape[1:3]
    q = q.transpose(1, 2).reshape(tiles, kv_heads, -1, q.shape[-1])
    scores = (q.float() @ k.float()).view(tiles, heads, queries, length) * rule.scale
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores.masked_fill(~seen, -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float().view(1, -1, 1, 1).expand(tiles, -1, queries, 1)], -1)
    weights = scores.softmax(-1)[..., :length].reshape(tiles, kv_heads, -1, length)
    # A block's last owner may have left infinities behind, and a weight of 0 would not hide those.
    v = v.masked_fill(~seen.any(2)[..., None], 0)
    return (weights @ v.float()).view(tiles, heads, queries, -1).transpose(1, 2)


def _group(batch: AttentionMetadata) -> list[_PaddedTiles]:
    """Single queries apart from longer tiles, and like lengths together, so that little is padding."""
    tiles = Tiles(*batch.host_tiles)
    sink = -(-tiles.sink // BLOCK_SIZE)
    skipped = np.maximum(0, (tiles.position - tiles.recent + 1) // BLOCK_SIZE - sink)  # blocks that follow the sink
    counts = -(-np.maximum(tiles.position + tiles.length, tiles.bidirectional) // BLOCK_SIZE) - skipped
    groups = []
    for kind in (tiles.length == 1, tiles.length > 1):
        left = np.flatnonzero(kind)
        left = left[np.argsort(-counts[left], kind="stable")]
        while len(left):
            places = np.arange(counts[left[0]])
            taken, left = np.split(left, [max(1, GATHERED // (len(places) * BLOCK_SIZE))])
            count = tiles.length[taken, None]
            rows = tiles.row[taken, None] + np.minimum(np.arange(count.max()), count - 1)
            indices = places + skipped[taken, None] * (places >= sink[taken, None])
            tables = batch.host_tables[tiles.span[taken, None], np.minimum(indices, batch.host_tables.shape[1] - 1)]
            parts = rows, tables, indices, tiles.bidirectional[taken], tiles.recent[taken], tiles.sink[taken]
            groups.append(_PaddedTiles(*map(batch.upload, parts)))
    return groups

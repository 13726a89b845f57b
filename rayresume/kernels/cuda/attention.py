# mypy: allow-untyped-defs
"""Paged attention in Triton: one launch stores a layer's keys and values, and one attends, for any mix of spans."""

import torch
import triton
import triton.language as tl

from rayresume.core import block_manager
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions

BLOCK_SIZE = tl.constexpr(block_manager.BLOCK_SIZE)


@triton.jit
def store_kernel(keys, values, slots, k, k_row, k_head, v, v_row, v_head, KEY: tl.constexpr, VALUE: tl.constexpr):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    block, place = slot // BLOCK_SIZE * tl.num_programs(1) + head, slot % BLOCK_SIZE
    d, e = tl.arange(0, triton.next_power_of_2(KEY)), tl.arange(0, triton.next_power_of_2(VALUE))
    key = tl.load(k + row * k_row + head * k_head + d, d < KEY)
    tl.store(keys + (block * KEY + d) * BLOCK_SIZE + place, key, d < KEY)
    value = tl.load(v + row * v_row + head * v_head + e, e < VALUE)
    tl.store(values + (block * BLOCK_SIZE + place) * VALUE + e, value, e < VALUE)


@triton.jit(do_not_specialize=["table_width", "group", "window", "chunk"])
def attend_kernel(
    keys,
    values,
    tiles,
    tables,
    table_width,
    q,
    q_row,
    q_head,
    group,
    scale,
    window,
    chunk,
    softcap,
    sinks,
    out,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program takes QUERIES of a tile's (row, head) pairs that share a KV head, so it reads that head once."""
    tile, tile_count, kv_head, kv_heads = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    count, first = tl.load(tiles + 3 * tile_count + tile).to(tl.int32), tl.program_id(2) * QUERIES
    if first >= count * group:
        return
    table = tables + tl.load(tiles + tile) * table_width
    start = tl.load(tiles + 2 * tile_count + tile).to(tl.int32)
    pair = first + tl.arange(0, QUERIES)
    real, offset = pair < count * group, tl.minimum(pair // group, count - 1)
    row, head, position = tl.load(tiles + tile_count + tile) + offset, kv_head * group + pair % group, start + offset
    earliest = tl.maximum(position - window + 1, position - position % chunk)

    d, e = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    query = tl.load(q + (row * q_row + head * q_head)[:, None] + d[None, :], d[None, :] < KEY, other=0.0)
    top, total = tl.full([QUERIES], -3e38, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head).to(tl.float32), total + 1.0
    mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)

    low, stop = tl.min(earliest, 0), tl.max(position, 0) + 1
    for begin in range(low // BLOCK_SIZE * BLOCK_SIZE, stop, KEYS):
        at = tl.multiple_of(begin, BLOCK_SIZE) + tl.arange(0, KEYS)
        written = at < stop  # past it, a block holds what its last owner left
        block, place = tl.load(table + at // BLOCK_SIZE, written, other=0) * kv_heads + kv_head, at % BLOCK_SIZE
        # Whole blocks of keys, which load as vectors; the scores of unwritten ones are replaced below.
        k = tl.load(
            keys + (block * KEY * BLOCK_SIZE + place)[None, :] + d[:, None] * BLOCK_SIZE, d[:, None] < KEY, other=0.0
        )
        scores = tl.dot(query, k, input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        seen = (at[None, :] >= earliest[:, None]) & (at[None, :] <= position[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, factor = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        v_at = values + ((block * BLOCK_SIZE + place) * VALUE)[:, None] + e[None, :]
        v = tl.load(v_at, written[:, None] & (e[None, :] < VALUE), other=0.0)
        mixed = mixed * factor[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, total = higher, total * factor + tl.sum(weights, 1)

    out_at = out + ((row * kv_heads * group + head) * VALUE)[:, None] + e[None, :]
    tl.store(out_at, mixed / total[:, None], real[:, None] & (e[None, :] < VALUE))


def block_sizes(key_size: int, value_size: int, itemsize: int, pairs: int) -> dict[str, int]:
    """Powers of two that the matrix units take, and that fit in shared memory."""
    key_block, value_block = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    large = max(key_block, value_block) * itemsize > 256
    return {
        "KEY": key_size,
        "VALUE": value_size,
        "KEY_BLOCK": key_block,
        "VALUE_BLOCK": value_block,
        "QUERIES": 16 if pairs <= 16 else 32 if large else 64,
        "KEYS": 32 if large else 64,
    }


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
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    out = q.new_empty(rows, heads, value_size)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q.to(keys.dtype), k, v))
    group, endless = heads // kv_heads, 1 << 30
    pairs = batch.longest_tile * group
    sizes = block_sizes(key_size, value_size, keys.itemsize, pairs)
    with torch.cuda.device_of(q):
        store_kernel[rows, kv_heads](
            keys,
            values,
            batch.slots,
            k,
            *k.stride()[:2],
            v,
            *v.stride()[:2],
            key_size,
            value_size,
            enable_fp_fusion=True,
        )
        attend_kernel[batch.tiles.shape[1], kv_heads, triton.cdiv(pairs, sizes["QUERIES"])](
            *(keys, values, batch.tiles, batch.tables, batch.tables.shape[1], q, *q.stride()[:2], group),
            float(rule.scale),
            rule.window or endless,
            rule.chunk or endless,
            float(rule.softcap) if rule.softcap else None,
            None if rule.sinks is None else rule.sinks.contiguous(),
            out,
            **sizes,
            num_stages=2,
            enable_fp_fusion=True,
        )
    return out

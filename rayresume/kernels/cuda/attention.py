# mypy: allow-untyped-defs
"""Paged attention for any mix of prefill chunks and decoding rows.

The keys are divided into partitions that begin at fixed positions. Each partition's softmax starts from nothing, and
the results are merged in order. A few decoding rows give each partition a program of its own, and others do one after
another in one program. The arithmetic is the same either way.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.core.kv_cache import block_manager
from rayresume.kernels.cuda.rows import row_options
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions

BLOCK_SIZE = tl.constexpr(block_manager.BLOCK_SIZE)
NO_SCORE = tl.constexpr(-3e38)  # finite, so that it can be subtracted from itself
NEVER = tl.constexpr(2**31 - 1)
UNIT = tl.constexpr(2.0**24)  # a weight of 1
PARTITION = 256  # keys
ENOUGH_PROGRAMS = 512  # to fill the largest card
MOST_PARTIAL_BYTES = 1 << 28


def allocate(
    blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """With the reference's shapes. In memory, a key's values lie side by side."""
    keys = torch.empty(blocks, kv_heads, BLOCK_SIZE.value, key_size, dtype=dtype, device=device)
    return keys.mT, keys.new_empty(blocks, kv_heads, BLOCK_SIZE.value, value_size)


@triton.jit
def store_kernel(keys, values, slots, k, k_row, k_head, v, v_row, v_head, KEY: tl.constexpr, VALUE: tl.constexpr):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    place = (slot // BLOCK_SIZE * tl.num_programs(1) + head) * BLOCK_SIZE + slot % BLOCK_SIZE
    d, e = tl.arange(0, triton.next_power_of_2(KEY)), tl.arange(0, triton.next_power_of_2(VALUE))
    tl.store(keys + place * KEY + d, tl.load(k + row * k_row + head * k_head + d, d < KEY), d < KEY)
    tl.store(values + place * VALUE + e, tl.load(v + row * v_row + head * v_head + e, e < VALUE), e < VALUE)


@triton.jit
def _earliest(position, window, chunk):
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def _window(tiles, tile_count, tile):
    recent = tl.minimum(tl.load(tiles + 5 * tile_count + tile), NEVER // 2)  # so that a position can be added to it
    return recent.to(tl.int32), tl.load(tiles + 6 * tile_count + tile).to(tl.int32)


@triton.jit
def _partitions(oldest, oldest_recent, sink, PARTITION: tl.constexpr):
    """The first partition to read, the first past the sink, and how many are skipped there."""
    first = oldest // PARTITION
    past_sink = tl.maximum(first, tl.cdiv(sink, PARTITION))
    return first, past_sink, tl.maximum(0, oldest_recent // PARTITION - past_sink)


@triton.jit
def _before_any_key(sinks, head):
    """The highest score and the total weight, in the shape of `head`."""
    top, total = tl.full(head.shape, NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head).to(tl.float32), total + 1.0
    return top, total


@triton.jit
def _merge(top, total, mixed, own_top, own_total, own_mixed):
    higher = tl.maximum(top, own_top)
    old, new = tl.exp(top - higher), tl.exp(own_top - higher)
    return higher, total * old + own_total * new, mixed * old + own_mixed * new


@triton.jit(do_not_specialize=["table_width", "tile_count", "partitions", "group", "window", "chunk"])
def attend_kernel(
    keys,
    values,
    tiles,
    tile_count,
    tables,
    table_width,
    q,
    q_row,
    q_head,
    kv_heads,
    group,
    scale,
    window,
    chunk,
    softcap,
    sinks,
    out,
    partials,
    partitions,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTITION: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    """A program takes QUERIES of a tile's (row, head) pairs that share a KV head, and VALUE_BLOCK of their outputs."""
    tile, kv_head, piece = tl.program_id(0), tl.program_id(1) % kv_heads, tl.program_id(1) // kv_heads
    value_blocks: tl.constexpr = (VALUE + VALUE_BLOCK - 1) // VALUE_BLOCK
    count, first = tl.load(tiles + 3 * tile_count + tile).to(tl.int32), piece // value_blocks * QUERIES
    if first >= count * group:
        return
    table, start = tables + tl.load(tiles + tile) * table_width, tl.load(tiles + 2 * tile_count + tile).to(tl.int32)
    pair = first + tl.arange(0, QUERIES)[None, :]
    offset, head = tl.minimum(pair // group, count - 1), kv_head * group + pair % group
    row, position = tl.load(tiles + tile_count + tile) + offset, start + offset
    earliest = _earliest(position, window, chunk)
    oldest = _earliest(start + first // group, window, chunk)
    recent, sink = _window(tiles, tile_count, tile)
    oldest_recent = tl.maximum(0, start + first // group - recent + 1)
    stop = start + tl.minimum((first + QUERIES - 1) // group, count - 1) + 1
    if not CAUSAL:  # from here on, `position` is the last key that a query sees
        both_ways = tl.load(tiles + 4 * tile_count + tile).to(tl.int32)
        position, stop = tl.maximum(position, both_ways - 1), tl.maximum(stop, both_ways)

    # Queries are columns, so that every batch uses the same tensor-core instruction.
    d, e = tl.arange(0, KEY_BLOCK), piece % value_blocks * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
    q_at, real = q + row * q_row + head * q_head + d[:, None], pair < count * group
    query = tl.load(q_at, d[:, None] < KEY, other=0.0)
    top, total = _before_any_key(sinks, head)
    mixed = tl.zeros([VALUE_BLOCK, QUERIES], tl.float32)

    first_partition, past_sink, skipped = _partitions(oldest, oldest_recent, sink, PARTITION)
    for step in range(first_partition + tl.program_id(2), (stop - 1) // PARTITION + 1 - skipped, tl.num_programs(2)):
        partition = tl.where(step < past_sink, step, step + skipped)
        low, high = tl.maximum(oldest, partition * PARTITION), tl.minimum(stop, (partition + 1) * PARTITION)
        low = tl.where(low < sink, low, tl.maximum(low, oldest_recent))
        high = tl.where(high > oldest_recent, high, tl.minimum(high, sink))
        own_top, own_total = tl.full([1, QUERIES], NO_SCORE, tl.float32), tl.zeros([1, QUERIES], tl.float32)
        own_mixed = tl.zeros([VALUE_BLOCK, QUERIES], tl.float32)
        for begin in range(low // KEYS * KEYS, high, KEYS):
            at = begin + tl.arange(0, KEYS)
            # Elsewhere a block may hold what another sequence left.
            written = (at >= low) & (at < high) & ((at >= oldest_recent) | (at < sink))
            block = tl.load(table + at // BLOCK_SIZE, written, other=0)
            place = (block * kv_heads + kv_head) * BLOCK_SIZE + at % BLOCK_SIZE
            k_at = keys + place[:, None] * KEY + d[None, :]
            k = tl.load(k_at, written[:, None] & (d[None, :] < KEY), other=0.0)
            scores = tl.dot(k, query, input_precision="ieee")
            if KEY > KEY_BLOCK:  # a latent's keys are too long for shared memory
                for more in tl.range(KEY_BLOCK, KEY, KEY_BLOCK, num_stages=1):
                    k = tl.load(k_at + more, written[:, None] & (d[None, :] + more < KEY), other=0.0)
                    part = tl.load(q_at + more, d[:, None] + more < KEY, other=0.0)
                    scores = tl.dot(k, part, scores, input_precision="ieee")
            scores *= scale
            if softcap is not None:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            seen = (at[:, None] >= earliest) & (at[:, None] <= position)
            scores = tl.where(
                seen & (position < tl.where(at < sink, NEVER, at + recent)[:, None]), scores, float("-inf")
            )
            higher = tl.maximum(own_top, tl.max(scores, 0, keep_dims=True))
            weights, factor = tl.exp(scores - higher), tl.exp(own_top - higher)
            v = tl.load(values + place[None, :] * VALUE + e, written[None, :] & (e < VALUE), other=0.0)
            own_mixed = tl.dot(v, weights.to(v.dtype), own_mixed * factor, input_precision="ieee")
            # The order of `tl.sum` follows the tile's shape, so it gets integers.
            units = tl.sum((weights * UNIT + 0.5).to(tl.int32), 0, keep_dims=True)
            own_top, own_total = higher, own_total * factor + units.to(tl.float32) * (1 / UNIT)
        if partials is None:
            top, total, mixed = _merge(top, total, mixed, own_top, own_total, own_mixed)
        else:
            partial = partials + ((row * kv_heads * group + head) * partitions + partition) * (VALUE + 4)
            tl.store(partial + e, own_mixed, real & (e < VALUE))
            tl.store(partial + VALUE, own_top, real)
            tl.store(partial + VALUE + 1, own_total, real)
    if partials is None:
        tl.store(out + (row * kv_heads * group + head) * VALUE + e, mixed / total, real & (e < VALUE))


@triton.jit(do_not_specialize=["partitions", "window", "chunk"])
def merge_kernel(partials, partitions, tiles, window, chunk, sinks, out, VALUE: tl.constexpr, PARTITION: tl.constexpr):
    row, head, e = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, triton.next_power_of_2(VALUE))
    position, pair = tl.load(tiles + 2 * tl.num_programs(0) + row).to(tl.int32), row * tl.num_programs(1) + head
    recent, sink = _window(tiles, tl.num_programs(0), row)
    oldest, oldest_recent = _earliest(position, window, chunk), tl.maximum(0, position - recent + 1)
    first, past_sink, skipped = _partitions(oldest, oldest_recent, sink, PARTITION)
    top, total = _before_any_key(sinks, head + tl.zeros_like(e))
    mixed = tl.zeros(e.shape, tl.float32)
    for step in tl.range(first, position // PARTITION + 1 - skipped, num_stages=4):
        partial = partials + (pair * partitions + tl.where(step < past_sink, step, step + skipped)) * (VALUE + 4)
        own_mixed = tl.load(partial + e, e < VALUE, other=0.0)
        top, total, mixed = _merge(top, total, mixed, tl.load(partial + VALUE), tl.load(partial + VALUE + 1), own_mixed)
    tl.store(out + pair * VALUE + e, mixed / total, e < VALUE)


def tile_sizes(key_size: int, value_size: int, itemsize: int, pairs: int) -> dict[str, Any]:
    """Sizes that fit the registers and shared memory. Only QUERIES follows the batch, and no sum runs along it."""
    key_block, value_block = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    key_block = key_block if key_block * itemsize <= 512 else 256 // itemsize
    value_block = min(value_block, 256 // itemsize)
    return {
        "KEY": key_size,
        "VALUE": value_size,
        "KEY_BLOCK": key_block,
        "VALUE_BLOCK": value_block,
        "QUERIES": 16 if pairs <= 16 or itemsize > 2 else 32,
        "KEYS": 64 if itemsize == 2 else 32,
        "PARTITION": PARTITION,
        "num_warps": 4 if pairs <= 16 else 8,
        "num_stages": 3 if itemsize == 2 else 2,
        "maxnreg": 255,  # or the assembler spills to fit more programs on a multiprocessor
        "enable_fp_fusion": False,  # or each variant of a kernel could fuse other products and sums
    }


def attend(
    keys: Tensor, values: Tensor, batch: AttentionMetadata, q: Tensor, k: Tensor, v: Tensor, rule: AttentionOptions
) -> Tensor:
    """Store `k` and `v`, and attend."""
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    out = q.new_empty(rows, heads, value_size)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q.to(keys.dtype), k, v))
    store_kernel[rows, kv_heads](
        keys, values, batch.slots, k, *k.stride()[:2], v, *v.stride()[:2], key_size, value_size, **row_options(1)
    )

    group, tile_count, table_width = heads // kv_heads, batch.tiles.shape[1], batch.tables.shape[1]
    sizes = tile_sizes(key_size, value_size, keys.itemsize, batch.longest_tile * group)
    pieces = triton.cdiv(batch.longest_tile * group, sizes["QUERIES"]) * triton.cdiv(value_size, sizes["VALUE_BLOCK"])
    partitions = triton.cdiv(table_width * BLOCK_SIZE.value, PARTITION)
    splits = min(partitions, ENOUGH_PROGRAMS // (tile_count * kv_heads * pieces))
    shape = (rows, heads, partitions, value_size + 4)  # with the top and the total, and aligned
    is_split = splits > 1 and batch.longest_tile == 1 and 4 * torch.Size(shape).numel() <= MOST_PARTIAL_BYTES
    partials = q.new_empty(shape, dtype=torch.float32) if is_split else None
    window, chunk = rule.window or 1 << 30, rule.chunk or 1 << 30
    sinks = None if rule.sinks is None else rule.sinks.contiguous()
    attend_kernel[tile_count, kv_heads * pieces, splits if is_split else 1](
        *(keys, values, batch.tiles, tile_count, batch.tables, table_width, q, *q.stride()[:2], kv_heads, group),
        *(float(rule.scale), window, chunk, float(rule.softcap) if rule.softcap else None, sinks),
        *(out, partials, partitions),
        **sizes,
        CAUSAL=batch.is_causal,
    )
    if is_split:
        merge_kernel[rows, heads](
            *(partials, partitions, batch.tiles, window, chunk, sinks, out, value_size, PARTITION),
            **row_options(1),
        )
    return out

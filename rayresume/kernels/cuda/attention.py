# mypy: allow-untyped-defs
"""Paged attention in Triton, for any mix of prefill chunks and decoding rows.

`store_kernel` writes the batch's keys and values into the cache, and `attend_kernel` reads all of them from there.

    keys, values    [blocks, kv heads, 16, size] in memory
    q, out          [rows, heads, size]
    tiles           [fields, tiles], with the fields of `metadata.Tiles`

The keys are divided into partitions of 256. Each partition has a running softmax of its own, as in FlashAttention, and
the partitions' results are merged from first to last. A softmax's state is three things:

    top      the highest score so far
    total    the sum of the weights, where a weight is exp(score - top)
    mixed    the sum of the values, each times its weight

Usually one program goes through all of a query's partitions. But a few decoding rows would leave most of the card idle,
so their partitions are split among programs, as in Flash-Decoding. Those write their states to `partials`, and
`merge_kernel` merges them.

A query gets the same bits in any batch, and whether or not it is split:

- Partitions, and the steps inside them, begin at fixed positions. Both ways merge the same states in the same order.
- Only the number of queries in a program depends on the batch, and no sum runs along the queries.
- A key that a query can't see has a weight of exactly 0, so the keys read for its neighbours add nothing.

Two things are called a sink. `sinks` has a learned score for each head, which takes weight but has no value. A tile's
`sink` is the number of first positions that stay visible when its sequence's window has moved past them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.core import blocks as core_blocks
from rayresume.kernels.cuda.rowwise import row_options, with_contiguous_rows
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions

BLOCK_SIZE = tl.constexpr(core_blocks.BLOCK_SIZE)
NO_SCORE = tl.constexpr(-3e38)  # The top before any key. It is finite, so that it can be subtracted from itself.
NEVER = tl.constexpr(2**31 - 1)  # a position that no sequence reaches
UNIT = tl.constexpr(2.0**24)  # Weights are summed as integers, and this one stands for a weight of 1.
UNLIMITED = 1 << 30  # the window or the chunk of a layer that has none
PARTITION = 256  # the keys in a partition
ENOUGH_PROGRAMS = 512  # This many programs fill the largest card.
MOST_PARTIAL_BYTES = 1 << 28  # A batch whose `partials` would be larger is not split.


def allocate(
    blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """One layer's keys and values. The keys are a transposed view, so both have the shapes of `reference.allocate`."""
    keys = torch.empty(blocks, kv_heads, BLOCK_SIZE.value, key_size, dtype=dtype, device=device)
    values = keys.new_empty(blocks, kv_heads, BLOCK_SIZE.value, value_size)
    return keys.mT, values


@triton.jit
def store_kernel(keys, values, slots, k, k_row, k_head, v, v_row, v_head, KEY: tl.constexpr, VALUE: tl.constexpr):
    """The grid is (rows, KV heads). A program copies one key and one value into the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    slot = tl.load(slots + row)
    place = (slot // BLOCK_SIZE * tl.num_programs(1) + head) * BLOCK_SIZE + slot % BLOCK_SIZE
    key_dim = tl.arange(0, triton.next_power_of_2(KEY))
    value_dim = tl.arange(0, triton.next_power_of_2(VALUE))

    key_target = keys + place * KEY + key_dim
    key = tl.load(k + row * k_row + head * k_head + key_dim, key_dim < KEY)
    tl.store(key_target, key, key_dim < KEY)

    value_target = values + place * VALUE + value_dim
    value = tl.load(v + row * v_row + head * v_head + value_dim, value_dim < VALUE)
    tl.store(value_target, value, value_dim < VALUE)


@triton.jit
def _earliest(position, window, chunk):
    """The first key that the layer's window and chunk let the query at `position` see."""
    return tl.maximum(position - window + 1, position - position % chunk)


@triton.jit
def _window(tiles, tile_count, tile):
    """`Tiles.recent` and `Tiles.sink` of one tile. The first is clamped, so that adding a position can't overflow."""
    recent = tl.minimum(tl.load(tiles + 5 * tile_count + tile), NEVER // 2).to(tl.int32)
    sink = tl.load(tiles + 6 * tile_count + tile).to(tl.int32)
    return recent, sink


@triton.jit
def _partitions(first_key, window_start, sink, PARTITION: tl.constexpr):
    """The first partition to read, the first that is past the sink, and how many to skip from that one on.

    The skipped partitions lie between the sink and `window_start`, where the sequence's window begins.
    """
    first = first_key // PARTITION
    past_sink = tl.maximum(first, tl.cdiv(sink, PARTITION))
    skipped = tl.maximum(0, window_start // PARTITION - past_sink)
    return first, past_sink, skipped


@triton.jit
def _before_any_key(sinks, head):
    """The top and the total that a softmax starts with, in the shape of `head`. A learned sink is like a first key."""
    top = tl.full(head.shape, NO_SCORE, tl.float32)
    total = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head).to(tl.float32)
        total = total + 1.0
    return top, total


@triton.jit
def _merge(top, total, mixed, own_top, own_total, own_mixed):
    """Merge one partition's own state into the state of the partitions before it."""
    higher = tl.maximum(top, own_top)
    factor = tl.exp(top - higher)
    own_factor = tl.exp(own_top - higher)
    return higher, total * factor + own_total * own_factor, mixed * factor + own_mixed * own_factor


@triton.jit(do_not_specialize=["table_width", "tile_count", "partitions", "group", "window", "chunk"])
def attend_kernel(
    keys,
    values,
    tiles,
    tile_count,
    tables,  # [spans, table_width]
    table_width,
    q,
    q_row,  # the stride between rows
    q_head,  # the stride between heads
    kv_heads,
    group,  # the number of query heads for each KV head
    scale,
    window,
    chunk,
    softcap,  # or None
    sinks,  # [heads], or None
    out,
    partials,  # [rows, heads, partitions, VALUE + 4]: mixed, top, total and padding; or None if nothing is split
    partitions,
    KEY: tl.constexpr,  # the size of a key
    VALUE: tl.constexpr,  # the size of a value
    KEY_BLOCK: tl.constexpr,  # the dimensions of a key in one product
    VALUE_BLOCK: tl.constexpr,  # the dimensions of a value that one program computes
    QUERIES: tl.constexpr,  # the queries in one program
    KEYS: tl.constexpr,  # the keys in one step
    PARTITION: tl.constexpr,
    CAUSAL: tl.constexpr,  # No tile has bidirectional positions.
):
    """The grid is (tiles, KV heads times parts, splits).

    For one KV head, a tile has `length * group` queries: one for each pair of a row and a query head. A part is
    QUERIES of those pairs, and VALUE_BLOCK dimensions of their outputs. Of n splits, each takes every nth partition.
    """
    # Find this program's queries. What differs between them is `[1, QUERIES]`.
    tile = tl.program_id(0)
    kv_head = tl.program_id(1) % kv_heads
    part = tl.program_id(1) // kv_heads
    value_blocks: tl.constexpr = (VALUE + VALUE_BLOCK - 1) // VALUE_BLOCK
    length = tl.load(tiles + 3 * tile_count + tile).to(tl.int32)  # Tiles.length
    query_chunk = part // value_blocks
    value_chunk = part % value_blocks
    first_pair = query_chunk * QUERIES
    if first_pair >= length * group:  # The grid has parts for the longest tile.
        return
    table = tables + tl.load(tiles + tile) * table_width  # Tiles.span
    start = tl.load(tiles + 2 * tile_count + tile).to(tl.int32)  # Tiles.position
    pair = first_pair + tl.arange(0, QUERIES)[None, :]
    offset = tl.minimum(pair // group, length - 1)  # Pairs past the tile's end repeat its last row, and are not stored.
    head = kv_head * group + pair % group
    row = tl.load(tiles + tile_count + tile) + offset  # Tiles.row
    position = start + offset

    # Each query sees the keys from `earliest` to `latest`, if its sequence's window allows. Together they see keys
    # `first_key..stop`, without those from `sink` to `window_start`.
    earliest = _earliest(position, window, chunk)
    latest = position
    first_key = _earliest(start + first_pair // group, window, chunk)
    recent, sink = _window(tiles, tile_count, tile)
    window_start = tl.maximum(0, start + first_pair // group - recent + 1)
    stop = start + tl.minimum((first_pair + QUERIES - 1) // group, length - 1) + 1
    if not CAUSAL:  # A bidirectional prefix fits in its sequence's window, so `latest` can be tested against that.
        both_ways = tl.load(tiles + 4 * tile_count + tile).to(tl.int32)  # Tiles.bidirectional
        latest = tl.maximum(position, both_ways - 1)
        stop = tl.maximum(stop, both_ways)

    # The queries are the columns of both products, so that every batch uses the same tensor-core instruction.
    key_dim = tl.arange(0, KEY_BLOCK)
    value_dim = value_chunk * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
    q_at = q + row * q_row + head * q_head + key_dim[:, None]
    is_real = pair < length * group
    query = tl.load(q_at, key_dim[:, None] < KEY, other=0.0)  # [KEY_BLOCK, QUERIES]
    top, total = _before_any_key(sinks, head)
    mixed = tl.zeros([VALUE_BLOCK, QUERIES], tl.float32)

    # `index` counts the partitions as if the skipped ones were not there.
    first_partition, past_sink, skipped = _partitions(first_key, window_start, sink, PARTITION)
    first_index = first_partition + tl.program_id(2)
    stop_index = (stop - 1) // PARTITION + 1 - skipped
    for index in range(first_index, stop_index, tl.num_programs(2)):
        # Keys `low..high` are the part of this partition that is needed.
        partition = tl.where(index < past_sink, index, index + skipped)
        low = tl.maximum(first_key, partition * PARTITION)
        high = tl.minimum(stop, (partition + 1) * PARTITION)
        low = tl.where(low < sink, low, tl.maximum(low, window_start))
        high = tl.where(high > window_start, high, tl.minimum(high, sink))

        own_top = tl.full([1, QUERIES], NO_SCORE, tl.float32)
        own_total = tl.zeros([1, QUERIES], tl.float32)
        own_mixed = tl.zeros([VALUE_BLOCK, QUERIES], tl.float32)
        for begin in range(low // KEYS * KEYS, high, KEYS):
            # Only the needed keys are loaded. Elsewhere a block may hold anything that another sequence left.
            key_position = begin + tl.arange(0, KEYS)
            is_inside = (key_position >= low) & (key_position < high)
            is_needed = is_inside & ((key_position >= window_start) | (key_position < sink))
            block = tl.load(table + key_position // BLOCK_SIZE, is_needed, other=0)
            place = (block * kv_heads + kv_head) * BLOCK_SIZE + key_position % BLOCK_SIZE

            # The scores are [KEYS, QUERIES].
            k_at = keys + place[:, None] * KEY + key_dim[None, :]
            k = tl.load(k_at, is_needed[:, None] & (key_dim[None, :] < KEY), other=0.0)
            scores = tl.dot(k, query, input_precision="ieee")
            if KEY > KEY_BLOCK:  # The keys of latent attention are too long for shared memory.
                for done in tl.range(KEY_BLOCK, KEY, KEY_BLOCK, num_stages=1):
                    k = tl.load(k_at + done, is_needed[:, None] & (key_dim[None, :] + done < KEY), other=0.0)
                    query_part = tl.load(q_at + done, key_dim[:, None] + done < KEY, other=0.0)
                    scores = tl.dot(k, query_part, scores, input_precision="ieee")
            scores *= scale
            if softcap is not None:  # tanh(x) is 2 * sigmoid(2 * x) - 1
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)

            # Mask them. `expiry` is the first position whose window no longer has the key.
            is_seen = (key_position[:, None] >= earliest) & (key_position[:, None] <= latest)
            expiry = tl.where(key_position < sink, NEVER, key_position + recent)
            scores = tl.where(is_seen & (latest < expiry[:, None]), scores, float("-inf"))

            # Update the partition's softmax. The values are [VALUE_BLOCK, KEYS].
            higher = tl.maximum(own_top, tl.max(scores, 0, keep_dims=True))
            weights = tl.exp(scores - higher)
            factor = tl.exp(own_top - higher)
            v_at = values + place[None, :] * VALUE + value_dim
            v = tl.load(v_at, is_needed[None, :] & (value_dim < VALUE), other=0.0)
            own_mixed = tl.dot(v, weights.to(v.dtype), own_mixed * factor, input_precision="ieee")
            # The order of `tl.sum` depends on QUERIES. So it is given integers, whose sum is the same in any order.
            units = tl.sum((weights * UNIT + 0.5).to(tl.int32), 0, keep_dims=True)
            own_total = own_total * factor + units.to(tl.float32) * (1 / UNIT)
            own_top = higher

        if partials is None:
            top, total, mixed = _merge(top, total, mixed, own_top, own_total, own_mixed)
        else:
            partial = partials + ((row * kv_heads * group + head) * partitions + partition) * (VALUE + 4)
            tl.store(partial + value_dim, own_mixed, is_real & (value_dim < VALUE))
            tl.store(partial + VALUE, own_top, is_real)
            tl.store(partial + VALUE + 1, own_total, is_real)

    if partials is None:
        out_at = out + (row * kv_heads * group + head) * VALUE + value_dim
        tl.store(out_at, mixed / total, is_real & (value_dim < VALUE))


@triton.jit(do_not_specialize=["partitions", "window", "chunk"])
def merge_kernel(partials, partitions, tiles, window, chunk, sinks, out, VALUE: tl.constexpr, PARTITION: tl.constexpr):
    """The grid is (rows, heads), and each row is a tile. A program merges one query's partitions, in order."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    value_dim = tl.arange(0, triton.next_power_of_2(VALUE))
    tile_count = tl.num_programs(0)
    position = tl.load(tiles + 2 * tile_count + row).to(tl.int32)  # Tiles.position
    pair = row * tl.num_programs(1) + head

    # Find the partitions as `attend_kernel` did. It wrote nothing for the others.
    recent, sink = _window(tiles, tile_count, row)
    first_key = _earliest(position, window, chunk)
    window_start = tl.maximum(0, position - recent + 1)
    first_partition, past_sink, skipped = _partitions(first_key, window_start, sink, PARTITION)

    top, total = _before_any_key(sinks, head + tl.zeros_like(value_dim))
    mixed = tl.zeros(value_dim.shape, tl.float32)
    for index in tl.range(first_partition, position // PARTITION + 1 - skipped, num_stages=4):
        first_state = pair * partitions
        partition = tl.where(index < past_sink, index, index + skipped)
        partial = partials + (first_state + partition) * (VALUE + 4)
        own_mixed = tl.load(partial + value_dim, value_dim < VALUE, other=0.0)
        own_top = tl.load(partial + VALUE)
        own_total = tl.load(partial + VALUE + 1)
        top, total, mixed = _merge(top, total, mixed, own_top, own_total, own_mixed)
    tl.store(out + pair * VALUE + value_dim, mixed / total, value_dim < VALUE)


def tile_sizes(key_size: int, value_size: int, itemsize: int, pairs: int) -> dict[str, Any]:
    """The constants and options of `attend_kernel`, chosen to fit the registers and the shared memory.

    `pairs` is the number of queries in the batch's longest tile. It must not change a size that a sum runs along.
    """
    key_block = max(16, triton.next_power_of_2(key_size))
    if key_block * itemsize > 512:
        key_block = 256 // itemsize
    value_block = max(16, triton.next_power_of_2(value_size))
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
        "maxnreg": 255,  # Without this, the assembler spills registers to fit more programs on a multiprocessor.
        "enable_fp_fusion": False,  # With fusion, each variant of the kernel could round at different places.
    }


def attend(
    keys: Tensor, values: Tensor, batch: AttentionMetadata, q: Tensor, k: Tensor, v: Tensor, rule: AttentionOptions
) -> Tensor:
    """Store `k` and `v` in the cache, and attend. `q`, `k`, `v` and the result are `[rows, heads, size]`."""
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    out = q.new_empty(rows, heads, value_size)
    q = with_contiguous_rows(q.to(keys.dtype))
    k = with_contiguous_rows(k)
    v = with_contiguous_rows(v)
    q_row, q_head, _ = q.stride()
    k_row, k_head, _ = k.stride()
    v_row, v_head, _ = v.stride()
    store_kernel[rows, kv_heads](
        keys, values, batch.kv_slots, k, k_row, k_head, v, v_row, v_head, key_size, value_size, **row_options(1)
    )

    group = heads // kv_heads
    tile_count = batch.tiles.shape[1]
    table_width = batch.tables.shape[1]
    pairs = batch.longest_tile * group
    sizes = tile_sizes(key_size, value_size, keys.itemsize, pairs)
    parts = triton.cdiv(pairs, sizes["QUERIES"]) * triton.cdiv(value_size, sizes["VALUE_BLOCK"])

    # Split the keys if all rows are decoding, and they are too few to fill the card.
    partitions = triton.cdiv(table_width * BLOCK_SIZE.value, PARTITION)
    splits = min(partitions, ENOUGH_PROGRAMS // (tile_count * kv_heads * parts))
    state_size = value_size + 4  # mixed, top and total, and padding for alignment
    partial_bytes = 4 * rows * heads * partitions * state_size
    is_split = splits > 1 and batch.longest_tile == 1 and partial_bytes <= MOST_PARTIAL_BYTES
    partials = q.new_empty((rows, heads, partitions, state_size), dtype=torch.float32) if is_split else None

    window = rule.window or UNLIMITED
    chunk = rule.chunk or UNLIMITED
    softcap = float(rule.softcap) if rule.softcap else None
    sinks = None if rule.sinks is None else rule.sinks.contiguous()
    attend_kernel[tile_count, kv_heads * parts, splits if is_split else 1](
        keys,
        values,
        batch.tiles,
        tile_count,
        batch.tables,
        table_width,
        q,
        q_row,
        q_head,
        kv_heads,
        group,
        float(rule.scale),
        window,
        chunk,
        softcap,
        sinks,
        out,
        partials,
        partitions,
        **sizes,
        CAUSAL=batch.is_causal,
    )
    if is_split:
        merge_kernel[rows, heads](
            partials, partitions, batch.tiles, window, chunk, sinks, out, value_size, PARTITION, **row_options(1)
        )
    return out

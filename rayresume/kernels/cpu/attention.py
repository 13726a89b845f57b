# mypy: allow-untyped-defs
"""Paged attention on the CPU, for any mix of prefill chunks and decoding rows.

A call has two passes. The first writes the batch's keys and values into the cache. The second attends, and reads all
keys and values from the cache. Its unit of work, an item, is one KV head of one tile. A tile is up to 32 consecutive
queries of one sequence (`metadata.Tiles`).

    keys      [blocks, kv heads, key size, 16]      one vector holds one dimension of a block's 16 positions
    values    [blocks, kv heads, 16, value size]
    q, out    [rows, heads, size]

The cache is float32 or FP8, and the arithmetic is float32.

An item goes through its keys in partitions of 128, with a running softmax as in FlashAttention. For each partition it
computes `scores = queries @ keys`, turns the scores into weights, and adds `weights @ values` to its running sums.

A query gets the same bits when it is decoded alone as in a tile of a long prefill, for three reasons:

- Partitions begin at fixed positions of the sequence. So the running sums are rescaled at the same keys in any tile.
- Each sum has a fixed order: a score by dimension, and the weights and weighted values by position.
- A key that the query can't see has a weight of exactly 0, so the keys read for its neighbours add nothing.

Two things are called a sink. `sinks` has a learned score for each head, which takes weight but has no value. A tile's
`sink` is the number of first positions that stay visible when its sequence's window has moved past them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba.core import types
from numba.core.types.containers import Tuple, UniTuple

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.cpu.native import entry_of, inner, kernel
from rayresume.kernels.cpu.product import FLOAT32, float_product
from rayresume.kernels.cpu.simd import (
    LANES,
    exp,
    floats,
    fp8_code,
    greatest,
    int64s,
    larger,
    load,
    load_fp8,
    octets,
    splat,
    store,
    tanh,
    total,
    where_lane_below,
)
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.metadata import AttentionMetadata, Tiles
from rayresume.kernels.reference import AttentionOptions

assert BLOCK_SIZE == LANES  # so a block of keys is one panel of `product.py`
PARTITION = 8 * BLOCK_SIZE
SMALL = 1 << 15  # Fewer multiply-adds than this are not worth a second thread.
MANY_ROWS = 24  # From this many query vectors on, it pays to copy a partition's blocks together for one product.
NO_SCORE = -3e38  # The highest score before any key. It is finite, so that it can be subtracted from itself.

# The table of tiles is `[fields, tiles]`. With n tiles, a tile's position is `tiles[POSITION * n + tile]`.
SPAN, ROW, POSITION, LENGTH, BIDIRECTIONAL, RECENT, SINK = range(len(Tiles._fields))


class _Arguments(NamedTuple):
    """The kernel's arguments. `attend` and `layer._attend` pass them as a plain tuple, in this order."""

    # The cache.
    keys: int
    values: int
    is_fp8: int  # or else float32
    kv_heads: int
    key_size: int
    value_size: int
    # The batch, as `AttentionMetadata.addresses` gives it.
    tiles: int
    tile_count: int
    tables: int
    table_width: int
    # The queries. The two strides count floats.
    q: int
    q_row: int
    q_head: int
    group: int  # the number of query heads for each KV head
    # The `AttentionOptions`, with 0 for None.
    scale: float
    window: int
    chunk: int
    softcap: float
    sinks: int
    # The output, which is contiguous.
    out: int


_FIELDS = [types.float64 if kind is float else types.int64 for kind in _Arguments.__annotations__.values()]
_OPERAND = UniTuple(types.int64, 3)  # an address, the floats between two rows, and the floats between two heads
SIGNATURE = (Tuple(_FIELDS), _OPERAND, _OPERAND, types.int64)  # of `_attend`


@inner
def _earliest(args, position):
    """The first key that the layer's window and chunk let the query at `position` see."""
    begin = max(0, position - args.window + 1) if args.window else 0
    return max(begin, position - position % args.chunk) if args.chunk else begin


@inner
def _weigh(scores, begin, end, low, high, gap, softcap, state, width):
    """One step of one query's running softmax: turn its `scores` for keys `begin..end` into weights, in place.

    The query sees keys `low..high`, except those in the range `gap`.

    Its `state` is `width` sums of weighted values, then 16 partial sums of weights, then the highest score so far.
    The sums are relative to that score. The key at position p always goes into partial sum p % 16.
    """
    gap_begin, gap_end = gap
    old_top = floats(state)[width + LANES]

    # Cap and mask the scores, and find the highest.
    tops = splat(old_top)
    for key in range(begin, end, LANES):
        x = load(scores + 4 * (key - begin), LANES)
        if softcap:
            x = tanh(x / softcap) * softcap
        if key < low or key + LANES > high:  # Some of these 16 keys lie outside `low..high`.
            below_high = where_lane_below(high - key, x, -np.inf)
            x = where_lane_below(low - key, -np.inf, below_high)
        if key < gap_end and key + LANES > gap_begin:  # Some lie in the gap.
            after_gap = where_lane_below(gap_end - key, -np.inf, x)
            x = where_lane_below(gap_begin - key, x, after_gap)
        store(scores + 4 * (key - begin), LANES, x)
        tops = larger(x, tops)
    new_top = greatest(tops)

    # Rescale the sums of the earlier partitions.
    if new_top > old_top:
        floats(state)[width + LANES] = new_top
        factor = exp(splat(old_top - new_top))
        for at in range(state, state + 4 * (width + LANES), 4 * LANES):
            store(at, LANES, load(at, LANES) * factor)

    sums = load(state + 4 * width, LANES)
    for at in range(scores, scores + 4 * (end - begin), 4 * LANES):
        weights = exp(load(at, LANES) - new_top)
        store(at, LANES, weights)
        sums = sums + weights
    store(state + 4 * width, LANES, sums)


@inner
def _gather(args, pool, block_bytes, table, start, blocks, head, target):
    """Copy one head's part of the blocks `table[start : start + blocks]` to `target`, end to end. Return `target`.

    `block_bytes` is the size of such a part as float32, which is what `target` gets.
    """
    for index in range(blocks):
        source = (table[start + index] * args.kv_heads + head) * block_bytes
        for at in range(0, block_bytes, 4 * LANES):
            widened = load_fp8(pool + (source + at) // 4) if args.is_fp8 else load(pool + source + at, LANES)
            store(target + index * block_bytes + at, LANES, widened)
    return target


@inner
def _keys_after(args, item, key):
    """The address of the keys that are read one partition after `key`. It is only used to prefetch them."""
    tiles = int64s(args.tiles)
    n = args.tile_count
    tile, head = divmod(item, args.kv_heads)
    key += PARTITION
    if key >= tiles[POSITION * n + tile] + tiles[LENGTH * n + tile]:
        # This item ends before that key, so look into the next item. Items run in descending order.
        tile, head = divmod(max(item - 1, 0), args.kv_heads)
        position = tiles[POSITION * n + tile]
        key = min(_earliest(args, position) + key % PARTITION, position)
    span = tiles[SPAN * n + tile]
    block = int64s(args.tables)[args.table_width * span + key // BLOCK_SIZE]
    return args.keys + (block * args.kv_heads + head) * 4 * BLOCK_SIZE * args.key_size


@inner
def _attend_tile(item, args):
    """Attend with one tile's queries, in all the query heads that share one KV head.

    Those query vectors are the rows of both products. Row `r` is query head `r % group` of position `r // group`.
    """
    tile, head = divmod(item, args.kv_heads)
    tiles = int64s(args.tiles)
    n = args.tile_count
    table = int64s(args.tables + 8 * args.table_width * tiles[SPAN * n + tile])
    first_row = tiles[ROW * n + tile]
    position = tiles[POSITION * n + tile]
    length = tiles[LENGTH * n + tile]
    key_size = args.key_size
    width = (args.value_size + LANES - 1) // LANES * LANES  # the value size, padded to whole vectors
    rows = length * args.group
    # The keys in one product. The bits are the same either way, and FP8 must be copied in order to widen it.
    keys_at_once = PARTITION if rows >= MANY_ROWS or args.is_fp8 else BLOCK_SIZE

    # Divide the scratch memory.
    state_bytes = 4 * (width + 2 * LANES)
    score_bytes = 4 * (PARTITION + LANES)
    gathered_bytes = 4 * PARTITION * max(key_size, width) if keys_at_once > BLOCK_SIZE else 0
    row_bytes = state_bytes + score_bytes + 4 * key_size
    scratch = np.empty(4 * (LANES + keys_at_once) + gathered_bytes + rows * row_bytes, np.uint8)
    zeros = (np.int64(scratch.ctypes.data) + 63) // 64 * 64  # what the scores start from, aligned to a cache line
    gathered = zeros + 4 * keys_at_once  # a copy of one partition's keys, or of its values
    states = gathered + gathered_bytes  # for each row, its running softmax as `_weigh` describes it
    scores = states + rows * state_bytes  # for each row, one partition's scores, which then become weights
    queries = scores + rows * score_bytes  # for each row, its query times the scale

    # Copy the queries, and start each running softmax.
    for at in range(zeros, gathered, 4 * LANES):
        store(at, LANES, splat(0.0))
    for r in range(rows):
        q_head = head * args.group + r % args.group
        q = args.q + 4 * ((first_row + r // args.group) * args.q_row + q_head * args.q_head)
        state = states + r * state_bytes
        for d in range(0, key_size, LANES):
            store(queries + 4 * (r * key_size + d), key_size - d, load(q + 4 * d, key_size - d) * args.scale)
        for d in range(0, width, LANES):
            store(state + 4 * d, LANES, splat(0.0))
        # A learned sink counts as a first key: its score is the highest so far, and so its weight is 1.
        store(state + 4 * width, LANES, where_lane_below(1 if args.sinks else 0, 1.0, 0.0))
        floats(state)[width + LANES] = floats(args.sinks)[q_head] if args.sinks else NO_SCORE

    # These are typed as plain integers, or Numba would compile the product once for each set of constants.
    form = np.int64(FLOAT32)
    zero = np.int64(0)

    # The bytes that one head has in one block.
    key_bytes = 4 * BLOCK_SIZE * key_size
    value_bytes = 4 * BLOCK_SIZE * args.value_size

    # Go through the keys that any query of the tile sees, one partition `begin..end` at a time.
    begin = _earliest(args, position) // BLOCK_SIZE * BLOCK_SIZE
    stop = max(position + length, tiles[BIDIRECTIONAL * n + tile])
    recent = tiles[RECENT * n + tile]
    sink = tiles[SINK * n + tile]
    sink_end = (sink + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE  # A partition ends here too.
    while begin < stop:
        if begin >= sink_end:  # Skip the blocks between the sink and the window. Other sequences may own them now.
            begin = max(begin, (position - recent + 1) // BLOCK_SIZE * BLOCK_SIZE)
        partition_end = begin - begin % PARTITION + PARTITION
        end = min(partition_end, stop, sink_end if begin < sink_end else stop)

        # scores = queries @ keys. Meanwhile, prefetch the values of the same block.
        # `float_product(form, rows, panels, depth, x, w, start, y, prefetch_offset)` computes `y = start + x @ w`.
        for key in range(begin, end, keys_at_once):
            head_block = table[key // BLOCK_SIZE] * args.kv_heads + head
            blocks = (min(keys_at_once, end - key) + BLOCK_SIZE - 1) // BLOCK_SIZE
            at = args.keys + head_block * key_bytes
            prefetch_offset = args.values + head_block * value_bytes - at  # from these keys to their values
            if blocks > 1 or args.is_fp8:
                at = _gather(args, args.keys, key_bytes, table, key // BLOCK_SIZE, blocks, head, gathered)
                prefetch_offset = zero
            query_rows = (queries, 4 * key_size)
            key_panels = (at, 4 * BLOCK_SIZE, key_bytes)
            score_rows = (scores + 4 * (key - begin), score_bytes)
            float_product(
                form, rows, blocks, key_size, query_rows, key_panels, (zeros, zero), score_rows, prefetch_offset
            )

        # Turn the scores into weights. Each position of the tile has a mask of its own.
        for i in range(length):
            low = _earliest(args, position + i)
            high = max(position + i + 1, tiles[BIDIRECTIONAL * n + tile])
            gap = (sink, position + i - recent + 1)
            for r in range(i * args.group, (i + 1) * args.group):
                state = states + r * state_bytes
                _weigh(scores + r * score_bytes, begin, end, low, high, gap, args.softcap, state, width)

        # states += weights @ values. Meanwhile, prefetch the keys of the next partition.
        for key in range(begin, end, keys_at_once):
            head_block = table[key // BLOCK_SIZE] * args.kv_heads + head
            key_count = min(keys_at_once, end - key)
            blocks = (key_count + BLOCK_SIZE - 1) // BLOCK_SIZE
            at = args.values + head_block * value_bytes
            prefetch_offset = _keys_after(args, item, key) - at
            if blocks > 1 or args.is_fp8:
                at = _gather(args, args.values, value_bytes, table, key // BLOCK_SIZE, blocks, head, gathered)
                prefetch_offset = zero
            weight_rows = (scores + 4 * (key - begin), score_bytes)
            sum_rows = (states, state_bytes)
            value_panels = (at, 4 * args.value_size, 4 * LANES)
            float_product(
                form, rows, width // LANES, key_count, weight_rows, value_panels, sum_rows, sum_rows, prefetch_offset
            )
        begin = end

    # Divide the weighted values by the sum of the weights.
    for r in range(rows):
        state = states + r * state_bytes
        total_weight = total(load(state + 4 * width, LANES))
        row = first_row + r // args.group
        out = args.out + 4 * args.value_size * ((row * args.kv_heads + head) * args.group + r % args.group)
        for d in range(0, args.value_size, LANES):
            store(out + 4 * d, args.value_size - d, load(state + 4 * d, LANES) / total_weight)
    scratch[0] = 0  # This keeps the array alive until here: Numba frees an array after its last mention.


@inner
def _attend_tiles(part, parts, args):
    """The second pass. It goes backwards, so that a span's last tiles, which have the most keys, start first."""
    low, high = share(args.tile_count * args.kv_heads, parts - 1 - part, parts)
    for item in range(high - 1, low - 1, -1):
        _attend_tile(item, args)


@inner
def _store(part, parts, job):
    """The first pass: write the batch's keys and values into the cache."""
    args, k, v = job
    k_address, k_row, k_head = k
    v_address, v_row, v_head = v
    tiles = int64s(args.tiles)
    n = args.tile_count
    low, high = share(n, part, parts)
    for tile in range(low, high):
        for i in range(tiles[LENGTH * n + tile]):
            row = tiles[ROW * n + tile] + i
            position = tiles[POSITION * n + tile] + i
            span = tiles[SPAN * n + tile]
            block = int64s(args.tables)[span * args.table_width + position // BLOCK_SIZE]
            place = position % BLOCK_SIZE
            for head in range(args.kv_heads):
                key = floats(k_address + 4 * (row * k_row + head * k_head))
                head_block = block * args.kv_heads + head
                value = v_address + 4 * (row * v_row + head * v_head)
                # A key is a column of its block, and a value is a row of its own.
                key_at = head_block * args.key_size * BLOCK_SIZE + place
                size = args.value_size
                value_at = (head_block * BLOCK_SIZE + place) * size
                if args.is_fp8:
                    for d in range(args.key_size):
                        octets(args.keys)[key_at + d * BLOCK_SIZE] = fp8_code(key[d])
                    for d in range(size):
                        octets(args.values)[value_at + d] = fp8_code(floats(value)[d])
                else:
                    for d in range(args.key_size):
                        floats(args.keys)[key_at + d * BLOCK_SIZE] = key[d]
                    for d in range(0, size, LANES):
                        store(args.values + 4 * (value_at + d), size - d, load(value + 4 * d, size - d))


@kernel
def _attend(fields, k, v, threads):
    args = _Arguments(*fields)
    parallel(bind(_store, (args, k, v)), min(args.tile_count, threads), threads)
    # Items differ in length, so there are more parts than threads.
    parallel(bind(_attend_tiles, args), min(args.tile_count * args.kv_heads, 8 * threads), threads)


def entry() -> int:
    """The kernel's address, by which the fused layer calls it."""
    return entry_of(_attend, SIGNATURE)


def _operand(x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int, int]]:
    """`x` in a form that the kernel can read, and its address and strides. The tensor must outlive the call."""
    row_stride, head_stride, element_stride = x.stride()
    if x.dtype is torch.float32 and (element_stride == 1 or x.shape[2] == 1):
        return x, (x.data_ptr(), row_stride, head_stride)
    return _operand(x.float().contiguous())


def attend(
    keys: torch.Tensor,
    values: torch.Tensor,
    batch: AttentionMetadata,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rule: AttentionOptions,
) -> torch.Tensor:
    """Store `k` and `v` in the cache, and attend. `q`, `k`, `v` and the result are `[rows, heads, size]`.

    The kernel reads whole vectors, so `values` must be followed by 16 readable floats. `reference.allocate` adds them.
    """
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    q, q_operand = _operand(q)
    k, k_operand = _operand(k)
    v, v_operand = _operand(v)
    sinks = None if rule.sinks is None else rule.sinks.float().reshape(heads).contiguous()
    out = torch.empty(rows, heads, value_size, dtype=torch.float32)
    fields = (  # as in `_Arguments`
        keys.data_ptr(),
        values.data_ptr(),
        int(keys.dtype is torch.float8_e4m3fn),
        kv_heads,
        key_size,
        value_size,
        *batch.addresses,
        *q_operand,
        heads // kv_heads,
        float(rule.scale),
        rule.window or 0,
        rule.chunk or 0,
        float(rule.softcap or 0),
        0 if sinks is None else sinks.data_ptr(),
        out.data_ptr(),
    )
    most_keys = batch.host_tables.shape[1] * BLOCK_SIZE
    threads = 1 if rows * most_keys * heads * key_size < SMALL else torch.get_num_threads()
    _attend(fields, k_operand, v_operand, threads)
    return out

# mypy: allow-untyped-defs
"""Paged attention on the CPU, with a running softmax over partitions of keys.

Partitions begin at fixed positions, and a key that a query can't see adds exactly nothing. So a query gets the same
bits alone as in a tile of a long prefill.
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
    first,
    floats,
    greatest,
    int64s,
    larger,
    load,
    splat,
    store,
    tanh,
    total,
)
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions

assert BLOCK_SIZE == LANES
PARTITION = 8 * BLOCK_SIZE
SMALL = 1 << 15  # multiply-adds that are not worth a second thread
MANY_ROWS = 24  # of queries, for which it pays to copy a partition's blocks together and take them in one product


class _Arguments(NamedTuple):
    keys: int
    values: int
    kv_heads: int
    key_size: int
    value_size: int
    tiles: int
    tile_count: int
    tables: int
    table_width: int
    q: int
    q_row: int  # strides, in floats
    q_head: int
    group: int  # query heads for each KV head
    scale: float
    window: int
    chunk: int
    softcap: float
    sinks: int
    out: int


_FIELDS = [types.float64 if kind is float else types.int64 for kind in _Arguments.__annotations__.values()]
SIGNATURE = Tuple(_FIELDS), *[UniTuple(types.int64, 3)] * 2, types.int64  # of `_attend`


@inner
def _earliest(args, position):
    """The first key that a query sees."""
    begin = max(0, position - args.window + 1) if args.window else 0
    return max(begin, position - position % args.chunk) if args.chunk else begin


@inner
def _weigh(scores, begin, end, low, high, gap, softcap, state, width):
    """Turn one query's scores for keys `begin..end` into weights, where it sees `low..high` but for `gap`.

    Its `state` is `width` weighted values, 16 partial sums of weights, and the greatest score so far.
    """
    before = floats(state)[width + LANES]
    top = splat(before)
    for key in range(begin, end, LANES):
        x = load(scores + 4 * (key - begin), LANES)
        if softcap:
            x = tanh(x / softcap) * softcap
        if key < low or key + LANES > high:
            x = first(low - key, -np.inf, first(high - key, x, -np.inf))
        if key < gap[1] and key + LANES > gap[0]:
            x = first(gap[0] - key, x, first(gap[1] - key, -np.inf, x))
        store(scores + 4 * (key - begin), LANES, x)
        top = larger(x, top)
    after = greatest(top)
    if after > before:
        floats(state)[width + LANES] = after
        factor = exp(splat(before - after))
        for at in range(state, state + 4 * (width + LANES), 4 * LANES):
            store(at, LANES, load(at, LANES) * factor)
    sums = load(state + 4 * width, LANES)
    for at in range(scores, scores + 4 * (end - begin), 4 * LANES):
        weights = exp(load(at, LANES) - after)
        store(at, LANES, weights)
        sums = sums + weights
    store(state + 4 * width, LANES, sums)


@inner
def _gather(args, pool, block_bytes, table, start, blocks, head, target):
    """Copy one head's part of some of a sequence's blocks to `target`, end to end, and return `target`."""
    for index in range(blocks):
        source = pool + (table[start + index] * args.kv_heads + head) * block_bytes
        for at in range(0, block_bytes, 4 * LANES):
            store(target + index * block_bytes + at, LANES, load(source + at, LANES))
    return target


@inner
def _keys_after(args, item, key):
    """The address of the keys that are read a partition after `key`: in this tile, or else in the one after it."""
    tiles, n = int64s(args.tiles), args.tile_count
    tile, head = divmod(item, args.kv_heads)
    key += PARTITION
    if key >= tiles[2 * n + tile] + tiles[3 * n + tile]:
        tile, head = divmod(max(item - 1, 0), args.kv_heads)
        key = min(_earliest(args, tiles[2 * n + tile]) + key % PARTITION, tiles[2 * n + tile])
    block = int64s(args.tables)[args.table_width * tiles[tile] + key // BLOCK_SIZE]
    return args.keys + (block * args.kv_heads + head) * 4 * BLOCK_SIZE * args.key_size


@inner
def _attend_tile(item, args):
    tile, head = divmod(item, args.kv_heads)
    tiles, n = int64s(args.tiles), args.tile_count
    table = int64s(args.tables + 8 * args.table_width * tiles[tile])
    row, position, count = tiles[n + tile], tiles[2 * n + tile], tiles[3 * n + tile]
    size, width, rows = args.key_size, (args.value_size + LANES - 1) // LANES * LANES, count * args.group
    state_row, score_row = 4 * (width + 2 * LANES), 4 * (PARTITION + LANES)
    run = PARTITION if rows >= MANY_ROWS else BLOCK_SIZE  # keys to a product
    room = 4 * PARTITION * max(size, width) if run > BLOCK_SIZE else 0
    scratch = np.empty(4 * (LANES + run) + room + rows * (state_row + score_row + 4 * size), np.uint8)
    zeros = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    gathered = zeros + 4 * run
    states = gathered + room
    scores = states + rows * state_row
    queries = scores + rows * score_row

    for at in range(zeros, gathered, 4 * LANES):
        store(at, LANES, splat(0.0))
    for r in range(rows):
        q_head = head * args.group + r % args.group
        q, state = args.q + 4 * ((row + r // args.group) * args.q_row + q_head * args.q_head), states + r * state_row
        for d in range(0, size, LANES):
            store(queries + 4 * (r * size + d), size - d, load(q + 4 * d, size - d) * args.scale)
        for d in range(0, width, LANES):
            store(state + 4 * d, LANES, splat(0.0))
        store(state + 4 * width, LANES, first(1 if args.sinks else 0, 1.0, 0.0))
        floats(state)[width + LANES] = floats(args.sinks)[q_head] if args.sinks else -3e38

    # Typed as plain integers, or Numba would compile the product once for each set of constants.
    form, zero = np.int64(FLOAT32), np.int64(0)
    key_block, value_block = 4 * BLOCK_SIZE * size, 4 * BLOCK_SIZE * args.value_size
    begin, stop = _earliest(args, position) // BLOCK_SIZE * BLOCK_SIZE, max(position + count, tiles[4 * n + tile])
    recent, sink = tiles[5 * n + tile], tiles[6 * n + tile]
    sink_end = (sink + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE  # a partition ends here too
    while begin < stop:
        if begin >= sink_end:
            begin = max(begin, (position - recent + 1) // BLOCK_SIZE * BLOCK_SIZE)
        end = min(begin - begin % PARTITION + PARTITION, stop, sink_end if begin < sink_end else stop)
        for key in range(begin, end, run):
            block, blocks = (
                table[key // BLOCK_SIZE] * args.kv_heads + head,
                (min(run, end - key) + BLOCK_SIZE - 1) // BLOCK_SIZE,
            )
            at = args.keys + block * key_block
            ahead = args.values + block * value_block - at
            if blocks > 1:
                at, ahead = _gather(args, args.keys, key_block, table, key // BLOCK_SIZE, blocks, head, gathered), zero
            k, y = (at, 4 * BLOCK_SIZE, key_block), (scores + 4 * (key - begin), score_row)
            float_product(form, rows, blocks, size, (queries, 4 * size), k, (zeros, zero), y, ahead)
        for i in range(count):
            low, high = _earliest(args, position + i), max(position + i + 1, tiles[4 * n + tile])
            gap = sink, position + i - recent + 1
            for r in range(i * args.group, (i + 1) * args.group):
                state = states + r * state_row
                _weigh(scores + r * score_row, begin, end, low, high, gap, args.softcap, state, width)
        for key in range(begin, end, run):
            block, blocks = (
                table[key // BLOCK_SIZE] * args.kv_heads + head,
                (min(run, end - key) + BLOCK_SIZE - 1) // BLOCK_SIZE,
            )
            at = args.values + block * value_block
            ahead = _keys_after(args, item, key) - at
            if blocks > 1:
                at, ahead = (
                    _gather(args, args.values, value_block, table, key // BLOCK_SIZE, blocks, head, gathered),
                    zero,
                )
            x, y = (scores + 4 * (key - begin), score_row), (states, state_row)
            v = (at, 4 * args.value_size, 4 * LANES)
            float_product(form, rows, width // LANES, min(run, end - key), x, v, y, y, ahead)
        begin = end

    for r in range(rows):
        state = states + r * state_row
        weight = total(load(state + 4 * width, LANES))
        out = args.out + 4 * args.value_size * (
            ((row + r // args.group) * args.kv_heads + head) * args.group + r % args.group
        )
        for d in range(0, args.value_size, LANES):
            store(out + 4 * d, args.value_size - d, load(state + 4 * d, LANES) / weight)
    scratch[0] = 0  # keeps it alive: Numba frees an array after its last mention


@inner
def _attend_tiles(part, parts, args):
    low, high = share(args.tile_count * args.kv_heads, parts - 1 - part, parts)
    for item in range(high - 1, low - 1, -1):  # a span's longest tiles first
        _attend_tile(item, args)


@inner
def _store(part, parts, job):
    args, k, v = job
    tiles, n = int64s(args.tiles), args.tile_count
    low, high = share(n, part, parts)
    for tile in range(low, high):
        for i in range(tiles[3 * n + tile]):
            row, position = tiles[n + tile] + i, tiles[2 * n + tile] + i
            block, place = (
                int64s(args.tables)[tiles[tile] * args.table_width + position // BLOCK_SIZE],
                position % BLOCK_SIZE,
            )
            for head in range(args.kv_heads):
                key, at = floats(k[0] + 4 * (row * k[1] + head * k[2])), block * args.kv_heads + head
                for d in range(args.key_size):
                    floats(args.keys)[(at * args.key_size + d) * BLOCK_SIZE + place] = key[d]
                value, size = v[0] + 4 * (row * v[1] + head * v[2]), args.value_size
                for d in range(0, size, LANES):
                    store(
                        args.values + 4 * ((at * BLOCK_SIZE + place) * size + d),
                        size - d,
                        load(value + 4 * d, size - d),
                    )


@kernel
def _attend(fields, k, v, threads):
    args = _Arguments(*fields)
    parallel(bind(_store, (args, k, v)), min(args.tile_count, threads), threads)
    parallel(bind(_attend_tiles, args), min(args.tile_count * args.kv_heads, 8 * threads), threads)


def entry() -> int:
    return entry_of(_attend, SIGNATURE)


def _operand(x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int, int]]:
    """The tensor, which must outlive the call, and its address and strides."""
    row, head, element = x.stride()
    if x.dtype is torch.float32 and (element == 1 or x.shape[2] == 1):
        return x, (x.data_ptr(), row, head)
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
    """Store `k` and `v`, and attend. `values` must be followed by 16 readable floats."""
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    (q, q_at), (k, k_at), (v, v_at) = _operand(q), _operand(k), _operand(v)
    sinks = None if rule.sinks is None else rule.sinks.float().reshape(heads).contiguous()
    out = torch.empty(rows, heads, value_size, dtype=torch.float32)
    fields = (
        *(
            keys.data_ptr(),
            values.data_ptr(),
            kv_heads,
            key_size,
            value_size,
            *batch.addresses,
            *q_at,
            heads // kv_heads,
        ),
        *(float(rule.scale), rule.window or 0, rule.chunk or 0, float(rule.softcap or 0)),
        *(0 if sinks is None else sinks.data_ptr(), out.data_ptr()),
    )
    small = rows * batch.host_tables.shape[1] * BLOCK_SIZE * heads * key_size < SMALL
    _attend(fields, k_at, v_at, 1 if small else torch.get_num_threads())
    return out

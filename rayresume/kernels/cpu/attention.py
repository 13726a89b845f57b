# mypy: allow-untyped-defs
"""Paged attention on the CPU, for any mix of prefill chunks and decoding rows.

A call has three passes. The first writes the batch's keys and values into the cache (`kv_cache.py`). In the second,
bundles of rows attend to the keys that they share (`sharing.py`). In the third, tiles attend to the rest. A unit of
work, an item, is one KV head of one tile or bundle.

An item goes through its keys in partitions of 128, with a running softmax (`softmax.py`). For each partition it
computes `scores = queries @ keys`, turns the scores into weights, and adds `weights @ values` to its running sums.
Those two products are in bfloat16 if the cache is, and else in float32.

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
from rayresume.kernels.cpu import softmax
from rayresume.kernels.cpu.batch import BatchAddresses, table_of, tile_at
from rayresume.kernels.cpu.bfloat16 import INPUT_BYTES, store_inputs
from rayresume.kernels.cpu.block_products import LINE, ROWS, SCORE_BYTES, mix, score
from rayresume.kernels.cpu.kv_cache import (
    BFLOAT16_CACHE,
    FP8_CACHE,
    Cache,
    block_bytes,
    steps_for,
    store_batch,
    widen,
    without_stale_half,
)
from rayresume.kernels.cpu.native import entry_of, inner, kernel
from rayresume.kernels.cpu.product import FLOAT32, PAIRS
from rayresume.kernels.cpu.simd import LANES, fetch_line, int64s, load, store
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.sharing import CPU_PARTITION as PARTITION

SMALL = 1 << 15  # Fewer multiply-adds than this are not worth a second thread.
BLOCKS = PARTITION // BLOCK_SIZE  # in a partition


class KernelOptions(NamedTuple):
    """`AttentionOptions`, with 0 for None."""

    scale: float
    window: int
    chunk: int
    softcap: float
    sinks: int
    bias: int
    reach: int  # of the bias


class _Call(NamedTuple):
    cache: Cache
    batch: BatchAddresses
    options: KernelOptions
    q: tuple[int, int, int]  # an address, the floats between two rows, and the floats between two heads
    group: int  # the number of query heads for each KV head
    out: int  # a contiguous `[rows, heads, value size]`
    carried: int  # `[rows, heads]` states of softmaxes, which bundles leave for their rows. 0 if nothing is shared.
    width: int  # the value size, padded to whole vectors


class _Item(NamedTuple):
    """One item's working memory. Its query vectors are the rows of both products.

    Row `r` is query head `r % group` of the tile's row `r // group`.
    """

    head: int  # the KV head
    rows: int
    key_blocks: int  # the addresses of one partition's blocks of keys
    value_blocks: int
    copies: int  # room for those blocks, if a product can't read them as they are
    scores: int  # for the few rows of one product, the partition's scores, which then become weights
    states: int  # for each row, its running softmax
    queries: int  # for each row, its query times the scale
    query_bytes: int


_INTEGER = types.int64
_OPERAND = UniTuple(_INTEGER, 3)
_OPTIONS = Tuple([types.float64 if kind is float else _INTEGER for kind in KernelOptions.__annotations__.values()])
_CACHE = UniTuple(_INTEGER, len(Cache._fields))
_BATCH = UniTuple(_INTEGER, len(BatchAddresses._fields))
SIGNATURE = (_CACHE, _BATCH, _OPTIONS, _OPERAND, _OPERAND, _OPERAND, *[_INTEGER] * 4)  # of `_attend`


@inner
def _earliest(options, position):
    """The first key that the layer's window and chunk let the query at `position` see."""
    begin = max(0, position - options.window + 1) if options.window else 0
    return max(begin, position - position % options.chunk) if options.chunk else begin


@inner
def _first_key(call, tile, is_bundle):
    """Where a tile begins: after what its bundle has attended to, or in the block of the first key that it sees."""
    shared = int64s(call.batch.shared)[tile.row] if call.carried and not is_bundle else 0
    return max(shared, _earliest(call.options, tile.position) // BLOCK_SIZE * BLOCK_SIZE)


@inner
def _stop(tile):
    return max(tile.position + tile.length, tile.bidirectional)


@inner
def _prefetch(call, tile, head, begin, part, parts):
    """Start fetching one share of the blocks in the tile's partition from key `begin` on."""
    cache = call.cache
    key_bytes, value_bytes = block_bytes(cache)
    first = begin // BLOCK_SIZE
    low, high = share(min(BLOCKS, (_stop(tile) + BLOCK_SIZE - 1) // BLOCK_SIZE - first), part, parts)
    for index in range(first + low, first + high):
        head_block = table_of(call.batch, tile)[index] * cache.kv_heads + head
        for at in range(0, key_bytes, LINE):
            fetch_line(cache.keys + head_block * key_bytes + at)
        for at in range(0, value_bytes, LINE):
            fetch_line(cache.values + head_block * value_bytes + at)


@inner
def _find_blocks(call, tile, item, begin, end):
    """Note where the products find the keys and values `begin..end`."""
    cache = call.cache
    key_bytes, value_bytes = block_bytes(cache)
    key_blocks = int64s(item.key_blocks)
    value_blocks = int64s(item.value_blocks)
    count = (end - begin + BLOCK_SIZE - 1) // BLOCK_SIZE
    for index in range(count):
        head_block = table_of(call.batch, tile)[begin // BLOCK_SIZE + index] * cache.kv_heads + item.head
        key_blocks[index] = cache.keys + head_block * key_bytes
        value_blocks[index] = cache.values + head_block * value_bytes
        if cache.itemsize == FP8_CACHE:
            copy = item.copies + 4 * index * (key_bytes + value_bytes)
            key_blocks[index] = widen(key_blocks[index], key_bytes, copy)
            value_blocks[index] = widen(value_blocks[index], value_bytes, copy + 4 * key_bytes)
    if cache.itemsize == BFLOAT16_CACHE and end % 2:
        value_blocks[count - 1] = without_stale_half(cache, value_blocks[count - 1], end % BLOCK_SIZE, item.copies)
    for index in range(count, BLOCKS):  # Nobody reads the scores of these.
        key_blocks[index] = key_blocks[0]


@inner
def _mask(call, tile, scores, first_row, rows, begin, end):
    """Hide the keys that each of these rows of the item does not see."""
    for r in range(rows):
        position = tile.position + (first_row + r) // call.group
        low = _earliest(call.options, position)
        high = max(position + 1, tile.bidirectional)
        softmax.mask(scores + r * SCORE_BYTES, begin, end, low, high, (tile.sink, position - tile.recent + 1))


@inner
def _add_bias(call, tile, item, first_row, rows, begin, end):
    reach = call.options.reach
    for r in range(rows):
        offset, own_head = divmod(first_row + r, call.group)
        table = call.options.bias + 4 * (item.head * call.group + own_head) * (2 * reach + 1)
        for key in range(begin, end, LANES):
            # Beyond the table, the 16 entries at its end stand for any others.
            index = min(max(key - tile.position - offset + reach, 0), 2 * reach + 1 - LANES)
            scores = item.scores + r * SCORE_BYTES + 4 * (key - begin)
            store(scores, LANES, load(scores, LANES) + load(table + 4 * index, LANES))


@inner
def _attend_partition(call, tile, item, begin, end, following):
    """Take the item's rows through the keys `begin..end`, a few at a time, so that their scores stay in the L1 cache.

    Meanwhile, prefetch what comes next. `following` is its tile, its head and its first key.
    """
    cache = call.cache
    rounds = cache.itemsize == BFLOAT16_CACHE
    form = PAIRS if rounds else FLOAT32
    count = end - begin
    blocks = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
    key_steps = steps_for(cache, cache.key_size)
    state_bytes = softmax.state_size(call.width)
    _find_blocks(call, tile, item, begin, end)

    last_position = tile.position + tile.length - 1
    first_common_key = max(_earliest(call.options, last_position), last_position - tile.recent + 1)
    common_stop = max(tile.position + 1, tile.bidirectional)
    needs_mask = begin < first_common_key or begin + blocks * BLOCK_SIZE > common_stop

    turns = (item.rows + ROWS - 1) // ROWS
    for turn in range(turns):
        first_row, stop_row = share(item.rows, turn, turns)
        rows = stop_row - first_row
        queries = item.queries + first_row * item.query_bytes
        states = item.states + first_row * state_bytes
        _prefetch(call, *following, turn, turns)

        score(form, rows, key_steps, queries, item.query_bytes, item.key_blocks, blocks, item.scores)
        if call.options.softcap:
            for r in range(rows):
                softmax.cap(item.scores + r * SCORE_BYTES, count, call.options.softcap)
        if call.options.bias:
            _add_bias(call, tile, item, first_row, rows, begin, end)
        if needs_mask:
            _mask(call, tile, item.scores, first_row, rows, begin, end)
        # In two loops, a row's exponentials don't wait for its highest score.
        for r in range(rows):
            softmax.rescale(item.scores + r * SCORE_BYTES, count, states + r * state_bytes, call.width)
        for r in range(rows):
            softmax.weigh(item.scores + r * SCORE_BYTES, count, states + r * state_bytes, call.width, rounds)
        mix(form, rows, steps_for(cache, count), item.scores, item.value_blocks, cache.value_size, states, state_bytes)


@inner
def _sweep(call, tile, item, begin, next_item):
    """Go through the keys from `begin` on that any query of the tile sees, one partition at a time."""
    stop = _stop(tile)
    sink_end = (tile.sink + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE  # A partition ends here too.
    while begin < stop:
        if begin >= sink_end:  # Skip the blocks between the sink and the window. Other sequences may own them now.
            begin = max(begin, (tile.position - tile.recent + 1) // BLOCK_SIZE * BLOCK_SIZE)
        partition_end = begin - begin % PARTITION + PARTITION
        end = min(partition_end, stop, sink_end if begin < sink_end else stop)
        _attend_partition(call, tile, item, begin, end, (tile, item.head, end) if end < stop else next_item)
        begin = end


@inner
def _new_item(call, tile, head):
    """An item, and the array that its memory lies in."""
    rows = tile.length * call.group
    query_bytes = LINE * ((call.cache.key_size + LANES - 1) // LANES)
    copied_blocks = BLOCKS if call.cache.itemsize == FP8_CACHE else 1
    copy_bytes = copied_blocks * BLOCK_SIZE * (query_bytes + 4 * call.width) + LINE
    state_bytes = softmax.state_size(call.width)
    fixed_bytes = LINE + 16 * BLOCKS + copy_bytes + ROWS * SCORE_BYTES
    memory = np.empty(fixed_bytes + rows * (state_bytes + query_bytes), np.uint8)

    key_blocks = (np.int64(memory.ctypes.data) + LINE - 1) // LINE * LINE
    value_blocks = key_blocks + 8 * BLOCKS
    copies = value_blocks + 8 * BLOCKS
    scores = copies + copy_bytes
    states = scores + ROWS * SCORE_BYTES
    queries = states + rows * state_bytes
    return _Item(head, rows, key_blocks, value_blocks, copies, scores, states, queries, query_bytes), memory


@inner
def _copy_query(call, row, q_head, target):
    address, row_stride, head_stride = call.q
    source = address + 4 * (row * row_stride + q_head * head_stride)
    for d in range(0, call.cache.key_size, LANES):
        scaled = load(source + 4 * d, call.cache.key_size - d) * call.options.scale
        if call.cache.itemsize == BFLOAT16_CACHE:
            store_inputs(target + INPUT_BYTES * d, scaled)
        else:
            store(target + 4 * d, LANES, scaled)


@inner
def _attend_item(call, tile, head, is_bundle, next_item):
    """Attend with one tile's queries, in all the query heads that share one KV head."""
    item, memory = _new_item(call, tile, head)
    heads = call.cache.kv_heads * call.group
    state_bytes = softmax.state_size(call.width)
    members = int64s(call.batch.members)
    continues_bundle = call.carried != 0 and not is_bundle and int64s(call.batch.shared)[tile.row] > 0

    for i in range(tile.length):
        row = members[tile.row + i] if is_bundle else tile.row + i
        for j in range(call.group):
            r = i * call.group + j
            q_head = head * call.group + j
            state = item.states + r * state_bytes
            _copy_query(call, row, q_head, item.queries + r * item.query_bytes)
            if continues_bundle:
                softmax.copy_state(call.carried + (row * heads + q_head) * state_bytes, state, call.width)
            else:
                softmax.begin_state(state, call.width, call.options.sinks, q_head)

    _sweep(call, tile, item, _first_key(call, tile, is_bundle), next_item)

    size = call.cache.value_size
    for i in range(tile.length):
        row = members[tile.row + i] if is_bundle else tile.row + i
        for j in range(call.group):
            state = item.states + (i * call.group + j) * state_bytes
            place = row * heads + head * call.group + j
            if is_bundle:
                softmax.copy_state(state, call.carried + place * state_bytes, call.width)
            else:
                softmax.finish(state, call.width, call.out + 4 * size * place, size)
    memory[0] = 0  # This keeps the array alive until here: Numba frees an array after its last mention.


@inner
def _attend_items(part, parts, job):
    """The second or the third pass. It goes backwards, so that a span's last tiles, with the most keys, start first."""
    call, is_bundle = job
    batch = call.batch
    kv_heads = call.cache.kv_heads
    tiles, count = (batch.bundles, batch.bundle_count) if is_bundle else (batch.tiles, batch.tile_count)
    low, high = share(count * kv_heads, parts - 1 - part, parts)
    for number in range(high - 1, low - 1, -1):
        index, head = divmod(number, kv_heads)
        next_index, next_head = divmod(max(number - 1, 0), kv_heads)
        next_tile = tile_at(tiles, count, next_index)
        next_item = (next_tile, next_head, _first_key(call, next_tile, is_bundle))
        _attend_item(call, tile_at(tiles, count, index), head, is_bundle, next_item)


@kernel
def _attend(cache_fields, batch_fields, option_fields, q, k, v, rows, heads, out, threads):
    cache = Cache(*cache_fields)
    batch = BatchAddresses(*batch_fields)
    options = KernelOptions(*option_fields)
    if rows * batch.table_width * BLOCK_SIZE * heads * cache.key_size < SMALL:
        threads = 1
    parallel(bind(store_batch, (cache, batch, k, v)), min(batch.tile_count, threads), threads)

    shares = batch.bundle_count > 0 and not (options.window or options.chunk or options.bias)
    width = (cache.value_size + LANES - 1) // LANES * LANES
    carried = np.empty(rows * heads * softmax.state_size(width) if shares else 1, np.uint8)
    carried_at = np.int64(carried.ctypes.data) if shares else 0
    call = _Call(cache, batch, options, q, heads // cache.kv_heads, out, carried_at, width)
    for is_bundle, count in ((True, batch.bundle_count if shares else 0), (False, batch.tile_count)):
        if count:  # Items differ in length, so there are more parts than threads.
            parallel(bind(_attend_items, (call, is_bundle)), min(count * cache.kv_heads, 8 * threads), threads)
    carried[0] = 0  # This keeps the array alive until here.


def entry() -> int:
    """The kernel's address, by which the fused layer calls it."""
    return entry_of(_attend, SIGNATURE)


def kernel_options(rule: AttentionOptions) -> tuple[float, int, int, float, int, int, int]:
    """The fields of `KernelOptions`. The rule's tensors must be contiguous float32, and outlive the call."""
    sinks = 0 if rule.sinks is None else rule.sinks.data_ptr()
    bias = (0, 0) if rule.bias is None else (rule.bias.data_ptr(), rule.bias.shape[1] // 2)
    return float(rule.scale), rule.window or 0, rule.chunk or 0, float(rule.softcap or 0), sinks, *bias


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

    The kernel reads whole vectors, so `values` must be followed by 16 readable floats. `kv_cache.allocate` adds them.
    """
    rows, heads, key_size = q.shape
    _, kv_heads, value_size = v.shape
    q, q_operand = _operand(q)
    k, k_operand = _operand(k)
    v, v_operand = _operand(v)
    if rule.sinks is not None:
        rule = rule._replace(sinks=rule.sinks.float().reshape(heads).contiguous())
    out = torch.empty(rows, heads, value_size, dtype=torch.float32)
    cache = (keys.data_ptr(), values.data_ptr(), keys.itemsize, kv_heads, key_size, value_size)
    operands = (q_operand, k_operand, v_operand)
    threads = torch.get_num_threads()
    _attend(cache, batch.addresses, kernel_options(rule), *operands, rows, heads, out.data_ptr(), threads)
    return out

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
from rayresume.kernels.cpu.kv_cache import BFLOAT16_CACHE, FP8_CACHE, Cache, clear_value, gather, steps_for, store_batch
from rayresume.kernels.cpu.native import entry_of, inner, kernel
from rayresume.kernels.cpu.product import FLOAT32, PAIRS, attention_product
from rayresume.kernels.cpu.simd import LANES, int64s, load, splat, store
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.sharing import CPU_PARTITION as PARTITION

SMALL = 1 << 15  # Fewer multiply-adds than this are not worth a second thread.
MANY_ROWS = 24  # From this many query vectors on, it pays to copy a partition's blocks together for one product.
SCORE_BYTES = 4 * (PARTITION + LANES)  # between two rows' scores


class KernelOptions(NamedTuple):
    """`AttentionOptions`, with 0 for None."""

    scale: float
    window: int
    chunk: int
    softcap: float
    sinks: int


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
    keys_at_once: int  # in one product
    zeros: int  # what the scores start from
    gathered: int  # a copy of one partition's keys, or of its values
    states: int  # for each row, its running softmax
    scores: int  # for each row, one partition's scores, which then become weights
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
def _first_key(call, tile):
    """Where a tile begins: after what its bundle has attended to, or in the block of the first key that it sees."""
    shared = int64s(call.batch.shared)[tile.row] if call.carried else 0
    return max(shared, _earliest(call.options, tile.position) // BLOCK_SIZE * BLOCK_SIZE)


@inner
def _keys_after(call, tile, head, key, following):
    """The address of the keys that are read one partition after `key`. It is only used to prefetch them.

    `following` is the tile and the head of the next item, for when this one ends before that key.
    """
    key += PARTITION
    if key >= max(tile.position + tile.length, tile.bidirectional):
        tile, head = following
        key = min(_first_key(call, tile) + key % PARTITION, tile.position)
    cache = call.cache
    block = table_of(call.batch, tile)[key // BLOCK_SIZE]
    return cache.keys + (block * cache.kv_heads + head) * 4 * BLOCK_SIZE * steps_for(cache, cache.key_size)


@inner
def _form(cache):
    """It is typed as a plain integer, or Numba would compile the product once for each constant."""
    return np.int64(PAIRS if cache.itemsize == BFLOAT16_CACHE else FLOAT32)


@inner
def _score(call, tile, item, begin, end):
    """`scores = queries @ keys`. Meanwhile, prefetch the values of the same blocks."""
    cache = call.cache
    table = table_of(call.batch, tile)
    steps = steps_for(cache, cache.key_size)
    key_bytes = 4 * BLOCK_SIZE * steps  # of one head in one block
    value_bytes = 4 * cache.value_size * steps_for(cache, BLOCK_SIZE)
    for key in range(begin, end, item.keys_at_once):
        head_block = table[key // BLOCK_SIZE] * cache.kv_heads + item.head
        blocks = (min(item.keys_at_once, end - key) + BLOCK_SIZE - 1) // BLOCK_SIZE
        at = cache.keys + head_block * key_bytes
        ahead = cache.values + head_block * value_bytes - at
        if blocks > 1 or cache.itemsize == FP8_CACHE:
            at = gather(cache, cache.keys, key_bytes, table, key // BLOCK_SIZE, blocks, item.head, item.gathered)
            ahead = 0
        queries = (item.queries, item.query_bytes)
        keys = (at, 4 * BLOCK_SIZE, key_bytes)
        zeros = (item.zeros, np.int64(0))
        scores = (item.scores + 4 * (key - begin), np.int64(SCORE_BYTES))
        attention_product(_form(cache), item.rows, blocks, steps, queries, keys, zeros, scores, ahead)


@inner
def _weigh(call, tile, item, begin, end):
    """Turn the scores into weights."""
    if call.options.softcap:
        for r in range(item.rows):
            softmax.cap(item.scores + r * SCORE_BYTES, end - begin, call.options.softcap)

    # Each position of the tile has a mask of its own. Far from a window's edge and from the tile, it hides nothing.
    for i in range(tile.length):
        low = _earliest(call.options, tile.position + i)
        high = max(tile.position + i + 1, tile.bidirectional)
        gap = (tile.sink, tile.position + i - tile.recent + 1)
        if begin < max(low, gap[1]) or end > high or end % LANES:
            for r in range(i * call.group, (i + 1) * call.group):
                softmax.mask(item.scores + r * SCORE_BYTES, begin, end, low, high, gap)

    # In two loops, a row's exponentials don't wait for its highest score.
    state_bytes = softmax.state_size(call.width)
    rounds = call.cache.itemsize == BFLOAT16_CACHE
    for r in range(item.rows):
        softmax.rescale(item.scores + r * SCORE_BYTES, end - begin, item.states + r * state_bytes, call.width)
    for r in range(item.rows):
        softmax.weigh(item.scores + r * SCORE_BYTES, end - begin, item.states + r * state_bytes, call.width, rounds)


@inner
def _mix(call, tile, item, begin, end, following):
    """`states += weights @ values`. Meanwhile, prefetch the keys of the next partition."""
    cache = call.cache
    table = table_of(call.batch, tile)
    is_paired = cache.itemsize == BFLOAT16_CACHE
    value_bytes = 4 * cache.value_size * steps_for(cache, BLOCK_SIZE)
    weight_bytes = INPUT_BYTES if is_paired else 4
    for key in range(begin, end, item.keys_at_once):
        count = min(item.keys_at_once, end - key)
        blocks = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
        at = cache.values + (table[key // BLOCK_SIZE] * cache.kv_heads + item.head) * value_bytes
        ahead = _keys_after(call, tile, item.head, key, following) - at
        ends_in_a_pair = is_paired and count % 2 == 1
        if blocks > 1 or cache.itemsize == FP8_CACHE or ends_in_a_pair:
            at = gather(cache, cache.values, value_bytes, table, key // BLOCK_SIZE, blocks, item.head, item.gathered)
            ahead = 0
        if ends_in_a_pair:
            clear_value(cache, at, count)
        weights = (item.scores + weight_bytes * (key - begin), np.int64(SCORE_BYTES))
        values = (at, 4 * cache.value_size, 4 * LANES)
        sums = (item.states, softmax.state_size(call.width))
        steps = steps_for(cache, count)
        attention_product(_form(cache), item.rows, call.width // LANES, steps, weights, values, sums, sums, ahead)


@inner
def _sweep(call, tile, item, begin, following):
    """Go through the keys from `begin` on that any query of the tile sees, one partition at a time."""
    stop = max(tile.position + tile.length, tile.bidirectional)
    sink_end = (tile.sink + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE  # A partition ends here too.
    while begin < stop:
        if begin >= sink_end:  # Skip the blocks between the sink and the window. Other sequences may own them now.
            begin = max(begin, (tile.position - tile.recent + 1) // BLOCK_SIZE * BLOCK_SIZE)
        partition_end = begin - begin % PARTITION + PARTITION
        end = min(partition_end, stop, sink_end if begin < sink_end else stop)
        _score(call, tile, item, begin, end)
        _weigh(call, tile, item, begin, end)
        _mix(call, tile, item, begin, end, following)
        begin = end


@inner
def _new_item(call, tile, head):
    """An item, and the array that its memory lies in."""
    rows = tile.length * call.group
    # The bits are the same either way, and FP8 must be copied in order to widen it.
    keys_at_once = PARTITION if rows >= MANY_ROWS or call.cache.itemsize == FP8_CACHE else BLOCK_SIZE
    query_bytes = 4 * LANES * ((call.cache.key_size + LANES - 1) // LANES)
    gathered_bytes = keys_at_once * max(query_bytes, 4 * call.width) + 4 * LANES
    state_bytes = softmax.state_size(call.width)
    row_bytes = state_bytes + SCORE_BYTES + query_bytes
    memory = np.empty(4 * (LANES + keys_at_once) + gathered_bytes + rows * row_bytes, np.uint8)

    zeros = (np.int64(memory.ctypes.data) + 63) // 64 * 64  # aligned to a cache line
    gathered = zeros + 4 * keys_at_once
    states = gathered + gathered_bytes
    scores = states + rows * state_bytes
    queries = scores + rows * SCORE_BYTES
    for at in range(zeros, gathered, 4 * LANES):
        store(at, LANES, splat(0.0))
    return _Item(head, rows, keys_at_once, zeros, gathered, states, scores, queries, query_bytes), memory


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
def _attend_item(call, tile, head, is_bundle, following):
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

    _sweep(call, tile, item, 0 if is_bundle else _first_key(call, tile), following)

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
        following = (tile_at(tiles, count, next_index), next_head)
        _attend_item(call, tile_at(tiles, count, index), head, is_bundle, following)


@kernel
def _attend(cache_fields, batch_fields, option_fields, q, k, v, rows, heads, out, threads):
    cache = Cache(*cache_fields)
    batch = BatchAddresses(*batch_fields)
    options = KernelOptions(*option_fields)
    if rows * batch.table_width * BLOCK_SIZE * heads * cache.key_size < SMALL:
        threads = 1
    parallel(bind(store_batch, (cache, batch, k, v)), min(batch.tile_count, threads), threads)

    shares = batch.bundle_count > 0 and not options.window and not options.chunk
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


def kernel_options(rule: AttentionOptions) -> tuple[float, int, int, float, int]:
    """The fields of `KernelOptions`. The rule's `sinks` must be contiguous float32, and outlive the call."""
    sinks = 0 if rule.sinks is None else rule.sinks.data_ptr()
    return float(rule.scale), rule.window or 0, rule.chunk or 0, float(rule.softcap or 0), sinks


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

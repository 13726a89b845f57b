# mypy: allow-untyped-defs
"""Paged attention in Triton, for any mix of prefill chunks and decoding rows.

A call writes the batch's keys and values into the cache (`kv_cache.py`). Then `attend_kernel` reads all of them from
there, in one launch for the decoding rows and one for the longer tiles.

    q, out    [rows, heads, size]
    tiles     [fields, tiles], with the fields of `Tiles`. A tile of length 0 is padding.

The keys are divided into partitions of 256, and those into steps. Each partition has a running softmax of its own, as
in FlashAttention, and the partitions' results are merged from first to last. A softmax's state is three things:

    top      the highest score so far
    total    the sum of the weights, where a weight is 2 ** (score - top)
    mixed    the sum of the values, each times its weight

Usually one program goes through all of a query's partitions. But a few decoding rows would leave most of the card idle,
so their partitions are split among programs, as in Flash-Decoding. Those write their states to `partials`, and
`merge_kernel` merges them. Many decoding rows are not split. Instead, a launch before theirs takes the bundles of
`sharing.py` through the partitions that they share, and leaves each row's merged state in `carried`.

A query gets the same bits in any batch, and whether or not it is split or in a bundle:

- Partitions and steps begin at fixed positions. All ways merge the same states in the same order.
- Only the number of queries in a program depends on the batch. No sum runs along the queries, and there are always
  enough of them for the same tensor-core instruction.
- A key that a query can't see has a weight of exactly 0, so the keys read for its neighbours add nothing.

Two things are called a sink. `sinks` has a learned score for each head, which takes weight but has no value. A tile's
`sink` is the number of first positions that stay visible when its sequence's window has moved past them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels.cuda import fp8, kv_cache, tuning
from rayresume.kernels.cuda.card import card_of
from rayresume.kernels.cuda.kv_cache import BLOCK_SIZE
from rayresume.kernels.cuda.launch import options, row_options, wait_for_inputs, with_contiguous_rows
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.sharing import BUNDLE
from rayresume.kernels.sharing import GPU_PARTITION as PARTITION
from rayresume.kernels.tiles import Tiles

SPAN, ROW, POSITION, LENGTH, BIDIRECTIONAL, RECENT, SINK = map(tl.constexpr, range(len(Tiles._fields)))
NO_SCORE = tl.constexpr(-3e38)  # The top before any key. It is finite, so that it can be subtracted from itself.
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are multiplied by it, because a card's exponential has the base 2.
FLOAT16_LARGEST = tl.constexpr(65504.0)
PROGRAMS_TO_FILL = 4  # a multiprocessor
MOST_PARTIAL_BYTES = 1 << 28  # Rows whose `partials` would be larger are not split.


@triton.jit
def _field(tiles, FIELD: tl.constexpr):
    """One field of this program's tile. The first axis of the grid is always the tiles."""
    return tl.load(tiles + FIELD * tl.num_programs(0) + tl.program_id(0))


@triton.jit
def _earliest(position, window, chunk):
    """The first key that the layer's window and chunk let the query at `position` see."""
    earliest = tl.zeros_like(position)
    if window is not None:
        earliest = tl.maximum(earliest, position - window + 1)
    if chunk is not None:
        earliest = tl.maximum(earliest, position - position % chunk)
    return earliest


@triton.jit
def _window(tiles):
    return _field(tiles, RECENT).to(tl.int32), _field(tiles, SINK).to(tl.int32)


@triton.jit
def _cover(first_key, stop, sink, window_start, SIZE: tl.constexpr):
    """The runs of SIZE keys that cover `first_key..stop`, without those that lie between `sink` and `window_start`.

    They are counted as if the skipped runs were not there. Returns the range of that count, and the gap for `_run`.
    """
    first_key = tl.where(first_key < sink, first_key, tl.maximum(first_key, window_start))
    reaches_window = stop > window_start
    stop = tl.where(reaches_window, stop, tl.minimum(stop, sink))
    first = first_key // SIZE
    past_sink = tl.maximum(first, tl.cdiv(sink, SIZE))
    skipped = tl.where(reaches_window, tl.maximum(0, window_start // SIZE - past_sink), 0)
    return first, tl.cdiv(stop, SIZE) - skipped, (past_sink, skipped)


@triton.jit
def _run(index, gap):
    """The true number of the run that `_cover` counts as `index`."""
    past_sink, skipped = gap
    return tl.where(index < past_sink, index, index + skipped)


@triton.jit
def _before_any_key(sinks, head):
    """The top and the total that a softmax starts with, in the shape of `head`. A learned sink is like a first key."""
    top = tl.full(head.shape, NO_SCORE, tl.float32)
    total = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head).to(tl.float32) * LOG2_E
        total = total + 1.0
    return top, total


@triton.jit
def _merge(top, total, mixed, own_top, own_total, own_mixed):
    """Merge one partition's own state into the state of the partitions before it."""
    higher = tl.maximum(top, own_top)
    factor = tl.exp2(top - higher)
    own_factor = tl.exp2(own_top - higher)
    return higher, total * factor + own_total * own_factor, mixed * factor + own_mixed * own_factor


@triton.jit
def _store_state(at, top, total, mixed, is_real, value_dim, VALUE: tl.constexpr):
    tl.store(at + value_dim, mixed, is_real & (value_dim < VALUE))
    tl.store(at + VALUE, top, is_real)
    tl.store(at + VALUE + 1, total, is_real)


@triton.jit
def _sum_of_weights(weights):
    """The order of `tl.sum` depends on the number of queries. So it is given integers, whose sum has no order.

    A weight is from 0 to about 1. Adding 2 leaves it in a float's 23 low bits, which is quicker than a conversion.
    """
    units = (weights + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, 1, keep_dims=True).to(tl.float32) * 2.0**-22


@triton.jit
def _queries(at, mask, keys):
    """A card turns FP8 into float16 with one instruction, and into bfloat16 with several. So the queries change."""
    loaded = tl.load(at, mask, other=0.0)
    if keys.dtype.element_ty == tl.uint8 and loaded.dtype == tl.bfloat16:
        loaded = tl.clamp(loaded.to(tl.float32), -FLOAT16_LARGEST, FLOAT16_LARGEST, tl.PropagateNan.ALL).to(tl.float16)
    return loaded


@triton.jit
def _cached(at, mask, dtype: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Keys or values from the cache, in the queries' dtype."""
    loaded = tl.load(at, mask, other=0)
    if loaded.dtype == tl.uint8:
        loaded = fp8.decode(loaded, NATIVE_FP8).to(dtype)
    return loaded


@triton.jit(do_not_specialize=["table_width", "partitions", "window", "chunk"])
def attend_kernel(
    keys,
    values,
    tiles,
    tables,  # [spans, table_width]
    table_width,
    q,
    q_row,  # the stride between rows
    q_head,  # the stride between heads
    scale,
    window,  # or None
    chunk,  # or None
    softcap,  # or None
    sinks,  # [heads], or None
    bias,  # [heads, 2 * reach + 1], or None
    reach,
    out,
    partials,  # [tiles, heads, partitions, VALUE + 4]: mixed, top, total and padding; or None if nothing is split
    partitions,
    carried,  # [rows, heads, VALUE + 4], laid out as `partials` is; or None if nothing is shared
    members,  # `Sharing.members` if the tiles are bundles, or None
    shared,  # `Sharing.shared` if the tiles go on from bundles, or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the number of query heads for each KV head
    KEY: tl.constexpr,  # the size of a key
    VALUE: tl.constexpr,  # the size of a value
    VALUE_STRIDE: tl.constexpr,  # between the values of two positions
    KEY_BLOCK: tl.constexpr,  # the dimensions of a key in one product
    VALUE_BLOCK: tl.constexpr,  # the dimensions of a value that one program computes
    QUERIES: tl.constexpr,  # the queries in one program
    KEYS: tl.constexpr,  # the keys in one step
    PARTITION: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
):
    """The grid is (tiles, KV heads times parts, splits).

    For one KV head, a tile has `length * GROUP` queries: one for each pair of a row and a query head. A part is
    QUERIES of those pairs, and VALUE_BLOCK dimensions of their outputs. Each split takes a run of the partitions.
    """
    wait_for_inputs()

    # Find this program's queries. What differs between them is `[QUERIES, 1]`.
    kv_head = tl.program_id(1) % KV_HEADS
    part = tl.program_id(1) // KV_HEADS
    VALUE_BLOCKS: tl.constexpr = (VALUE + VALUE_BLOCK - 1) // VALUE_BLOCK
    length = _field(tiles, LENGTH).to(tl.int32)
    first_pair = part // VALUE_BLOCKS * QUERIES
    if first_pair >= length * GROUP:  # The grid has parts for the longest tile.
        return
    table = tables + _field(tiles, SPAN) * table_width
    start = _field(tiles, POSITION).to(tl.int32)
    pair = first_pair + tl.arange(0, QUERIES)[:, None]
    is_real = pair < length * GROUP
    offset = tl.minimum(pair // GROUP, length - 1)  # Pairs past the tile's end repeat its last row, and are not stored.
    head = kv_head * GROUP + pair % GROUP
    first_row = _field(tiles, ROW)
    row = offset  # counted from `first_row`
    if members is not None:
        row = tl.load(members + first_row + offset).to(tl.int32)
        first_row = 0
    first_position = start + first_pair // GROUP
    last_position = start + tl.minimum((first_pair + QUERIES - 1) // GROUP, length - 1)

    # Each query sees the keys from `earliest` to `latest`, if its sequence's window allows. A bidirectional prefix
    # fits in that window. Together they see keys `first_key..stop`, without those from `sink` to `window_start`.
    both_ways = _field(tiles, BIDIRECTIONAL).to(tl.int32)
    recent, sink = _window(tiles)
    earliest = _earliest(start + offset, window, chunk)
    latest = tl.maximum(start + offset, both_ways - 1)
    first_key = _earliest(first_position, window, chunk)
    stop = tl.maximum(last_position + 1, both_ways)
    window_start = tl.maximum(0, first_position - recent + 1)
    # All of them see the keys from here to `first_position`.
    first_common_key = tl.maximum(_earliest(last_position, window, chunk), stop - recent)

    if partials is not None:  # Keep only the keys of this split's partitions.
        first, end, gap = _cover(first_key, stop, sink, window_start, PARTITION)
        share = tl.cdiv(end - first, tl.num_programs(2))
        first += tl.program_id(2) * share
        if first >= end:
            return
        last = tl.minimum(first + share, end) - 1
        first_key = tl.maximum(first_key, _run(first, gap) * PARTITION)
        stop = tl.minimum(stop, (_run(last, gap) + 1) * PARTITION)

    key_dim = tl.arange(0, KEY_BLOCK)[None, :]
    value_dim = part % VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    q_at = q + first_row * q_row + (row * q_row + head * q_head + key_dim)
    query = _queries(q_at, key_dim < KEY, keys)
    top, total = _before_any_key(sinks, head)
    mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    if shared is not None:  # Go on from where this row's bundle has stopped, if it is in one.
        shared_keys = tl.load(shared + first_row).to(tl.int32)
        is_bundled = tl.broadcast_to(shared_keys, head.shape) > 0
        first_key = tl.maximum(first_key, shared_keys)
        state = carried + ((first_row + row) * KV_HEADS * GROUP + head) * (VALUE + 4)
        mixed = tl.load(state + value_dim, is_bundled & (value_dim < VALUE), other=0.0)
        top = tl.load(state + VALUE, is_bundled, other=top)
        total = tl.load(state + VALUE + 1, is_bundled, other=total)
    own_top = tl.full([QUERIES, 1], NO_SCORE, tl.float32)
    own_total = tl.zeros([QUERIES, 1], tl.float32)
    own_mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)

    unit = LOG2_E * (scale if softcap is None else softcap)  # what the scores have yet to be multiplied by

    # One loop goes through the steps of all partitions, so that the next keys are always on their way.
    first_step, end_step, step_gap = _cover(first_key, stop, sink, window_start, KEYS)
    for step in range(first_step, end_step):
        # Only the needed keys are loaded. Elsewhere a block may hold anything that another sequence left.
        begin = _run(step, step_gap) * KEYS
        key_position = begin + tl.arange(0, KEYS)
        is_inside = (key_position >= first_key) & (key_position < stop)
        is_needed = is_inside & ((key_position >= window_start) | (key_position < sink))
        if members is not None:
            is_needed = tl.full([KEYS], True, tl.int1)
        block = tl.load(table + key_position // BLOCK_SIZE, is_needed, other=0).to(tl.int32)
        place = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + key_position % BLOCK_SIZE)[:, None].to(tl.int64)

        # The scores are [QUERIES, KEYS].
        k_at = keys + place * KEY + key_dim
        k = _cached(k_at, is_needed[:, None] & (key_dim < KEY), query.dtype, NATIVE_FP8)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if KEY > KEY_BLOCK:  # The keys of latent attention are too long for shared memory.
            for done in tl.range(KEY_BLOCK, KEY, KEY_BLOCK, num_stages=2):
                k = _cached(k_at + done, is_needed[:, None] & (key_dim + done < KEY), query.dtype, NATIVE_FP8)
                query_part = _queries(q_at + done, key_dim + done < KEY, keys)
                scores = tl.dot(query_part, tl.trans(k), scores, input_precision="ieee")
        if softcap is not None:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = 2 * tl.sigmoid(2 * scale / softcap * scores) - 1
        if bias is not None:
            distance = tl.minimum(tl.maximum(key_position[None, :] - (start + offset), -reach), reach)
            scores += tl.load(bias + head * (2 * reach + 1) + reach + distance) * (LOG2_E / unit)

        # Most steps of a long prompt need no mask. Nor does any step of a bundle, which sees whole partitions.
        if members is None and (not SKIPS_MASKS or begin < first_common_key or begin + KEYS > first_position + 1):
            key = key_position[None, :]
            is_seen = (key >= earliest) & (key <= latest) & ((key > latest - recent) | (key < sink))
            scores = tl.where(is_seen, scores, float("-inf"))

        # Update the partition's softmax.
        higher = tl.maximum(own_top, tl.max(scores, 1, keep_dims=True) * unit)
        weights = tl.exp2(tl.fma(scores, unit, -higher))
        factor = tl.exp2(own_top - higher)
        v_at = values + place * VALUE_STRIDE + value_dim
        v = _cached(v_at, is_needed[:, None] & (value_dim < VALUE), query.dtype, NATIVE_FP8)
        own_mixed = tl.dot(weights.to(v.dtype), v, own_mixed * factor, input_precision="ieee")
        own_total = own_total * factor + _sum_of_weights(weights)
        own_top = higher

        # After its last step, hand the partition over and begin the next.
        partition = begin // PARTITION
        if step + 1 == end_step or _run(step + 1, step_gap) * KEYS // PARTITION != partition:
            if partials is None:
                top, total, mixed = _merge(top, total, mixed, own_top, own_total, own_mixed)
            else:
                first_state = (tl.program_id(0) * KV_HEADS * GROUP + head) * partitions
                partial = partials + (first_state + partition) * (VALUE + 4)
                _store_state(partial, own_top, own_total, own_mixed, is_real, value_dim, VALUE)
            own_top = tl.full([QUERIES, 1], NO_SCORE, tl.float32)
            own_total = tl.zeros([QUERIES, 1], tl.float32)
            own_mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)

    if members is not None:
        length = _field(tiles, LENGTH).to(tl.int32)  # Loading these again spares registers in the loop.
        is_real = pair < length * GROUP
        row = tl.load(members + _field(tiles, ROW) + tl.minimum(pair // GROUP, length - 1))
        bundled_state = carried + (row * KV_HEADS * GROUP + head) * (VALUE + 4)
        _store_state(bundled_state, top, total, mixed, is_real, value_dim, VALUE)
    elif partials is None:
        out += first_row * KV_HEADS * GROUP * VALUE
        out_at = out + ((offset * KV_HEADS * GROUP + head) * VALUE + value_dim)
        tl.store(out_at, mixed * (1.0 / total), is_real & (value_dim < VALUE))


@triton.jit(do_not_specialize=["partitions", "window", "chunk"])
def merge_kernel(partials, partitions, tiles, window, chunk, sinks, out, VALUE: tl.constexpr, PARTITION: tl.constexpr):
    """The grid is (tiles, heads), and each tile is one row. A program merges one query's partitions, in order."""
    wait_for_inputs()
    if _field(tiles, LENGTH) == 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    value_dim = tl.arange(0, triton.next_power_of_2(VALUE))
    position = _field(tiles, POSITION).to(tl.int32)

    # Find the partitions as `attend_kernel` did. It wrote nothing for the others.
    recent, sink = _window(tiles)
    window_start = tl.maximum(0, position - recent + 1)
    first, end, gap = _cover(_earliest(position, window, chunk), position + 1, sink, window_start, PARTITION)

    top, total = _before_any_key(sinks, head + tl.zeros_like(value_dim))
    mixed = tl.zeros(value_dim.shape, tl.float32)
    first_state = (tl.program_id(0) * heads + head) * partitions
    for index in tl.range(first, end, num_stages=4):
        partial = partials + (first_state + _run(index, gap)) * (VALUE + 4)
        own_mixed = tl.load(partial + value_dim, value_dim < VALUE, other=0.0)
        own_top = tl.load(partial + VALUE)
        own_total = tl.load(partial + VALUE + 1)
        top, total, mixed = _merge(top, total, mixed, own_top, own_total, own_mixed)
    out_at = out + (_field(tiles, ROW) * heads + head) * VALUE + value_dim
    tl.store(out_at, mixed * (1.0 / total), value_dim < VALUE)


def attend(
    keys: Tensor, values: Tensor, batch: AttentionMetadata, q: Tensor, k: Tensor, v: Tensor, rule: AttentionOptions
) -> Tensor:
    """Store `k` and `v` in the cache, and attend. `q`, `k`, `v` and the result are `[rows, heads, size]`."""
    out = q.new_empty(*q.shape[:2], v.shape[2])
    q = with_contiguous_rows(q if keys.itemsize == 1 else q.to(keys.dtype))
    kv_cache.store(keys, values, batch.kv_slots, k, v)
    layer = _Layer(keys, values, batch.tables, q, rule, out)
    if batch.chunk_tiles.shape[1]:
        layer.launch(batch.chunk_tiles, batch.longest_tile)
    if batch.decode_tiles.shape[1]:
        layer.decode(batch)
    return out


class _Layer:
    """The launches of one call. Each fills the rows of `out` that its tiles have."""

    def __init__(
        self, keys: Tensor, values: Tensor, tables: Tensor, q: Tensor, rule: AttentionOptions, out: Tensor
    ) -> None:
        self._keys = keys
        self._values = values
        self._tables = tables
        self._q = q
        self._rule = rule
        self._out = out
        self._card = card_of(q.device)
        _, self._heads, self._key_size = q.shape
        _, self._kv_heads, _, self._value_size = values.shape
        self._group = self._heads // self._kv_heads
        self._partitions = triton.cdiv(tables.shape[1] * BLOCK_SIZE.value, PARTITION)
        self._window = rule.window or None
        self._chunk = rule.chunk or None
        self._sinks = None if rule.sinks is None else rule.sinks.contiguous()

    def decode(self, batch: AttentionMetadata) -> None:
        """Split the keys of decoding rows if they are too few to fill the card, and else share what they can."""
        tiles = batch.decode_tiles
        tile_count = tiles.shape[1]
        programs = tile_count * self._kv_heads * self._parts(longest=1)
        splits = min(self._partitions, PROGRAMS_TO_FILL * self._card.multiprocessors // programs)
        state_size = self._value_size + 4  # mixed, top and total, and padding for alignment
        partial_shape = (tile_count, self._heads, self._partitions, state_size)
        can_share = not (self._window or self._chunk) and self._rule.bias is None

        if splits > 1 and 4 * math.prod(partial_shape) <= MOST_PARTIAL_BYTES:
            partials = self._q.new_empty(partial_shape, dtype=torch.float32)
            self.launch(tiles, 1, splits=splits, partials=partials)
            limits = (self._window, self._chunk, self._sinks)
            merge_kernel[tile_count, self._heads](
                partials, self._partitions, tiles, *limits, self._out, self._value_size, PARTITION, **row_options(1)
            )
        elif can_share and (sharing := batch.decode_sharing):
            carried = self._q.new_empty((len(self._q), self._heads, state_size), dtype=torch.float32)
            self.launch(sharing.bundles, BUNDLE, carried=carried, members=sharing.members)
            self.launch(tiles, 1, carried=carried, shared=sharing.shared)
        else:
            self.launch(tiles, 1)

    def _tile(self, longest: int) -> tuning.AttentionTile:
        queries = longest * self._group
        return tuning.attention_tile(self._card, queries, self._key_size, self._value_size, self._q.itemsize)

    def _parts(self, longest: int) -> int:
        tile = self._tile(longest)
        return triton.cdiv(longest * self._group, tile.queries) * triton.cdiv(self._value_size, tile.value_block)

    def launch(
        self,
        tiles: Tensor,
        longest: int,
        *,
        splits: int = 1,
        partials: Tensor | None = None,
        carried: Tensor | None = None,
        members: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> None:
        """`longest` is the most rows that one of the tiles may have."""
        steps = tuning.attention_steps(self._card, self._key_size, self._q.itemsize)
        tile = self._tile(longest)
        bias = self._rule.bias
        attend_kernel[tiles.shape[1], self._kv_heads * self._parts(longest), splits](
            kv_cache.as_argument(self._keys),
            kv_cache.as_argument(self._values),
            tiles,
            self._tables,
            self._tables.shape[1],
            self._q,
            *self._q.stride()[:2],
            float(self._rule.scale),
            self._window,
            self._chunk,
            float(self._rule.softcap) if self._rule.softcap else None,
            self._sinks,
            bias,
            None if bias is None else bias.shape[1] // 2,
            self._out,
            partials,
            self._partitions,
            carried,
            members,
            shared,
            KV_HEADS=self._kv_heads,
            GROUP=self._group,
            KEY=self._key_size,
            VALUE=self._value_size,
            VALUE_STRIDE=self._values.stride(2),
            KEY_BLOCK=steps.key_block,
            VALUE_BLOCK=tile.value_block,
            QUERIES=tile.queries,
            KEYS=steps.keys,
            PARTITION=PARTITION,
            NATIVE_FP8=self._card.has_fp8,
            # On an older card, a branch between the two products makes the compiler move the weights between warps.
            # Decoding from an FP8 cache has no registers left for that branch.
            SKIPS_MASKS=self._card.has_warp_groups and (longest > 1 or self._keys.itemsize > 1),
            num_stages=tile.stages,
            maxnreg=255,  # Without this, the assembler spills registers to fit more programs on a multiprocessor.
            **options(tile.warps),
        )

# mypy: allow-untyped-defs
"""The CPU's KV cache. One head of one block is laid out as a product reads its right-hand side.

    float32, FP8    keys    [blocks, kv heads, key size, 16]            a step is one dimension of 16 positions
                    values  [blocks, kv heads, 16, value size]          a step is one position
    bfloat16        keys    [blocks, kv heads, key size / 2, 16, 2]     a step is a pair of those
                    values  [blocks, kv heads, 8, value size, 2]

FP8 is widened to float32 before a product.
"""

from typing import NamedTuple

import torch

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels import reference
from rayresume.kernels.cpu.batch import table_of, tile_at
from rayresume.kernels.cpu.bfloat16 import bfloat16_bits
from rayresume.kernels.cpu.native import inner
from rayresume.kernels.cpu.simd import LANES, floats, fp8_code, int16s, int32s, load, load_fp8, octets, store
from rayresume.kernels.cpu.thread_pool import share
from rayresume.kernels.memory import lazy_zeros

assert BLOCK_SIZE == LANES  # so a block of keys is one panel of `product.py`
FP8_CACHE = 1
BFLOAT16_CACHE = 2


class Cache(NamedTuple):
    """One layer's cache, as the kernel takes it."""

    keys: int
    values: int
    itemsize: int  # which also says what the numbers are: `FP8_CACHE`, `BFLOAT16_CACHE` or float32
    kv_heads: int
    key_size: int
    value_size: int


def allocate(
    blocks: int, kv_heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """bfloat16 is stored in pairs. Its views flatten to the reference's order, so a check can fill both alike."""
    if dtype is not torch.bfloat16:
        return reference.allocate(blocks, kv_heads, key_size, value_size, dtype, device)
    keys = lazy_zeros((blocks, kv_heads, (key_size + 1) // 2, BLOCK_SIZE, 2), dtype, device)
    values = lazy_zeros((blocks, kv_heads, BLOCK_SIZE // 2, value_size, 2), dtype, device)
    return keys.mT, values.mT


@inner
def steps_for(cache, depth):
    """The steps of a product that sums over `depth` dimensions or positions."""
    return (depth + 1) // 2 if cache.itemsize == BFLOAT16_CACHE else depth


@inner
def store_batch(part, parts, job):
    """Write the batch's keys and values into the cache."""
    cache, batch, k, v = job
    k_address, k_row, k_head = k
    v_address, v_row, v_head = v
    low, high = share(batch.tile_count, part, parts)
    for index in range(low, high):
        tile = tile_at(batch.tiles, batch.tile_count, index)
        for i in range(tile.length):
            row = tile.row + i
            block_index, place = divmod(tile.position + i, BLOCK_SIZE)
            for head in range(cache.kv_heads):
                head_block = table_of(batch, tile)[block_index] * cache.kv_heads + head
                _store_key(cache, head_block, place, floats(k_address + 4 * (row * k_row + head * k_head)))
                _store_value(cache, head_block, place, v_address + 4 * (row * v_row + head * v_head))


@inner
def _store_key(cache, head_block, place, key):
    """A key is a column of its block."""
    at = head_block * steps_for(cache, cache.key_size) * BLOCK_SIZE + place
    if cache.itemsize == BFLOAT16_CACHE:
        for d in range(0, cache.key_size, 2):
            upper = bfloat16_bits(key[d + 1]) if d + 1 < cache.key_size else 0
            int32s(cache.keys)[at + d // 2 * BLOCK_SIZE] = upper << 16 | bfloat16_bits(key[d]) & 0xFFFF
    elif cache.itemsize == FP8_CACHE:
        for d in range(cache.key_size):
            octets(cache.keys)[at + d * BLOCK_SIZE] = fp8_code(key[d])
    else:
        for d in range(cache.key_size):
            floats(cache.keys)[at + d * BLOCK_SIZE] = key[d]


@inner
def _store_value(cache, head_block, place, value):
    """A value is a row of its block, or every other element of a row of pairs."""
    size = cache.value_size
    at = (head_block * BLOCK_SIZE + place) * size
    if cache.itemsize == BFLOAT16_CACHE:
        half = place % 2
        for d in range(size):
            int16s(cache.values)[at - half * size + 2 * d + half] = bfloat16_bits(floats(value)[d])
    elif cache.itemsize == FP8_CACHE:
        for d in range(size):
            octets(cache.values)[at + d] = fp8_code(floats(value)[d])
    else:
        for d in range(0, size, LANES):
            store(cache.values + 4 * (at + d), size - d, load(value + 4 * d, size - d))


@inner
def block_bytes(cache):
    """What one head has in one block: its keys, and its values."""
    step_bytes = 1 if cache.itemsize == FP8_CACHE else 4
    key_bytes = step_bytes * BLOCK_SIZE * steps_for(cache, cache.key_size)
    return key_bytes, step_bytes * cache.value_size * steps_for(cache, BLOCK_SIZE)


@inner
def widen(source, count, target):
    """Copy `count` FP8 codes to `target` as floats. Return `target`."""
    for at in range(0, count, LANES):
        store(target + 4 * at, LANES, load_fp8(source + at))
    return target


@inner
def without_stale_half(cache, values, count, target):
    """Copy a block's first `count` bfloat16 values, an odd number, to `target`. Return `target`.

    The other half of the last pairs becomes 0. It may hold a NaN, which a weight of 0 would not hide.
    """
    whole_words = count // 2 * cache.value_size
    for word in range(whole_words):
        int32s(target)[word] = int32s(values)[word]
    for word in range(whole_words, whole_words + cache.value_size):
        int32s(target)[word] = int32s(values)[word] & 0xFFFF
    return target

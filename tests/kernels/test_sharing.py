"""Shared attention: which rows form bundles, and that a bundle changes no bit on the CPU."""

import random

import pytest
import torch

from rayresume.core.options import Window
from rayresume.kernels.cpu import attention, kv_cache
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.sharing import BUNDLE
from rayresume.kernels.tiles import Tiles
from tests.kernels.cases import FP8, together_and_alone


def bundles_of(tables, starts=None, lengths=None, **more):
    """Each bundle's rows, and the number of keys that they share."""
    starts = starts or [16 * len(table) - 16 for table in tables]
    stops = [start + length for start, length in zip(starts, lengths or [1] * len(tables), strict=True)]
    sharing = AttentionMetadata(starts, stops, tables, **more).host_sharing
    bundles = map(Tiles._make, sharing.bundles.T.tolist()) if sharing else ()
    return [(sorted(sharing.members[b.row : b.row + b.length].tolist()), b.bidirectional) for b in bundles]


def table(*partitions):
    """The blocks of these partitions of 128 keys, and one more."""
    return [8 * partition + block for partition in partitions for block in range(8)] + [0]


def test_rows_with_one_beginning_find_each_other_anywhere_in_the_batch():
    tables = [table(1, 2, 3), table(7, 8), table(9), table(1, 2, 4), table(7, 8), table(1, 2)]
    assert bundles_of(tables) == [([0, 3, 5], 256), ([1, 4], 256)]


def test_a_row_that_shares_little_does_not_shorten_what_the_others_share():
    assert bundles_of([table(1, 2, 3, 4)] * 3 + [table(1, 5)]) == [([0, 1, 2], 512)]


def test_a_row_shares_only_whole_partitions_before_it():
    assert bundles_of([table(1, 2)] * 2, starts=[255, 256]) == [([0, 1], 128)]
    assert bundles_of([table(1, 2)] * 2, starts=[127, 256]) == []


def test_a_bundle_takes_short_chunks_up_to_its_size_and_no_row_under_a_window():
    assert [len(rows) for rows, _ in bundles_of([table(1)] * 7, lengths=[5] * 6 + [BUNDLE])] == [15, 15]
    assert bundles_of([table(1)] * 3, windows=[None, Window(500), None]) == [([0, 2], 128)]


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16, FP8])
@pytest.mark.parametrize("seed", range(8))
def test_rows_have_the_bits_that_they_have_alone(seed, cache_dtype):
    rng = random.Random(seed)
    limit = {0: {"window": 300}, 1: {"chunk": 200}}.get(seed, {})
    rule = AttentionOptions(0.3, softcap=rng.choice([None, 2.0]), sinks=rng.choice([None, torch.ones(6)]), **limit)
    batch, together, alone = together_and_alone(
        attention.attend, kv_cache.allocate, rule, rng, spans=40, lengths=(1, 1, 1, 2, 5, 40), cache_dtype=cache_dtype
    )
    assert batch.host_sharing.bundles.shape[1] > 1
    assert torch.equal(together, alone)


def test_a_bundle_reads_the_shared_keys_through_one_table():
    """So it is the bundle that attends to them, and not each row."""
    cache = kv_cache.allocate(12, 1, 4, 4, torch.float32, torch.device("cpu"))
    for tensor in cache:
        tensor[11] = torch.nan
    batch = AttentionMetadata([128] * 2, [129] * 2, [[*range(8), 8], [11, *range(1, 8), 9]])
    x = torch.ones(2, 1, 4)
    assert attention.attend(*cache, batch, x, x, x, AttentionOptions(1)).isfinite().all()

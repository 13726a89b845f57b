"""Attention problems of odd shapes, and their answers worked out one query at a time in float64."""

import random
from itertools import count
from typing import NamedTuple

import torch

from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.options import Window
from rayresume.kernels import reference
from rayresume.kernels.checks import noise
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.reference import AttentionOptions

FP8 = torch.float8_e4m3fn


class Case(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    lengths: tuple[int, ...]
    options: dict
    bidirectional: int = 0  # of the first sequence
    window: Window | None = None  # likewise


CASES = {
    "grouped": Case(9, 3, 64, 64, (150, 1, 17), {}),
    "odd sizes": Case(2, 2, 7, 19, (33, 140), {}),
    "one kv head": Case(20, 1, 24, 8, (37,), {}),
    "window": Case(4, 2, 16, 16, (160, 5), {"window": 21}),
    "chunks": Case(4, 2, 16, 16, (160, 5), {"chunk": 24}),
    "prefix": Case(4, 2, 16, 16, (160, 5), {}, 66),
    "sink window": Case(4, 2, 16, 16, (330, 50), {}, window=Window(37, sink=4)),
    "long sink, prefix and both windows": Case(2, 1, 16, 16, (200,), {"window": 170}, 20, Window(9, sink=131)),
    "cap and sinks": Case(3, 1, 20, 12, (40, 3), {"softcap": 1.5, "sinks": torch.tensor([-2.0, 0.5, 9.0])}),
}


def sequences(case, dtype=torch.float32):
    """For each sequence, (q, k, v) as strided views of one tensor, as a fused projection leaves them."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(case.heads, case.key_size), (case.kv_heads, case.key_size), (case.kv_heads, case.value_size)]
    widths = [heads * size for heads, size in shapes]
    rows = [torch.randn(length, sum(widths), generator=generator).to(dtype) for length in case.lengths]
    return rows, lambda x: [part.unflatten(1, shape) for part, shape in zip(x.split(widths, 1), shapes, strict=True)]


def expected(case, dtype=torch.float32):
    rows, split = sequences(case, dtype)
    window, chunk, cap, sinks = map(case.options.get, ("window", "chunk", "softcap", "sinks"))
    answers = []
    for number, (q, k, v) in enumerate(split(x.double()) for x in rows):
        k, v = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
        for i in range(len(q)):
            seen = slice(max(i - window + 1 if window else 0, i - i % chunk if chunk else 0, 0), i + 1)
            seen = seen if number or i >= case.bidirectional else slice(case.bidirectional)
            seen = list(range(len(q))[seen])
            if case.window and not number:
                seen = [at for at in seen if at < case.window.sink or at > i - case.window.recent]
            scores = (q[i] * k[seen]).sum(-1) * case.key_size**-0.5
            weights = (torch.tanh(scores / cap) * cap if cap else scores).exp()
            total = weights.sum(0) + (0 if sinks is None else sinks.exp())
            answers.append((weights[..., None] * v[seen]).sum(0) / total[:, None])
    return torch.stack(answers)


def computed(
    attend,
    case,
    seed,
    dtype=torch.float32,
    device="cpu",
    steps=(1, 1, 2, 7, 45, 200),
    allocate=reference.allocate,
    cache_dtype=None,
):
    """The sequences in random chunks and company, over shuffled blocks whose last owner left NaNs.

    With no `steps`, each runs as one chunk and then two single positions.
    """
    rng, device = random.Random(seed), torch.device(device)
    rows, split = sequences(case, dtype)
    free = list(range(sum(map(blocks_for, case.lengths)) + 1))
    cache = allocate(len(free), case.kv_heads, case.key_size, case.value_size, cache_dtype or dtype, device)
    for tensor in cache:
        tensor.fill_(torch.nan)
    rng.shuffle(free)
    tables = [[free.pop() for _ in range(blocks_for(length))] for length in case.lengths]
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in case.options.items()}
    done, answers = [0] * len(rows), [[] for _ in rows]
    while live := [i for i, length in enumerate(case.lengths) if done[i] < length]:
        live = rng.sample(live, rng.randint(1, len(live)))
        sizes = [rng.choice(steps) if steps else max(1, case.lengths[i] - 2 - done[i]) for i in live]
        spans = [(done[i], min(done[i] + size, case.lengths[i])) for i, size in zip(live, sizes, strict=True)]
        both_ways = [0 if i else case.bidirectional for i in live]
        spans = [(start, max(stop, least)) for (start, stop), least in zip(spans, both_ways, strict=True)]
        windows = [None if i else case.window for i in live]
        batch = AttentionMetadata(*zip(*spans, strict=True), [tables[i] for i in live], device, both_ways, windows)
        if case.window:  # what has left it belongs to others
            left = tables[0][blocks_for(case.window.sink) : max(0, done[0] - case.window.recent + 1) // BLOCK_SIZE]
            for tensor in cache:
                tensor[left] = torch.tensor(torch.nan, dtype=tensor.dtype)
        x = torch.cat([rows[i][slice(*span)] for i, span in zip(live, spans, strict=True)]).to(device)
        out = attend(*cache, batch, *split(x), AttentionOptions(case.key_size**-0.5, **options)).cpu()
        for i, part in zip(live, out.split([stop - start for start, stop in spans]), strict=True):
            answers[i].append(part)
            done[i] += len(part)
    return torch.cat([part for parts in answers for part in parts])


def as_fp8(x):
    return x.clamp(-448, 448).to(FP8).to(x.dtype)


def with_rounded_cache(attend):
    return lambda keys, values, batch, q, k, v, rule: attend(keys, values, batch, q, as_fp8(k), as_fp8(v), rule)


def every_finite_half():
    halves = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16)
    return halves[halves.isfinite()]


def together_and_alone(
    attend, allocate, rule, rng, spans, lengths, dtype=torch.float32, cache_dtype=None, device="cpu"
):
    """Spans whose sequences branch off one another: their batch, its result, and that of each span by itself."""
    fresh = count()
    tables, starts, stops = [[next(fresh) for _ in range(40)]], [], []
    for _ in range(spans):
        inherited = rng.choice(tables)[: rng.choice([3, 17, 33, 33, 40])]
        starts.append(BLOCK_SIZE * len(inherited) + rng.randrange(20))
        stops.append(starts[-1] + rng.choice(lengths))
        tables.append(inherited + [next(fresh) for _ in range(len(inherited), blocks_for(stops[-1]))])
    cache = allocate(next(fresh), 2, 16, 24, cache_dtype or dtype, torch.device(device))
    for seed, tensor in enumerate(cache):
        tensor.copy_(noise(*tensor.shape, seed=seed))

    batch = AttentionMetadata(starts, stops, tables[1:], device)
    shapes = [(6, 16), (2, 16), (2, 24)]
    q, k, v = (noise(batch.size, *shape, seed=seed).to(device, dtype) for seed, shape in enumerate(shapes))
    together = attend(*cache, batch, q, k, v, rule)
    sizes = [stop - start for start, stop in zip(starts, stops, strict=True)]
    alone = [
        attend(*cache, AttentionMetadata([start], [stop], [table], device), *operands, rule)
        for start, stop, table, *operands in zip(
            starts, stops, tables[1:], *(x.split(sizes) for x in (q, k, v)), strict=True
        )
    ]
    return batch, together, torch.cat(alone)

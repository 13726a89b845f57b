"""Times each kernel with other tiles than those in `rayresume/kernels/cuda/tuning.py`, and prints the ones to keep.

A candidate counts only if it gives the bits of today's choice. One that does not fit the card is left out.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench, print_header, print_row
from benchmarks.gpu.device import best_device, in_own_process
from rayresume.core.blocks import blocks_for
from rayresume.kernels.checks import describe_failure
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized import FP8, ON_LOAD, Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.reference import AttentionOptions

SCHEMES = {"plain": None, **ON_LOAD, "fp8-blocks": Scheme(FP8, 128, rounds_inputs=True)}
KINDS = ["attention", "fp8-attention", *SCHEMES]
ROWS = (1, 64, 256, 1024, 8192)
# The candidates, as (rows, columns, bytes of a row in one step, warps, stages)
LINEAR_CANDIDATES = [
    *product([16], [16, 32, 64], [256, 512], [4], [3, 5]),
    (16, 64, 128, 4, 8),
    (16, 64, 512, 8, 3),
    (64, 32, 256, 4, 4),
    (64, 64, 128, 4, 6),
    (64, 128, 128, 4, 4),
    (128, 64, 128, 4, 4),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
    (128, 256, 128, 8, 3),
    (256, 128, 128, 8, 3),
    (256, 128, 128, 8, 4),
]
# As (queries, warps, stages)
ATTENTION_CANDIDATES = [(*shape, stages) for shape in ((16, 4), (64, 4), (64, 8), (128, 8)) for stages in (2, 3, 4)]
# As (sequences, rows of each, positions of each)
ATTENTION_PROBLEMS = [(4, 2048, 2048), (64, 128, 128), (1024, 1, 192), (192, 1, 2048), (1, 1, 4096)]


class Timing(NamedTuple):
    seconds: float
    choice: Any


def report(kind: str, bench: Bench) -> None:
    """Each kind is a part of its own, because compiling its candidates takes a minute or two."""
    if not (torch.cuda.device_count() or uses_triton("cpu")):
        print("There is no card, and so nothing to tune.")
        return
    in_own_process(sweep, kind, bench.config.to_dict())


def sweep(kind: str, config: dict[str, Any]) -> None:
    device, dtype = best_device()
    dtype = dtype if device.type == "cuda" else torch.float16
    if kind in SCHEMES:
        _sweep_linear(config, SCHEMES[kind], device, dtype)
    else:
        _sweep_attention(config, torch.float8_e4m3fn if kind == "fp8-attention" else dtype, device, dtype)


def _sweep_linear(config: dict[str, Any], scheme: Scheme | None, device: torch.device, dtype: torch.dtype) -> None:
    from rayresume.kernels.cuda import library, linear, tuning
    from rayresume.kernels.cuda.card import card_of

    width = config["hidden_size"]
    inner = config["intermediate_size"]
    card = card_of(device)
    kept = set()
    print_header("Rows", "Matrix", "Today's µs", "The best tile", "Its speed", "The library's", "With the same bits")
    for shape in ((width, width), (2 * inner, width), (width, inner)):
        weight = torch.randn(shape, device=device, dtype=dtype) / 50
        weight = QuantizedTensor.of(weight, scheme) if scheme else weight
        operands = linear.operands_of(card, weight)
        is_rounded = operands in (tuning.Operands.BYTES, tuning.Operands.BYTE_BLOCKS)
        tiles = {
            tuning.LinearTile(rows, columns, tuning.ROUNDED_DEPTH if is_rounded else size // 2, warps, stages)
            for rows, columns, size, warps, stages in LINEAR_CANDIDATES
        }
        for rows in ROWS:
            x = torch.randn(rows, shape[1], device=device, dtype=dtype)
            run = partial(linear.with_tile, x=x, weight=weight, bias=None)
            today = tuning.linear_tile(card, operands, rows, shape[0], 1, is_checked=True)
            suitable = [tile for tile in tiles if rows / 128 <= tile.rows <= max(16, rows)]
            seconds, best = _race(run, today, suitable)
            kept.add(best.choice)
            libraries = ["-", "-"]
            for other in library.products_for(operands, weight, None, exact=True):
                with _printing_failure("The library"):
                    speed = seconds / _seconds(partial(other, x, weight, None))
                    libraries = [f"{speed:.2f}", torch.equal(other(x, weight, None), run(today))]
            cells = f"{seconds * 1e6:.0f}", tuple(best.choice), f"{seconds / best.seconds:.2f}"
            print_row(rows, shape, *cells, *libraries)
    print(f"\nTo keep for {operands}: {sorted(kept)}")


def _sweep_attention(
    config: dict[str, Any], cache_dtype: torch.dtype, device: torch.device, dtype: torch.dtype
) -> None:
    from rayresume.kernels.cuda import attention, kv_cache, tuning
    from rayresume.kernels.cuda.card import card_of

    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    size = config["head_dim"]
    print_header("Sequences", "Rows of each", "Positions", "Today's µs", "The best tile", "Its speed")
    for count, rows, length in ATTENTION_PROBLEMS:
        tables = torch.randperm(count * blocks_for(length)).view(count, -1).tolist()
        batch = AttentionMetadata([length - rows] * count, [length] * count, tables, device)
        pool = kv_cache.allocate(batch.blocks_needed, kv_heads, size, size, cache_dtype, device)
        for cached in pool:
            cached.copy_(torch.randn(cached.shape, device=device, dtype=dtype))
        q, k, v = (torch.randn(batch.size, n, size, device=device, dtype=dtype) for n in (heads, kv_heads, kv_heads))
        attend = partial(attention.attend, *pool, batch, q, k, v, AttentionOptions(size**-0.5))
        today = tuning.attention_tile(card_of(device), batch.longest_tile * heads // kv_heads, size, size, 2)
        candidates = [
            tuning.AttentionTile(queries, today.value_block, *rest) for queries, *rest in ATTENTION_CANDIDATES
        ]
        seconds, best = _race(partial(_with_attention_tile, attend), today, candidates)
        print_row(count, rows, length, f"{seconds * 1e6:.0f}", best.choice, f"{seconds / best.seconds:.2f}")


def _with_attention_tile(attend: Callable[[], Tensor], tile: Any) -> Tensor:
    with mock.patch("rayresume.kernels.cuda.tuning.attention_tile", lambda *_: tile):
        return attend()


def _race(run: Callable[[Any], Tensor], today: Any, candidates: Iterable[Any]) -> tuple[float, Timing]:
    """The time of today's choice, and the best of all."""
    expected = run(today)
    timings = [Timing(_seconds(partial(run, today)), today)]
    for candidate in candidates:
        with _printing_failure(candidate):
            if torch.equal(run(candidate), expected):
                timings.append(Timing(_seconds(partial(run, candidate)), candidate))
            else:
                print(f"{candidate} gives other bits.")
    return timings[0].seconds, min(timings)


@contextmanager
def _printing_failure(name: object) -> Iterator[None]:
    try:
        yield
    except torch.AcceleratorError:
        raise
    except Exception as error:
        print(f"{name} can't run: {describe_failure(error)}")


def _seconds(work: Callable[[], object]) -> float:
    """On a card it is timed as a graph, so that Python does not count, and from an empty L2 cache."""
    from triton.testing import do_bench

    from rayresume.kernels.cuda.graphs import GraphPool

    if torch.cuda.is_available():
        replay = GraphPool(torch.device("cuda")).capture(work)
        return do_bench(replay, warmup=2, rep=10, return_mode="median") / 1e3
    began = time.perf_counter()
    work()
    return time.perf_counter() - began

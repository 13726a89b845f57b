"""Rows that decode behind one long prefix, with shared attention and without.

No setting turns it off, so this runs a stage's runner in a plain process, with no Ray, scheduler or journal.
"""

import time
from itertools import count
from pathlib import Path
from unittest import mock

from benchmarks.gpu.bench import Bench, print_header, print_row
from benchmarks.gpu.device import best_device, in_own_process
from rayresume.core.blocks import BLOCK_SIZE, blocks_for
from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span, WorkerConfig
from rayresume.kernels import sharing
from rayresume.model.loader.source import open_source
from rayresume.worker.loading import load

ROWS = 256
PREFIX = 4096  # or half of the model's length, if that is less
STEPS = 32


def report(bench: Bench) -> None:
    prefix = min(PREFIX, bench.config.max_position_embeddings // 2)
    alone, shared = in_own_process(_step_seconds, bench.model, bench.config.num_hidden_layers, prefix)
    print_header(f"{ROWS} rows behind {prefix:,} tokens", "A decoding step, ms", "Speed")
    print_row("Each row alone", f"{1000 * alone:.2f}", "1")
    print_row("Shared attention", f"{1000 * shared:.2f}", f"{alone / shared:.2f}")


def _step_seconds(model: Path, layers: int, prefix: int) -> tuple[float, float]:
    device, _ = best_device()
    config = WorkerConfig(range(layers), str(device), max_model_len=prefix + STEPS, max_batch_tokens=PREFIX)
    runner = load(open_source(model), config)
    context = SequenceInfo(Options(seed=0), PromptLayout(prefix))
    common_tokens = [position % 100 for position in range(prefix)]
    common_blocks = list(range(prefix // BLOCK_SIZE))
    runner.start([Span(ROWS, context, common_tokens, 0, prefix, blocks=common_blocks)], None)()

    free_blocks = count(len(common_blocks))
    tables = [common_blocks + [next(free_blocks) for _ in range(blocks_for(STEPS))] for _ in range(ROWS)]
    tokens = [common_tokens + [row] * STEPS for row in range(ROWS)]

    def decode() -> tuple[float, list[object]]:
        outputs = []
        began = time.perf_counter()
        for at in range(prefix, prefix + STEPS):
            spans = [Span(row, context, tokens[row], at, at + 1, samples=1, blocks=tables[row]) for row in range(ROWS)]
            outputs.append(runner.start(spans, None))
        samples = [output() for output in outputs]
        return (time.perf_counter() - began) / STEPS, list(samples)

    decode()  # This compiles the kernels and captures the graph.
    shared_seconds, shared_samples = decode()
    with mock.patch.object(sharing, "_candidates", lambda *_: []):
        alone_seconds, alone_samples = decode()
    assert shared_samples == alone_samples, "Shared attention changed a token."
    return alone_seconds, shared_seconds

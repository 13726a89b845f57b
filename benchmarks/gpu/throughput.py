"""One stage's tokens a second, as a share of the ceilings and beside transformers' continuous batching."""

import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, logging

import rayresume
from benchmarks.gpu.bench import Bench, Workload, print_header, print_row
from benchmarks.gpu.costs import Costs
from benchmarks.gpu.device import best_device, in_own_process, watching_idleness
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.model.transformers_private import attention_of

LONE_TOKENS = 128
PRECISIONS = {
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "inexact": {"exact": False},
}


def report(bench: Bench) -> None:
    bench.one_stage_speeds |= _measure(bench, [*bench.size.workloads, _peer_workload(bench)])


def report_precision(name: str, bench: Bench) -> None:
    """`python -m benchmarks.losses` has what each precision costs a real model."""
    _measure(bench, bench.size.workloads, **PRECISIONS[name])


def _measure(bench: Bench, workloads: list[Workload], **settings: Any) -> dict[Workload, float]:
    speeds = {}
    with bench.pipeline(stages=1, **settings) as pipe:
        bench.warm_up(pipe, workloads)
        stats = pipe.stats()
        print(
            f"One stage in {pipe.dtype}, with {settings or 'the default settings'}, exact={stats.exact} "
            f"and a KV cache of {BLOCK_SIZE * stats.kv_pages:,} tokens.\n"
        )
        costs = Costs.of(bench, pipe, settings)
        print_header("In / out", "Rows", "Tokens/s, in and out", "Over the default", "The floor's share of it", "Idle")
        for workload in workloads:
            with watching_idleness() as idleness:
                speed = speeds[workload] = bench.speed(pipe, workload)
            default = bench.one_stage_speeds.get(workload)
            ratio = f"{speed / default:.2f}" if default else "-"
            seconds = workload.tokens / speed
            share = f"{costs.floor_seconds(workload, bench.ceilings) / seconds:.0%}" if bench.ceilings else "-"
            print_row(workload, workload.rows, f"{speed:,.0f}", ratio, share, f"{idleness.share:.0%}")
        _report_lone_request(bench, pipe, costs)
    return speeds


def _report_lone_request(bench: Bench, pipe: rayresume.Pipeline, costs: Costs) -> None:
    for _ in range(2):  # the first captures the graph
        chunks = pipe.stream(bench.prompts(1, 32), max_new_tokens=LONE_TOKENS)
        times = [time.perf_counter() for chunk in chunks if not chunk.finish_reason for _ in chunk.token_ids]
    seconds = (times[-1] - times[0]) / (len(times) - 1)
    print(f"\nOne request: {seconds * 1e3:.2f} ms a token.")
    if bench.ceilings:
        share = costs.weights_read(rows=1) / seconds / bench.ceilings.bandwidth
        print(f"It reads its weights at {share:.0%} of the copy's bandwidth.")


def _peer_workload(bench: Bench) -> Workload:
    return bench.size.workloads[0]._replace(rows=bench.size.peer_rows)


def report_peer(bench: Bench) -> None:
    workload = _peer_workload(bench)
    ours = bench.one_stage_speed(workload)
    warm_up = bench.prompts(workload.rows, workload.prompt_tokens)
    prompts = bench.prompts(workload.rows, workload.prompt_tokens)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):  # or it would download an attention kernel
        seconds, attention = in_own_process(_continuous_batching, bench.model, warm_up, prompts, workload.new_tokens)
    theirs = workload.tokens / seconds
    print(f"transformers runs {attention} attention. It takes flash attention if that is installed.\n")
    print_header("In / out", "Rows", "Our tokens/s", "transformers' continuous batching", "Ours over theirs")
    print_row(workload, workload.rows, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}")


def _continuous_batching(
    folder: Path, warm_up: list[list[int]], prompts: list[list[int]], new_tokens: int
) -> tuple[float, str]:
    """The seconds that `prompts` take, and the name of the attention function."""
    logging.disable_progress_bar()
    device, dtype = best_device()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device}, use_kernels=False)
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    # It sizes its own cache by a card's memory, and on a CPU it would take most of the machine's.
    sizes = {} if device.type == "cuda" else {"num_blocks": 64, "max_batch_tokens": 256}
    batching = ContinuousBatchingConfig(**sizes)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def run(rows: list[list[int]], count: int) -> float:
            began = time.perf_counter()
            for row in rows:
                manager.add_request(row, max_new_tokens=count)
            for _ in rows:
                result = manager.get_result(timeout=120)
                assert result and len(result.generated_tokens) == count, result and result.error
            return time.perf_counter() - began

        run(warm_up, 4)
        return run(prompts, new_tokens), attention_of(model.config)

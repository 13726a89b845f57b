"""The engines that `benchmarks.speed` compares. Each is a context manager that gives a `Run`."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rayresume
from benchmarks.workloads import Workload

Run = Callable[[Workload], list[list[int]]]  # each request's new tokens: greedy, with EOS ignored
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayresume-benchmarks"
STATIC_BATCH = 16


class Unavailable(Exception):
    """A peer that is not installed, or has no such mode on this machine."""


def converted(model: str, name: str, convert: Callable[[Path], object], cache: Path = CACHE) -> Path:
    """A peer's own copy of the model, made once."""
    path = cache / model.replace("/", "--") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            convert(Path(folder) / name)
            shutil.move(Path(folder) / name, path)
    return path


def as_requests(workload: Workload) -> list[rayresume.Request]:
    options = {"temperature": 0, "ignore_eos": True}
    return [rayresume.Request(prompt, max_new_tokens=new, **options) for prompt, new in workload]


def run_on(pipeline: rayresume.Pipeline, workload: Workload) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:  # the journal is on, and a fresh one leaves nothing to resume
        return [list(result.token_ids) for result in pipeline.generate(as_requests(workload), run_dir=f"{folder}/run")]


@contextmanager
def ours(model: str, stages: int) -> Iterator[Run]:
    with rayresume.Pipeline(model, prefix_cache=False, stages=stages, gpus_per_stage=0, progress=False) as pipeline:
        yield lambda workload: run_on(pipeline, workload)


def _stock(model: str, dtype: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_kernels=False)
    loaded.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    return loaded


@contextmanager
def transformers_generate(model: str, dtype: str) -> Iterator[Run]:
    """Static batches of requests that want about as many tokens."""
    import torch

    loaded = _stock(model, dtype)

    def run(workload: Workload) -> list[list[int]]:
        order, answers = sorted(range(len(workload)), key=lambda i: workload[i][1]), {}
        for batch in (order[i : i + STATIC_BATCH] for i in range(0, len(order), STATIC_BATCH)):
            width = max(len(workload[i][0]) for i in batch)
            ids = torch.tensor([[-1] * (width - len(workload[i][0])) + workload[i][0] for i in batch])
            out = loaded.generate(ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=workload[batch[-1]][1])
            answers |= {i: row[width : width + workload[i][1]].tolist() for i, row in zip(batch, out, strict=True)}
        return [answers[i] for i in range(len(workload))]

    yield run


@contextmanager
def transformers_continuous(model: str, dtype: str) -> Iterator[Run]:
    from transformers import ContinuousBatchingConfig

    loaded = _stock(model, dtype)
    loaded.generation_config.eos_token_id = -1
    # No sharing of prefixes, or a second round would find the first one's prompts in the cache.
    config = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=256, allow_block_sharing=False)
    with loaded.continuous_batching_context_manager(continuous_batching_config=config) as manager:

        def run(workload: Workload) -> list[list[int]]:
            ids = [manager.add_request(prompt, max_new_tokens=new) for prompt, new in workload]
            results = [manager.get_result(timeout=600) for _ in ids]
            answers = {result.request_id: result.generated_tokens for result in results}
            return [answers[each] for each in ids]

        yield run

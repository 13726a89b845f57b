"""rayresume as a contender: one stage, with its journal on."""

import hashlib
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rayresume
from benchmarks.engines import run_on
from benchmarks.peers.contender import Bench, Contender, Windows
from benchmarks.peers.loss import FIRST, WINDOW
from benchmarks.workloads import Workload


def _source_digest() -> str:
    """Any edit may change the loss, so a kept one must not outlive the source."""
    files = sorted(Path(rayresume.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@contextmanager
def contender(bench: Bench, kind: str) -> Iterator[Contender]:
    version, options = f"rayresume {kind} {_source_digest()}", {} if kind == "float32" else {"quantization": kind}
    with rayresume.Pipeline(
        bench.model, prefix_cache=False, stages=1, gpus_per_stage=0, max_model_len=2 * WINDOW, progress=False, **options
    ) as pipeline:

        def seconds(workload: Workload) -> float:
            began = time.perf_counter()
            answers = run_on(pipeline, workload)
            took = time.perf_counter() - began
            assert [len(each) for each in answers] == [new for _, new in workload], "rayresume stopped early or late"
            return took

        def score(texts: Windows) -> float:
            results = pipeline.generate([rayresume.Request(ids, max_new_tokens=1, prompt_logprobs=0) for ids in texts])
            return -statistics.fmean(each for result in results for each in result.prompt_logprobs[FIRST:])

        size = sum(worker.weight_bytes for stage in pipeline.stats().stages for worker in stage.workers)
        yield Contender(seconds, score, version, size)

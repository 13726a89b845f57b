"""rayresume as a contender: one stage, with its journal on."""

import hashlib
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rayresume
from benchmarks.engines import as_requests
from benchmarks.peers.contender import CONTEXT, Bench, Contender, Finished, Windows
from benchmarks.peers.jobs import Chat, Job
from benchmarks.peers.loss import FIRST
from benchmarks.workloads import Workload

SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
}


def _source_digest() -> str:
    """Any edit may change the loss, so a kept one must not outlive the source."""
    files = sorted(Path(rayresume.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@contextmanager
def contender(bench: Bench, kind: str) -> Iterator[Contender]:
    settings = {"stages": 1, "gpus_per_stage": 0, "max_model_len": CONTEXT, "progress": False, **SETTINGS[kind]}
    with rayresume.Pipeline(bench.model, **settings) as pipeline:

        def generate(prompts: list[Any], **options: Any) -> tuple[float, list[rayresume.Result]]:
            began = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                results = pipeline.generate(prompts, run_dir=f"{folder}/run", **options)
            return time.perf_counter() - began, results

        def seconds(workload: Workload) -> float:
            took, results = generate(as_requests(workload), cache_salt=secrets.token_hex())
            lengths = [len(result.token_ids) for result in results]
            assert lengths == [new for _, new in workload], "rayresume stopped early or late"
            return took

        def run_job(job: Job, chats: list[Chat]) -> Finished:
            options = {"choice": job.labels, "json_schema": job.schema, "ignore_eos": job.ignores_eos}
            took, results = generate(chats, temperature=0, max_new_tokens=job.new_tokens, **options)
            assert not any(result.error for result in results)
            return Finished(took, sum(len(result.token_ids) for result in results))

        def score(texts: Windows) -> float:
            results = pipeline.generate([rayresume.Request(ids, max_new_tokens=1, prompt_logprobs=0) for ids in texts])
            return -statistics.fmean(each for result in results for each in result.prompt_logprobs[FIRST:])

        size = sum(worker.weight_bytes for stage in pipeline.stats().stages for worker in stage.workers)
        yield Contender(seconds, run_job, score, f"rayresume {kind} {_source_digest()}", size)

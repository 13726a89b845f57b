"""How fast a stage gets its weights from S3, against a plain parallel download: `python -m benchmarks.streaming`.

The model has the layers of Llama 3 8B and random weights. The stage starts with an empty cache and fills it. The
download is boto's ranged reads of 8 MiB on 16 connections, into files. Needs Linux and MinIO.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import botocore.config
import botocore.session
import torch
from transformers import LlamaConfig

from benchmarks.gpu.checkpoint import write_random_model
from benchmarks.growth import spread
from rayresume.model.loader.layers import TENSORS_AT_ONCE, load_layers
from rayresume.model.loader.source import ModelSource, open_source
from rayresume.storage.urls import Url
from rayresume.worker.inspection import inspect_model
from rayresume.worker.loading import warm_up
from tests.latency import far_away
from tests.minio import Minio

CONNECTIONS = 16
PART = 8 << 20


def ready_source(url: str, options: dict[str, Any], scratch: str) -> ModelSource:
    os.environ["RAYRESUME_CACHE"] = scratch
    source = open_source(url, storage_options=options)
    warm_up(source)
    gc.disable()  # A stage has its imports frozen, so its collections cost nothing either.
    return source


def cpu_stage_seconds(url: str, options: dict[str, Any], scratch: str) -> float:
    source = ready_source(url, options, scratch)
    architecture, _ = inspect_model(source)
    began = time.perf_counter()
    load_layers(architecture, range(architecture.size), source.tensors(), torch.bfloat16, torch.device("cpu"))
    return time.perf_counter() - began


def passing_seconds(url: str, options: dict[str, Any], scratch: str) -> float:
    """Simulates a GPU's stage, in which each tensor leaves the host once it has arrived. Here it is dropped."""
    source = ready_source(url, options, scratch)
    began = time.perf_counter()
    with ThreadPoolExecutor(TENSORS_AT_ONCE) as pool:
        list(pool.map(lambda tensor: tensor[...].shape, source.tensors().values()))
    return time.perf_counter() - began


def download_seconds(url: str, options: dict[str, Any], scratch: str) -> float:
    client = botocore.session.get_session().create_client(
        "s3",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
        config=botocore.config.Config(max_pool_connections=CONNECTIONS),
    )
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    files = client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
    parts = [(file["Key"], start) for file in files for start in range(0, file["Size"], PART)]

    def fetch(key: str, start: int) -> None:
        answer = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{start + PART - 1}")
        Path(scratch, f"{Path(key).name}-{start}").write_bytes(answer["Body"].read())

    began = time.perf_counter()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(fetch, *zip(*parts, strict=True)))
    return time.perf_counter() - began


def in_new_process(measure: Any, url: str, options: dict[str, Any]) -> float:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as process:
        return process.submit(measure, url, options, scratch).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 0.03], help="seconds added to a request")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=args.layers, vocab_size=8192
    )
    with Minio() as minio:
        url = minio.url("model")
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(Path(folder), config)
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            for path in Path(folder).iterdir():
                (Url(url, minio.storage_options) / path.name).upload(path)
        print("| Added to each request | The download, MB/s | Passing through the host | Kept on the host |")
        print("|---" * 4 + "|")
        for delay in args.delays:
            with far_away(minio.port, delay) as endpoint:
                options = minio.storage_options | {"endpoint_url": endpoint if delay else minio.endpoint}
                speeds, passing, kept = [], [], []
                for _ in range(args.rounds):
                    plain = in_new_process(download_seconds, url, options)
                    speeds.append(megabytes / plain)
                    passing.append(plain / in_new_process(passing_seconds, url, options))
                    kept.append(plain / in_new_process(cpu_stage_seconds, url, options))
            print(f"| {delay:g} s | {spread(speeds, 0)} | {spread(passing)} | {spread(kept)} |", flush=True)


if __name__ == "__main__":
    main()

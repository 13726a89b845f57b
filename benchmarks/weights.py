"""What a stage reads from S3 while it loads, and its peak memory, against the size of its own weights.

    python -m benchmarks.weights [--model HuggingFaceTB/SmolLM2-360M-Instruct] [--stages 3]

Each stage loads in a fresh process, first with an empty cache and then as a replacement would. Bytes are counted on
the wire, HTTP headers included. Needs Linux and MinIO.
"""

import argparse
import multiprocessing
import os
import re
import select
import socket
import socketserver
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from rayresume.core.runner import WorkerConfig
from rayresume.model.loader.source import ModelSource, open_source
from rayresume.storage.urls import Url
from tests.minio import Minio

MAX_READ, MAX_PEAK = 1.1, 1.3


class Metrics(socketserver.ThreadingTCPServer):
    """A relay that counts what the server sends."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.endpoint, self.sizes = port, f"http://127.0.0.1:{self.server_address[1]}", list[int]()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: socket.socket, _: object) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (sender := select.select([client, server], [], [])[0][0]).recv(2**20):
                if sender is server:
                    self.sizes.append(len(data))
                (client if sender is server else server).sendall(data)

    def take(self) -> int:
        sizes, self.sizes = self.sizes, []
        return sum(sizes)


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def load_stage(source: ModelSource, layers: range) -> tuple[int, int, float]:
    """The stage's weights, its peak memory above a process that is ready to load, and the seconds it took."""
    from rayresume.worker import loading as stage

    stage.warm_up(source)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    idle, start = memory("VmRSS"), time.perf_counter()
    loaded = stage.load(source, WorkerConfig(layers, max_model_len=128, max_sequences=1))
    return loaded.info.weight_bytes, memory("VmHWM") - idle, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--stages", type=int, default=3)
    arguments = parser.parse_args()

    original = open_source(arguments.model)
    for lazy in original.tensors().values():
        lazy[:1] if lazy.shape else lazy[...]  # brings a Hub model's shards into its folder
    depth = original.config().get_text_config().num_hidden_layers
    edges = [depth * number // arguments.stages for number in range(arguments.stages + 1)]

    with Minio() as minio, Metrics(minio.port) as metrics, tempfile.TemporaryDirectory() as caches:
        url = minio.url("model")
        for path in filter(Path.is_file, original.folder().iterdir()):
            (Url(url, minio.storage_options) / path.name).upload(path)
        os.environ["RAYRESUME_CACHE"] = f"{caches}/driver"
        source = open_source(url, storage_options=minio.storage_options | {"endpoint_url": metrics.endpoint})
        print(f"The driver read {metrics.take() / 1e6:.1f} MB, the tokenizer included, to identify {arguments.model}.")
        print(f"layers   cache  weights MB  read (limit {MAX_READ}x)  peak (limit {MAX_PEAK}x)  seconds")
        missed = False
        for start, stop in pairwise(edges):
            os.environ["RAYRESUME_CACHE"] = f"{caches}/{start}"
            for cache in ("empty", "warm"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    weights, peak, seconds = process.submit(load_stage, source, range(start, stop)).result()
                read = metrics.take()
                missed |= read > MAX_READ * weights or peak > MAX_PEAK * weights
                ratios = f"{read / weights:16.3f}x  {peak / weights:16.2f}x"
                print(f"{start:2}-{stop - 1:<4}  {cache:5}  {weights / 1e6:10.1f}  {ratios}  {seconds:7.2f}")
        metrics.shutdown()
    raise SystemExit("A limit was missed." if missed else 0)


if __name__ == "__main__":
    main()

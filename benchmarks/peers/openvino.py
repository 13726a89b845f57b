"""OpenVINO GenAI as a contender. It runs in a process of its own environment, which sleeps between turns."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.engines import CORES
from benchmarks.peers.contender import Bench, Contender, Finished
from benchmarks.peers.install import OPENVINO, call, openvino_python
from benchmarks.peers.loss import FIRST

FORMATS = {"float32": "fp16", "bfloat16": "fp16", "int8": "int8", "int4": "int4"}
FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def convert(bench: Bench, kind: str) -> Path:
    program = openvino_python(bench.work).with_name("optimum-cli")

    def export(to: Path) -> None:
        checkpoint, options = bench.checkpoint(), ["--weight-format", FORMATS[kind]]
        if kind == "int4":  # its default of 128 must divide every row
            config = json.loads((checkpoint / "config.json").read_text())
            widths = config["hidden_size"], config["intermediate_size"]
            options += ["--group-size", str(next(n for n in (128, 64, 32) if not any(each % n for each in widths)))]
        call(program, "export", "openvino", "--model", checkpoint, "--task", "text-generation-with-past", *options, to)

    return bench.kept(f"openvino-{FORMATS[kind]}", export)


@contextmanager
def contender(bench: Bench, kind: str) -> Iterator[Contender]:
    path = convert(bench, kind)
    properties = json.dumps({"INFERENCE_NUM_THREADS": CORES} | (FLOAT32 if kind == "float32" else {}))
    # Without -I, this file would hide the real openvino.
    command = [openvino_python(bench.work), "-I", Path(__file__).with_name("openvino_worker.py"), path, properties]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def ask(*question: Any) -> Any:
            print(json.dumps(question), file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise RuntimeError(f"OpenVINO's process exited with {worker.wait()}")
            return json.loads(answer)

        try:
            yield Contender(
                lambda workload: ask("seconds", workload),
                lambda job, chats: Finished(*ask("job", chats, job.new_tokens, job.labels, job.schema)),
                lambda texts: ask("score", texts, FIRST),
                f"{OPENVINO} {kind} {properties}",
                (path / "openvino_model.bin").stat().st_size,
            )
        finally:
            worker.kill()

"""llama.cpp as a contender. Jobs go to its server. Other turns are a new llama-batched-bench, which times itself."""

import json
import math
import re
import sys
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.engines import CORES
from benchmarks.peers.contender import Bench, Contender, Windows
from benchmarks.peers.install import LLAMA_CPP_PYTHON, call, llama_program, llama_source
from benchmarks.peers.llama_server import LlamaServer
from benchmarks.peers.loss import TEXT, WINDOW
from benchmarks.workloads import Workload

FORMATS = {"float32": "f16", "bfloat16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}
LOGITS_HEADER = 20  # bytes before the token ids, in the file of logits that llama-perplexity saves


def convert(bench: Bench, kind: str) -> Path:
    quantize, script = llama_program(bench.work, "llama-quantize"), llama_source(bench.work) / "convert_hf_to_gguf.py"
    name = FORMATS[kind]
    if kind in ("float32", "bfloat16"):
        options = (bench.checkpoint(), "--outtype", name, "--outfile")
        return bench.kept(f"{name}.gguf", lambda to: call(sys.executable, script, *options, to))
    return bench.kept(f"{name}.gguf", lambda to: call(quantize, convert(bench, "float32"), to, name, CORES))


@contextmanager
def contender(bench: Bench, kind: str) -> Iterator[Contender]:
    path = convert(bench, kind)
    options = ["--model", path, "--threads", CORES]

    def batched_bench(*arguments: object) -> float:
        out = call(llama_program(bench.work, "llama-batched-bench"), *options, *arguments, "--output-format", "jsonl")
        [row] = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        return row["t"]

    def seconds(workload: Workload) -> float | None:
        shapes = {(len(prompt), new) for prompt, new in workload}
        if len(shapes) > 1:
            return None
        [(prompt, new)] = shapes
        # The prefill gives the first new token, so there is one step fewer than tokens.
        sizes = "-npp", prompt, "-ntg", new - 1, "-npl", len(workload), "--ctx-size", len(workload) * (prompt + new)
        # Flash attention is faster for all but one short request, so that one gets the better of two tries.
        settings = ("on", "off") if len(workload) == 1 else ("on",)
        return min(batched_bench(*sizes, "--flash-attn", setting) for setting in settings)

    def score(texts: Windows) -> float:
        with tempfile.TemporaryDirectory() as folder:
            text, logits = Path(folder) / "text", Path(folder) / "logits"
            text.write_text(TEXT, encoding="utf-8")
            sizes = "--ctx-size", WINDOW, "--chunks", len(texts)
            files = "--file", text, "--no-escape", "--save-all-logits", logits
            out = call(llama_program(bench.work, "llama-perplexity"), *options, *sizes, *files)
            with logits.open("rb") as saved:
                saved.seek(LOGITS_HEADER)
                if any(array("i", saved.read(4 * WINDOW))[1:].tolist() != ids[1:] for ids in texts):
                    raise RuntimeError("llama.cpp splits the text into other tokens than transformers does")
        return math.log(float(re.findall(rf"\[{len(texts)}\]([\d.]+)", out)[0]))

    with closing(LlamaServer(llama_program(bench.work, "llama-server"), [*options, "--flash-attn", "on"])) as server:
        yield Contender(seconds, server.run_job, score, f"llama.cpp {LLAMA_CPP_PYTHON} {kind}", path.stat().st_size)

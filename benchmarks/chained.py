"""A random Llama's stages, chained in one process, with no Ray and no download: `python -m benchmarks.chained`.

It shows in a few minutes whether a device works and how fast: the logits are compared with stock transformers', then
prefill and decoding are timed. Rows cross each boundary through host memory, as they do between actors.
"""

import argparse
import statistics
import sys
import tempfile
import time
from itertools import pairwise

import torch
import transformers

from rayresume.core.options import Options
from rayresume.core.runner import SequenceInfo, Span, WorkerConfig
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import Chain
from rayresume.worker.loading import load

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {"tiny": (4, 64, 128, 4, 2), "135m": (30, 576, 1536, 9, 3), "1b": (16, 2048, 8192, 32, 8)}
SIZES["8b"] = (32, 4096, 14336, 32, 8)
VOCABULARY, CHUNK = 32_000, 512


def save_random(folder: str, size: str, dtype: str, device: str, prompt: list[int]) -> torch.Tensor:
    """Returns the stock model's logits after `prompt`."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=1 << 15, **dict(zip(FIELDS, SIZES[size], strict=True))
    )
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        model.save_pretrained(folder)
        return (model.float() if device == "cpu" else model)(torch.tensor([prompt])).logits[0, -1].float().cpu()


def decode(stages: Chain, count: int, length: int, steps: int) -> tuple[float, float]:
    """Prompt tokens a second, and the median seconds of a decoding step."""
    context, times = SequenceInfo(Options(seed=0, max_new_tokens=steps + 1), length), []
    sequences = torch.randint(VOCABULARY, (count, length)).tolist()
    began = time.perf_counter()
    for key, tokens in enumerate(sequences):
        for start in range(0, length, CHUNK):
            stop = min(start + CHUNK, length)
            tokens += stages.run([Span(key, context, tokens, start, stop, samples=int(stop == length))])[0].tokens
    prefill = count * length / (time.perf_counter() - began)
    for at in range(length, length + steps):
        began = time.perf_counter()
        spans = [Span(key, context, tokens, at, at + 1, samples=1) for key, tokens in enumerate(sequences)]
        for tokens, answer in zip(sequences, stages.run(spans), strict=True):
            tokens += answer.tokens
        times.append(time.perf_counter() - began)
    for key in range(count):
        stages.free(key)
    return prefill, statistics.median(times)


def main(argv: list[str] | None = None) -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0" if gpu else "cpu")
    parser.add_argument("--size", choices=SIZES, default="1b" if gpu else "135m")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of the weights"
    )
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 256] if gpu else [1, 16])
    parser.add_argument("--context", type=int, default=512 if gpu else 64)
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args(argv)
    layers = SIZES[args.size][0]
    if not 1 <= args.stages <= layers:
        parser.error(f"--stages must be from 1 to {layers}")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    prompt = torch.randint(VOCABULARY, (40,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        expected, source = save_random(folder, args.size, args.dtype, args.device, prompt), open_source(folder)
        edges = [layers * i // args.stages for i in range(args.stages + 1)]
        room = {"max_model_len": args.context + args.steps + len(prompt), "max_sequences": max(args.requests) + 1}
        placements = [
            WorkerConfig(range(*own), args.device, device_share=1 / args.stages, **room) for own in pairwise(edges)
        ]
        stages = Chain(load(source, worker_config) for worker_config in placements)
    for note in dict.fromkeys(note for stage in stages for note in stage.info.notes):
        print(note)

    context = SequenceInfo(Options(), len(prompt))
    for start, stop in pairwise([0, len(prompt) - 1, len(prompt)]):
        logits = stages.logits([Span(0, context, prompt, start, stop, samples=1)])[0].float().cpu()
    error, dtype = float((logits - expected).norm() / expected.norm()), stages[0].info.dtype
    name = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    print(f"{args.size} in {dtype} on {name}, {args.stages} stages. Logits are within {error:.1e} of transformers'.")
    if not error < (1e-4 if dtype == "float32" else 0.1):
        print("That is too far.", file=sys.stderr)
        return 1

    weights = sum(stage.info.weight_bytes for stage in stages)
    print("\n| requests | prefill tokens/s | ms a step | decoded tokens/s | weights read, GB/s |\n" + "|---" * 5 + "|")
    decode(stages, 1, args.context, 1)  # warms up
    for count in args.requests:
        prefill, step = decode(stages, count, args.context, args.steps)
        print(f"| {count} | {prefill:.0f} | {step * 1e3:.1f} | {count / step:.0f} | {weights / step / 1e9:.1f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())

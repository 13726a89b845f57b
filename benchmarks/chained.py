"""A random Llama's stages, chained in one process, with no Ray and no download: `python -m benchmarks.chained`.

It shows in a few minutes whether a device works and how fast. The logits are compared with stock transformers', then
prefill and decoding are timed, with exact kernels and on a GPU also without. Rows cross each boundary through host
memory, as they do between actors. A lone stage has two steps in flight, as it has in an actor.
"""

import argparse
import copy
import gc
import sys
import time
from itertools import pairwise
from typing import Any

import torch
import transformers

from rayresume.core.messages import PLACEHOLDER, Failure, Free, Op, Open, Piece, Step
from rayresume.core.options import Options
from rayresume.core.runner import SequenceInfo, WorkerConfig
from rayresume.model.split.architecture import trace_architecture
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.support import table
from rayresume.worker.assembly import assemble
from rayresume.worker.stage import Stage

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {"tiny": (4, 64, 128, 4, 2), "135m": (30, 576, 1536, 9, 3), "1b": (16, 2048, 8192, 32, 8)}
SIZES["8b"] = (32, 4096, 14336, 32, 8)
VOCABULARY, WARM_UP_STEPS = 32_000, 3


def load(model: Any, args: argparse.Namespace, exact: bool) -> Chain:
    architecture, layers = trace_architecture(model.config), SIZES[args.size][0]
    room = {"max_model_len": args.context + args.steps + WARM_UP_STEPS + 1, "max_sequences": max(args.requests)}
    room |= {"max_batch_tokens": args.chunk, "device_share": 1 / args.stages}
    edges = pairwise(layers * i // args.stages for i in range(args.stages + 1))
    configs = (WorkerConfig(range(*own), args.device, exact=exact, **room) for own in edges)
    return Chain(assemble(architecture, model.state_dict(), config, table()["llama", False]) for config in configs)


def measure(chain: Chain, prompts: list[list[int]], args: argparse.Namespace) -> tuple[float, float]:
    """The seconds of the prefill, and of a decoding step."""
    stages, length = [Stage(i, runner, None, None, "") for i, runner in enumerate(chain)], args.context
    context, keys, latest = SequenceInfo(Options(seed=0, max_new_tokens=1 << 20), length), range(len(prompts)), []

    def run(ops: list[Op], pieces: list[Piece], wait: bool = True) -> None:
        for stage in stages:
            started = stage.start(Step(0, ops, pieces, {}, {}, 1), lambda: latest[:] if stages[1:] else [])
            latest[:] = [stage.finish(started) if wait or stages[1:] else started]
            if isinstance(latest[0], Failure):
                raise RuntimeError(latest[0].message)

    for key in keys:
        chain.blocks.allocate(key, length + args.steps + WARM_UP_STEPS)
    run([Open(key, context, prompts[key], list(chain.blocks.tables[key]), None) for key in keys], [])
    began, together = time.perf_counter(), max(1, args.chunk // length)
    for first in keys[::together]:
        latest.clear()
        run([], [(key, 0, prompts[key], 1, 0) for key in keys[first : first + together]])
    prefill = time.perf_counter() - began

    latest.clear()
    for step in range(WARM_UP_STEPS + args.steps):
        began = time.perf_counter() if step == WARM_UP_STEPS else began
        pieces = [(key, length + step, PLACEHOLDER if step else [3], 1, 0) for key in keys]
        run([], pieces, wait=step + 1 in (WARM_UP_STEPS, WARM_UP_STEPS + args.steps))
    seconds = (time.perf_counter() - began) / args.steps
    latest.clear()
    run([Free(key) for key in keys], [])
    for key in keys:
        chain.blocks.free(key)
    return prefill, seconds


def continuous_batching(model: Any, prompts: list[list[int]], steps: int) -> float:
    """transformers' new tokens a second, prefill included."""
    config = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1, pad_token_id=0)
    for _ in range(2):  # the first warms up
        began = time.perf_counter()
        outputs = model.generate_batch(prompts, generation_config=config, progress_bar=False)
    return sum(len(each.generated_tokens) for each in outputs.values()) / (time.perf_counter() - began)


def report(model: Any, prompts: list[list[int]], expected: torch.Tensor, args: argparse.Namespace, exact: bool) -> bool:
    chain, prompt = load(model, args, exact), prompts[0][: len(expected)]
    logits = torch.cat(
        [chain.logits([span_of(0, prompt, *piece)]) for piece in pairwise([0, len(prompt) - 1, len(prompt)])]
    )
    error, info = float(((logits.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()), chain[0].info
    chain.free(0)
    print(
        f"{args.size} in {info.dtype} on {info.device}, {args.stages} stages, exact={all(s.info.exact for s in chain)}."
    )
    print(f"Every row of logits is within {error:.1e} of transformers'.")
    if not error < (1e-4 if info.dtype == "float32" else 0.1):
        print("That is too far.", file=sys.stderr)
        return False

    embedding = model.get_input_embeddings().weight.nbytes  # of which a step reads next to nothing
    weights = sum(stage.info.weight_bytes for stage in chain) - embedding
    print("\n| requests | prefill tokens/s | ms a step | decoded tokens/s | with prefill | weights read, GB/s |")
    print("|---" * 6 + "|")
    measure(chain, prompts[:1], args)  # compiles
    for count in args.requests:
        prefill, step = measure(chain, prompts[:count], args)
        speeds = count / step, count * args.steps / (prefill + args.steps * step), weights / step / 1e9
        print(f"| {count} | {count * args.context / prefill:.0f} | {step * 1e3:.2f} |", *(f"{x:.0f} |" for x in speeds))
    for note in dict.fromkeys(note for stage in chain for note in stage.info.notes):
        print("Note:", note)
    print(flush=True)
    return True


def main(argv: list[str] | None = None) -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0" if gpu else "cpu")
    parser.add_argument("--size", choices=SIZES, default="1b" if gpu else "135m")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="the weights'")
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 256] if gpu else [1, 16])
    parser.add_argument("--context", type=int, default=256 if gpu else 64)
    parser.add_argument("--steps", type=int, default=128 if gpu else 16)
    parser.add_argument("--chunk", type=int, default=4096 if gpu else 512, help="positions in a prefill step")
    parser.add_argument("--peer", action="store_true", help="also time transformers' continuous batching")
    args = parser.parse_args(argv)
    if not 1 <= args.stages <= SIZES[args.size][0]:
        parser.error(f"--stages must be from 1 to {SIZES[args.size][0]}")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    prompts = torch.randint(VOCABULARY, (max(args.requests), args.context)).tolist()
    sizes = dict(zip(FIELDS, SIZES[args.size], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=1 << 15, **sizes)
    with torch.device(args.device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype)).eval()
        reference = copy.deepcopy(model).float() if args.device == "cpu" else model
        expected = reference(torch.tensor([prompts[0][:40]])).logits[0].float().cpu()
    for exact in (True, False) if args.device != "cpu" else (True,):
        if not report(model, prompts, expected, args, exact):
            return 1
        gc.collect()
    if args.device != "cpu":
        torch.cuda.empty_cache()
        card = torch.cuda.get_device_properties(args.device)
        print(f"The card's memory bandwidth is {card.memory_clock_rate * card.memory_bus_width / 4e6:.0f} GB/s.")
    if args.peer:
        speed = continuous_batching(model, prompts, args.steps)
        print(f"transformers' continuous batching: {speed:.0f} tokens/s with prefill, for {len(prompts)} requests.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

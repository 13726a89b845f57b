"""One model of each kind, and each decoding feature, against stock transformers: `python -m benchmarks.kinds`.

Both sides get the same requests, and stock `generate` gets them as one batch. They take turns within each round.
rayresume has one stage and its journal on. The decoder-only models are random, with 4 layers of width 512.
A figure is rayresume's speed over stock's. Exits with 1 if any median is below 1.
"""

import argparse
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import rayresume
from benchmarks.growth import spread, timed

VOCABULARY = 8192
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 4}
ATTENTION = COMMON | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 1536}
EXPERTS = ATTENTION | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
# Each is a model type with its config, or a Hub id.
KINDS: dict[str, tuple[str, dict[str, Any]] | str] = {
    "dense": ("qwen3", ATTENTION),
    "experts": ("qwen3_moe", EXPERTS),
    "delta-rule": ("qwen3_5_moe_text", EXPERTS | DELTA | {"shared_expert_intermediate_size": 256}),
    "mamba": ("mamba", COMMON),
    "mamba2": ("mamba2", COMMON | {"num_heads": 16, "n_groups": 1, "chunk_size": 64}),
    "convolution": ("lfm2", ATTENTION | {"full_attn_idxs": [3]}),
    "alibi": ("bloom", COMMON | {"n_head": 8}),
    "encoder-decoder": "google/flan-t5-small",
}
# Options that mean the same to both sides. They are timed on the dense model.
FEATURES: dict[str, dict[str, Any]] = {
    "adapters": {"adapter": "tuned"},
    "beams": {"num_beams": 4},
    "penalties": {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3},
    "sampling": {"do_sample": True, "top_p": 0.9},
    "scoring": {"prompt_logprobs": 1},
}


class Size(NamedTuple):
    requests: int
    prompt: int
    new: int


SIZES = (Size(1, 32, 64), Size(32, 72, 56), Size(4, 500, 16))


def model_of(kind: str, folder: Path) -> tuple[str, Any]:
    """Where the model is, and stock transformers' copy of it."""
    described = KINDS[kind]
    if isinstance(described, str):
        return described, transformers.AutoModelForSeq2SeqLM.from_pretrained(described, dtype="float32")
    model_type, fields = described
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder), model.float().eval()


@torch.inference_mode()
def run_stock(model: Any, prompts: list[list[int]], new: int, options: dict[str, Any]) -> None:
    ids = torch.tensor(prompts)
    if "prompt_logprobs" in options:
        model(ids).logits.log_softmax(-1).topk(1)
        return
    options = {name: value for name, value in options.items() if name != "adapter"}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, eos_token_id=None, **options)


def run_ours(pipeline: rayresume.Pipeline, prompts: list[list[int]], new: int, options: dict[str, Any]) -> None:
    new = 1 if "prompt_logprobs" in options else new
    results = pipeline.generate(prompts, max_new_tokens=new, ignore_eos=True, **options)
    assert all(len(result.token_ids) == new for result in results)


def race(name: str, ours: Callable[..., None], stock: Callable[..., None], exact: bool, rounds: int) -> bool:
    """Print one row. True if rayresume is never the slower."""
    rng = random.Random(0)
    ratios = []
    for size in SIZES:
        prompts = [[rng.randrange(100, VOCABULARY) for _ in range(size.prompt)] for _ in range(size.requests)]
        for run in (ours, stock):
            run(prompts[:2], 2)
        ratios.append([timed(stock, prompts, size.new) / timed(ours, prompts, size.new) for _ in range(rounds)])
    print(f"| {name} | {' | '.join(map(spread, ratios))} | {'yes' if exact else 'no'} |", flush=True)
    return all(statistics.median(each) >= 1 for each in ratios)


def measure(name: str, rounds: int) -> bool:
    options = FEATURES.get(name, {})
    with tempfile.TemporaryDirectory() as folder:
        location, stock = model_of(name if name in KINDS else "dense", Path(folder, "model"))
        adapters = {}
        if "adapter" in options:
            stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
            stock.eval().save_pretrained(f"{folder}/adapter")
            adapters = {"tuned": f"{folder}/adapter"}
        settings = {"stages": 1, "gpus_per_stage": 0, "prefix_cache": False, "progress": False}
        with rayresume.Pipeline(location, adapters=adapters, **settings) as pipeline:
            ours = partial(run_ours, pipeline, options=options)
            return race(name, ours, partial(run_stock, stock, options=options), pipeline.stats().exact, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*KINDS, *FEATURES]
    parser.add_argument("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| |", " | ".join(f"{size.requests} of {size.prompt} + {size.new}" for size in SIZES), "| Exact |")
    print("|---" * (len(SIZES) + 2) + "|")
    are_ahead = [measure(name, args.rounds) for name in args.parts]
    return 0 if all(are_ahead) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The small models that the features run on, and what stock transformers computes for each."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import torch
from safetensors.torch import save_file

import rayresume
from rayresume.core.stats import Stats
from tests.chain import masked_logits, stock_model
from tests.pipelines import stock_tokens
from tests.quantized import rounded_copy
from tests.speculators import fitted_heads, save_heads
from tests.tiny import talking_model, tiny_model

PROMPTS = [[(7 * at + 11 * row + 3) % 250 for at in range(5 + 3 * row)] for row in range(3)]
SMALL = {"dtype": "bfloat16", "eos_token_id": None}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["colour", "count"],
}
WINDOW = {"max_attention_window_size": 8, "sink_token_length": 2}
BEAMS = 3
LORA_RANK = 4

# From a prompt, its new tokens, the stages' dtype and the reference's own, to the logits at each position.
Logits = Callable[[list[int], list[int], torch.dtype, torch.dtype], torch.Tensor]


class Feature(NamedTuple):
    name: str
    logits: Logits
    options: dict[str, Any] = {}  # noqa: RUF012
    check: Callable[[rayresume.Result, Stats, torch.dtype], None] = lambda *_: None  # what else must hold
    is_greedy: bool = True  # each token is the model's likeliest
    rounds_to_bytes: bool = False  # It may round its inputs or its cache to 8 bits, which the reference does not.


class Setup(NamedTuple):
    """One pipeline, and the features that run on it."""

    model: Path
    settings: dict[str, Any]
    features: list[Feature]


def setups(folder: Path) -> list[Setup]:
    llama = talking_model(folder / "llama", **SMALL)
    found = [_decoding_features(llama, folder)]
    for quantization in ("int8", "int4", "fp8"):
        logits = partial(_quantized_logits, llama, quantization)
        feature = Feature(quantization, logits, rounds_to_bytes=True)
        found.append(Setup(llama, {"quantization": quantization}, [feature]))
    fp8_cache = Feature("fp8 KV", partial(_stock_logits, llama), rounds_to_bytes=True)
    found.append(Setup(llama, {"kv_cache_dtype": "fp8"}, [fp8_cache]))
    for name, model_type in (("experts", "mixtral"), ("hybrid", "qwen3_5_text"), ("T5", "t5")):
        model = tiny_model(folder / model_type, model_type, **SMALL)
        found.append(Setup(model, {}, [Feature(name, partial(_stock_logits, model))]))
    return found


def _decoding_features(model: Path, folder: Path) -> Setup:
    merged = _write_lora(model, folder / "lora", folder / "merged")
    heads = save_heads(folder / "heads", fitted_heads(model, PROMPTS[0]))
    plain = partial(_stock_logits, model)
    no_drafts = {"num_draft_tokens": 0}
    schema = {"json_schema": SCHEMA, "max_new_tokens": 48}
    features = [
        Feature("drafts", plain, check=_check_drafts),
        Feature("schema", plain, no_drafts | schema, _check_schema, is_greedy=False),
        Feature("LoRA", partial(_stock_logits, merged), no_drafts | {"adapter": "lora"}),
        Feature("sink window", partial(_windowed_logits, model), no_drafts | WINDOW),
        Feature("beams", plain, {"num_beams": BEAMS}, partial(_check_beams, model), is_greedy=False),
    ]
    return Setup(model, {"adapters": {"lora": folder / "lora"}, "speculator": heads}, features)


def _write_lora(model: Path, adapter: Path, merged: Path) -> Path:
    """A random adapter in peft's layout. Returns a plain checkpoint that has it added to its weights."""
    stock = stock_model(model)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, module in stock.named_modules():
        if name.endswith(("q_proj", "down_proj")):
            down = torch.randn(LORA_RANK, module.in_features, generator=generator) / 4
            up = torch.randn(module.out_features, LORA_RANK, generator=generator) / 4
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            module.weight.data += up @ down
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["q_proj", "down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    stock.save_pretrained(merged)
    return merged


@torch.no_grad()
def _stock_logits(model: Path, prompt: list[int], new: list[int], _: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    stock = stock_model(model, dtype)
    if stock.config.is_encoder_decoder:
        decoder_ids = torch.tensor([[stock.config.decoder_start_token_id, *new]])
        return stock(torch.tensor([prompt]), decoder_input_ids=decoder_ids).logits[0]
    return stock(torch.tensor([prompt + new])).logits[0]


def _quantized_logits(
    model: Path, quantization: str, prompt: list[int], new: list[int], stage_dtype: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    rounded = model.with_name(quantization)
    if not rounded.exists():
        rounded_copy(model, quantization, rounded, stage_dtype)
    return _stock_logits(rounded, prompt, new, stage_dtype, dtype)


def _windowed_logits(
    model: Path, prompt: list[int], new: list[int], _: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    return masked_logits(model, prompt + new, **WINDOW, dtype=dtype)


def _check_drafts(result: rayresume.Result, stats: Stats, dtype: torch.dtype) -> None:
    assert stats.acceptance_rate, f"None of {stats.tokens_drafted} drafts was right."


def _check_schema(result: rayresume.Result, stats: Stats, dtype: torch.dtype) -> None:
    jsonschema.validate(result.parsed, SCHEMA)


def _check_beams(model: Path, result: rayresume.Result, stats: Stats, dtype: torch.dtype) -> None:
    if dtype == torch.float32:  # in 16 bits, a near-tie may send the search another way
        options = {"num_beams": BEAMS, "max_new_tokens": len(result.token_ids)}
        assert [result.token_ids] == stock_tokens(model, [result.prompt_token_ids], **options)

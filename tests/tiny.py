"""Tiny random models of any architecture, so that most tests need no download."""

import dataclasses
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from rayresume.model.miniature import randomize, shrink

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    fields = shrink({f.name: f.default for f in dataclasses.fields(kind) if isinstance(f.default, int)})
    fields |= {name: 4 for name in DEPTHS if name in fields}
    if hasattr(kind, "num_key_value_heads"):
        fields["num_key_value_heads"] = 2
    return kind(**fields | {kind.attribute_map.get(name, name): value for name, value in overrides.items()})


def tiny_model(folder, model_type, *, seed=0, dtype="float32", **overrides) -> Path:
    """Save a model with 4 layers (a stack), a width of 64, 256 tokens, 512 positions and no tokenizer."""
    config = tiny_config(model_type, **overrides)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)

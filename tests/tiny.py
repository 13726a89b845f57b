"""Tiny random models of any architecture, so that most tests need no download."""

import dataclasses
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from rayresume.model.split.architecture import build, quiet
from rayresume.model.verify.tiny import randomize, shrink
from tests.tiny_features import FEATURES

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 8.0] * 4}
LONGROPE |= {"attention_factor": 1.2}
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

# One architecture for each kind of state: `tiny_model(folder, model_type, **overrides)`.
REPRESENTATIVE = {
    "gpt2": {},
    "opt": {},
    "gptj": {},
    "llama": {},
    "qwen3": {},
    "mistral": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    # Every prompt starts on the long factors, so stock `generate` has no cache to restart when it gets to them.
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1},
    "glm4": {},
    "mixtral": {},
    "deepseek_v3": {},
    "bloom": {},
    "mamba": {},
    "jamba": {},
    "qwen3_5_text": {},
}
ENCODER_DECODERS = {"t5": {}, "bart": {}, "mbart": {}, "pegasus": {}}


def _fields(kind):
    """The class's defaults made small, without what a config derives from them."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    fields = shrink({name: value for name, value in defaults.items() if type(value) is int})
    fields |= {name: 4 for name in DEPTHS if name in fields}
    if defaults.get("num_key_value_heads", 0) is None:
        fields["num_key_value_heads"] = 2
    if "is_decoder" in defaults and not defaults.get("is_encoder_decoder"):
        fields["is_decoder"] = True
    if defaults.get("is_encoder_decoder"):
        fields["decoder_start_token_id"] = 1
    for name, inner in kind.sub_configs.items():
        inner = type(getattr(kind(), name)) if inner is AutoConfig else inner
        if dataclasses.is_dataclass(inner):
            fields[name] = _fields(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return _merge(fields, FEATURES.get(kind.model_type, {}), kind)


def _merge(fields, overrides, kind):
    for name, value in overrides.items():
        name = kind.attribute_map.get(name, name)
        fields[name] = fields[name] | value if name in kind.sub_configs and isinstance(value, dict) else value
    return fields


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    with quiet():
        return kind(**_merge(_fields(kind), overrides, kind))


def tiny_model(folder, model_type, *, seed=0, dtype="float32", towers=False, **overrides) -> Path:
    """Save a model with 4 layers (a stack), a width of 64, 256 tokens, 512 positions and no tokenizer.

    With `towers`, a multimodal checkpoint has its other parts even where a class for its text part exists.
    """
    config = tiny_config(model_type, **overrides)
    with quiet(), torch.random.fork_rng():
        torch.manual_seed(seed)
        whole = towers and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        model = AutoModelForImageTextToText.from_config(config) if whole else build(config)
        randomize(model, seed)
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)


def talking_model(folder, model_type="llama", **overrides):
    """A tiny model whose 256 tokens are bytes, so that its random text is full of split characters."""
    tiny_model(folder, model_type, **overrides)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT).save_pretrained(folder)
    return folder

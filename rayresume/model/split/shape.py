"""A model's sizes, from its config alone."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from rayresume.core.planning.shape import LayerShape, ModelShape, Packed
from rayresume.kernels.quantized import Scheme
from rayresume.model.split.architecture import Architecture
from rayresume.model.split.matrices import matrices
from rayresume.model.split.rotary import length_bounds, varying_ropes
from rayresume.model.split.token_types import count_embedded_types
from rayresume.model.split.tracing import LayerStack

UNBOUNDED = 1 << 15  # the length limit of a model that states none
LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")


def shape_of(architecture: Architecture, splits: bool, paged: bool, schemes: Mapping[str, Scheme]) -> ModelShape:
    """`schemes` has the weights that are quantized."""
    model, text = architecture.model, architecture.config.get_text_config(decoder=True)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters(remove_duplicate=False)}

    def count(names: Collection[str]) -> int:
        return sum(sizes.get(name, 0) for name in names)

    shapes = {name: matrix.shape for name, matrix in matrices(model).items() if name in schemes}

    def packed(names: Collection[str]) -> Packed:
        own = [name for name in names if name in schemes]
        words = (shapes[name][:-1].numel() * schemes[name].sections(shapes[name][-1]).stride for name in own)
        return Packed(count(own), 4 * sum(words))

    def layer(stack: LayerStack, index: int) -> LayerShape:
        module, names = model.get_submodule(f"{stack.path}.{index}"), stack.needs[index]
        return replace(_layer(module, count(names), text, stack is architecture.decoder), packed=packed(names))

    layers = [layer(stack, index) for stack, own in architecture.divide(range(architecture.size)) for index in own]
    cuts = architecture.cuts if splits else (0,)
    return ModelShape(
        model_type=architecture.model_type,
        layers=tuple(layers),
        embedding_parameters=count((architecture.encoder or architecture.decoder).entry),
        head_parameters=count(architecture.decoder.exit),
        tied=bool(model.all_tied_weights_keys.keys() & architecture.decoder.exit),
        boundary_values=-math.prod(architecture.decoder.shape),
        vocab_size=model.get_input_embeddings().weight.shape[0],
        max_length=_max_length(model, text),
        dtype=str(architecture.gpu_dtype).removeprefix("torch."),
        parameter_bytes=_parameter_bytes(architecture, bool(schemes)),
        encoder_layers=architecture.encoder_layers,
        cuts=None if len(cuts) == architecture.size else cuts,
        scaled_length=_scaled_length(text),
        rope_lengths=_rope_lengths(model),
        rope_switch=_rope_switch(model),
        paged=paged,
        prefix_type=architecture.prefix_type,
        embedded_types=count_embedded_types(model) if architecture.prefix_type is None else 0,
        packed_embedding=packed((architecture.encoder or architecture.decoder).entry),
        packed_head=packed(architecture.decoder.exit),
    )


def _layer(layer: nn.Module, parameters: int, config: Any, caches: bool) -> LayerShape:
    """The cache's sizes are estimates for planning; a stage measures its own."""
    idle = 0.0
    for name, module in layer.named_modules():
        if name.rpartition(".")[2] == "experts" and (weights := list(module.parameters())):
            experts = len(module) if isinstance(module, nn.ModuleList) else len(weights[0])
            idle += sum(each.numel() for each in weights) * (1 - _first(config, CHOSEN_EXPERTS, experts) / experts)
    heads = _first(config, ["num_attention_heads"], 0)
    convolved = sum(module.in_channels for module in layer.modules() if isinstance(module, nn.Conv1d))
    if not (caches and heads) or (convolved and not any(hasattr(each, "is_causal") for each in layer.modules())):
        kv = 0
    elif latent := _first(config, ["kv_lora_rank"], 0):
        kv = 2 * latent + config.qk_rope_head_dim
    else:
        kv_heads = 1 if getattr(config, "multi_query", False) else _first(config, ["num_key_value_heads"], heads)
        kv = 2 * kv_heads * _first(config, ["head_dim", "d_kv"], config.hidden_size // heads)
    state = _first(config, ["state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim"], 0)
    return LayerShape(parameters, parameters - round(idle), kv, convolved * (state + 4))


def _parameter_bytes(architecture: Architecture, is_counted: bool) -> float:
    """An estimate, for weights that another package keeps quantized."""
    if is_counted or not (quantization := architecture.quantization):
        return (architecture.dtype or torch.float32).itemsize
    four = quantization.get("load_in_4bit") or "fp4" in str(quantization.get("quant_method"))
    return (quantization.get("bits") or (4 if four else 8)) / 8


def _max_length(model: nn.Module, config: Any) -> int:
    declared = [name for name in LENGTHS if hasattr(type(config), name)]  # T5's files have one that means nothing
    length = _first(config, declared, UNBOUNDED)
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            length -= module.padding_idx + 1  # RoBERTa counts from there
    rope = getattr(config, "rope_parameters", None) or {}
    return int(length * rope.get("factor", 1)) if rope.get("rope_type") == "dynamic" else length


def _scaled_length(config: Any) -> int:
    """Many configs add a scaling factor, and leave the limit as it was. Some have a factor for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    declared = _first(config, LENGTHS, 0)
    scaled = [kind for kind in kinds if kind.get("rope_type") in ("yarn", "linear", "llama3", "longrope")]
    lengths = (
        (kind.get("original_max_position_embeddings") or declared) * (kind.get("factor") or 1) for kind in scaled
    )
    return int(max(lengths, default=0))


def _rope_lengths(model: nn.Module) -> tuple[int, int]:
    bounds = [length_bounds(module.config, rope) for module in model.modules() for rope in varying_ropes(module)]
    return min((low for low, _ in bounds), default=0), max((high for _, high in bounds), default=0)


def _first(config: Any, names: Collection[str], default: int) -> int:
    values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if type(value) is int and value > 0), default)


def _rope_switch(model: Any) -> int | None:
    """Phi-3 and its kin state the length in their config, and act on it as they prepare each step's inputs."""
    length = getattr(model.config, "original_max_position_embeddings", None)
    prepares = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    return length if length and prepares and _rope_lengths(model) == (length, length + 1) else None

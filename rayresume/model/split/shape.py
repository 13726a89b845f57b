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

UNBOUNDED = 1 << 15  # the length limit of a model that states none
# Configs give these two things under various names: the length limit, and the number of experts for each token.
LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
SCALED_ROPES = ("yarn", "linear", "llama3", "longrope")  # the kinds whose `factor` lengthens the context


def shape_of(architecture: Architecture, splits: bool, paged: bool, schemes: Mapping[str, Scheme]) -> ModelShape:
    """`splits` and `paged` are as in `Support`. `schemes` has the scheme of each weight that is quantized."""
    model = architecture.model
    text_config = architecture.config.get_text_config(decoder=True)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters(remove_duplicate=False)}
    quantized_shapes = {name: matrix.shape for name, matrix in matrices(model).items() if name in schemes}

    def count(names: Collection[str]) -> int:
        return sum(sizes.get(name, 0) for name in names)

    def packed(names: Collection[str]) -> Packed:
        quantized = [name for name in names if name in schemes]
        words = 0
        for name in quantized:
            shape = quantized_shapes[name]
            rows = shape[:-1].numel()
            words += rows * schemes[name].sections(shape[-1]).stride
        return Packed(parameters=count(quantized), bytes=4 * words)

    layers = []
    for stack, indices in architecture.divide(range(architecture.size)):
        for index in indices:
            module = model.get_submodule(f"{stack.path}.{index}")
            names = stack.needs[index]
            layer = _layer(module, count(names), text_config, has_cache=stack is architecture.decoder)
            layers.append(replace(layer, packed=packed(names)))

    first_stack = architecture.encoder or architecture.decoder
    cuts = architecture.cuts if splits else (0,)
    return ModelShape(
        model_type=architecture.model_type,
        layers=tuple(layers),
        embedding_parameters=count(first_stack.entry),
        head_parameters=count(architecture.decoder.exit),
        tied=bool(model.all_tied_weights_keys.keys() & architecture.decoder.exit),
        boundary_values=-math.prod(architecture.decoder.shape),  # The shape has -1 for the positions.
        vocab_size=model.get_input_embeddings().weight.shape[0],
        max_length=_max_length(model, text_config),
        dtype=str(architecture.gpu_dtype).removeprefix("torch."),
        parameter_bytes=_parameter_bytes(architecture, has_schemes=bool(schemes)),
        encoder_layers=architecture.encoder_layers,
        cuts=None if len(cuts) == architecture.size else cuts,
        scaled_length=_scaled_length(text_config),
        rope_lengths=_rope_lengths(model),
        rope_switch=_rope_switch(model),
        paged=paged,
        prefix_type=architecture.prefix_type,
        embedded_types=count_embedded_types(model) if architecture.prefix_type is None else 0,
        packed_embedding=packed(first_stack.entry),
        packed_head=packed(architecture.decoder.exit),
    )


def _layer(layer: nn.Module, parameters: int, config: Any, has_cache: bool) -> LayerShape:
    """The cache's sizes are estimates for planning. A stage measures its own."""
    convolved_channels = sum(module.in_channels for module in layer.modules() if isinstance(module, nn.Conv1d))
    has_attention = any(hasattr(module, "is_causal") for module in layer.modules())
    is_only_recurrent = convolved_channels > 0 and not has_attention
    state_size = _first(config, ["state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim"], 0)
    caches_positions = has_cache and not is_only_recurrent
    return LayerShape(
        parameters=parameters,
        active_parameters=parameters - _idle_parameters(layer, config),
        kv_values=_kv_values(config) if caches_positions else 0,
        repeated_kv_values=_first(config, ["kv_lora_rank"], 0) if caches_positions else 0,
        state_values=convolved_channels * (state_size + 4),  # The convolution is taken to keep 4 positions.
    )


def _idle_parameters(layer: nn.Module, config: Any) -> int:
    """The parameters of the experts that one token does not go through."""
    idle = 0.0
    for name, module in layer.named_modules():
        if name.rpartition(".")[2] != "experts":
            continue
        weights = list(module.parameters())
        if not weights:
            continue
        experts = len(module) if isinstance(module, nn.ModuleList) else len(weights[0])
        chosen = _first(config, CHOSEN_EXPERTS, experts)
        idle += sum(weight.numel() for weight in weights) * (1 - chosen / experts)
    return round(idle)


def _kv_values(config: Any) -> int:
    """The number of values that an attention layer caches for each position."""
    heads = _first(config, ["num_attention_heads"], 0)
    if not heads:
        return 0
    latent_size = _first(config, ["kv_lora_rank"], 0)
    if latent_size:
        return 2 * latent_size + config.qk_rope_head_dim
    kv_heads = 1 if getattr(config, "multi_query", False) else _first(config, ["num_key_value_heads"], heads)
    head_size = _first(config, ["head_dim", "d_kv"], config.hidden_size // heads)
    return 2 * kv_heads * head_size


def _parameter_bytes(architecture: Architecture, has_schemes: bool) -> float:
    """The bytes of a parameter that no `Packed` counts. If another package keeps it quantized, this is an estimate."""
    if has_schemes or not architecture.quantization:
        return (architecture.dtype or torch.float32).itemsize
    quantization = architecture.quantization
    bits = quantization.get("bits")
    if not bits:
        has_four_bits = quantization.get("load_in_4bit") or "fp4" in str(quantization.get("quant_method"))
        bits = 4 if has_four_bits else 8
    return bits / 8


def _max_length(model: nn.Module, config: Any) -> int:
    """The most positions that a sequence may have."""
    # Only the fields of the config's class count. T5's files have a further one that means nothing.
    declared = [name for name in LENGTHS if hasattr(type(config), name)]
    length = _first(config, declared, UNBOUNDED)
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            length -= module.padding_idx + 1  # RoBERTa's positions begin after the padding index.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        return int(length * rope.get("factor", 1))
    return length


def _scaled_length(config: Any) -> int:
    """The length that a scaled rotary embedding reaches, or 0 if there is none.

    Many configs add a scaling factor, and leave their length limit as it was. Some have a factor for each layer type.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    declared = _first(config, LENGTHS, 0)
    lengths = []
    for parameters in [rope, *by_layer_type]:
        if parameters.get("rope_type") in SCALED_ROPES:
            original = parameters.get("original_max_position_embeddings") or declared
            factor = parameters.get("factor") or 1
            lengths.append(original * factor)
    return int(max(lengths, default=0))


def _rope_lengths(model: nn.Module) -> tuple[int, int]:
    """`length_bounds` for all the model's rotary embeddings together, or (0, 0) if none varies with length."""
    bounds = [length_bounds(module.config, rope) for module in model.modules() for rope in varying_ropes(module)]
    if not bounds:
        return 0, 0
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _rope_switch(model: Any) -> int | None:
    """The length past which the model's own `generate` switches to its long frequencies, if it does so.

    Phi-3 and its kin state that length in their config, and act on it as they prepare each step's inputs.
    """
    length = getattr(model.config, "original_max_position_embeddings", None)
    prepares_inputs = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    if length and prepares_inputs and _rope_lengths(model) == (length, length + 1):
        return length
    return None


def _first(config: Any, names: Collection[str], default: int) -> int:
    """The first positive integer that the config has under one of `names`, or under its own alias for one."""
    for name in names:
        value = vars(config).get(config.attribute_map.get(name, name))
        if type(value) is int and value > 0:
            return value
    return default

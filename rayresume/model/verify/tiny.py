"""Small random copies of an architecture, on which a split can be compared with the whole in a second."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

# The largest value that each config field keeps in a small copy.
_NAMES_BY_SIZE = {
    256: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size pronunciation_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions model_max_length",
    128: "mamba_d_ssm attention_hidden_size ngram_vocab_size_base",
    96: "intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_ff dff d_inner dim_ff n_inner "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width ple_embed_dim "
    "out_hidden_size text_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size embedding_size input_embedding_size "
    "output_embedding_size q_lora_rank o_lora_rank shape_embed_dim pronunciation_embed_dim prompt_mid_dim "
    "mamba_d_head mamba_head_dim block_multiple_of router_hidden_size",
    16: "head_dim global_head_dim swa_head_dim d_kv d_head dim_head kv_channels kv_lora_rank v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim "
    "hidden_size_per_layer_input query_pre_attn_scalar",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size time_step_rank "
    "mamba_dt_rank chunk_size mamba_chunk_size laurel_rank hc_lowrank adapter_rank indexer_budget",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads "
    "linear_num_heads mamba_n_heads mamba_num_heads index_n_heads index_num_heads indexer_n_heads "
    "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num split_ngram_parts",
    # Windows are short, so that a few tokens pass them.
    5: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size floor_scale "
    "keep_window_size log_scaling_n_floor index_topk",
    2: "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads kv_n_heads linear_num_key_heads "
    "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k o_groups",
    1: "n_group topk_group num_expert_group n_groups",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# The special tokens must lie within the small vocabulary.
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrink(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields with small sizes. Its depth and its features stay as they are."""
    small = dict(fields)
    for name, value in fields.items():
        if isinstance(value, Mapping):
            small[name] = shrink(value)
        elif name in SIZES and type(value) is int and value > 0:
            small[name] = min(value, SIZES[name])
        elif name in _TOKENS and value is not None:
            small[name] = _TOKENS[name]

    # A model that has a KV head for each query head stays that way.
    kv_heads = fields.get("num_key_value_heads")
    if kv_heads and kv_heads == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]

    rope = small.get("rope_parameters")
    if rope:
        small["rope_parameters"] = _shrink_rope(rope, _head_size(small) / _head_size(fields))
    return small


def _head_size(fields: Mapping[str, Any]) -> float:
    return fields.get("head_dim") or fields.get("hidden_size", 1) / fields.get("num_attention_heads", 1)


def _shrink_rope(rope: Mapping[str, Any], ratio: float) -> dict[str, Any]:
    """Fit the rotary parameters to heads that are `ratio` times as large, and so have fewer frequencies."""
    small = dict(rope)
    for name in small.keys() & {"short_factor", "long_factor"}:  # These have an entry for each frequency.
        small[name] = rope[name][: round(len(rope[name]) * ratio)]
    sections = rope.get("mrope_section")  # These divide the frequencies among them.
    if sections:
        frequencies = round(sum(sections) * ratio)
        share, remainder = divmod(frequencies, len(sections))
        small["mrope_section"] = [share + remainder] + [share] * (len(sections) - 1)
    return small


@torch.no_grad()
def randomize(model: nn.Module, seed: int = 0) -> None:
    """Give a model weights under which every part matters. The stock weights make attention nearly uniform."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=generator)
            is_matrix = parameter.squeeze().ndim > 1  # Norms and biases stay near their stock values.
            parameter.copy_(noise * 0.17 if is_matrix else parameter + noise * 0.05)

"""What a tiny config needs beyond small sizes: to be valid, or to show features that its defaults hide."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOWS = {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 5}
HYBRID = {"layer_types": [LINEAR, FULL] * 2}
CONVOLVED = {"layer_types": ["conv", FULL] * 2}
ALL_HEADS = {"num_key_value_heads": 4}
HEAD = {"head_dim": 16}
SHARED_KV = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
UNTIED = {"index_n_heads": 32}  # with few heads many scores are 0, and the top ones are arbitrary
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}

FEATURES = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": ALL_HEADS | {"num_experts_per_tok": 2},
    "deepseek_v32": UNTIED,
    "deepseek_v3": {"first_k_dense_replace": 1},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "max_window_layers": 2},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 200, "<image>": 201}},
    "gemma3_text": WINDOWS,
    "gemma3n_text": SHARED_KV,
    "gemma4_text": SHARED_KV,
    "gemma4_unified_vision": {"mm_embed_dim": 32, "output_proj_dims": 32},
    "glm4v_text": SECTIONS,
    "glm_moe_dsa": UNTIED | {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "inkling2_loop_text": INKLING
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": INKLING | {"n_layers_per_attn_res_block": 2},
    "inkling_text": INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1": WINDOWS,
    "kolibri1_1": {"layer_types": [SLIDING, "indexed_attention"] * 2, "index_num_heads": 2},
    "laguna": WINDOWS,
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "longcat_flash": ALL_HEADS | {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mellum": WINDOWS,
    "ministral": HEAD,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen2_5_vl_text": SECTIONS,
    "qwen2_vl_text": SECTIONS,
    "qwen4_exp_text": INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "sarvam_mla": ALL_HEADS,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2, "attention_hidden_size": None},
    "zamba2": {"layers_block_type": [LINEAR, "hybrid"] * 2},
}

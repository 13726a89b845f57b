"""The keys that a quantization config may have, as the tools that write each format name them.

Any other key might change what the tensors mean, so it is refused. A key whose value is null is ignored.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class EachValue(NamedTuple):
    """A mapping whose names are free, and whose values each have these keys."""

    keys: Mapping[str, Any]


# In the tables below, a key maps to a list of its allowed values, to a table of the keys inside it, or to one of these.
ANY = object()  # Any value is allowed.
OFF: list[Any] = [False, "", [], {}]  # The feature must be turned off.


def _any(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ANY)


_COMMON = _any("quant_method modules_to_not_convert ignored_layers ignore")

# How the codes were chosen. None of it changes how they are read.
_CALIBRATION = _any(
    "act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent dataset "
    "desc_act group_aware_reordering hyb_act model_file_base_name model_name_or_path model_seqlen "
    "module_name_preceding_first_block modules_in_block_to_quantize mse name_or_path pad_token_id static_groups "
    "tokenizer true_sequential"
)
# Which of transformers' kernels to use.
_KERNELS = _any(
    "disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse use_cuda_fp16 use_exllama"
)
# AutoRound adds its tuning, and how it would round activations, to each format that it exports.
_AUTO_ROUND = {
    **_any(
        "act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version data_type "
        "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters "
        "low_gpu_mem_usage lr minmax_lr n_samples nsamples provider quant_block_list scale_dtype seqlen "
        "static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity "
        "to_quant_block_names train_bs use_quant_input"
    ),
    "super_bits": OFF,
    "super_group_size": OFF,
}
# GPTQModel writes these for every method, and keeps what doesn't matter to a reader in `meta`.
_GPTQ_MODEL = {
    **_any("activation group_size lm_head meta sym"),
    "adapter": OFF,  # a low-rank correction in another file
    "rotation": OFF,  # some inputs need a Hadamard transform
}
_SHARED = _COMMON | _CALIBRATION | _AUTO_ROUND | _GPTQ_MODEL

# What GPTQModel's `dynamic` may say of single modules, in any method.
_OVERRIDES = {
    **_any(
        "act_group_aware damp_auto_increment damp_percent desc_act failsafe fallback foem gptaq group_size hessian mse "
        "smooth smoother static_groups sym v2"
    ),
    "adapter": OFF,
}

_GPTQ_MATRIX = {"bits": ANY, "pack_dtype": ["int8", "int16", "int32", "int64"]}
_GPTQ = {
    **_SHARED,
    **_KERNELS,
    **_GPTQ_MATRIX,
    **_any("backend checkpoint_format format is_marlin_format"),
    "method": ["gptq"],
    "dynamic": EachValue(_OVERRIDES | _GPTQ_MATRIX),
}

_AWQ_MATRIX = {"bits": [4], "pack_dtype": ["int32"], "zero_point": ANY}
_AWQ = {
    **_SHARED,
    **_KERNELS,
    **_AWQ_MATRIX,
    **_any("backend checkpoint_format format version"),
    "method": ["awq"],
    "dynamic": EachValue(_OVERRIDES | _AWQ_MATRIX),
}

_E4M3 = ["e4m3", "float8_e4m3", "float8_e4m3fn", "fp8"]
_FP8_MATRIX = {
    "bits": [8],
    "fmt": _E4M3,
    "format": _E4M3,
    "pack_dtype": ANY,  # nothing is packed
    "weight_block_size": ANY,
    "weight_scale_method": ["tensor", "row", "block"],
    "weight_scale_semantics": ["inverse"],
}
_FP8 = {
    **_SHARED,
    **_FP8_MATRIX,
    **_any(
        "act_per_tensor activation_dtype activation_scale_ub activation_scheme dequantize kv_cache_scheme "
        "modules_to_convert packed_modules_mapping weight_per_tensor"
    ),
    "checkpoint_format": _E4M3,
    "expert_dtype": ["fp8"],
    "is_checkpoint_fp8_serialized": [True],
    "method": ["fp8"],
    "scale_fmt": ["float", "ue8m0"],
    "store_dtype": ["fp8"],
    "dynamic": EachValue(_OVERRIDES | _FP8_MATRIX),
}

_ARGUMENTS = _any(
    "actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype strategy symmetric type "
    "zp_dtype"
)
_COMPRESSED_TENSORS = {
    **_COMMON,
    **_any(
        "attention_input_activations dequantize format global_compression_ratio provider quantization_status "
        "run_compressed use_optimized_inference version"
    ),
    "config_groups": EachValue(
        {
            **_any("format targets"),
            "weights": _ARGUMENTS | {"strategy": ["tensor", "channel", "group", "block"]},
            "input_activations": _ARGUMENTS,
            "output_activations": _ARGUMENTS,
        }
    ),
    "kv_cache_scheme": _ARGUMENTS,
    "moe_sparsity_config": OFF,
    "sparsity_config": {
        **_any("global_sparsity ignore registry_requires_subclass sparsity_structure targets"),
        "format": ["dense"],
    },
    "transform_config": OFF,
}

KEYS = {
    "awq": _AWQ,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "fbgemm_fp8": _FP8,
    "fp8": _FP8,
    "gptq": _GPTQ,
    "mxfp4": _COMMON | _any("dequantize"),
}


def unknown_settings(value: Any, known: Any, path: str = "") -> Iterator[str]:
    """Each part of a config that `known` doesn't allow, as `path=value`."""
    if value is None or known is ANY:
        return
    if isinstance(known, list):
        if value not in known:
            yield f"{path}={value!r:.80}"
    elif not isinstance(value, Mapping):
        yield f"{path}={value!r:.80}"
    else:
        for key, inner in value.items():
            allowed = known.keys if isinstance(known, EachValue) else known.get(key, [])
            yield from unknown_settings(inner, allowed, f"{path}.{key}" if path else key)

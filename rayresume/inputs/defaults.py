"""Reads a model's generation_config as default options."""

from collections.abc import Mapping
from typing import Any

from rayresume.inputs.options import ALIASES, USER_OPTIONS, given_options
from rayresume.storage.memo import remembered

# These settings say how transformers computes and what it returns, not which tokens come out.
_IRRELEVANT = frozenset(
    {
        "bos_token_id",
        "pad_token_id",
        "transformers_version",
        "max_time",
        "remove_invalid_values",
        # Caches and compiling
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "low_memory",
        "prefill_chunk_size",
        "compile_config",
        "disable_compile",
        "continuous_batching_config",
        # What is returned
        "return_dict_in_generate",
        "output_scores",
        "output_logits",
        "output_attentions",
        "output_hidden_states",
        # Speculative decoding
        "is_assistant",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "assistant_confidence_threshold",
        "assistant_lookbehind",
        "target_lookbehind",
        "assistant_early_exit",
        "assistant_ensemble_weight",
        "use_mtp",
        "speculation_type",
    }
)
# Most settings that we lack do nothing when they are 0, False or empty. These do nothing at another value.
_NEUTRAL = {"typical_p": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
# transformers ignores these in a generation_config, so we don't apply them either.
_NEVER_FROM_MODEL = frozenset(
    {"seed", "adapter", "logprobs", "prompt_logprobs", "logits_processor", "stopping_criteria"}
)


def generation_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` for `options.resolve`."""
    usable = USER_OPTIONS - _IRRELEVANT - _NEVER_FROM_MODEL
    return {name: value for name, value in given_options(generation_config).items() if name in usable}


def lacking_settings(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that change transformers' tokens, and that we have no option for.

    transformers ignores the names that it doesn't know, so those are not listed.
    """
    known = remembered(set[str], ("generation settings",), _settings_of_transformers)
    unsupported = known - _IRRELEVANT - USER_OPTIONS - ALIASES.keys()
    lacking = {}
    for name, value in generation_config.items():
        if name in unsupported and value and value != _NEUTRAL.get(name):
            lacking[name] = value
    return lacking


def _settings_of_transformers() -> set[str]:
    from transformers import GenerationConfig

    return {name for name in vars(GenerationConfig()) if not name.startswith("_")}

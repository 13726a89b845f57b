"""A model's generation_config as default options."""

from collections.abc import Mapping
from typing import Any

from rayresume.inputs.options import ALIASES, USER_OPTIONS

# These say how transformers computes and what it returns, not which tokens come out.
_IRRELEVANT = frozenset(
    {
        *("bos_token_id", "pad_token_id", "transformers_version"),
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        *("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind", "assistant_early_exit", "assistant_ensemble_weight"),
        *("use_mtp", "speculation_type", "max_time", "remove_invalid_values"),
    }
)
# The value at which an option that we lack does nothing, if that is not 0, False or empty.
_NEUTRAL = {"typical_p": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
# transformers ignores these in a generation_config, so we don't apply them either.
_NEVER_FROM_MODEL = frozenset(
    {"seed", "adapter", "logprobs", "prompt_logprobs", "logits_processor", "stopping_criteria"}
)


def generation_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` for `options.resolve`."""
    named = {ALIASES.get(name, name): value for name, value in generation_config.items() if value is not None}
    ours = USER_OPTIONS - _IRRELEVANT - _NEVER_FROM_MODEL
    return {name: value for name, value in named.items() if name in ours}


def lacking_settings(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change transformers' tokens, and that we have no option for. It ignores names that it doesn't know."""
    from transformers import GenerationConfig

    theirs = vars(GenerationConfig()).keys() - _IRRELEVANT - USER_OPTIONS - ALIASES.keys()
    return {
        name: value
        for name, value in generation_config.items()
        if name in theirs and not name.startswith("_") and value and value != _NEUTRAL.get(name)
    }

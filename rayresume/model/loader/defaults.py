"""A model's generation_config as default options."""

import logging
from collections.abc import Mapping
from typing import Any

from rayresume.core.options import ALIASES, Options

logger = logging.getLogger("rayresume")

# These say how transformers computes and what it returns, not which tokens come out.
_IRRELEVANT = frozenset(
    {
        *("bos_token_id", "pad_token_id", "transformers_version"),
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        *("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind"),
    }
)
# The value at which an option that we lack does nothing, if that is not 0, False or empty.
_NEUTRAL = {"typical_p": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
# transformers ignores these in a generation_config, so we don't apply them either.
_NEVER_FROM_MODEL = frozenset(
    {"seed", "adapter", "logprobs", "prompt_logprobs", "logits_processor", "stopping_criteria"}
)


def generation_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` for `options.resolve`, with a warning for each setting that would be lost."""
    defaults, lost = {}, []
    for given, value in generation_config.items():
        name = ALIASES.get(given, given)
        if value is None or name in _IRRELEVANT or name.startswith("_"):
            continue
        if name in Options.model_fields and name not in _NEVER_FROM_MODEL:
            defaults[name] = value
        elif value != _NEUTRAL[name] if name in _NEUTRAL else value:
            lost.append(f"{name}={value!r:.80}")
    if lost:
        logger.warning(
            "The model's generation_config sets %s, which rayresume does not apply, so its text may differ from "
            "transformers'. pipe.as_transformers() applies every option that transformers has.",
            ", ".join(lost),
        )
    return defaults

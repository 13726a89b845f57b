"""Resolves a request's options from the model's defaults and what the caller gave."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rayresume.core.options import CONSTRAINTS, Options
from rayresume.core.rules import CURRENT_RULES, edition
from rayresume.core.validation import suggestion, validated
from rayresume.errors import UsageError

NEUTRAL_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}  # at these values, the filters keep every token
# The first rules ignored these options in a model's generation_config.
LATER_OPTIONS = ("renormalize_logits", "encoder_no_repeat_ngram_size")
ALIASES = {"stop_strings": "stop"}
USER_OPTIONS = Options.model_fields.keys() - {"rules"}


def check_names(names: Iterable[str], others: Iterable[str] = ()) -> None:
    """Refuse an unknown option, suggesting the nearest of the options and `others`."""
    for name in names:
        if name not in USER_OPTIONS and name not in ALIASES:
            hint = suggestion(str(name), [*USER_OPTIONS, *others], cutoff=0.5)
            raise UsageError(f"Unknown option {name!r}.{hint}")


def given_options(layer: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, each under its own name and not under an alias."""
    return {ALIASES.get(name, name): value for name, value in layer.items() if value is not None}


def resolve(defaults: Mapping[str, Any], *layers: Mapping[str, Any], rules: int = CURRENT_RULES) -> Options:
    """Each of `layers` overrides those before it, and the model's `defaults`. None leaves an option as it was."""
    merged = dict(defaults) if edition(rules).follows_generation_config else _without(defaults, LATER_OPTIONS)
    asked: dict[str, Any] = {}  # what the layers set, without the model's defaults
    for layer in layers:
        check_names(layer)
        given = given_options(layer)
        if "temperature" in given:
            given.setdefault("do_sample", True)
        # A layer's length limit or constraint also replaces an earlier one of another name.
        if "max_length" in given and "max_new_tokens" not in given:
            merged.pop("max_new_tokens", None)
        if given.keys() & CONSTRAINTS:
            merged = _without(merged, CONSTRAINTS)
        merged |= given
        asked |= given
    if edition(rules).filters_turn_sampling_on and "do_sample" not in asked and _has_filter(asked):
        merged["do_sample"] = True
    if _equals_number(merged.get("temperature"), 0):
        merged |= {"do_sample": False, "temperature": 1.0}
    return validated(Options, merged)


def _without(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _has_filter(options: Mapping[str, Any]) -> bool:
    """Whether the options narrow the tokens to sample from. A caller who does that wants sampling."""
    for name, neutral in NEUTRAL_FILTERS.items():
        if name in options and not _equals_number(options[name], neutral):
            return True
    return False


def _equals_number(value: Any, number: float) -> bool:
    """`value` is not validated yet, so it may be a number written as text, or anything else."""
    try:
        return not isinstance(value, bool) and float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False

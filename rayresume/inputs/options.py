"""Resolves a request's options from the model's defaults and what the caller gave."""

from collections.abc import Iterable, Mapping
from typing import Any

from rayresume.core.options import CONSTRAINTS, Options
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES
from rayresume.core.validation import suggestion, validated
from rayresume.errors import UsageError

NEUTRAL_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}  # the values at which they keep every token
LATER_OPTIONS = ("renormalize_logits", "encoder_no_repeat_ngram_size")  # the first rules ignored a model's own
ALIASES = {"stop_strings": "stop"}
USER_OPTIONS = Options.model_fields.keys() - {"rules"}


def check_names(names: Iterable[str], others: Iterable[str] = ()) -> None:
    """Refuse an unknown option, suggesting the nearest of the options and `others`."""
    for name in names:
        if name not in USER_OPTIONS and name not in ALIASES:
            hint = suggestion(str(name), [*USER_OPTIONS, *others], cutoff=0.5)
            raise UsageError(f"Unknown option {name!r}.{hint}")


def _has_filter(options: Mapping[str, Any]) -> bool:
    """Whether they narrow what is sampled, which only makes sense if something is."""
    return any(not _is_number(options.get(name, neutral), neutral) for name, neutral in NEUTRAL_FILTERS.items())


def _is_number(value: Any, number: float) -> bool:
    try:
        return not isinstance(value, bool) and float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False


def resolve(defaults: Mapping[str, Any], *layers: Mapping[str, Any], rules: int = CURRENT_RULES) -> Options:
    """Each of `layers` overrides those before it, and the model's `defaults`. None leaves an option as it was."""
    merged = dict(defaults)
    if rules == FIRST_RULES:
        merged = {name: value for name, value in merged.items() if name not in LATER_OPTIONS}
    asked: dict[str, Any] = {}  # by the layers
    for layer in layers:
        check_names(layer)
        given = {ALIASES.get(name, name): value for name, value in layer.items() if value is not None}
        if "temperature" in given:
            given.setdefault("do_sample", True)
        if "max_length" in given and "max_new_tokens" not in given:
            merged.pop("max_new_tokens", None)
        if given.keys() & CONSTRAINTS:
            merged = {name: value for name, value in merged.items() if name not in CONSTRAINTS}
        merged |= given
        asked |= given
    if rules > FIRST_RULES and "do_sample" not in asked and _has_filter(asked):
        merged["do_sample"] = True
    if _is_number(merged.get("temperature"), 0):
        merged |= {"do_sample": False, "temperature": 1.0}
    return validated(Options, merged)

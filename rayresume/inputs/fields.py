"""Checks the options and prompts that arrive as data, in a file's row or a request's body, one field at a time."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from rayresume.core.options import Options
from rayresume.core.validation import FieldError, invalid, suggestion, validated
from rayresume.inputs.options import ALIASES, USER_OPTIONS

# JSON can't carry functions or raw logits.
OPTION_NAMES = frozenset({*USER_OPTIONS, *ALIASES} - {"logits_processor", "stopping_criteria", "output_logits"})
# The names that vLLM's and Triton's clients use
CLIENT_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop_words": "stop"}
ROLES = ("system", "developer", "user", "assistant", "tool")


def checked_option(name: str, value: Any, others: Iterable[str] = ()) -> Any:
    """The value, converted if it is a number written as text. `others` are further names to suggest."""
    if name not in OPTION_NAMES:
        raise FieldError(f"Unsupported field {name!r:.80}.{suggestion(name, [*OPTION_NAMES, *others])}", name)
    return _checked(name, ALIASES.get(name, name), value)


def client_options(fields: Mapping[str, Any], others: Iterable[str] = ()) -> dict[str, Any]:
    """The options that a body's fields stand for, which may be written as vLLM's or Triton's clients do."""
    options = {}
    for name, value in fields.items():
        is_empty_word_list = name in ("bad_words", "stop_words") and value in ("", [], [""])
        if value is None or is_empty_word_list:
            continue
        if name == "top_k" and value == -1:  # this is how vLLM turns the filter off
            value = 0
        if name in CLIENT_NAMES:
            options[CLIENT_NAMES[name]] = _checked(name, CLIENT_NAMES[name], value)
        else:
            options[name] = checked_option(name, value, others)
    return options


def _checked(name: str, option: str, value: Any) -> Any:
    """Validate `value` as `option`. An error names the field as the client wrote it, which is `name`."""
    model = validated(_model_of(name, option), {name: value})
    converted = getattr(model, name)
    return converted if isinstance(converted, int | float) else value


def checked_prompt(name: str, value: Any) -> Any:
    """The value, if it has the form of a prompt. Its length and token ids are checked at admission."""
    item_types = set(map(type, value)) if isinstance(value, list) else None
    if item_types == {dict}:
        return [with_plain_role(message) for message in value]
    if name == "messages":
        raise invalid(name, value, "expected a list of messages")
    if isinstance(value, str) or item_types == {int}:
        return value
    raise invalid(name, value, "expected text or token ids")


def with_plain_role(message: dict[str, Any]) -> dict[str, Any]:
    """The message with a known role in lower case.

    A chat template would silently copy the role "User" into the prompt, or drop its message.
    """
    role = str(message.get("role")).strip().lower()
    return message | {"role": role} if role in ROLES else message


@cache
def _model_of(name: str, option: str) -> type[BaseModel]:
    """A model whose one field, `name`, has the type of `option`."""
    field: Any = {name: (Options.model_fields[option].rebuild_annotation(), ...)}
    return create_model(name, __config__=Options.model_config, **field)

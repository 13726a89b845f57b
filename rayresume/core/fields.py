"""Options that arrive as data, in a file's row or a request's body, checked one by one."""

import difflib
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rayresume.core.options import ALIASES, Options
from rayresume.errors import UsageError

# JSON carries neither code nor raw logits.
OPTION_NAMES = frozenset({*Options.model_fields, *ALIASES} - {"logits_processor", "stopping_criteria", "output_logits"})
ROLES = ("system", "developer", "user", "assistant", "tool")


class FieldError(UsageError):
    """A value that can't be used, with the name of the field that held it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def checked_option(name: str, value: Any, others: Iterable[str] = ()) -> Any:
    """The value, converted if it is a number written as text. `others` are further names to suggest."""
    if name not in OPTION_NAMES:
        raise FieldError(f"Unsupported field {name!r:.80}.{suggestion(name, [*OPTION_NAMES, *others])}", name)
    try:
        converted = _adapter(ALIASES.get(name, name)).validate_python(value)
    except ValidationError as error:
        raise invalid(name, value, error.errors()[0]["msg"]) from None
    return converted if isinstance(converted, int | float) else value


def checked_prompt(name: str, value: Any) -> Any:
    """The value, if it has the form of a prompt. What only the model can judge is left to it."""
    kinds = set(map(type, value)) if isinstance(value, list) else None
    if kinds == {dict}:
        return [_with_plain_role(message) for message in value]
    if name != "messages" and (isinstance(value, str) or kinds == {int}):
        return value
    raise invalid(name, value, "expected a list of messages" if name == "messages" else "expected text or token ids")


def _with_plain_role(message: dict[str, Any]) -> dict[str, Any]:
    """A chat template would copy "User" into the prompt, or drop the message, without complaint."""
    role = str(message.get("role")).strip().lower()
    return message | {"role": role} if role in ROLES else message


def invalid(name: str, value: Any, reason: str) -> FieldError:
    return FieldError(f"Invalid {name}={value!r:.80}: {reason.removeprefix('Value error, ')}.", name)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Options.model_fields[name].rebuild_annotation(), config=ConfigDict(allow_inf_nan=False))

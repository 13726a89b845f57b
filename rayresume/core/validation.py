"""Errors that name the field at fault, and the one translation of pydantic's errors into them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rayresume.errors import UsageError

M = TypeVar("M", bound=BaseModel)


class FieldError(UsageError):
    """A value that can't be used, with the name of the field that held it.

    `others` are the fields that it conflicts with. A change to one of them would also end the error.
    """

    def __init__(self, message: str, field: str | None = None, others: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.field = field
        self.others = others


def invalid(name: str, value: Any, reason: str) -> FieldError:
    """The error for a field's value. It quotes at most 80 characters of the value."""
    return FieldError(f"Invalid {name}={value!r:.80}: {reason}.", name)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, with the known name that is most like `name`. It is empty if none is."""
    nearest = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def validated(model: type[M], data: Mapping[str, Any]) -> M:
    """Make a model from `data`, or raise `FieldError` for the first problem.

    The value of a field with `repr=False` is never quoted.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
    # This is outside the `except`, so that pydantic's error, which quotes the values, is not chained to ours.
    raise _translated(problem, model, data)


def _translated(problem: Mapping[str, Any], model: type[BaseModel], data: Mapping[str, Any]) -> FieldError:
    """One of pydantic's errors as a `FieldError`."""
    location = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    if not location:  # it comes from a check of the whole model, which wrote its own message
        return cause if isinstance(cause, FieldError) else FieldError(problem["msg"])

    if problem["type"] == "missing" and isinstance(location[-1], str):
        name = _path(location)
        return FieldError(f"The field {name} is required.", name)

    name, value = _field_at(location, data)
    if problem["type"] == "extra_forbidden":
        return FieldError(f"Unsupported field {name!r:.80}.{suggestion(name, model.model_fields)}", name)

    reason = str(cause or problem["msg"])
    field = model.model_fields.get(str(location[0]))
    if field and not field.repr:
        return FieldError(f"Invalid {name}: {reason}.", name)
    return invalid(name, value, reason)


def _field_at(location: Sequence[int | str], data: Any) -> tuple[str, Any]:
    """The path of the innermost named field on the way to a location, and that field's value.

    Pydantic's locations also name the members of a union, which are not in the data. The search stops at the first.
    """
    field_path = ""
    field_value = data
    value = data
    for depth, part in enumerate(location):
        is_key = isinstance(part, str) and isinstance(value, Mapping) and part in value
        is_index = isinstance(part, int) and isinstance(value, list) and part < len(value)
        if not (is_key or is_index):
            break
        value = value[part]
        if is_key:
            field_path = _path(location[: depth + 1])
            field_value = value
    return field_path, field_value


def _path(location: Sequence[int | str]) -> str:
    """A location as users write it, such as `messages[1].role`."""
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in location]
    return "".join(parts).removeprefix(".")

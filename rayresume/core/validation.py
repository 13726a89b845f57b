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
    return FieldError(f"Invalid {name}={value!r:.80}: {reason}.", name)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def validated(model: type[M], data: Mapping[str, Any]) -> M:
    """Raises `FieldError` for the first problem. The value of a field with `repr=False` is never quoted."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
    location, cause = problem["loc"], problem.get("ctx", {}).get("error")
    if not location:  # a check of the whole model, which wrote its own message
        raise cause if isinstance(cause, FieldError) else FieldError(problem["msg"])
    name, value = _field_at(location, data)
    reason = str(cause or problem["msg"])
    if problem["type"] == "missing" and isinstance(location[-1], str):
        name = "".join(map(_path_part, location))[1:]
        raise FieldError(f"The field {name} is required.", name)
    if problem["type"] == "extra_forbidden":
        raise FieldError(f"Unsupported field {name!r:.80}.{suggestion(name, model.model_fields)}", name)
    if (field := model.model_fields.get(str(location[0]))) and not field.repr:
        raise FieldError(f"Invalid {name}: {reason}.", name)
    raise invalid(name, value, reason)


def _field_at(location: Sequence[int | str], value: Any) -> tuple[str, Any]:
    """The innermost named field, such as `messages[1].role`, and its value. A location also names union members."""
    path, found = "", ("", value)
    for part in location:
        if isinstance(part, str) and isinstance(value, Mapping) and part in value:
            found = (path + _path_part(part))[1:], value[part]
        elif not (isinstance(part, int) and isinstance(value, list) and part < len(value)):
            break
        path, value = path + _path_part(part), value[part]
    return found


def _path_part(part: int | str) -> str:
    return f"[{part}]" if isinstance(part, int) else f".{part}"

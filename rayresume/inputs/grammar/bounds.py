"""Moves a schema's bounds on numbers inwards, to where llguidance enforces them correctly."""

from decimal import Context, Decimal
from typing import Any

from rayresume.core.request import Json
from rayresume.inputs.grammar.json_schema import BOUND_SIDES, MAX_INTEGER

EXACT_DIGITS = Context(prec=15)  # llguidance may misread the last digit of a longer number
NEAREST_TO_ZERO = 1e-20


def rewrite_bounds(schema: Json) -> None:
    for inclusive, exclusive, inwards in BOUND_SIDES:
        if schema.get(exclusive) is True and inclusive in schema:  # as draft 4 and OpenAPI 3.0 write it
            schema[exclusive] = schema.pop(inclusive)
        _clamp(schema, inclusive, inwards)
        _clamp(schema, exclusive, inwards)
        _make_inclusive(schema, inclusive, exclusive, inwards)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # a bool is not one


def _clamp(schema: Json, keyword: str, inwards: int) -> None:
    """Clamp a float bound that lies beyond ±2**53, such as the largest float. llguidance would refuse it."""
    bound = schema.get(keyword)
    if isinstance(bound, float) and bound * inwards < -MAX_INTEGER:
        schema[keyword] = -inwards * MAX_INTEGER


def _make_inclusive(schema: Json, inclusive: str, exclusive: str, inwards: int) -> None:
    """Replace an exclusive bound by the nearest number that it allows, if the range leads away from zero.

    In such a range, llguidance may write the exclusive bound itself: 0 for (0, 0.5].
    """
    if not _is_number(schema.get(exclusive)):
        return
    distance = schema[exclusive] * inwards  # from zero
    if not 0 <= distance <= MAX_INTEGER:
        return
    del schema[exclusive]
    next_number = EXACT_DIGITS.next_plus(Decimal(repr(distance)))
    distance = max(float(next_number), NEAREST_TO_ZERO)
    if _is_number(schema.get(inclusive)):
        distance = max(distance, schema[inclusive] * inwards)
    schema[inclusive] = distance * inwards

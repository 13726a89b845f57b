"""Checks JSON text against a user's own schema, with jsonschema.

Some of the library's keywords are replaced here, because its own would fail valid values, or take exponential time.
"""

import calendar
import decimal
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import attrs
from jsonschema import Draft4Validator, Draft201909Validator, Draft202012Validator, FormatChecker, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry

from rayresume.core.request import Json
from rayresume.inputs.grammar.patterns import matches

log = logging.getLogger("rayresume")

Errors = Iterator[ValidationError]

LONG_DIVISION = decimal.Context(prec=10_000)
LAST_MINUTE = 24 * 60 - 1
DATE = re.compile(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)", re.ASCII)
TIME = re.compile(r"([01]\d|2[0-3]):([0-5]\d):([0-5]\d|60)(?:\.\d+)?(?:[zZ]|([+-])([01]\d|2[0-3]):([0-5]\d))", re.ASCII)
# Only the formats that need no optional package are checked, so that every machine gives the same answer.
FORMATS = FormatChecker(["ipv4", "ipv6", "uuid"])

# During one check, this has the first error message for each value under each `$ref`, or None if the value is valid.
# The key is the `id` of the schema that has the `$ref`, and the `id` of the value.
_verdicts: ContextVar[dict[tuple[int, int], str | None]] = ContextVar("verdicts")


class Number(decimal.Decimal):
    """A number exactly as it was written. As floats, 0.3 is no multiple of 0.1."""

    def __repr__(self) -> str:
        return str(self)


class RepeatedNameError(ValueError):
    """A JSON object has two members of one name."""


def problem(text: str, schema: str) -> str | None:
    """Why the text is not valid under the schema. None if it is valid, or if that can't be decided."""
    _verdicts.set({})
    try:
        value = json.loads(text, parse_float=Number, parse_int=Number, object_pairs_hook=_object)
        error = next(_validator(schema).iter_errors(value), None)
    except RepeatedNameError as repeated:
        return f"an object repeats the name {repeated.args[0]!r:.80}"
    except json.JSONDecodeError as malformed:
        return f"it is not JSON: {malformed}"
    except Exception:
        # The value is too deep or too large for Python, or the schema has a mistake in a part that llguidance did not
        # read. The grammar has allowed the value, and an exception here would stop the whole run.
        log.debug("An output could not be checked against its schema.", exc_info=True)
        return None
    if error is None:
        return None
    return f"{error.json_path:.200} breaks {error.validator or 'the schema'}: {error.message:.200}"


def _object(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        most_repeated, _ = counts.most_common(1)[0]
        raise RepeatedNameError(most_repeated)
    return value


@lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    schema = json.loads(text, parse_float=Number)
    draft = validator_for(schema, default=Draft202012Validator)
    validator_class = _adapted(draft)
    return validator_class(schema, registry=Registry(), format_checker=FORMATS)  # an empty registry fetches nothing


@cache
def _adapted(draft: Any) -> Any:
    """The validator class of a draft, with our keywords."""
    keywords = {
        "$ref": _reference,
        "additionalProperties": _additional_properties,
        "enum": _enum,
        "exclusiveMaximum": partial(_exclusive, "exclusiveMaximum", "maximum"),
        "exclusiveMinimum": partial(_exclusive, "exclusiveMinimum", "minimum"),
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "unevaluatedProperties": lambda *_: (),  # the library's uses `re`, and no grammar allows this keyword
    }
    if draft is Draft202012Validator:
        keywords |= {"items": _items, "additionalItems": _additional_items}
    adapted = extend(draft, keywords, type_checker=draft.TYPE_CHECKER.redefine("integer", _is_integer))
    # The library's own `evolve` goes back to the library's class wherever it meets `$schema`.
    adapted.evolve = attrs.evolve
    return adapted


# Numbers


def _is_integer(_: Any, value: Any) -> bool:
    return isinstance(value, Number) and value == value.to_integral_value()


def _multiple_of(validator: Any, step: Any, value: Any, schema: Json) -> Errors:
    if isinstance(value, Number) and LONG_DIVISION.remainder(value, step):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _exclusive(keyword: str, inclusive: str, validator: Any, bound: Any, value: Any, schema: Json) -> Errors:
    """An exclusive bound is a number. But in draft 4 and OpenAPI 3.0, it is a flag on the inclusive keyword."""
    if not isinstance(bound, bool):
        yield from Draft202012Validator.VALIDATORS[keyword](validator, bound, value, schema)
    elif inclusive in schema:
        yield from Draft4Validator.VALIDATORS[inclusive](validator, schema[inclusive], value, schema)


# Listed values and strings


def _enum(validator: Any, values: list[Any], value: Any, schema: Json) -> Errors:
    """The library's comparison is too slow for thousands of values, so Python's `==` first picks the candidates.

    The library still has the last word, because Python takes true for 1.
    """
    candidates = [listed for listed in values if listed == value]
    if any(Draft202012Validator.VALIDATORS["enum"](validator, candidates, value, schema)):
        yield ValidationError(f"{value!r:.80} is not listed")


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and matches(pattern, value) is False:
        yield ValidationError(f"{value!r:.80} does not match {pattern!r}")


@FORMATS.checks("date")
def _is_date(value: Any) -> bool:
    if not isinstance(value, str):
        return True
    match = DATE.fullmatch(value)
    if not match:
        return False
    year, month, day = map(int, match.groups())
    _, days = calendar.monthrange(year, month)
    return 1 <= day <= days


@FORMATS.checks("time")
def _is_time(value: Any) -> bool:
    if not isinstance(value, str):
        return True
    match = TIME.fullmatch(value)
    if not match:
        return False
    hour, minute, second, sign, zone_hours, zone_minutes = match.groups("0")
    if second != "60":
        return True
    zone_offset = 60 * int(zone_hours) + int(zone_minutes)
    if sign == "-":
        zone_offset = -zone_offset
    minute_in_utc = 60 * int(hour) + int(minute) - zone_offset
    return minute_in_utc % (24 * 60) == LAST_MINUTE  # only that minute can have a leap second


@FORMATS.checks("date-time")
def _is_date_time(value: Any) -> bool:
    if not isinstance(value, str):
        return True
    date, _, time = value.upper().partition("T")
    return _is_date(date) and _is_time(time)


# Objects and arrays


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    for pattern, subschema in patterns.items():
        for name, member in value.items():
            if matches(pattern, name):
                yield from validator.descend(member, subschema, path=name)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    for name, member in value.items():
        if not _is_additional(name, schema):
            continue
        if subschema is False:
            yield ValidationError(f"the name {name!r:.80} is not allowed")
        else:
            yield from validator.descend(member, subschema, path=name)


def _is_additional(name: str, schema: Json) -> bool:
    if name in schema.get("properties", ()):
        return False
    return all(matches(pattern, name) is False for pattern in schema.get("patternProperties", ()))


def _items(validator: Any, items: Any, value: Any, schema: Json) -> Errors:
    """Older drafts write a tuple as a list under `items`, and llguidance takes that in any draft."""
    draft = Draft201909Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


def _additional_items(validator: Any, subschema: Any, value: Any, schema: Json) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft201909Validator.VALIDATORS["additionalItems"](validator, subschema, value, schema)


def _reference(validator: Any, reference: str, value: Any, schema: Json) -> Errors:
    """Follow a reference only once for each value. Otherwise each level of a recursive union multiplies the work."""
    verdicts = _verdicts.get()
    key = (id(schema), id(value))
    if key not in verdicts:
        error = next(Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, schema), None)
        verdicts[key] = error.message if error else None
        if error:
            yield error
    elif verdicts[key]:
        yield ValidationError(verdicts[key])

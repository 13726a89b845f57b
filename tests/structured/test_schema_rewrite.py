"""What a schema's grammar allows, byte by byte. zod_schemas.json has what `z.toJSONSchema` of zod 4.6 writes."""

import datetime
import enum
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from rayresume import RayResumeError
from rayresume.core.options import Options
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES
from rayresume.inputs.grammar.grammar import grammar_of
from rayresume.outputs.schema_validator import problem

BYTES = LLTokenizer("byte")
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())


def compiled(schema=None, rules=CURRENT_RULES, **options):
    matcher = LLMatcher(BYTES, grammar_of(Options(json_schema=schema, rules=rules, **options)), log_level=0)
    assert not matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    tokens = list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walk(matcher, chance):
    """A random output, or None if it is too long. Each walk favours a few bytes, and so reaches the corners."""
    matcher = matcher.deep_copy()
    weights = np.array([chance.random() ** 4 + 1e-4 for _ in range(256)])
    weights[128:] /= 20
    weights[chance.sample(list(b"0269\\u"), 2)] = 10
    weights[list(b'"]}@.b')] = 2
    written = bytearray()
    while len(written) < 200 and not matcher.is_stopped():
        if matcher.is_accepting() and chance.random() < 0.3:
            break
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:256]
        (byte,) = chance.choices(range(256), cum_weights=np.cumsum(allowed * weights))
        matcher.consume_token(byte)
        written.append(byte)
    return written.decode() if matcher.is_accepting() else None


def outputs(schema):
    matcher = compiled(schema)
    chance = random.Random(0)
    walks = [walk(matcher, chance) for _ in range(50)]
    texts = [text for text in walks if text]
    assert len(texts) >= 5
    return texts


def string(**keywords):
    return {"type": "string", **keywords}


def record(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}, **keywords}


OPEN = {"properties": {"a": {"type": "null"}}, "additionalProperties": True}
GAPS = [  # a schema, a text that is not valid, and a near one that is
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.001"),
    ({"type": "number", "minimum": 3, "exclusiveMinimum": True, "maximum": 3.5}, "3", "3.1"),
    ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0", "-0.1"),
    ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, "-1", "-1.01"),
    ({"type": "number", "exclusiveMinimum": 1}, "1.00000000000000000001", "1.000000001"),  # as a float it is 1
    ({"type": "integer", "exclusiveMinimum": 2**53}, str(2**53), str(2**54)),
    (string(format="date-time"), '"2024-01-01T10:00:60Z"', '"2024-01-01T10:00:59.5+01:00"'),
    (string(format="time"), '"10:00:60Z"', '"10:00:59Z"'),
    (string(format="date", pattern="^19"), '"1900-02-29"', '"1904-02-29"'),
    (string(format="date"), '"0000-01-01"', '"0001-01-01"'),
    (string(format="hostname"), f'"{"a." * 127}a"', f'"{"a." * 126}a"'),
    (string(pattern='^[^"]+$'), r'"a\""', r'"a\\\n"'),
    (string(pattern=r"^\[[^\\/]+\]$"), r'"[a\\]"', r'"[a\"]"'),
    ({"patternProperties": {'^[^"]$': {}}, "additionalProperties": False}, r'{"\"": 1}', '{"a": 1}'),
    (OPEN, r'{"\u0061": 1}', r'{"a": null, "b\n": 1}'),
    (OPEN, r'{"a": null, "\u0061": null}', '{"a": null}'),
]


@pytest.mark.parametrize(("schema", "invalid", "valid"), GAPS)
def test_a_gap_is_closed(schema, invalid, valid):
    matcher = compiled(schema)
    assert accepts(matcher, valid) and not accepts(matcher, invalid)


@pytest.mark.parametrize(("schema", "invalid", "valid"), GAPS)
def test_a_request_under_the_first_rules_can_go_on_from_what_it_has_written(schema, invalid, valid):
    assert accepts(compiled(schema, FIRST_RULES), invalid)


def test_dates_are_those_of_the_calendar():
    matcher = compiled(string(format="date"))
    days = [(year, 2, 29) for year in range(1, 2500)] + list(itertools.product([2023], range(14), range(33)))
    for year, month, day in days:
        try:
            is_real = bool(datetime.date(year, month, day))
        except ValueError:
            is_real = False
        assert accepts(matcher, f'"{year:04}-{month:02}-{day:02}"') == is_real


def test_no_number_is_outside_its_bounds():
    texts = [sign + whole + part for sign in ("", "-") for whole in "012" for part in ("", ".0", ".01", ".5", ".50")]
    bounds = itertools.combinations([-2, -1.5, -1, -0.5, 0, 0.01, 0.5, 1, 1.5], 2)
    sides = itertools.product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
    count = 0
    for values, keywords in itertools.product(bounds, list(sides)):
        schema = {"type": "number", **dict(zip(keywords, values, strict=True))}
        matcher = compiled(schema)
        for text in texts:
            if accepts(matcher, text):
                assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
                count += 1
    assert count > 500


def test_a_control_character_that_the_schema_asks_for_can_be_written():
    schema = {"properties": {"a": {"const": "\x1b"}}, "additionalProperties": True}
    assert accepts(compiled(schema), r'{"a": "\u001b"}')


def test_a_rewritten_format_leaves_other_objects_closed():
    matcher = compiled({"properties": {"day": string(format="date", pattern="^2"), "tags": record({"maxLength": 1})}})
    assert accepts(matcher, '{"tags": {"x": null}}') and not accepts(matcher, '{"other": 1}')


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_writes_is_taken_and_enforced(name):
    schema = ZOD[name]
    for text in outputs(schema):
        cause = problem(text, json.dumps(schema))
        assert cause is None or "repeats the name" in cause
        if "pattern" in schema:  # the check passes over look-around
            assert re.search(schema["pattern"], json.loads(text))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@pytest.mark.parametrize(
    "kind",
    [
        dict[Colour, bool],
        dict[Literal["a", "b"], bool],
        dict[uuid.UUID, bool],
        dict[datetime.date, bool],
        dict[pydantic.constr(min_length=1, max_length=3), bool],
        datetime.datetime,
        pydantic.UUID7,
        pydantic.Base64Bytes,
        pydantic.Base64UrlBytes,
        pydantic.IPvAnyAddress,
        pydantic.confloat(gt=0, le=1e30),
    ],
)
def test_pydantic_reads_what_is_written_under_its_schema(kind):
    adapter = pydantic.TypeAdapter(kind)
    values = [adapter.validate_json(text) for text in outputs(adapter.json_schema())]
    assert any(values)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), '"-1.50"', '"-."'),  # pydantic's Decimal
        ({"$schema": "http://json-schema.org/schema#", "type": "null"}, "null", "1"),
        (string(format="fraction"), '"-1/3"', '"1/0"'),
        ({"type": "array", "uniqueItems": False}, "[1, 1]", "1"),
    ],
)
def test_other_ordinary_schemas(schema, valid, invalid):
    matcher = compiled(schema)
    assert accepts(matcher, valid) and not accepts(matcher, invalid)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (record(string()), [[], ["", "é"]], []),
        (record({"enum": ["a", "b", 1]}), [["a"], ["a", "b"]], [["c"], ["1"], ["a", "a"]]),
        (record({"enum": ["a", "b"]}, required=["a", "b"]), [["a", "b"]], [["a"]]),
        (record({"enum": ["a", "bb"], "minLength": 2}), [["bb"]], [["a"]]),
        (record({"pattern": "^x"}), [["x", "xy"]], [["yx"]]),
        (record({"minLength": 2, "maxLength": 3}), [["ab", "a\n😀"]], [["a"], ["abcd"]]),
        (record({"pattern": "^[a-c]+$", "maxLength": 2}), [["a", "bc"]], [[""], ["abc"], ["d"]]),
        (record({"anyOf": [{"const": "a"}, {"pattern": "^x$"}, {"pattern": "y$"}]}), [["a", "x", "zy"]], [["xz"]]),
        (record({"$ref": "#/$defs/A"}, **{"$defs": {"A": {"const": "a"}}}), [["a"]], [["b"]]),
        (record({"maxLength": 1}, properties={"a": {}, "bb": {}}), [["a", "c"]], [["bb"]]),
    ],
)
def test_property_names(schema, valid, invalid):
    matcher = compiled(schema)
    for names in valid + invalid:
        text = "{" + ", ".join(f"{json.dumps(name, ensure_ascii=False)}: null" for name in names) + "}"
        assert accepts(matcher, text) == (names in valid), text


def test_property_names_leave_the_values_to_their_own_schema():
    for names in (string(), {"const": "a"}, {"pattern": "a"}):
        matcher = compiled(record(names, additionalProperties={"$ref": "#"}))
        assert accepts(matcher, '{"a": {"a": {}}}') and not accepts(matcher, '{"a": {"a": 1}}')


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"type": "integer", "enum": [1]}, "it allows no string"),
        ({"not": {"const": "a"}}, "it has not"),
        ({"pattern": "^a.b", "maxLength": 5}, "Write the length into the pattern"),
        ({"format": "uri"}, "the format 'uri'"),
        ({"maxLength": "3"}, "maxLength is not valid"),
        ({"$ref": "#/propertyNames"}, "not a path within the schema"),
        ({"$ref": "#/$defs/A", "maxLength": 1}, "beside"),
        ({"$ref": "#/$defs/A"}, "refers to itself"),
    ],
)
def test_property_names_that_no_grammar_enforces_are_refused(names, cause):
    with pytest.raises(RayResumeError, match=f"propertyNames can't be enforced: .*{cause}"):
        compiled(record(names, **{"$defs": {"A": {"$ref": "#/$defs/A"}}}))


def test_references_to_names_cannot_multiply_a_schemas_size():
    schema = {"anyOf": [record({"$ref": "#/$defs/A"})] * 100, "$defs": {"A": {"const": "a" * 10_000}}}
    with pytest.raises(RayResumeError, match="over 262,144 characters"):
        compiled(schema)


def calling(parameters, **function):
    return {"tools": [{"name": "f", "parameters": parameters, **function}], "tool_choice": "f"}


def test_a_tool_may_take_a_record_of_anything():
    matcher = compiled(**calling(record(string(), additionalProperties={})))
    assert accepts(matcher, '[{"name": "f", "arguments": {"a": 1}}]')


def test_annotations_do_not_count_towards_the_size():
    long = "x" * 140_000
    field = {"const": {"title": "a"}, "title": long, "description": long, "examples": [long]}
    schema = {"properties": {"description": field}, "required": ["description"]}
    value = '{"description": {"title": "a"}}'
    assert accepts(compiled(schema), value)
    assert accepts(compiled(**calling(schema, description=long)), f'[{{"name": "f", "arguments": {value}}}]')
    for options in ({"schema": {"const": long}}, calling({"const": long})):
        with pytest.raises(RayResumeError, match=r"without its annotations, it has .* the limit is 131,072"):
            compiled(**options)
    with pytest.raises(RayResumeError, match="the limit is 1,048,576"):
        compiled({"description": long * 8})

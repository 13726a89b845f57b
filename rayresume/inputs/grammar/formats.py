"""Replaces the string formats and patterns that llguidance lacks, or is too lax about, by patterns that it enforces."""

from rayresume.core.request import Json
from rayresume.inputs.grammar.json_schema import FREE_FORMATS, add_condition, members

YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"  # Python has no year 0
MULTIPLE_OF_4 = r"(?:0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = rf"(?:\d\d{MULTIPLE_OF_4}|{MULTIPLE_OF_4}00)"
MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{YEAR}-{MONTH_AND_DAY}|{LEAP_YEAR}-02-29)"
HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{HOUR_AND_MINUTE})"  # with no leap second
OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"
HEX = "[0-9a-fA-F]"
MAX_HOSTNAME = 253


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}{{2}}[AEIMQUYcgkosw048]=|{letter}[AQgw]==)?"


def _uuid(version: int) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"


# llguidance's own versions of these formats allow 29 February of any year, and second 60 of any minute.
CORRECTED = {"date": DATE, "time": TIME, "date-time": f"{DATE}[tT]{TIME}"}
# llguidance lacks these formats, which are pydantic's and OpenAPI's.
ADDED = {
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "fraction": r"-?\d+(?:/[1-9]\d*)?",
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
}
# llguidance has these too, but can't apply a format to the names of properties.
FOR_NAMES = {"uuid": f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}", "ipv4": IPV4}
FREE = (*FREE_FORMATS, "file-path", "directory-path")  # any string has these formats
# The formats that JSON Schema itself defines
STANDARD = (
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "idn-email",
    "hostname",
    "idn-hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uri-reference",
    "iri",
    "iri-reference",
    "uri-template",
    "uuid",
    "regex",
    "json-pointer",
    "relative-json-pointer",
)

# Common tools write these patterns with look-around, which llguidance lacks. Together with the format, each
# replacement matches only what the original does.
LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
ZOD_HOSTNAME = rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{{0,61}}[0-9a-zA-Z])?)*\.?$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
WITHOUT_LOOK_AROUND: dict[tuple[str | None, str], str] = {  # by format and pattern
    ("email", ZOD_EMAIL): r"^[\w'+.-]*[\w+-]@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}$",
    ("duration", ZOD_DURATION): "^P",
    ("hostname", ZOD_HOSTNAME): "^[a-zA-Z0-9]",
    (None, PYDANTIC_DECIMAL): r"^[+-]?\d+(?:\.\d+)?$",
}


def rewrite_format(schema: Json) -> None:
    """A format that is not known here stays as it is. If llguidance lacks it too, it refuses the schema."""
    _remove_look_around(schema)
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if name == "hostname":
        add_condition(schema, {"maxLength": MAX_HOSTNAME})
    elif name == "ipvanyaddress":
        del schema["format"]
        add_condition(schema, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    elif adds_nothing(schema):
        del schema["format"]
    elif name in CORRECTED or name in ADDED:
        del schema["format"]
        add_condition(schema, {"pattern": format_pattern(name)})


def adds_nothing(schema: Json) -> bool:
    """Whether the schema's format can be dropped.

    That is so if every string has the format, or if it is only some library's name for the pattern beside it.
    """
    if schema["format"] in FREE:
        return True
    parts = [schema, *members(schema, "allOf")]
    has_pattern = any(isinstance(part, dict) and "pattern" in part for part in parts)
    return has_pattern and schema["format"] not in STANDARD


def format_pattern(name: str) -> str | None:
    pattern = (CORRECTED | ADDED | FOR_NAMES).get(name)
    return f"^{pattern}$" if pattern else None


def _remove_look_around(schema: Json) -> None:
    for (format, pattern), replacement in WITHOUT_LOOK_AROUND.items():
        if schema.get("format") == format and schema.get("pattern") == pattern:
            schema["pattern"] = replacement

"""A row of an input, and the request that its fields ask for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rayresume.core.request import Json, Request
from rayresume.core.validation import invalid, suggestion
from rayresume.entrypoints.batch.reading.tables import OPTION_COLUMNS, misspelling, normal
from rayresume.entrypoints.openai import protocol as openai
from rayresume.errors import UsageError
from rayresume.inputs.admission import Admission
from rayresume.inputs.fields import OPTION_NAMES, checked_option, checked_prompt
from rayresume.inputs.options import USER_OPTIONS

MAX_ID = 1024
ENVELOPE = ("custom_id", "method", "url", "body")  # the fields of a row in OpenAI's shape
OPTIONS = {*OPTION_NAMES, *USER_OPTIONS}
PLAIN = ("id", "custom_id", "prompt", "messages")  # the fields of a plain row, beside its options


class RowPlace(NamedTuple):
    """Where a row is. Its file is known by a number or by its name within a folder, so moving it changes no output."""

    line: int  # from 1; in Parquet, the row's number
    file: str | None  # None if the input is one file

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"


class Rival(NamedTuple):
    """What a row knows about the other row that has the same id and keeps it."""

    place: RowPlace  # the other row's place
    fingerprint: str  # the fingerprint that this row would have if its id were not repeated


@dataclass(frozen=True, slots=True)
class Row:
    """One row of an input. It has either a `request` or an `error`."""

    index: int
    place: RowPlace
    id: str | int | None  # None if the row is too damaged to show it
    is_openai: bool
    request: Request | None = None
    error: str | None = None
    call: openai.ParsedBody | None = None  # the body of a row in OpenAI's shape
    fingerprint: str = ""  # a digest of what the row asks for
    rival: Rival | None = None

    @property
    def line(self) -> int:
        return self.place.line

    def with_option(self, name: str, value: Any) -> "Row":
        assert self.request is not None
        options = self.request.options | {name: value}
        return replace(self, request=Request(self.request.prompt, self.request.id, **options))

    def admission(self, prepare: Callable[[int, Request], Admission]) -> Admission:
        """The row's request, passed through `prepare`, or else its error."""
        source = {"fingerprint": self.fingerprint, "line": self.line, "file": self.place.file}
        if self.request:
            return prepare(self.index, self.request)._replace(source=source)
        id = self.index if self.id is None else self.id
        return Admission(number=self.index, id=id, prompt=[], error=self.error, source=source)


def is_openai(fields: Json) -> bool:
    if "prompt" in fields or "messages" in fields:
        return False
    return "body" in fields or "custom_id" in fields


def used_fields(row: Json) -> Json:
    """A JSON row without its extra keys. A key that is nearly one of ours stays, to fail the row with a hint."""
    known = ("id", *ENVELOPE) if is_openai(row) else PLAIN
    return {name: value for name, value in row.items() if normal(name) in known or name in OPTIONS or misspelling(name)}


def id_of(fields: Json) -> str | int | None:
    """The id that a row gives, if it gives one."""
    uses_custom_id = "custom_id" in fields and ("id" not in fields or is_openai(fields))
    name = "custom_id" if uses_custom_id else "id"
    id = fields.get(name)
    if isinstance(id, float) and id.is_integer() and abs(id) < 2**53:  # pandas writes 7.0 if any id is missing
        return int(id)
    if id is None or (type(id) is int and abs(id) < 2**63):
        return id
    # Text with a lone surrogate does not survive encoding.
    if isinstance(id, str) and len(id) <= MAX_ID and id.encode(errors="ignore").decode() == id:
        return id
    raise invalid(name, id, f"expected a 64-bit integer or text of at most {MAX_ID} characters")


def plain_request(fields: Json, id: str | int) -> Request:
    options = {}
    for key, value in fields.items():
        if key in PLAIN or value is None:
            continue
        name = OPTION_COLUMNS.get(key, key)  # This takes off the prefix "option.".
        if name in options:
            raise UsageError(f"The option {name!r} is given twice.")
        options[name] = checked_option(name, value, PLAIN)
    names = [name for name in ("prompt", "messages") if fields.get(name) is not None]
    if not names:
        raise UsageError("The row has no prompt or messages.")
    if len(names) > 1:
        raise UsageError("The row has both a prompt and messages.")
    return Request(checked_prompt(names[0], fields[names[0]]), id, **options)


def openai_call(fields: Json, job_options: Mapping[str, Any]) -> openai.ParsedBody:
    for name in fields:
        if name not in ("id", *ENVELOPE):
            raise UsageError(f"Unsupported field {name!r:.80} beside the body.{suggestion(name, ENVELOPE)}")
    method = fields.get("method") or "POST"
    if str(method).upper() != "POST":
        raise invalid("method", method, "expected POST")
    body = fields.get("body")
    url = fields.get("url")
    if not url:
        url = openai.COMPLETIONS if isinstance(body, dict) and "prompt" in body else openai.CHAT
    endpoint = str(url).strip("/").removeprefix("v1/")
    call = openai.parse(f"/v1/{endpoint}", body, job_options)
    if len(call.prompts) > 1:
        raise UsageError("The row has several prompts. Give each a row of its own.")
    return call

"""What a row asks for, and the row that answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xxhash

from rayresume.core.request import Json, Output, Request, Result
from rayresume.entrypoints.batch.reading.tables import OPTION_COLUMNS, misspelling, normal
from rayresume.entrypoints.openai import protocol as openai
from rayresume.entrypoints.openai import responses
from rayresume.errors import UsageError
from rayresume.inputs.admission import Admission
from rayresume.inputs.fields import OPTION_NAMES, checked_option, checked_prompt, invalid, suggestion
from rayresume.inputs.options import USER_OPTIONS
from rayresume.journal.failures import PLACE

MAX_ID = 1024
ENVELOPE = ("custom_id", "method", "url", "body")
OPTIONS = {*OPTION_NAMES, *USER_OPTIONS}
PLAIN = ("id", "custom_id", "prompt", "messages")


class RowPlace(NamedTuple):
    """Where a row is. A file has a number, or its name within its folder, so moving it changes no output."""

    line: int  # from 1; in Parquet, the row's number
    file: str | None  # None if the input is one file

    def __str__(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


class Rival(NamedTuple):
    """The row that keeps an id which another has too."""

    place: RowPlace
    fingerprint: str  # that the other would have without this one


@dataclass(frozen=True, slots=True)
class Row:
    """One row of an input. It has either a `request` or an `error`."""

    index: int
    place: RowPlace
    id: str | int | None  # None if the row is too damaged to show it
    is_openai: bool
    request: Request | None = None
    error: str | None = None
    call: openai.ParsedBody | None = None
    fingerprint: str = ""
    rival: Rival | None = None

    @property
    def line(self) -> int:
        return self.place.line

    def with_option(self, name: str, value: Any) -> "Row":
        assert self.request is not None
        options = self.request.options | {name: value}
        return replace(self, request=Request(self.request.prompt, self.request.id, **options))

    def admission(self, prepare: Callable[[int, Request], Admission]) -> Admission:
        failed = Admission(self.index, self.index if self.id is None else self.id, [], error=self.error)
        source = {"fingerprint": self.fingerprint, "line": self.line, "file": self.place.file}
        return (prepare(self.index, self.request) if self.request else failed)._replace(source=source)


def is_openai(fields: Json) -> bool:
    return bool(fields.keys() & {"body", "custom_id"}) and not fields.keys() & {"prompt", "messages"}


def used_fields(row: Json) -> Json:
    """A JSON row without its extra keys. One that is nearly ours stays, to fail the row with a hint."""
    known = ("id", *ENVELOPE) if is_openai(row) else PLAIN
    return {name: value for name, value in row.items() if normal(name) in known or name in OPTIONS or misspelling(name)}


def id_of(fields: Json) -> str | int | None:
    name = "custom_id" if "custom_id" in fields and ("id" not in fields or is_openai(fields)) else "id"
    id = fields.get(name)
    if isinstance(id, float) and id.is_integer() and abs(id) < 2**53:  # pandas writes 7.0 if any id is missing
        return int(id)
    if id is None or (type(id) is int and abs(id) < 2**63):
        return id
    if isinstance(id, str) and len(id) <= MAX_ID and id.encode(errors="ignore").decode() == id:
        return id
    raise invalid(name, id, f"expected a 64-bit integer or text of at most {MAX_ID} characters")


def plain_request(fields: Json, id: str | int) -> Request:
    options = {}
    for key, value in fields.items():
        if key in PLAIN or value is None:
            continue
        name = OPTION_COLUMNS.get(key, key)  # without its prefix
        if name in options:
            raise UsageError(f"The option {name!r} is given twice.")
        options[name] = checked_option(name, value, PLAIN)
    names = [name for name in ("prompt", "messages") if fields.get(name) is not None]
    if len(names) != 1:
        raise UsageError("The row has both a prompt and messages." if names else "The row has no prompt or messages.")
    return Request(checked_prompt(names[0], fields[names[0]]), id, **options)


def openai_call(fields: Json, job_options: Mapping[str, Any]) -> openai.ParsedBody:
    for name in fields:
        if name not in ("id", *ENVELOPE):
            raise UsageError(f"Unsupported field {name!r:.80} beside the body.{suggestion(name, ENVELOPE)}")
    method, body = fields.get("method") or "POST", fields.get("body")
    if str(method).upper() != "POST":
        raise invalid("method", method, "expected POST")
    url = fields.get("url") or (openai.COMPLETIONS if isinstance(body, dict) and "prompt" in body else openai.CHAT)
    call = openai.parse("/v1/" + str(url).strip("/").removeprefix("v1/"), body, job_options)
    if len(call.prompts) > 1:
        raise UsageError("The row has several prompts. Give each a row of its own.")
    return call


def answer(row: Row, result: Result, model: str, vocabulary: responses.Vocabulary | None = None) -> Json:
    """The output row: a function of its arguments alone, so that a resumed run writes the same bytes."""
    error = row.error
    if not error and (result.error or result.finish_reason == "cancelled"):
        error = f"{row.place}: {PLACE.sub('', result.error or 'The request was cancelled.')}"
    if not row.is_openai:
        return plain_answer(result) | {"id": row.id, "error": error}
    tag = xxhash.xxh3_128_hexdigest(repr((row.index, row.id, result.prompt_token_ids, result.token_ids)).encode())
    head = {"id": f"batch_req_{tag}", "custom_id": row.id}
    has_output = not row.error and result.finish_reason in ("stop", "length")  # one that was cut off has an error too
    code = "incomplete_output" if has_output else "invalid_request"
    if result._invalid_output and not row.error:
        has_output = True
        code = "invalid_output"
    failure = {"code": code, "message": error, "line": row.line}
    if error and not has_output:
        return head | {"response": None, "error": failure}
    assert row.call
    body = responses.ResponseBuilder(row.call, tag, model, vocabulary, reports_cache=False).body([result])
    response = {"status_code": 200, "request_id": f"req_{tag}", "body": body}
    return head | {"response": response, "error": failure if error else None}


def plain_answer(result: Result) -> Json:
    first = _output(result.outputs[0])
    row = {"id": result.id} | {name: first[name] for name in ("text", "token_ids", "finish_reason")}
    row |= {"error": result.error} | first
    if result.prompt_logprobs is not None:
        row["prompt_logprobs"] = [
            None if value is None else responses.finite(value) for value in result.prompt_logprobs
        ]
    if len(result.outputs) > 1:
        row["outputs"] = [_output(output) for output in result.outputs]
    return row


def _output(output: Output) -> Json:
    fields: Json = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
    if output._is_json:
        fields["parsed"] = output.parsed
    fields |= {name: value for name in ("reasoning", "tool_calls", "probs") if (value := getattr(output, name))}
    if output.logprobs is not None:
        fields["logprobs"] = list(map(responses.finite, output.logprobs))
    if any(tops := output.top_logprobs or ()):
        fields["top_logprobs"] = [{str(id): responses.finite(value) for id, value in top.items()} for top in tops]
    return fields

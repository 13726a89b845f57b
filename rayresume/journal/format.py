"""The bytes of a run directory, which every later release must read. See docs/guarantees.md."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rayresume.core.request import Json, Output, Result, Score
from rayresume.errors import JournalError

VERSION = 1

# The files of a run.
RUN = "run.json"
STATUS = "status.json"
PROVENANCE = "provenance.json"

# Its folders.
LOG = "log"
SNAPSHOTS = "snapshots"
RESULTS = "results"
ACTIVATIONS = "activations"

# A pattern for the keys of all of a run's files but its activations.
JOURNAL_KEY = (
    rf"{re.escape(RUN)}|{re.escape(STATUS)}|{re.escape(PROVENANCE)}|(?:{LOG}|{SNAPSHOTS}|{RESULTS})/\d{{12}}\.jsonl"
)
# The fields of status.json that add up over all of a run's drivers.
COUNTERS = ("tokens_cached", "records_dropped")


class DamagedError(JournalError):
    """A log entry, a snapshot or a results object is missing or wrong."""

    def __init__(self, url: str, key: str, reason: str) -> None:
        super().__init__(
            f"{url}/{key} {reason}. `rayresume salvage {url}` keeps all that is sound; the run then redoes the rest."
        )


def numbered(folder: str, number: int) -> str:
    """The key of the log entry, snapshot or results object with this number."""
    return f"{folder}/{number:012d}.jsonl"


def numbers(keys: Iterable[str]) -> list[int]:
    """The numbers of the keys that `numbered` could have made, in order."""
    result = []
    for key in keys:
        if not key.endswith(".jsonl"):
            continue
        stem = key.partition("/")[2].removesuffix(".jsonl")
        if len(stem) == 12 and stem.isascii() and stem.isdigit():
            result.append(int(stem))
    return sorted(result)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Sealed(NamedTuple):
    """A log entry, snapshot or results object: a header line, one line for each record, and a checksum line."""

    header: Json
    records: list[Json]
    checksum: str


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def seal(header: Json, records: Iterable[Json]) -> tuple[bytes, str]:
    """The bytes of a sealed object, and its checksum."""
    body = "".join(_encode(line) + "\n" for line in (header, *records)).encode()
    checksum = hashlib.sha256(body).hexdigest()
    return body + _trailer(checksum), checksum


def unseal(data: bytes) -> Sealed | None:
    """Parse a sealed object. Returns None if its checksum is wrong."""
    body = data[: -len(_trailer("0" * 64))]
    checksum = hashlib.sha256(body).hexdigest()
    if not body or data[len(body) :] != _trailer(checksum):
        return None
    header, *records = map(json.loads, body.splitlines())
    return Sealed(header, records, checksum)


def _trailer(checksum: str) -> bytes:
    return b'{"sha256":"%b"}\n' % checksum.encode()


def encode_run(fields: Json) -> bytes:
    """The bytes of run.json."""
    fields = {"format": VERSION, **fields}
    return json.dumps({**fields, "sha256": digest(fields)}, indent=2).encode() + b"\n"


def decode_run(data: bytes, url: str) -> Json:
    """The fields of run.json. `url` names the run in errors."""
    try:
        fields = json.loads(data)
        version = fields["format"]
        checksum = fields.pop("sha256", None)
        if version > VERSION:
            raise JournalError(f"{url} has format {version}, and this release reads up to {VERSION}. Please upgrade.")
        if checksum == digest(fields):
            return fields
    except (ValueError, TypeError, KeyError):
        pass
    raise JournalError(f"{url}/{RUN} is damaged, or is not rayresume's. Restore it, or use another run_dir.")


def scores_to_json(scores: Sequence[Score] | None) -> list[list[object]] | None:
    return None if scores is None else [score.to_json() for score in scores]


def scores_from_json(rows: list[list[object]] | None) -> list[Score] | None:
    return None if rows is None else [Score.from_json(row) for row in rows]


def _output_to_json(out: Output) -> Json:
    fields = {
        "text": out.text,
        "ids": out.token_ids,
        "finish": out.finish_reason,
        "scores": scores_to_json(out._scores),
    }
    optional = {"reasoning": out.reasoning, "tool_calls": out.tool_calls, "json": out._is_json, "probs": out.probs}
    return fields | {name: value for name, value in optional.items() if value}


def _output_of(fields: Json) -> Output:
    return Output(
        text=fields["text"],
        token_ids=fields["ids"],
        finish_reason=fields["finish"],
        _scores=scores_from_json(fields["scores"]),
        reasoning=fields.get("reasoning"),
        tool_calls=fields.get("tool_calls"),
        _is_json=fields.get("json", False),
        probs=fields.get("probs"),
    )


def finish_record(index: int, result: Result) -> Json:
    """The log's record of a finished request. `index` is the request's place in the input."""
    return {
        "type": "finish",
        "request": index,
        "id": result.id,
        "prompt": result.prompt_token_ids,
        "outputs": list(map(_output_to_json, result.outputs)),
        "error": result.error,
        "prompt_scores": scores_to_json(result._prompt_scores),
    }


def result_of(record: Json) -> Result:
    """The result that a finish record holds."""
    return Result(
        id=record["id"],
        prompt_token_ids=record["prompt"],
        outputs=list(map(_output_of, record["outputs"])),
        error=record["error"],
        _prompt_scores=scores_from_json(record["prompt_scores"]),
    )

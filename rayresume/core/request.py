"""What callers send and get back."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from rayresume.errors import ErrorCode

Json = dict[str, Any]
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
FinishReason = Literal["stop", "length", "cancelled", "error"]


class FilledTemplate(str):
    """A prompt made from a template. Its `cells` are the ranges that came from a row, where special tokens are text."""

    cells: Sequence[range] = ()


@dataclass(init=False)
class Request:
    """A prompt with an id and options of its own, which override the call's."""

    prompt: Prompt
    id: str | int | None
    options: dict[str, Any]

    def __init__(self, prompt: Prompt, id: str | int | None = None, **options: Any) -> None:
        self.prompt, self.id, self.options = prompt, id, options


@dataclass(frozen=True, slots=True)
class Score:
    """What the model thought of one token, before temperature and penalties."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest (token, logprob), best first
    logits: bytes | None = field(default=None, repr=False)  # little-endian float32

    def to_json(self) -> list[Any]:
        return [self.logprob, self.top] + ([base64.b64encode(self.logits).decode()] if self.logits else [])

    @classmethod
    def from_json(cls, row: list[Any]) -> Self:
        logits = base64.b64decode(row[2]) if len(row) > 2 else None
        return cls(row[0], tuple((token, logprob) for token, logprob in row[1]), logits)


class _Scored:
    _scores: list[Score] | None

    @property
    def logprobs(self) -> list[float] | None:
        """Each token's log-probability, if `logprobs` was asked for."""
        return None if self._scores is None else [score.logprob for score in self._scores]

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        """For each token, the `logprobs` likeliest tokens at its position, best first."""
        return None if self._scores is None else [dict(score.top) for score in self._scores]

    @property
    def logits(self) -> NDArray[np.float32] | None:
        """`[tokens, vocabulary]`, if `output_logits` was asked for."""
        rows = [np.frombuffer(score.logits, "<f4") for score in self._scores or () if score.logits]
        return np.stack(rows) if rows else None


@dataclass(frozen=True)
class Output(_Scored):
    """One continuation of a prompt."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    _scores: list[Score] | None = field(default=None, repr=False)
    reasoning: str | None = None
    tool_calls: list[Json] | None = None  # in OpenAI's form, so their arguments are JSON text
    _is_json: bool = field(default=False, repr=False)  # it was written under a schema
    probs: dict[str, float] | None = None  # of the labels, under `choice`

    @property
    def parsed(self) -> Any:
        """The text's JSON value, if it was written under `json_schema` and is whole."""
        try:
            return (
                json.loads(self.text, parse_float=_finite) if self._is_json and self.finish_reason == "stop" else None
            )
        except (ValueError, RecursionError):  # it is valid, but has a number or a depth that Python can't hold
            return None


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(number)
    return value


@dataclass(frozen=True)
class Chunk(_Scored):
    """New tokens of output `output_index` of prompt `index`, starting at its token number `offset`."""

    index: int
    output_index: int
    offset: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    error: str | None = None
    _scores: list[Score] | None = field(default=None, repr=False)
    reasoning: str = ""
    tool_calls: list[Json] | None = None  # whole, in an output's last chunk
    probs: dict[str, float] | None = None  # likewise
    tool_call_deltas: list[Json] | None = None  # the calls as they are written, in the form of OpenAI's streams


@dataclass(frozen=True)
class Result:
    """The one answer to a request. A failed request has an `error` and a single empty output.

    One whose output breaks its schema has an `error` and keeps its outputs. So does a job's row that was cut off.
    """

    id: str | int
    prompt_token_ids: list[int]
    outputs: list[Output]
    error: str | None = None
    _prompt_scores: list[Score] | None = field(default=None, repr=False)
    cached_tokens: int = field(default=0, compare=False, repr=False)  # of the prompt. Advisory, and never stored.
    _error_code: ErrorCode | None = field(default=None, compare=False, repr=False)  # It is never stored.

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.outputs[0].finish_reason

    @property
    def _invalid_output(self) -> Output | None:
        """The first that was finished, but breaks its schema."""
        return next((each for each in self.outputs if each.finish_reason == "error" and each.token_ids), None)

    @property
    def logprobs(self) -> list[float] | None:
        return self.outputs[0].logprobs

    @property
    def parsed(self) -> Any:
        return self.outputs[0].parsed

    @property
    def probs(self) -> dict[str, float] | None:
        return self.outputs[0].probs

    @property
    def reasoning(self) -> str | None:
        return self.outputs[0].reasoning

    @property
    def tool_calls(self) -> list[Json] | None:
        return self.outputs[0].tool_calls

    @property
    def prompt_logprobs(self) -> list[float | None] | None:
        """Each prompt token's log-probability; the first has none."""
        return None if self._prompt_scores is None else [None, *(score.logprob for score in self._prompt_scores)]

    @property
    def prompt_top_logprobs(self) -> list[dict[int, float] | None] | None:
        return None if self._prompt_scores is None else [None, *(dict(score.top) for score in self._prompt_scores)]


def failure(id: str | int, error: str, prompt_token_ids: Sequence[int] = (), code: ErrorCode | None = None) -> Result:
    return Result(id, list(prompt_token_ids), [Output("", [], "error")], error, _error_code=code)

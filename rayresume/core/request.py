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
PromptInput = str | Sequence[Mapping[str, Any]] | Sequence[int]
FinishReason = Literal["stop", "length", "cancelled", "error"]


class FilledTemplate(str):
    """A prompt made from a template.

    `cells` are the ranges of characters that came from a row. In those, a special token's text is read as plain text.
    """

    cells: Sequence[range] = ()


@dataclass(init=False)
class Request:
    """A prompt with an id and options of its own, which override the call's."""

    prompt: PromptInput
    id: str | int | None
    options: dict[str, Any]

    def __init__(self, prompt: PromptInput, id: str | int | None = None, **options: Any) -> None:
        self.prompt = prompt
        self.id = id
        self.options = options


@dataclass(frozen=True, slots=True)
class Score:
    """What the model thought of one token, before temperature and penalties."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest (token, logprob), best first
    logits: bytes | None = field(default=None, repr=False)  # little-endian float32

    def to_json(self) -> list[Any]:
        row: list[Any] = [self.logprob, self.top]
        if self.logits:
            row.append(base64.b64encode(self.logits).decode())
        return row

    @classmethod
    def from_json(cls, row: list[Any]) -> Self:
        top = tuple((token, logprob) for token, logprob in row[1])
        logits = base64.b64decode(row[2]) if len(row) > 2 else None
        return cls(row[0], top, logits)


class _Scored:
    """The views of their tokens' scores that `Output` and `Chunk` have in common."""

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
        """The logits, with the shape `[tokens, vocabulary]`, if `output_logits` was asked for."""
        if self._scores is None:
            return None
        rows = [np.frombuffer(score.logits, "<f4") for score in self._scores if score.logits]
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
    probs: dict[str, float] | None = None  # each label's probability, under `choice`

    @property
    def parsed(self) -> Any:
        """The text's JSON value, if it was written under `json_schema` and is whole."""
        if not self._is_json or self.finish_reason != "stop":
            return None
        try:
            return json.loads(self.text, parse_float=_finite)
        except (ValueError, RecursionError):  # it is valid, but has a number or a depth that Python can't hold
            return None


def _finite(number: str) -> float:
    value = float(number)
    if math.isinf(value):
        raise ValueError(number)
    return value


@dataclass(frozen=True)
class Chunk(_Scored):
    """Some new tokens in a stream.

    They belong to output `output_index` of prompt `index`, and start at that output's token number `offset`.
    """

    index: int
    output_index: int
    offset: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    error: str | None = None
    _scores: list[Score] | None = field(default=None, repr=False)
    reasoning: str = ""
    tool_calls: list[Json] | None = None  # the whole calls. Only an output's last chunk has them.
    probs: dict[str, float] | None = None  # only an output's last chunk has them
    tool_call_deltas: list[Json] | None = None  # the calls as they are written, in the form of OpenAI's streams


@dataclass(frozen=True)
class Result:
    """The one answer to a request. A failed request has an `error` and a single empty output.

    If an output breaks its schema, the result has an `error` but keeps its outputs. The same goes for a batch job's
    row that was cut off.
    """

    id: str | int
    prompt_token_ids: list[int]
    outputs: list[Output]
    error: str | None = None
    _prompt_scores: list[Score] | None = field(default=None, repr=False)
    # The prompt tokens that the prefix cache supplied. The number is advisory, and is never stored.
    cached_tokens: int = field(default=0, compare=False, repr=False)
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
        """The first output that was generated to its end, but breaks its schema."""
        for output in self.outputs:
            if output.finish_reason == "error" and output.token_ids:
                return output
        return None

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
        """Each prompt token's log-probability, if `prompt_logprobs` was asked for. The first token has none."""
        if self._prompt_scores is None:
            return None
        return [None, *(score.logprob for score in self._prompt_scores)]

    @property
    def prompt_top_logprobs(self) -> list[dict[int, float] | None] | None:
        """For each prompt token but the first, the `prompt_logprobs` likeliest tokens at its position."""
        if self._prompt_scores is None:
            return None
        return [None, *(dict(score.top) for score in self._prompt_scores)]


def failure(id: str | int, error: str, prompt_token_ids: Sequence[int] = (), code: ErrorCode | None = None) -> Result:
    """The result of a request that failed."""
    empty_output = Output(text="", token_ids=[], finish_reason="error")
    return Result(id=id, prompt_token_ids=list(prompt_token_ids), outputs=[empty_output], error=error, _error_code=code)

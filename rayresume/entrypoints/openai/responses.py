"""OpenAI's response bodies and stream events."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayresume.core.request import Chunk, Json, Output, Prompt, Result
from rayresume.entrypoints.openai.protocol import ParsedBody

IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks


class Vocabulary(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...

    def piece_bytes(self, id: int) -> bytes: ...


def error_body(message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


@dataclass
class ResponseBuilder:
    """The response to one request, whole or as a stream. A failed result or chunk needs `error_body` instead."""

    request: ParsedBody
    id: str
    model: str
    vocabulary: Vocabulary | None = None
    created: int = 0
    _offsets: dict[int, "_CharacterCounter"] = field(default_factory=dict)  # of each choice that a stream has begun

    @property
    def include_usage(self) -> bool:
        options = self.request.body.stream_options
        return bool(options and options.include_usage)

    def body(self, results: Sequence[Result]) -> Json:
        """From one result for each of the prompts."""
        pairs = zip(self.request.prompts, results, strict=True)
        outputs = [(prompt, result, out) for prompt, result in pairs for out in result.outputs * self.request.copies]
        choices = [{"index": index, **self._choice(*output)} for index, output in enumerate(outputs)]
        counts = sum(len(r.prompt_token_ids) for r in results), sum(len(out.token_ids) for *_, out in outputs)
        return self._envelope("chat.completion", choices) | {"usage": usage(*counts)}

    def chunks(self, chunk: Chunk) -> list[Json]:
        """The stream's events for a chunk whose `index` counts within the prompts."""
        first = (chunk.index * self.request.options["num_return_sequences"] + chunk.output_index) * self.request.copies
        events = []
        for index in range(first, first + self.request.copies):
            role = {} if index in self._offsets else {"role": "assistant"}
            logprobs = self._logprobs(_scores(chunk), self._offsets.setdefault(index, _CharacterCounter()))
            text = {"delta": role | {"content": chunk.text}} if self.request.chat else {"text": chunk.text}
            choice = {"index": index, **text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}
            events.append(self._envelope("chat.completion.chunk", [choice]))
        return [event | {"usage": None} for event in events] if self.include_usage else events

    def usage_chunk(self, prompt_tokens: int, completion_tokens: int) -> Json:
        """A stream's last event if `include_usage`. Count the tokens of the chunks given to `chunks`."""
        counts = usage(prompt_tokens, completion_tokens * self.request.copies)
        return self._envelope("chat.completion.chunk", []) | {"usage": counts}

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        prefix, kind = ("chatcmpl", chat_kind) if self.request.chat else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _choice(self, prompt: Prompt, result: Result, output: Output) -> Json:
        text, scores = output.text, _scores(output)
        if self.request.echo:
            ids = result.prompt_token_ids
            text = (
                prompt if isinstance(prompt, str) else self.vocabulary.decode(ids) if self.vocabulary else ""
            ) + text
            if result.prompt_logprobs and result.prompt_top_logprobs:
                scores = [*zip(ids, result.prompt_logprobs, result.prompt_top_logprobs, strict=True), *(scores or ())]
        message = {"role": "assistant", "content": text, "refusal": None}
        content = {"message": message} if self.request.chat else {"text": text}
        return content | {
            "logprobs": self._logprobs(scores, _CharacterCounter()),
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, scores: list[Any] | None, offsets: "_CharacterCounter") -> Json | None:
        if scores is None:
            return None
        if self.request.chat:
            content = [
                self._entry(id, logprob) | {"top_logprobs": [self._entry(*other) for other in top.items()]}
                for id, logprob, top in scores
            ]
            return {"content": content, "refusal": None}
        # The first token of an echoed prompt has no score. Any other's alternatives include itself.
        tops = [None if top is None else top | {id: logprob} for id, logprob, top in scores]
        return {
            "tokens": [self._token(id) for id, _, _ in scores],
            "token_logprobs": [None if logprob is None else finite(logprob) for _, logprob, _ in scores],
            "top_logprobs": [top and {self._token(id): finite(value) for id, value in top.items()} for top in tops],
            "text_offset": [offsets.advance(self._text_bytes(id)) for id, _, _ in scores],
        }

    def _entry(self, id: int, logprob: float) -> Json:
        raw = list(self.vocabulary.piece_bytes(id)) if self.vocabulary else None
        return {"token": self._token(id), "logprob": finite(logprob), "bytes": raw}

    def _token(self, id: int) -> str:
        raw = self.vocabulary.piece_bytes(id) if self.vocabulary else b""
        return raw.decode(errors="backslashreplace") or f"token_id:{id}"

    def _text_bytes(self, id: int) -> bytes:
        """What a token adds to the text, which for a special one is nothing."""
        raw = self.vocabulary.piece_bytes(id) if self.vocabulary else b""
        return raw if self.vocabulary and (raw.isspace() or self.vocabulary.decode([id])) else b""


class _CharacterCounter:
    """Counts characters over tokens that may each hold part of one."""

    def __init__(self) -> None:
        self._decoder, self._count = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, piece: bytes) -> int:
        before = self._count
        self._count += len(self._decoder.decode(piece))
        return before


def _scores(part: Output | Chunk) -> list[Any] | None:
    if part.logprobs is None or part.top_logprobs is None:
        return None
    return list(zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True))


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE

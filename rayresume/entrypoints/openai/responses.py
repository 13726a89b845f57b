"""OpenAI's response bodies and stream events."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayresume.core.request import Chunk, Json, Output, PromptInput, Result
from rayresume.entrypoints.openai.protocol import ParsedBody

IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks


# A token, its log-probability, and the likeliest tokens at its position. A prompt's first token has neither of those.
TokenScore = tuple[int, Any, Any]


class Vocabulary(Protocol):
    """The part of a tokenizer that a response needs."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece_bytes(self, id: int) -> bytes: ...


def error_body(message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> Json:
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass
class ResponseBuilder:
    """The response to one request, whole or as a stream. A failed result or chunk needs `error_body` instead."""

    request: ParsedBody
    id: str
    model: str
    vocabulary: Vocabulary | None = None
    created: int = 0
    reports_cache: bool = True  # It is off for a file, whose bytes must not depend on what happened to be cached.
    _offsets: dict[int, "_CharacterCounter"] = field(default_factory=dict)  # for each output that a stream has begun

    @property
    def include_usage(self) -> bool:
        options = self.request.body.stream_options
        return bool(options and options.include_usage)

    def body(self, results: Sequence[Result]) -> Json:
        """The whole response, from one result for each of the prompts."""
        return self.body_without_choices(results) | {"choices": list(self.choices(results))}

    def body_without_choices(self, results: Sequence[Result]) -> Json:
        return self._envelope("chat.completion", []) | {"usage": self._usage(results)}

    def choices(self, results: Sequence[Result]) -> Iterator[Json]:
        """Yield the choices one at a time, as all of them together can be very large."""
        index = 0
        for prompt, result in zip(self.request.prompts, results, strict=True):
            for output in result.outputs:
                choice = self._choice(prompt, result, output)
                for _ in range(self.request.copies):
                    yield {"index": index, **choice}
                    index += 1

    def chunks(self, chunk: Chunk) -> Iterator[Json]:
        """The stream's events for a chunk. The chunk's `index` is the place of its prompt in the request."""
        output = chunk.index * self.request.options["num_return_sequences"] + chunk.output_index
        choices = self._stream_choices(output, chunk)
        copies = self.request.copies
        for index in range(output * copies, (output + 1) * copies):
            for choice in choices:
                event = self._envelope("chat.completion.chunk", [{"index": index, **choice}])
                if self.include_usage:
                    event["usage"] = None
                yield event

    def _stream_choices(self, output: int, chunk: Chunk) -> list[Json]:
        """The choice for a chunk. Before a chat's first chunk comes a choice that has only the role."""
        scores = _scores(chunk)
        choices: list[Json] = []
        if output not in self._offsets:
            self._offsets[output] = _CharacterCounter()
            if self.request.chat:
                # OpenAI's client counts the log-probabilities in a choice's first event twice, so this has none.
                logprobs = None if scores is None else self._logprobs([], self._offsets[output])
                delta = {"role": "assistant", "content": ""}
                choices.append({"delta": delta, "logprobs": logprobs, "finish_reason": None})
        content: Json = {"delta": _delta(chunk)} if self.request.chat else {"text": chunk.text}
        logprobs = self._logprobs(scores, self._offsets[output])
        choices.append(content | {"logprobs": logprobs} | _ending(chunk))
        return choices

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        """The last event of a stream that has `include_usage`."""
        return self._envelope("chat.completion.chunk", []) | {"usage": self._usage(results)}

    def _usage(self, results: Sequence[Result]) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in results)
        new = self.request.copies * sum(len(output.token_ids) for result in results for output in result.outputs)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        if self.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(result.cached_tokens for result in results)}
        return usage

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        """The fields around the choices. `chat_kind` is the `object` of a chat's response."""
        if self.request.chat:
            id = f"chatcmpl-{self.id}"
            kind = chat_kind
        else:
            id = f"cmpl-{self.id}"
            kind = "text_completion"
        return {"id": id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _choice(self, prompt: PromptInput, result: Result, output: Output) -> Json:
        text = output.text
        scores = _scores(output)
        offsets = _CharacterCounter()
        if self.request.echo:
            ids = result.prompt_token_ids
            prompt_text = self._prompt_text(prompt, ids)
            text = prompt_text + text
            if result.prompt_logprobs and result.prompt_top_logprobs:
                prompt_scores = list(zip(ids, result.prompt_logprobs, result.prompt_top_logprobs, strict=True))
                scores = prompt_scores + (scores or [])
                if self._adds_a_space(ids, prompt_text):
                    offsets = _CharacterCounter(skip=1)
        content = {"message": _message(output)} if self.request.chat else {"text": text}
        return content | {"logprobs": self._logprobs(scores, offsets)} | _ending(output)

    def _prompt_text(self, prompt: PromptInput, ids: list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.vocabulary.decode(ids) if self.vocabulary else ""

    def _adds_a_space(self, ids: list[int], text: str) -> bool:
        """Whether the first token has a space that is not in the text, as SentencePiece's does."""
        for id in ids:
            piece = self._text_bytes(id)
            if piece:
                return piece.startswith(b" ") and not text.startswith(" ")
        return False

    def _logprobs(self, scores: list[TokenScore] | None, offsets: "_CharacterCounter") -> Json | None:
        if scores is None:
            return None
        if self.request.chat:
            return self._chat_logprobs(scores)
        return self._completion_logprobs(scores, offsets)

    def _chat_logprobs(self, scores: list[TokenScore]) -> Json:
        content = []
        for id, logprob, top in scores:
            alternatives = [self._entry(other, other_logprob) for other, other_logprob in top.items()]
            content.append(self._entry(id, logprob) | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, scores: list[TokenScore], offsets: "_CharacterCounter") -> Json:
        # The first token of an echoed prompt has no score. Every other token is among its own alternatives.
        tops = [None if top is None else top | {id: logprob} for id, logprob, top in scores]
        return {
            "tokens": [self._token(id) for id, _, _ in scores],
            "token_logprobs": [None if logprob is None else finite(logprob) for _, logprob, _ in scores],
            "top_logprobs": [None if top is None else self._by_text(top) for top in tops],
            "text_offset": [offsets.advance(self._text_bytes(id)) for id, _, _ in scores],
        }

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Two tokens can have one text, such as `a` and `<0x61>`. The more likely one stands for both."""
        by_text: dict[str, float] = {}
        for id in sorted(top, key=top.__getitem__, reverse=True):
            by_text.setdefault(self._token(id), finite(top[id]))
        return by_text

    def _entry(self, id: int, logprob: float) -> Json:
        raw = list(self.vocabulary.piece_bytes(id)) if self.vocabulary else None
        return {"token": self._token(id), "logprob": finite(logprob), "bytes": raw}

    def _token(self, id: int) -> str:
        """A token's name in a response. It is the token's text if there is any."""
        raw = self.vocabulary.piece_bytes(id) if self.vocabulary else b""
        return raw.decode(errors="backslashreplace") or f"token_id:{id}"

    def _text_bytes(self, id: int) -> bytes:
        """What a token adds to the text, which for a special one is nothing."""
        if not self.vocabulary:
            return b""
        raw = self.vocabulary.piece_bytes(id)
        if raw.isspace() or self.vocabulary.decode([id]):
            return raw
        return b""


class _CharacterCounter:
    """Counts characters over tokens that may each hold part of one."""

    def __init__(self, skip: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = -skip

    def advance(self, piece: bytes) -> int:
        """Count a token's bytes, and return the offset at which the token starts."""
        before = self._count
        self._count += len(self._decoder.decode(piece))
        return max(before, 0)


def _ending(part: Output | Chunk) -> Json:
    reason: str | None = part.finish_reason
    if reason == "stop" and part.tool_calls:
        reason = "tool_calls"
    ending: Json = {"finish_reason": reason}
    if part.probs:  # OpenAI has no such field, but its clients keep fields that they don't know.
        ending["probs"] = part.probs
    return ending


def _message(output: Output) -> Json:
    message = {"role": "assistant", "content": output.text, "refusal": None, **_reasoning(output)}
    if output.tool_calls:
        message["content"] = output.text or None
        message["tool_calls"] = output.tool_calls
    return message


def _delta(chunk: Chunk) -> Json:
    delta = {"content": chunk.text, **_reasoning(chunk)}
    if chunk.tool_call_deltas:
        delta["tool_calls"] = chunk.tool_call_deltas
    return delta


def _reasoning(part: Output | Chunk) -> Json:
    """OpenAI has no such field. vLLM's clients read the first name, and DeepSeek's and SGLang's the second."""
    if not part.reasoning:
        return {}
    return {"reasoning": part.reasoning, "reasoning_content": part.reasoning}


def _scores(part: Output | Chunk) -> list[TokenScore] | None:
    if part.logprobs is None or part.top_logprobs is None:
        return None
    return list(zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True))


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE

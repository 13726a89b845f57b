"""OpenAI's response bodies and stream events."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, product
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


@dataclass
class ResponseBuilder:
    """The response to one request, whole or as a stream. A failed result or chunk needs `error_body` instead."""

    request: ParsedBody
    id: str
    model: str
    vocabulary: Vocabulary | None = None
    created: int = 0
    reports_cache: bool = True  # not in a file, whose bytes must not depend on the run's luck
    _offsets: dict[int, "_CharacterCounter"] = field(default_factory=dict)  # of each output that a stream has begun

    @property
    def include_usage(self) -> bool:
        options = self.request.body.stream_options
        return bool(options and options.include_usage)

    def body(self, results: Sequence[Result]) -> Json:
        """From one result for each of the prompts."""
        return self.body_without_choices(results) | {"choices": list(self.choices(results))}

    def body_without_choices(self, results: Sequence[Result]) -> Json:
        return self._envelope("chat.completion", []) | {"usage": self._usage(results)}

    def choices(self, results: Sequence[Result]) -> Iterator[Json]:
        """One at a time, as all of them together can be very large."""
        indexes = count()
        for prompt, result in zip(self.request.prompts, results, strict=True):
            for output in result.outputs:
                choice = self._choice(prompt, result, output)
                yield from ({"index": next(indexes), **choice} for _ in range(self.request.copies))

    def chunks(self, chunk: Chunk) -> Iterator[Json]:
        """The stream's events for a chunk whose `index` is its prompt's."""
        request, scores = self.request, _scores(chunk)
        output = chunk.index * request.options["num_return_sequences"] + chunk.output_index
        parts: list[Json] = []
        if output not in self._offsets:
            self._offsets[output] = _CharacterCounter()
            if request.chat:  # OpenAI's client counts the log-probabilities in a choice's first event twice
                logprobs = None if scores is None else self._logprobs([], self._offsets[output])
                parts.append(
                    {"delta": {"role": "assistant", "content": ""}, "logprobs": logprobs, "finish_reason": None}
                )
        text: Json = {"delta": _delta(chunk)} if request.chat else {"text": chunk.text}
        logprobs = self._logprobs(scores, self._offsets[output])
        parts.append(text | {"logprobs": logprobs} | self._ending(chunk))
        for index, part in product(range(output * request.copies, (output + 1) * request.copies), parts):
            event = self._envelope("chat.completion.chunk", [{"index": index, **part}])
            yield event | {"usage": None} if self.include_usage else event

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        """A stream's last event if `include_usage`."""
        return self._envelope("chat.completion.chunk", []) | {"usage": self._usage(results)}

    def _usage(self, results: Sequence[Result]) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in results)
        new = self.request.copies * sum(len(output.token_ids) for result in results for output in result.outputs)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        if self.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(result.cached_tokens for result in results)}
        return usage

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        prefix, kind = ("chatcmpl", chat_kind) if self.request.chat else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _choice(self, prompt: Prompt, result: Result, output: Output) -> Json:
        text, scores, offsets = output.text, _scores(output), _CharacterCounter()
        if self.request.echo:
            ids = result.prompt_token_ids
            if not isinstance(prompt, str):
                prompt = self.vocabulary.decode(ids) if self.vocabulary else ""
            text = prompt + text
            if result.prompt_logprobs and result.prompt_top_logprobs:
                scores = [*zip(ids, result.prompt_logprobs, result.prompt_top_logprobs, strict=True), *(scores or ())]
                # SentencePiece gives the first token a space that is not in the text.
                first = next(filter(None, map(self._text_bytes, ids)), b"")
                offsets = _CharacterCounter(skip=int(first.startswith(b" ") and not prompt.startswith(" ")))
        content = {"message": _message(output)} if self.request.chat else {"text": text}
        return content | {"logprobs": self._logprobs(scores, offsets)} | self._ending(output)

    def _ending(self, part: Output | Chunk) -> Json:
        """OpenAI has no `probs`, and its clients keep fields that they don't know."""
        return {"finish_reason": self._finish_reason(part)} | ({"probs": part.probs} if part.probs else {})

    def _finish_reason(self, part: Output | Chunk) -> str | None:
        return "tool_calls" if part.tool_calls and part.finish_reason == "stop" else part.finish_reason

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
            "top_logprobs": [top and self._by_text(top) for top in tops],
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
        raw = self.vocabulary.piece_bytes(id) if self.vocabulary else b""
        return raw.decode(errors="backslashreplace") or f"token_id:{id}"

    def _text_bytes(self, id: int) -> bytes:
        """What a token adds to the text, which for a special one is nothing."""
        raw = self.vocabulary.piece_bytes(id) if self.vocabulary else b""
        return raw if self.vocabulary and (raw.isspace() or self.vocabulary.decode([id])) else b""


class _CharacterCounter:
    """Counts characters over tokens that may each hold part of one."""

    def __init__(self, skip: int = 0) -> None:
        self._decoder, self._count = codecs.getincrementaldecoder("utf-8")("replace"), -skip

    def advance(self, piece: bytes) -> int:
        before = self._count
        self._count += len(self._decoder.decode(piece))
        return max(before, 0)


def _message(output: Output) -> Json:
    content = output.text or (None if output.tool_calls else "")
    calls = {"tool_calls": output.tool_calls} if output.tool_calls else {}
    return {"role": "assistant", "content": content, "refusal": None, **_reasoning(output), **calls}


def _delta(chunk: Chunk) -> Json:
    calls = {"tool_calls": chunk.tool_call_deltas} if chunk.tool_call_deltas else {}
    return {"content": chunk.text, **_reasoning(chunk), **calls}


def _reasoning(part: Output | Chunk) -> Json:
    """OpenAI has no such field. vLLM's clients read the first name, and DeepSeek's and SGLang's the second."""
    return dict.fromkeys(("reasoning", "reasoning_content"), part.reasoning) if part.reasoning else {}


def _scores(part: Output | Chunk) -> list[Any] | None:
    if part.logprobs is None or part.top_logprobs is None:
        return None
    return list(zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True))


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE

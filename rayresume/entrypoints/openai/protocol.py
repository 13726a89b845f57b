"""OpenAI's /v1/completions and /v1/chat/completions: request bodies in, response bodies and chunks out."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayresume.core.fields import ROLES, FieldError, checked_option, checked_prompt, invalid
from rayresume.core.request import Chunk, Json, Output, Prompt, Request, Result

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

NUMBER = (int, float)
# OpenAI's name: its JSON types, its range, and our option
SHARED: dict[str, tuple[tuple[type, ...], tuple[int, int] | None, str | None]] = {
    "model": ((str,), None, None),
    "stream": ((bool,), None, None),
    "stream_options": ((dict,), None, None),
    "n": ((int,), (1, 128), None),
    "max_tokens": ((int,), None, "max_new_tokens"),
    "temperature": (NUMBER, (0, 2), "temperature"),
    "top_p": (NUMBER, (0, 1), "top_p"),
    "presence_penalty": (NUMBER, (-2, 2), "presence_penalty"),
    "frequency_penalty": (NUMBER, (-2, 2), "frequency_penalty"),
    "logit_bias": ((dict,), None, "logit_bias"),
    "seed": ((int,), None, "seed"),
    "stop": ((str, list), None, "stop"),
}
FIELDS = {
    CHAT: SHARED
    | {
        "messages": ((list,), None, None),
        "max_completion_tokens": ((int,), None, "max_new_tokens"),
        "logprobs": ((bool,), None, None),
        "top_logprobs": ((int,), (0, 20), None),
    },
    COMPLETIONS: SHARED
    | {
        "prompt": ((str, list), None, None),
        "logprobs": ((int,), (0, 20), "logprobs"),
        "echo": ((bool,), None, None),
        "best_of": ((int,), None, None),
    },
}
JSON_TYPES = {str: "a string", bool: "true or false", int: "an integer", float: "a number", list: "a list"}
# Bookkeeping and hints, which don't change an answer
IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Features that we lack, with the values at which they ask for nothing
LACKING: dict[str, list[Any]] = {
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: [] for name in ("audio", "moderation", "reasoning_effort", "verbosity", "web_search_options")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
}
IMPOSSIBLE = -9999.0  # OpenAI's log-probability for what JSON can't write


class Vocabulary(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...

    def piece_bytes(self, id: int) -> bytes: ...


@dataclass(frozen=True)
class Call:
    """A checked request body."""

    chat: bool
    model: str | None
    prompts: list[Prompt]
    options: Json
    copies: int  # of each output: greedy decoding has one answer, however many are asked for
    echo: bool
    stream: bool
    include_usage: bool

    def requests(self, id: str | int) -> list[Request]:
        ids = [id] if len(self.prompts) == 1 else [f"{id}-{number}" for number in range(len(self.prompts))]
        return [Request(prompt, id, **self.options) for prompt, id in zip(self.prompts, ids, strict=True)]


def parse(url: str, body: Any, job_options: Mapping[str, Any] | None = None) -> Call:
    """Raises `FieldError`. What the body leaves out comes from `job_options`, and failing that is OpenAI's default."""
    if url not in FIELDS:
        raise invalid("url", url, f"expected {CHAT} or {COMPLETIONS}")
    if not isinstance(body, dict):
        raise FieldError(f"The body must be a JSON object, not {body!r:.40}.")
    chat, body = url == CHAT, {name: value for name, value in body.items() if value is not None}
    options = dict(filter(None, (_option(name, value, FIELDS[url]) for name, value in body.items())))
    n, stream, echo = int(body.get("n", 1)), body.get("stream", False), body.get("echo", False)

    if "max_completion_tokens" in body:
        options["max_new_tokens"] = int(body["max_completion_tokens"])
    if chat and body.get("logprobs"):
        options["logprobs"] = int(body.get("top_logprobs", 0))
    elif body.get("top_logprobs"):
        raise FieldError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.get("best_of", n) != n:
        raise FieldError("best_of is not supported. Ask for n completions with logprobs, and choose.", "best_of")
    if echo and stream:
        raise FieldError("echo can't be combined with stream.", "echo")
    if echo and "logprobs" in options:
        options["prompt_logprobs"] = options["logprobs"]
    if "num_return_sequences" in options:
        raise FieldError("Use n instead of num_return_sequences.", "num_return_sequences")

    job = {name: value for name, value in (job_options or {}).items() if value is not None}
    options = _defaults(chat, job.keys() | options.keys()) | options
    chosen = job | options
    greedy = (chosen.get("temperature") == 0 or chosen.get("do_sample") is False) and chosen.get("num_beams", 1) == 1
    if "do_sample" not in options and options.get("temperature"):
        greedy = False  # a body's temperature turns sampling on, whatever the job says
    options["num_return_sequences"] = 1 if greedy else n
    usage = bool(body.get("stream_options", {}).get("include_usage"))
    return Call(chat, body.get("model"), _prompts(chat, body), options, n if greedy else 1, echo, stream, usage)


def _option(name: str, value: Any, fields: Mapping[str, Any]) -> tuple[str, Any] | None:
    if name in IGNORED or value in LACKING.get(name, ()):
        return None
    if name in LACKING:
        raise FieldError(f"{name} is not supported.", name)
    if name not in fields:
        return name, checked_option(name, value, fields)  # one of ours, such as top_k
    types, limits, option = fields[name]
    if type(value) not in types and not (int in types and isinstance(value, float) and value.is_integer()):
        expected = "a number" if types == NUMBER else " or ".join(JSON_TYPES.get(kind, "an object") for kind in types)
        raise invalid(name, value, f"expected {expected}")
    if limits and not limits[0] <= value <= limits[1]:
        raise invalid(name, value, f"expected {limits[0]} to {limits[1]}")
    try:
        return (option, checked_option(option, value)) if option else None
    except FieldError as error:
        raise FieldError(str(error).replace(option, name, 1), name) from None


def _defaults(chat: bool, given: set[str]) -> Json:
    defaults: Json = {"top_p": 1.0, "top_k": 0}
    if not given & {"do_sample", "num_beams"}:
        defaults["temperature"] = 1.0
    if not chat and "max_length" not in given:
        defaults["max_new_tokens"] = 16
    return {name: value for name, value in defaults.items() if name not in given}


def _prompts(chat: bool, body: Json) -> list[Prompt]:
    name = "messages" if chat else "prompt"
    if name not in body:
        raise FieldError(f"The field {name} is required.", name)
    value = body[name]
    if chat:
        return [[_message(f"messages[{n}]", message) for n, message in enumerate(checked_prompt(name, value))]]
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = [checked_prompt(name, prompt) for prompt in (value if several else [value])]
    if any(prompt and isinstance(prompt[0], dict) for prompt in prompts):
        raise FieldError(f"Messages go to {CHAT}.", name)
    return prompts


def _message(where: str, message: Json) -> Json:
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise invalid(f"{where}.role", role, f"expected one of {', '.join(ROLES)}")
    parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
    if not (isinstance(content, str) or parts or (content is None and message.get("tool_calls"))):
        raise invalid(f"{where}.content", content, "only text is supported")
    return message | {"role": "system"} if role == "developer" else message  # chat templates know the older name


def error_body(message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


@dataclass
class Reply:
    """The answer to one call, whole or as a stream. A failed result or chunk needs `error_body` instead."""

    call: Call
    id: str
    model: str
    vocabulary: Vocabulary | None = None
    created: int = 0
    _offsets: dict[int, "_Offsets"] = field(default_factory=dict)  # of each choice that a stream has begun

    def body(self, results: Sequence[Result]) -> Json:
        """From one result for each of the call's requests."""
        pairs = zip(self.call.prompts, results, strict=True)
        outputs = [(prompt, result, out) for prompt, result in pairs for out in result.outputs * self.call.copies]
        choices = [{"index": index, **self._choice(*output)} for index, output in enumerate(outputs)]
        counts = sum(len(r.prompt_token_ids) for r in results), sum(len(out.token_ids) for *_, out in outputs)
        return self._envelope("chat.completion", choices) | {"usage": usage(*counts)}

    def chunks(self, chunk: Chunk) -> list[Json]:
        """The stream's events for a chunk whose `index` counts within the call's requests."""
        first = (chunk.index * self.call.options["num_return_sequences"] + chunk.output_index) * self.call.copies
        events = []
        for index in range(first, first + self.call.copies):
            role = {} if index in self._offsets else {"role": "assistant"}
            logprobs = self._logprobs(_scores(chunk), self._offsets.setdefault(index, _Offsets()))
            text = {"delta": role | {"content": chunk.text}} if self.call.chat else {"text": chunk.text}
            choice = {"index": index, **text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}
            events.append(self._envelope("chat.completion.chunk", [choice]))
        return [event | {"usage": None} for event in events] if self.call.include_usage else events

    def usage_chunk(self, prompt_tokens: int, completion_tokens: int) -> Json:
        """A stream's last event if `call.include_usage`. Count the tokens of the chunks given to `chunks`."""
        counts = usage(prompt_tokens, completion_tokens * self.call.copies)
        return self._envelope("chat.completion.chunk", []) | {"usage": counts}

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        prefix, kind = ("chatcmpl", chat_kind) if self.call.chat else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _choice(self, prompt: Prompt, result: Result, output: Output) -> Json:
        text, scores = output.text, _scores(output)
        if self.call.echo:
            ids = result.prompt_token_ids
            text = (
                prompt if isinstance(prompt, str) else self.vocabulary.decode(ids) if self.vocabulary else ""
            ) + text
            if result.prompt_logprobs and result.prompt_top_logprobs:
                scores = [*zip(ids, result.prompt_logprobs, result.prompt_top_logprobs, strict=True), *(scores or ())]
        message = {"role": "assistant", "content": text, "refusal": None}
        content = {"message": message} if self.call.chat else {"text": text}
        return content | {"logprobs": self._logprobs(scores, _Offsets()), "finish_reason": output.finish_reason}

    def _logprobs(self, scores: list[Any] | None, offsets: "_Offsets") -> Json | None:
        if scores is None:
            return None
        if self.call.chat:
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


class _Offsets:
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

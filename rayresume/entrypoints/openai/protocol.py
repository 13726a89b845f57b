"""The request bodies of OpenAI's /v1/completions and /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from rayresume.core.options import CONSTRAINTS
from rayresume.core.request import Json, Prompt, Request
from rayresume.core.validation import FieldError, invalid, validated
from rayresume.inputs.fields import checked_prompt, client_options, with_plain_role

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# Bookkeeping and hints, which don't change an answer
IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Features that we lack, each with the values that mean "off"
UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [] for name in ("audio", "moderation", "verbosity", "web_search_options")},
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "suffix": [""],
}
OPTION_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "seed",
    "stop",
)
# OpenAI's defaults. They replace whatever the model's generation_config prefers for sampling and search.
DEFAULTS = {
    **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0.0},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "no_repeat_ngram_size": 0},
    **{"min_length": 0, "min_new_tokens": 0},
}


def _text_only(content: Any) -> Any:
    parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
    if not (parts or isinstance(content, str)):
        raise ValueError("only text is supported")
    return content


JsonInteger = Annotated[int, BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)]
TokenCount = Annotated[JsonInteger, Field(ge=0, lt=2**31)]
TopCount = Annotated[JsonInteger, Field(ge=0, le=20)]


class ChatMessage(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, PlainValidator(_text_only)]

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        message = with_plain_role(message)
        if message.get("content") is None and message.keys() & {"tool_calls", "reasoning", "reasoning_content"}:
            message = message | {"content": ""}
        return message | {"role": "system"} if message.get("role") == "developer" else message  # its older name


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    schema_: Json = Field({}, alias="schema")


class RequestedFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self) -> Json:
        if self.type == "json_schema" and not (self.json_schema and self.json_schema.model_fields_set):
            raise FieldError("The field response_format.json_schema.schema is required.", "response_format")
        schema = self.json_schema.schema_ if self.json_schema and self.type == "json_schema" else {"type": "object"}
        return {} if self.type == "text" else {"json_schema": schema}


class StructuredOutputs(BaseModel, extra="forbid"):
    """vLLM's field."""

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None  # it always is

    def options(self) -> Json:
        schema = {"type": "object"} if self.json_ is None and self.json_object else self.json_
        return _without_none(
            {"json_schema": schema, "regex": self.regex, "choice": self.choice, "grammar": self.grammar}
        )


class OpenAIBody(BaseModel):
    """What both endpoints take. A field that is not listed must be one of our options, such as `top_k`."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[JsonInteger, Field(ge=1, le=128)] = 1
    max_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: Json | None = None
    seed: JsonInteger | None = None
    stop: str | list[Any] | None = None
    response_format: RequestedFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, body: Json) -> Json:
        body = {name: value for name, value in body.items() if value is not None and name not in IGNORED}
        for name in filter(UNSUPPORTED.__contains__, list(body)):
            if body.pop(name) not in UNSUPPORTED[name]:
                raise FieldError(f"{name} is not supported.", name)
        if "num_return_sequences" in body:
            raise FieldError("Use n instead of num_return_sequences.", "num_return_sequences")
        return body

    def options(self) -> Json:
        """The decoding options that the body sets."""
        given = (self.model_extra or {}) | {
            name: getattr(self, name) for name in OPTION_FIELDS if name in self.model_fields_set
        }
        for name in ("response_format", "structured_outputs"):
            constraint = field.options() if (field := getattr(self, name)) else {}
            if constraint and given.keys() & CONSTRAINTS:
                raise FieldError(f"{name} can't be combined with another constraint on the output.", name)
            given |= constraint
        return client_options(given, type(self).model_fields)


def check_generation_prompt(adds: bool | None, continues: Any) -> None:
    """vLLM's clients send both fields. Here one follows from the other."""
    if adds not in (None, not continues):
        message = "add_generation_prompt must be false with continue_final_message, and true without it."
        raise FieldError(message, "add_generation_prompt")


class ChatBody(OpenAIBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool | None = None

    def prompts(self) -> list[Prompt]:
        return [[{"role": one.role, "content": one.content, **(one.model_extra or {})} for one in self.messages]]

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs needs logprobs to be true.", "top_logprobs")
        check_generation_prompt(self.add_generation_prompt, (self.model_extra or {}).get("continue_final_message"))
        own = {"max_new_tokens": self.max_completion_tokens, "logprobs": self.top_logprobs if self.logprobs else None}
        return super().options() | _without_none(own)


class CompletionBody(OpenAIBody):
    prompt: Any
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: JsonInteger | None = None

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = [checked_prompt("prompt", prompt) for prompt in (self.prompt if several else [self.prompt])]
        if any(prompt and isinstance(prompt[0], dict) for prompt in prompts):
            raise FieldError(f"Messages go to {CHAT}.", "prompt")
        return prompts

    def options(self) -> Json:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of is not supported. Ask for n completions with logprobs, and choose.", "best_of")
        if (extra := self.model_extra or {}).get("tools") or extra.get("parse_response"):
            raise FieldError(f"Tools and reasoning need {CHAT}.", "tools" if extra.get("tools") else "parse_response")
        if self.echo and self.stream:
            raise FieldError("echo can't be combined with stream.", "echo")
        own = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return super().options() | _without_none(own)


BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT: ChatBody, COMPLETIONS: CompletionBody}


@dataclass(frozen=True)
class ParsedBody:
    """A checked body, as prompts and options."""

    body: ChatBody | CompletionBody
    prompts: list[Prompt]
    options: Json
    copies: int  # of each output: greedy decoding has one answer, however many are asked for

    @property
    def chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    @property
    def echo(self) -> bool:
        return isinstance(self.body, CompletionBody) and self.body.echo

    def requests(self, id: str | int) -> list[Request]:
        ids = [id] if len(self.prompts) == 1 else [f"{id}-{number}" for number in range(len(self.prompts))]
        return [Request(prompt, id, **self.options) for prompt, id in zip(self.prompts, ids, strict=True)]


def parse(url: str, data: Any, job_options: Mapping[str, Any] | None = None) -> ParsedBody:
    """Raises `FieldError`. What the body leaves out comes from `job_options`, and failing that is OpenAI's default."""
    if url not in BODIES:
        raise invalid("url", url, f"expected {CHAT} or {COMPLETIONS}")
    if not isinstance(data, dict):
        raise FieldError(f"The body must be a JSON object, not {data!r:.40}.")
    body, job = validated(BODIES[url], data), _without_none(job_options or {})
    options = body.options()
    options = _defaults(url, job | options) | options
    chosen = job | options
    greedy = (chosen.get("temperature") == 0 or chosen.get("do_sample") is False) and chosen.get("num_beams", 1) == 1
    if "do_sample" not in options and options.get("temperature"):
        greedy = False  # a body's temperature turns sampling on, whatever the job says
    options["num_return_sequences"] = 1 if greedy else body.n
    return ParsedBody(body, body.prompts(), options, body.n if greedy else 1)


def _defaults(url: str, given: Json) -> Json:
    defaults: Json = dict(DEFAULTS)
    if "temperature" not in given:
        defaults |= {"temperature": 1.0, "do_sample": given.get("do_sample", given.get("num_beams", 1) == 1)}
    if url == COMPLETIONS and "max_length" not in given:
        defaults["max_new_tokens"] = 16
    # do_sample stays even if given, since the temperature beside it would turn sampling on.
    return {name: value for name, value in defaults.items() if name not in given or name == "do_sample"}


def _without_none(options: Mapping[str, Any]) -> Json:
    return {name: value for name, value in options.items() if value is not None}

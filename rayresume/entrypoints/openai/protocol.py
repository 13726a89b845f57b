"""The request bodies of OpenAI's /v1/completions and /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from rayresume.core.options import CONSTRAINTS
from rayresume.core.request import Json, PromptInput, Request
from rayresume.core.validation import FieldError, invalid, validated
from rayresume.inputs.fields import checked_prompt, client_options, with_plain_role

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# Bookkeeping and hints, which don't change an answer
IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
# Features that we lack, each with the values that mean "off"
UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "moderation": [],
    "verbosity": [],
    "web_search_options": [],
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
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}


def _text_only(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return content
    raise ValueError("only text is supported")


def _whole_float_as_int(number: Any) -> Any:
    """Some clients write the integer 5 as 5.0."""
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number


JsonInteger = Annotated[int, BeforeValidator(_whole_float_as_int)]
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
        if message.get("role") == "developer":  # Chat templates know this role by its older name.
            message = message | {"role": "system"}
        return message


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    schema_: Json = Field({}, alias="schema")


class RequestedFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def options(self) -> Json:
        if self.type == "text":
            return {}
        if self.type == "json_object":
            return {"json_schema": {"type": "object"}}
        if self.json_schema is None or not self.json_schema.model_fields_set:
            raise FieldError("The field response_format.json_schema.schema is required.", "response_format")
        return {"json_schema": self.json_schema.schema_}


class StructuredOutputs(BaseModel, extra="forbid"):
    """The field `structured_outputs`, in which vLLM's clients ask for a constraint."""

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None  # It is ignored, because free white space is always disabled.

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
        for name, value in body.items():
            if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
                raise FieldError(f"{name} is not supported.", name)
        if "num_return_sequences" in body:
            raise FieldError("Use n instead of num_return_sequences.", "num_return_sequences")
        return {name: value for name, value in body.items() if name not in UNSUPPORTED}

    def options(self) -> Json:
        """The decoding options that the body sets."""
        given = dict(self.model_extra or {})
        for name in OPTION_FIELDS:
            if name in self.model_fields_set:
                given[name] = getattr(self, name)
        for name in ("response_format", "structured_outputs"):
            field = getattr(self, name)
            if field is None:
                continue
            constraint = field.options()
            if constraint and given.keys() & CONSTRAINTS:
                raise FieldError(f"{name} can't be combined with another constraint on the output.", name)
            given |= constraint
        return client_options(given, type(self).model_fields)


def check_generation_prompt(adds: bool | None, continues: Any) -> None:
    """vLLM's clients send both `add_generation_prompt` and `continue_final_message`. Here they must be opposites."""
    if adds is not None and adds == bool(continues):
        message = "add_generation_prompt must be false with continue_final_message, and true without it."
        raise FieldError(message, "add_generation_prompt")


class ChatBody(OpenAIBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool | None = None

    def prompts(self) -> list[PromptInput]:
        chat = []
        for message in self.messages:
            extra = message.model_extra or {}
            chat.append({"role": message.role, "content": message.content, **extra})
        return [chat]

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs needs logprobs to be true.", "top_logprobs")
        extra = self.model_extra or {}
        check_generation_prompt(self.add_generation_prompt, extra.get("continue_final_message"))
        own = {"max_new_tokens": self.max_completion_tokens, "logprobs": self.top_logprobs if self.logprobs else None}
        return super().options() | _without_none(own)


class CompletionBody(OpenAIBody):
    prompt: Any
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: JsonInteger | None = None

    def prompts(self) -> list[PromptInput]:
        has_several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        given = self.prompt if has_several else [self.prompt]
        prompts = [checked_prompt("prompt", prompt) for prompt in given]
        if any(prompt and isinstance(prompt[0], dict) for prompt in prompts):
            raise FieldError(f"Messages go to {CHAT}.", "prompt")
        return prompts

    def options(self) -> Json:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of is not supported. Ask for n completions with logprobs, and choose.", "best_of")
        extra = self.model_extra or {}
        for name in ("tools", "parse_response"):
            if extra.get(name):
                raise FieldError(f"Tools and reasoning need {CHAT}.", name)
        if self.echo and self.stream:
            raise FieldError("echo can't be combined with stream.", "echo")
        own = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return super().options() | _without_none(own)


BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT: ChatBody, COMPLETIONS: CompletionBody}


@dataclass(frozen=True)
class ParsedBody:
    """A checked body, as prompts and options."""

    body: ChatBody | CompletionBody
    prompts: list[PromptInput]
    options: Json
    copies: int  # how many times the response has each output. Greedy decoding computes one, whatever `n` is.

    @property
    def chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    @property
    def echo(self) -> bool:
        return isinstance(self.body, CompletionBody) and self.body.echo

    def requests(self, id: str | int) -> list[Request]:
        """A request for each prompt. If there are several, their ids are numbered."""
        if len(self.prompts) == 1:
            return [Request(self.prompts[0], id, **self.options)]
        return [Request(prompt, f"{id}-{number}", **self.options) for number, prompt in enumerate(self.prompts)]


def parse(url: str, data: Any, job_options: Mapping[str, Any] | None = None) -> ParsedBody:
    """Check a body, or raise `FieldError`.

    An option that the body leaves out comes from `job_options`. If it is not there either, it has OpenAI's default.
    """
    if url not in BODIES:
        raise invalid("url", url, f"expected {CHAT} or {COMPLETIONS}")
    if not isinstance(data, dict):
        raise FieldError(f"The body must be a JSON object, not {data!r:.40}.")
    body = validated(BODIES[url], data)
    job = _without_none(job_options or {})
    own = body.options()
    options = _defaults(url, job | own) | own
    if _is_greedy(job, options):
        options["num_return_sequences"] = 1
        copies = body.n
    else:
        options["num_return_sequences"] = body.n
        copies = 1
    return ParsedBody(body=body, prompts=body.prompts(), options=options, copies=copies)


def _is_greedy(job: Json, options: Json) -> bool:
    if "do_sample" not in options and options.get("temperature"):
        return False  # A body's temperature turns sampling on, whatever the job says.
    chosen = job | options
    if chosen.get("num_beams", 1) != 1:
        return False
    return chosen.get("temperature") == 0 or chosen.get("do_sample") is False


def _defaults(url: str, given: Json) -> Json:
    """OpenAI's defaults for the options that are not `given`."""
    defaults: Json = {name: value for name, value in DEFAULTS.items() if name not in given}
    if "temperature" not in given:
        defaults["temperature"] = 1.0
        # A given do_sample is repeated here, because the temperature beside it would otherwise turn sampling on.
        has_one_beam = given.get("num_beams", 1) == 1
        defaults["do_sample"] = given.get("do_sample", has_one_beam)
    if url == COMPLETIONS and "max_length" not in given and "max_new_tokens" not in given:
        defaults["max_new_tokens"] = 16
    return defaults


def _without_none(options: Mapping[str, Any]) -> Json:
    return {name: value for name, value in options.items() if value is not None}

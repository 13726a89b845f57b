"""A request's decoding options, with their limits. `inputs/options.py` resolves them from what callers give."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator

from rayresume.core.json_options import TOOL_MODES, object_text, schema_text, tool_choice_name, tools_text
from rayresume.core.rules import FIRST_RULES
from rayresume.core.validation import FieldError

GENERATOR = "splitmix64"  # what turns a seed into random numbers. A run that names another can't be resumed.
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
# These are no part of a run's identity. They depend on a setting, which the run's next pipeline may lack.
DEPLOYMENT_OPTIONS = {"num_draft_tokens"}
NO_WINDOW = "max_attention_window_size needs paged attention in a decoder-only model, which this is not."


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _one_or_many(value: Any) -> Any:
    """Accept a single item in place of a list."""
    is_function = callable(value) and not isinstance(value, list)  # transformers' lists of processors are callable
    is_single = isinstance(value, str | int) or is_function
    return (value,) if is_single else value


def _pairs(value: Any) -> Any:
    """Accept a dict in place of a list of pairs."""
    return tuple(value.items()) if isinstance(value, Mapping) else value


Integer = Annotated[int, BeforeValidator(_no_bool)]
Real = Annotated[float, BeforeValidator(_no_bool)]
Count = Annotated[Integer, Field(ge=0, lt=2**31)]
Positive = Annotated[Integer, Field(ge=1, lt=2**31)]
NonEmptyString = Annotated[str, Field(min_length=1)]
# FailFast stops at the first bad item, so that a list of a million bad items does not make a million errors.
Tokens = Annotated[tuple[Count, ...], FailFast(), BeforeValidator(_one_or_many)]
Phrase = Annotated[Tokens, Field(min_length=1)]
Phrases = Annotated[tuple[Phrase, ...], FailFast()]
Strings = Annotated[tuple[NonEmptyString, ...], FailFast(), BeforeValidator(_one_or_many)]
Functions = Annotated[tuple[Callable[..., Any], ...], FailFast(), BeforeValidator(_one_or_many)]
Choices = Annotated[tuple[NonEmptyString, ...], Field(min_length=1, fail_fast=True)]


class Window(NamedTuple):
    """A position attends to the latest `recent` positions, itself included, and to the first `sink` positions."""

    recent: int
    sink: int = 0

    @property
    def size(self) -> int:
        return self.recent + self.sink


class Options(BaseModel):
    """One request's options. Names and meanings are transformers' wherever it has the feature."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Length. With neither limit, a request runs to the model's own.
    max_new_tokens: Count | None = None
    max_length: Positive | None = None
    min_new_tokens: Count = 0
    min_length: Count = 0

    # Stopping
    eos_token_id: Tokens = ()
    ignore_eos: bool = False
    stop: Strings = ()
    stop_token_sequences: Phrases = ()

    # Sampling
    do_sample: bool = False
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    top_k: Count = 50
    top_p: Annotated[Real, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None

    # Penalties and constraints
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    presence_penalty: Real = 0.0
    frequency_penalty: Real = 0.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: Phrases = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    sequence_bias: Annotated[tuple[tuple[Phrase, Real], ...], FailFast(), BeforeValidator(_pairs)] = ()
    logit_bias: Annotated[tuple[tuple[Count, Real], ...], FailFast(), BeforeValidator(_pairs)] = ()
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Tokens = ()
    decoder_start_token_id: Count | None = None
    decoder_input_ids: Tokens = ()

    # Structured output. A request may have at most one of these.
    json_schema: Annotated[str, BeforeValidator(schema_text)] | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    # Chat
    tools: Annotated[str | None, BeforeValidator(tools_text)] = None
    tool_choice: Annotated[str, BeforeValidator(tool_choice_name)] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[str | None, BeforeValidator(object_text)] = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # True continues the last message's content, and "reasoning_content" continues that field of the message.
    continue_final_message: bool | Literal["reasoning_content"] = False
    # Whether to split reasoning and tool calls off the text. With None, that is done if the prompt is a chat.
    parse_response: bool | None = None

    # Several outputs
    num_return_sequences: Annotated[Positive, Field(le=1024)] = 1
    num_beams: Annotated[Positive, Field(le=1024)] = 1
    num_beam_groups: Positive = 1
    diversity_penalty: Annotated[Real, Field(ge=0)] = 0.0
    length_penalty: Real = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    # Scores. Each number is how many of the likeliest tokens to return, so 0 gives only the chosen token's score.
    logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    prompt_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    output_logits: bool = False

    # Drafts. `num_draft_tokens` is an upper limit. With None, it is the number of the speculator's heads.
    num_draft_tokens: Annotated[Count, Field(le=64)] | None = None
    prompt_lookup_num_tokens: Annotated[Count, Field(le=64)] = 0
    max_matching_ngram_size: Positive = 3

    # What a position attends to. The window's options have TensorRT-LLM's names. There is a type for each prompt token.
    max_attention_window_size: Positive | None = None
    sink_token_length: Count = 0
    token_type_ids: Annotated[tuple[Count, ...], Field(fail_fast=True)] | None = None

    adapter: str | None = None
    cache_salt: str | None = None  # requests share cached prefixes only if they have the same salt

    # The edition of the rules. Users can't set it. Admission does, for the requests in which it matters to the engine.
    rules: int = FIRST_RULES

    # Functions, which are never stored.
    logits_processor: Functions = Field(default=(), exclude=True)
    stopping_criteria: Functions = Field(default=(), exclude=True)

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        self._check_beams()
        if self.sink_token_length >= (self.max_attention_window_size or 1):
            message = "sink_token_length needs a max_attention_window_size above it"
            raise _conflict(message, "sink_token_length", "max_attention_window_size")
        if self.forced_bos_token_id in self.suppress_tokens:
            raise _conflict("suppress_tokens has the forced_bos_token_id", "suppress_tokens", "forced_bos_token_id")
        if self.forced_eos_token_id and set(self.forced_eos_token_id) <= set(self.suppress_tokens):
            raise _conflict("suppress_tokens has every forced_eos_token_id", "suppress_tokens", "forced_eos_token_id")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise _conflict("min_new_tokens can't exceed max_new_tokens", "min_new_tokens", "max_new_tokens")
        self._check_constraints()
        return self

    def _check_beams(self) -> None:
        beams = self.num_beams
        groups = self.num_beam_groups
        outputs = self.num_return_sequences
        if outputs > 1 and beams == 1 and not self.do_sample:
            message = "num_return_sequences above 1 needs sampling or num_beams"
            raise _conflict(message, "num_return_sequences", "num_beams")
        if outputs > beams > 1:
            raise _conflict("num_return_sequences can't exceed num_beams", "num_return_sequences", "num_beams")
        if beams % groups:
            raise _conflict("num_beam_groups must divide num_beams", "num_beam_groups", "num_beams")
        if groups > 1 and self.do_sample:
            raise _conflict("num_beam_groups can't be combined with do_sample", "num_beam_groups", "do_sample")
        if (groups > 1) != (self.diversity_penalty > 0):
            message = "num_beam_groups and diversity_penalty need each other"
            raise _conflict(message, "num_beam_groups", "diversity_penalty")
        for name in ("prompt_lookup_num_tokens", "num_draft_tokens", "output_logits"):
            if beams > 1 and getattr(self, name):
                raise _conflict(f"{name} can't be combined with num_beams", name, "num_beams")

    def _check_constraints(self) -> None:
        constraints = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise _conflict(f"{' and '.join(constraints)} can't be combined", *constraints)
        if self.forces_call and not self.tools:
            raise _conflict(f"tool_choice={self.tool_choice!r:.80} needs tools", "tool_choice", "tools")
        if self.tools:
            functions = [tool["function"]["name"] for tool in json.loads(self.tools)]
            if self.tool_choice not in (*TOOL_MODES, *functions):
                raise _conflict(f"tools has no function named {self.tool_choice!r:.80}", "tools", "tool_choice")
        if constraints and self.may_call and self.json_schema is None:
            message = f"{self.constraint} leaves no way to call tools, so set tool_choice"
            raise _conflict(message, constraints[0], "tools", "tool_choice")

    @property
    def forces_call(self) -> bool:
        """Whether the output must be a call of a tool."""
        return self.tool_choice not in ("none", "auto")

    @property
    def may_call(self) -> bool:
        """Whether it is the model that decides to call a tool."""
        return bool(self.tools) and self.tool_choice == "auto"

    @property
    def constraint(self) -> str | None:
        """The name of the option that a grammar enforces, if there is one."""
        if self.forces_call:
            return "tools"
        for name in CONSTRAINTS:
            if getattr(self, name) is not None:
                return name
        return None

    @property
    def decoder_prompt(self) -> list[int]:
        """The tokens that a decoder begins with. As in transformers, the start token is added if it is missing."""
        start = self.decoder_start_token_id or 0
        given = list(self.decoder_input_ids)
        return given if given[:1] == [start] else [start, *given]

    @property
    def window(self) -> Window | None:
        """The window that the request asks for, if any. The sink counts towards `max_attention_window_size`."""
        size = self.max_attention_window_size
        if not size:
            return None
        return Window(recent=size - self.sink_token_length, sink=self.sink_token_length)

    @property
    def continuations(self) -> int:
        """The candidates that beam search weighs for each beam: enough that one goes on even if all EOS tokens lead."""
        return max(2, 1 + len(set(self.eos_token_id)))

    @property
    def beam_candidates(self) -> int:
        """The number of tokens that each beam proposes."""
        num_weighed = self.num_beams * self.continuations  # in one step, over all beams
        if self.do_sample:
            return num_weighed
        # With no sampling, only a beam's best `2 * num_beams` tokens can be chosen, not counting EOS tokens.
        return min(num_weighed, 2 * self.num_beams + self.continuations - 1)

    @property
    def width(self) -> int:
        """The number of sequences that run at once."""
        return max(self.num_beams, self.num_return_sequences)

    def to_json(self) -> dict[str, Any]:
        """The options that differ from the defaults above, which are therefore part of the stored format."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def identity(self) -> dict[str, Any]:
        """The part of `to_json` that belongs to a run's identity."""
        return {name: value for name, value in self.to_json().items() if name not in DEPLOYMENT_OPTIONS}

    def token_ids(self) -> dict[str, Iterable[int]]:
        """The token ids that index the logits, by option."""
        return {
            "bad_words_ids": [token for phrase in self.bad_words_ids for token in phrase],
            "suppress_tokens": self.suppress_tokens,
            "begin_suppress_tokens": self.begin_suppress_tokens,
            "sequence_bias": [token for phrase, _ in self.sequence_bias for token in phrase],
            "logit_bias": [token for token, _ in self.logit_bias],
            "forced_bos_token_id": [self.forced_bos_token_id or 0],
            "forced_eos_token_id": self.forced_eos_token_id,
            "decoder_start_token_id": [self.decoder_start_token_id or 0],
            "decoder_input_ids": self.decoder_input_ids,
        }


def _conflict(message: str, field: str, *others: str) -> FieldError:
    return FieldError(f"Conflicting options: {message}.", field, others)

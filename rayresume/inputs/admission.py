"""From what a caller asks for to a request that the engine can run.

`InputProcessor.admit` tokenizes a prompt and settles all its options. The result, an `Admission`, is what a run stores.
`InputProcessor.request` then builds the engine's request from it, and does so again after a restart or a move.
"""

import hashlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from rayresume.core.detokenizer import Decode, Detokenizer, OutputParser
from rayresume.core.options import NO_WINDOW, TEMPLATE_OPTIONS, Options
from rayresume.core.planning.shape import ModelShape
from rayresume.core.request import Json, PromptInput, Request
from rayresume.core.request_state import RequestState
from rayresume.core.rules import CURRENT_RULES, edition
from rayresume.core.search.beam_request import BeamRequest
from rayresume.core.search.label_request import LabelRequest, Labels
from rayresume.core.validation import FieldError
from rayresume.errors import ErrorCode, UsageError
from rayresume.inputs.grammar.grammar import CallOpening, Reasoning, grammar_of, invalid_grammar, reasoning_grammar
from rayresume.inputs.labels import check_room_for, compares_whole_labels, labels_of
from rayresume.inputs.layout import (
    Adapters,
    allowed_new_tokens,
    check_bidirectional_prefix,
    check_token_types,
    lay_out,
    virtual_tokens,
)
from rayresume.inputs.options import resolve
from rayresume.inputs.spelling import Spell

SAMPLING_SETTINGS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")  # greedy decoding ignores these
PROMPT_END = 16  # if a chat template opens the model's reasoning, it does so within this many last tokens


class Admission(NamedTuple):
    """A request with nothing left to decide. It has either options or an error."""

    number: int  # its place in the input
    id: str | int
    prompt: list[int]
    options: Options | None = None
    error: str | None = None
    source: Json | None = None  # the `fingerprint`, `line` and `file` of a batch job's row
    error_code: ErrorCode | None = None


@dataclass(frozen=True)
class InputProcessor:
    """Admits the requests for one model. The defaults of its fields describe a model with no tokenizer."""

    shape: ModelShape
    max_model_len: int
    defaults: Json = field(default_factory=dict)  # the options that the model's generation_config sets
    lacking: Json = field(default_factory=dict)  # what the generation_config sets and we can't apply
    adapters: Adapters = field(default_factory=dict)
    rules: int = CURRENT_RULES  # the edition of the run that the requests are for

    # What the tokenizer knows
    decode: Decode = lambda _: ""
    spell: Spell = lambda _: None
    special_tokens: Mapping[int, str] = field(default_factory=dict)  # the text that `decode` leaves out
    tokenizer_eos: int | None = None
    drops_space: bool = False  # an output's text leaves out a space that its first token starts with
    reasoning: Reasoning | None = None
    call_opening: CallOpening | None = None
    marks_responses: bool = False  # the first rules knew how this model sets reasoning or tool calls apart

    # An engine in another process has no use for these three, so its copy lacks them.
    encode: Callable[[Any, datetime | None, Options | None, int], list[int]] | None = None
    grammar_problem: Callable[[str, bool], str | None] | None = None
    parser: Callable[[list[int], Options, Reasoning | None], OutputParser] | None = None

    # Checking options

    def options(self, *layers: Mapping[str, Any]) -> Options:
        """Resolve options, and refuse those that this model can't honour."""
        options = resolve(self.defaults, *layers, rules=self.rules)
        self._check_token_ids(options)
        self._check_text_options(options)
        self._check_model_options(options)
        return options

    def _check_token_ids(self, options: Options) -> None:
        for name, tokens in options.token_ids().items():
            highest = max(tokens, default=0)
            if highest >= self.shape.vocab_size:
                raise FieldError(
                    f"{name} has the token {highest}, but the vocabulary has {self.shape.vocab_size}.", name
                )

    def _check_text_options(self, options: Options) -> None:
        if options.stop and self.encode is None:
            raise FieldError("stop needs a tokenizer, and this model has none. Use stop_token_sequences.", "stop")
        if not options.constraint:
            return
        if self.encode is None:
            raise FieldError(f"{options.constraint} needs a tokenizer, and this model has none.", options.constraint)
        reads_calls = self.call_opening is not None and options.parse_response is not False
        if options.may_call and not reads_calls:
            raise FieldError(
                "json_schema leaves no way to call tools unless the model's own calls are read, so set tool_choice.",
                "json_schema",
                others=("tools", "tool_choice"),
            )

    def _check_model_options(self, options: Options) -> None:
        if options.adapter is not None and options.adapter not in self.adapters:
            raise FieldError(
                f"Unknown adapter {options.adapter!r}. This pipeline has {sorted(self.adapters)}.", "adapter"
            )
        check_token_types(options, self.shape, self.adapters)
        if options.num_draft_tokens and not self.shape.has_speculator:
            raise FieldError("num_draft_tokens needs a pipeline with a speculator.", "num_draft_tokens")
        if options.window and (self.shape.encoder_layers or not self.shape.paged):
            raise FieldError(NO_WINDOW, "max_attention_window_size")
        if self.shape.encoder_layers and options.prompt_logprobs is not None:
            raise FieldError(
                "prompt_logprobs needs a decoder-only model: an encoder predicts no tokens.", "prompt_logprobs"
            )
        if options.decoder_input_ids and not self.shape.encoder_layers:
            raise FieldError("decoder_input_ids needs an encoder-decoder model.", "decoder_input_ids")
        if options.decoder_input_ids and options.constraint:
            message = f"decoder_input_ids can't be combined with {options.constraint}, which governs the whole output."
            raise FieldError(message, "decoder_input_ids", others=(options.constraint,))
        if self.shape.encoder_layers and options.decoder_start_token_id is None:
            raise FieldError(
                "This encoder-decoder model names no decoder_start_token_id. Pass one.", "decoder_start_token_id"
            )

    def check_generation_config(self, options: Options) -> None:
        """Refuse a request that transformers would answer differently, because of a model's setting that we lack."""
        if not edition(self.rules).follows_generation_config:
            return
        for name, value in self.lacking.items():
            if options.do_sample or name not in SAMPLING_SETTINGS:
                raise UsageError(
                    f"The model's generation_config sets {name}={value!r:.80}, which rayresume can't apply. To go "
                    f"without it, use the setting override_generation_config={json.dumps({name: False})}."
                )

    def check_grammar(self, options: Options, prompt: Sequence[int] = ()) -> None:
        """Compile the options' grammar, if they have one, or raise `FieldError`."""
        constraint = options.constraint
        if not constraint or not self.grammar_problem:
            return
        # A call's shared options come here without being admitted, so they don't name their rules yet.
        options = options.model_copy(update={"rules": self.rules})
        grammar = grammar_of(options, self._reasoning(prompt, options), self.drops_space, self.call_opening)
        is_flat = constraint == "choice"
        problem = self.grammar_problem(grammar or "", is_flat)
        if problem:
            raise invalid_grammar(constraint, problem)

    # Admitting a request

    def admit(
        self,
        number: int,
        request: Request,
        given: Mapping[str, Any],
        shared: Options,
        seed: int,
        now: datetime | None = None,
        parses_chats: bool = True,
    ) -> Admission:
        """Whatever is wrong with the request fails it alone, so this returns its error and does not raise it.

        `given` is the options of the whole call, `shared` is `options(given)`, and `seed` is the run's.
        """
        id = number if request.id is None else request.id
        prompt: list[int] = []
        try:
            options = self.options(given, request.options) if request.options else shared
            self.check_generation_config(options)
            prompt = self.tokens(request.prompt, now, options)

            settled = self._settled_lengths(prompt, options)
            settled |= self._settled_parsing(request.prompt, options, parses_chats)
            if request.options.get("seed") is None:
                settled["seed"] = _derived_seed(seed, id)
            if given.get("eos_token_id") is None and request.options.get("eos_token_id") is None:
                settled["eos_token_id"] = self._default_eos_tokens(options)
            if options.constraint or self.shape.rope_switch:
                settled["rules"] = self.rules
            if options.constraint:
                settled["forced_eos_token_id"] = ()  # a forced EOS would make a cut output look complete
            options = options.model_copy(update=settled)

            self.check_grammar(options, prompt)
            labels = self._labels(prompt, options)
            if labels:
                check_room_for(labels, options)
            check_bidirectional_prefix(prompt, options, self.shape, self.adapters)
            return Admission(number, id, prompt, options)
        except UsageError as error:
            return Admission(number, id, prompt, error=str(error), error_code=error.error_code)

    def tokens(self, prompt: PromptInput, now: datetime | None = None, options: Options | None = None) -> list[int]:
        """The prompt as checked token ids. `now` is the time that a chat template sees."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise UsageError(f"A prompt is a string, chat messages or token ids, not {prompt!r:.40}.")
        is_chat = _is_chat(prompt)
        if options and not is_chat:
            _refuse_template_options(options)
        if prompt and (is_chat or isinstance(prompt, str)):
            if self.encode is None:
                raise UsageError("This model has no tokenizer, so its prompts must be token ids.")
            prompt = self.encode(prompt, now, options, self.rules)
        if not prompt:
            raise UsageError("The prompt is empty.")
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise UsageError(f"Token ids must be integers: {prompt!r:.40}.") from None
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.shape.vocab_size:
                raise UsageError(f"The prompt has the token {token}, but the vocabulary has {self.shape.vocab_size}.")
        return tokens

    def _settled_lengths(self, prompt: Sequence[int], options: Options) -> Json:
        """After admission, `max_new_tokens` is the only limit on a request's length."""
        allowed = allowed_new_tokens(prompt, options, self.shape, self.adapters, self.max_model_len)
        return {"max_new_tokens": allowed, "max_length": None, "min_new_tokens": min(options.min_new_tokens, allowed)}

    def _settled_parsing(self, prompt: PromptInput, options: Options, parses_chats: bool) -> Json:
        """The options that say how a request's outputs are read.

        They depend on the prompt's messages. A run stores options and not messages, so they are settled here.
        """
        messages: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if edition(self.rules).reads_all_formats:
            is_parsed_chat = parses_chats and _is_chat(messages)
        else:
            is_parsed_chat = self.marks_responses and parses_chats and _is_chat(prompt)
        needs_own_calls = options.constraint and options.may_call

        settled: Json = {}
        if options.parse_response is None and (is_parsed_chat or needs_own_calls):
            settled["parse_response"] = True
        if (is_parsed_chat or options.parse_response is not None) and not options.constraint:
            settled["rules"] = self.rules
        if options.continue_final_message is True and self.reasoning and self.reasoning.is_open_in(messages[-1]):
            settled["continue_final_message"] = "reasoning_content"
        return settled

    def _default_eos_tokens(self, options: Options) -> tuple[int, ...]:
        """The model's EOS tokens and the tokenizer's. A fine-tuned model often uses one that its config lacks."""
        token = self.tokenizer_eos
        if not edition(self.rules).stops_at_tokenizer_eos or token is None or token in options.eos_token_id:
            return options.eos_token_id
        return (*options.eos_token_id, token)

    # Building the engine's request

    def prompt_length(self, prompt: list[int], options: Options) -> int:
        """The prompt's positions in the engine, which include a decoder's start token or virtual tokens."""
        if self.shape.encoder_layers:
            return len(prompt) + len(options.decoder_prompt)
        return len(prompt) + virtual_tokens(options, self.adapters)

    def request(self, prompt: list[int], options: Options, checkpoint: Json | None = None) -> RequestState:
        """`prompt` and `options` are an admission's. A search of beams or labels goes on from its `checkpoint`."""
        laid_out = lay_out(prompt, options, self.shape, self.adapters)
        text_before = options.decoder_input_ids if self.shape.encoder_layers else prompt
        detokenizer = Detokenizer(self.decode, options.stop, text_before, self.special_tokens)
        reasoning = self._reasoning(prompt, options)
        labels = self._labels(prompt, options)
        keywords: Json = {
            "rope_switch": self.shape.rope_switch if edition(options.rules).switches_rope else None,
            "grammar": self._grammar(options, reasoning, labels),
            "parser": self._parser(prompt, options, reasoning),
        }
        if labels:
            return LabelRequest(laid_out, options, detokenizer, **keywords).with_labels(labels).begin(checkpoint)
        if options.num_beams > 1 and options.max_new_tokens:
            return BeamRequest(laid_out, options, detokenizer, **keywords).begin(checkpoint)
        return RequestState(laid_out, options, detokenizer, **keywords)

    def _reasoning(self, prompt: Sequence[int], options: Options) -> Reasoning | None:
        """The part of the model's reasoning that the output may still hold after this prompt, if any."""
        if not self.reasoning or not options.parse_response:
            return None
        if options.continue_final_message is True:  # the prompt ends inside the answer
            return None
        if options.continue_final_message:  # the prompt ends inside the reasoning
            return self.reasoning.opened()
        pieces = [self.special_tokens.get(token) or self.decode([token]) for token in prompt[-PROMPT_END:]]
        return self.reasoning.after("".join(pieces))

    def _labels(self, prompt: Sequence[int], options: Options) -> Labels | None:
        if not compares_whole_labels(options):
            return None
        return labels_of(
            prompt,
            options,
            self._reasoning(prompt, options),
            self.spell,
            is_seq2seq=bool(self.shape.encoder_layers),
            drops_space=self.drops_space,
        )

    def _grammar(self, options: Options, reasoning: Reasoning | None, labels: Labels | None) -> str | None:
        if not labels:
            return grammar_of(options, reasoning, self.drops_space, self.call_opening)
        # Whole labels need no grammar, but the reasoning before them does.
        return reasoning_grammar(reasoning) if reasoning else None

    def _parser(self, prompt: list[int], options: Options, reasoning: Reasoning | None) -> OutputParser | None:
        is_structured = options.constraint or options.parse_response is not None or options.tools
        if not self.parser or not is_structured:
            return None
        return self.parser(prompt, options, reasoning)


def _is_chat(prompt: PromptInput) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _refuse_template_options(options: Options) -> None:
    """For a prompt that is not a chat. Tools are still allowed if a call is forced, as a grammar then has them."""
    for name in TEMPLATE_OPTIONS:
        if getattr(options, name) and name != options.constraint:
            raise UsageError(f"{name} goes to the chat template, so the prompt must be a list of messages.")


def _derived_seed(run_seed: int, id: str | int) -> int:
    """A request's seed. This is part of the stored format, as a resumed run derives the seeds of its later requests."""
    text = f"{run_seed}/{id}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") >> 1
